"""Sizing the KV pool: whatever the weights and the largest step leave."""

import logging
from collections.abc import Callable

import torch

from finback.config import Options, StartupError
from finback.config.roofline import GIB
from finback.engine.runner.inputs import EMPTY_STEP
from finback.engine.runner.runner import Runner
from finback.engine.runner.sizes import DECODE_SIZES
from finback.engine.startup.host_memory import PROCESS_BYTES, host_memory
from finback.engine.startup.warmup import largest_shape, run_worst_step

log = logging.getLogger(__name__)

# For what no tensor accounts for: the graphs' own code, and gaps between the allocator's blocks.
SPARE_BYTES = GIB
FRAGMENTATION = 1.2
CPU_SHARE = 0.25  # of the host's memory
CPU_STEP_SHARE = 0.25  # of what the weights leave there; it is not measured as a GPU's is


def kept_for_steps(peak: int) -> int:
    return int(FRAGMENTATION * peak) + SPARE_BYTES


def _peak_bytes(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _gpu_bytes(runner: Runner, fraction: float | None, graphs: bool) -> int:
    steps = _peak_bytes(lambda: run_worst_step(runner, largest_shape(runner)).result())
    if runner.drafter:
        with torch.inference_mode():
            jobs = runner.drafter.small_step_jobs(runner.limits.samples)
            steps += sum(_peak_bytes(job.run) for job in jobs)
    if graphs:  # they keep their scratch memory to themselves
        torch.cuda.reset_peak_memory_stats()
        runner.forward(EMPTY_STEP, runner.inputs.graph_shapes()[-1])
        steps += 2 * DECODE_SIZES[-1] * runner.limits.vocab * torch.float32.itemsize
        steps += torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    weights = torch.cuda.memory_allocated()
    reserve = kept_for_steps(steps)
    log.info(
        "GPU memory: %.1f GiB in all, %.1f weights, %.1f kept for steps and graphs, %.1f other use",
        *(size / GIB for size in (total, weights, reserve, total - free - weights)),
    )
    asked = free - reserve if fraction is None else int(fraction * total) - weights
    if asked > free - reserve:
        log.warning("--mem-fraction-static leaves too little for the largest step: using less")
    return min(asked, free - reserve)


def _cpu_bytes(options: Options, weight_bytes: int) -> int:
    memory = host_memory() / len(options.processes)
    asked = memory * (options.mem_fraction_static or CPU_SHARE)
    left = memory - weight_bytes - PROCESS_BYTES
    return int(min(asked, left * (1 - CPU_STEP_SHARE)))


def pool_pages(runner: Runner, options: Options, graphs: bool, weight_bytes: int) -> int:
    """The least that any rank has room for. The runner still has its one-page cache."""
    page_bytes = runner.cache.bytes_per_page
    limits = runner.limits
    page_tokens = limits.page_tokens
    if runner.device.type == "cuda":
        room = _gpu_bytes(runner, options.mem_fraction_static, graphs)
    else:
        room = _cpu_bytes(options, weight_bytes)
    pages = min(room // page_bytes, 2**31 // page_tokens - 1)  # slots are int32
    if options.max_total_tokens:
        if options.max_total_tokens // page_tokens > pages:
            log.warning("--max-total-tokens is more than memory holds: using less")
        pages = min(pages, options.max_total_tokens // page_tokens)
    (pages,) = runner.model.groups.tp.all_reduce_min([pages], runner.device)
    if not limits.fitted_to(pages).max_length:
        raise StartupError(
            f"no room for a KV page of {page_tokens} tokens: raise --mem-fraction-static, "
            f"--max-total-tokens or --tp, or lower --chunked-prefill-size ({limits.chunk_tokens}) "
            f"or --max-running-requests ({limits.running})"
        )
    log.info("KV pool: %d tokens in %.1f GiB", pages * page_tokens, pages * page_bytes / GIB)
    return pages
