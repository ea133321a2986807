"""Sizing the KV cache's tier in host memory."""

import logging
from pathlib import Path

import torch

from finback.config import Options, StartupError
from finback.config.roofline import GIB
from finback.engine.runner.host_cache import host_page_bytes
from finback.engine.runner.runner import Runner
from finback.engine.startup.host_memory import free_host_memory

log = logging.getLogger(__name__)

DEFAULT_RATIO = 3
DEFAULT_SHARE = 0.5  # of the free memory, the most that the node's tiers take unless asked
NODE_GPUS = Path("/proc/driver/nvidia/gpus")  # it lists also those hidden from this process


def asked_host_pages(options: Options, pool_pages: int, page_bytes: float, on_gpu: bool) -> int:
    """What the flags ask for, whether or not the machine has the memory."""
    asked = options.enable_hierarchical_cache
    is_enabled = on_gpu if asked is None else asked
    if not is_enabled or options.disable_radix_cache:
        return 0
    if options.hicache_size:
        return int(options.hicache_size * 1e9 // page_bytes)
    return int((options.hicache_ratio or DEFAULT_RATIO) * pool_pages)


def _ranks_on_node(options: Options, device: torch.device) -> int:
    """Counts every GPU of the node, since other servers may run on the rest."""
    if device.type != "cuda":
        return len(options.processes)
    return max(len(list(NODE_GPUS.glob("*"))), torch.cuda.device_count(), len(options.processes))


def host_pool_pages(runner: Runner, options: Options) -> int:
    """The least that any rank has room for."""
    groups = runner.model.groups
    page_bytes = host_page_bytes(runner.banks, groups.attn_tp)
    on_gpu = runner.device.type == "cuda"
    pages = asked_host_pages(options, runner.cache.num_pages, page_bytes, on_gpu)
    if not pages:
        return 0
    free = free_host_memory()
    needed = pages * page_bytes * len(options.processes)
    if not options.hicache_size and not options.hicache_ratio:
        share = DEFAULT_SHARE * free / _ranks_on_node(options, runner.device)
        pages = min(pages, int(share // page_bytes))
    elif needed > free:
        flag = "--hicache-size" if options.hicache_size else "--hicache-ratio"
        raise StartupError(
            f"the host tier needs {needed / GIB:.1f} GiB on this node, and the machine or its "
            f"cgroup has {free / GIB:.1f} free: lower {flag}"
        )
    (pages,) = groups.tp.all_reduce_min([pages], runner.device)
    tokens = pages * runner.limits.page_tokens
    log.info("Host tier: %d tokens in %.1f GiB a rank", tokens, pages * page_bytes / GIB)
    if pages <= runner.cache.num_pages:
        log.warning("The host tier is no larger than the KV pool, so it adds little")
    return pages
