"""Bringing one rank up: device, weights, kernels, KV pool and graphs."""

import atexit
import gc
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch

from finback.config import ModelConfig, Options, StartupError
from finback.config.options import NO_MTP
from finback.config.roofline import GIB
from finback.distributed.groups import ALONE, Groups
from finback.engine.runner.runner import Runner
from finback.engine.startup import warmup
from finback.engine.startup.all_reduce import with_fused_all_reduce
from finback.engine.startup.defaults import (
    cache_dtype,
    check_tileable,
    choose_device,
    choose_dtype,
    choose_limits,
    dtype_warning,
)
from finback.engine.startup.estimate import check_cpu_fit, check_fit
from finback.engine.startup.host_tier import host_pool_pages
from finback.engine.startup.invariance import check_invariance
from finback.engine.startup.memory import pool_pages
from finback.kernels import device as kernel_device
from finback.kernels.device import runs_triton
from finback.kernels.gemm.linear import forbid_cublas_split_k
from finback.models.decoder import Decoder
from finback.weights.dummy import load_random
from finback.weights.host import NodeMemory
from finback.weights.loader import check_source, load
from finback.weights.source import open_checkpoint
from finback.weights.store import WeightStore

log = logging.getLogger(__name__)


@contextmanager
def _timed(what: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    log.info("%s in %.1f s", what, time.monotonic() - start)


def _load_weights(options: Options, config: ModelConfig, weights: WeightStore) -> None:
    if weights.device.type == "cuda":
        torch.cuda.set_device(weights.device)  # each thread has its own
    if weights.source is None:
        loading = load_random(weights)
    else:
        check_source(weights.source, weights.tasks, config, expert_parallel=options.ep_size > 1)
        loading = load(weights.source, weights.tasks)
    shown = time.monotonic()
    with _timed(f"Loaded {weights.nbytes / GIB:.1f} GiB of weights"):
        for done, _ in enumerate(loading):
            if time.monotonic() > shown + 2:
                shown = time.monotonic()
                log.info("Loading weights: %d%%", 100 * done // len(weights.tasks))


def _allocate(
    options: Options, config: ModelConfig, weights: WeightStore, groups: Groups
) -> Runner:
    memory = torch.cuda.mem_get_info()[1] if weights.device.type == "cuda" else 0
    try:
        model = Decoder(config, weights, groups)
        limits = choose_limits(options, config, memory)
        cached_as = cache_dtype(options, config, weights.dtype)
        return Runner(model, limits, cached_as, options.attention_backend)
    except torch.OutOfMemoryError as error:
        raise StartupError("the weights do not fit in the GPU's free memory: raise --tp") from error


def _load(options: Options, config: ModelConfig, weights: WeightStore, groups: Groups) -> Runner:
    """Kernels compile while the weights are read."""
    with ExitStack() as files, ThreadPoolExecutor(1) as pool:
        if options.load_format != "dummy":
            weights.source = open_checkpoint(options.folder(weights=True), files)
            names = config.tensor_names
            mtp_marker = names.in_layer(len(config.layers), names.mtp_marker)
            if config.mtp_layer and mtp_marker not in weights.source:
                raise StartupError(NO_MTP)
        runner = _allocate(options, config, weights, groups)
        _describe(options, config, runner)
        loading = pool.submit(_load_weights, options, config, weights)
        if runner.on_triton:
            with _timed("Prepared the kernels"):
                warmup.load_kernels(runner, warmup.compile_kernels(runner))
        loading.result()
    return runner


def _describe(options: Options, config: ModelConfig, runner: Runner) -> None:
    log.info(
        "%s in %s%s on %s (%s), with %s; %d tokens a step, up to %d running requests",
        config.model_type, str(runner.dtype).removeprefix("torch."),
        f" and {config.quantization.format}" if config.quantization else "",
        runner.device_name,
        options.parallel.flags(), "Triton kernels" if runner.on_triton else "torch references",
        runner.limits.chunk_tokens, runner.limits.running,
    )  # fmt: skip


def _make_ready(options: Options, runner: Runner, weight_bytes: int) -> None:
    graphs = runner.on_triton and not options.disable_cuda_graph
    pages = pool_pages(runner, options, graphs, weight_bytes)
    runner.allocate_cache(pages)
    runner.limits = runner.limits.fitted_to(pages)
    if graphs:
        with _timed("Captured the CUDA graphs"):
            runner.capture_graphs()
    if runner.on_triton:  # leaves the allocator holding the blocks that large steps need
        warmup.run_worst_step(runner, warmup.largest_shape(runner)).result()
    # After the graphs, as pinning memory would break their capture.
    runner.allocate_host_cache(host_pool_pages(runner, options))
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton 3.9 lists its frozen objects as leaks


def start_rank(
    options: Options,
    process: int = 0,
    join: Callable[[torch.device], Groups] = lambda _: ALONE,
    shared_memory: int | None = None,
) -> Runner:
    """`shared_memory` is the file of the node's `NodeMemory`."""
    config = options.model_config()
    device = choose_device(options, process)
    dtype = choose_dtype(options, config, device.type == "cuda")
    if process == 0 and (warning := dtype_warning(options, config)):
        log.warning(warning)
    invariant = options.enable_deterministic_inference
    if runs_triton(device, dtype):
        check_tileable(options, config, dtype)
    elif (backend := options.attention_backend) != "triton":
        raise StartupError(f"--attention-backend {backend} needs a GPU and a 16-bit --dtype")
    elif invariant:
        raise StartupError("--enable-deterministic-inference needs a GPU and a 16-bit --dtype")
    kernel_device.batch_invariant = invariant
    if invariant:
        forbid_cublas_split_k()
    if device.type == "cuda":
        check_fit(options, config, torch.cuda.mem_get_info()[1])
    elif process == options.processes[0]:  # it judges for the whole node
        check_cpu_fit(options, config)
    groups = join(device)
    if invariant:
        groups = groups.summing_in_order()
    if device.type == "cuda" and groups.attn_tp.handle and options.tries_fused_all_reduce(config):
        groups = with_fused_all_reduce(groups, options, config.hidden_size, dtype, device)
    weights = WeightStore(device, dtype, config.quantization)
    if shared_memory is not None:
        local = options.processes
        weights.host = NodeMemory(shared_memory, local.index(process), len(local))
    runner = _load(options, config, weights, groups)
    if invariant:
        with _timed("Checked that no bit depends on a step's size"):
            check_invariance(runner)
    _make_ready(options, runner, weights.nbytes + weights.host.nbytes // weights.host.ranks)
    return runner
