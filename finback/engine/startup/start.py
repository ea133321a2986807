"""Bringing one rank up: device, weights, kernels, KV pool and graphs."""

import atexit
import gc
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from finback.config import PAGE, ModelConfig, Options, StartupError
from finback.config.options import NO_MTP
from finback.config.roofline import GIB
from finback.distributed.groups import ALONE, Groups
from finback.distributed.symmetric import symmetric_all_reduce
from finback.engine.runner.runner import Runner
from finback.engine.startup import warmup
from finback.engine.startup.defaults import (
    cache_dtype,
    check_tileable,
    choose_device,
    choose_dtype,
    choose_limits,
    dtype_warning,
)
from finback.engine.startup.estimate import check_cpu_fit, check_fit
from finback.engine.startup.memory import pool_pages
from finback.kernels.device import runs_triton
from finback.models.decoder import Decoder
from finback.weights.checkpoint import load_checkpoint, open_checkpoint
from finback.weights.dummy import load_random
from finback.weights.store import WeightStore

log = logging.getLogger(__name__)


@contextmanager
def _timed(what: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    log.info("%s in %.1f s", what, time.monotonic() - start)


def _load_weights(loading: Iterator[None], weights: WeightStore) -> None:
    if weights.device.type == "cuda":
        torch.cuda.set_device(weights.device)  # each thread has its own
    shown = time.monotonic()
    with _timed(f"Loaded {weights.nbytes / GIB:.1f} GiB of weights"):
        for done, _ in enumerate(loading):
            if time.monotonic() > shown + 2:
                shown = time.monotonic()
                log.info("Loading weights: %d%%", 100 * done // len(weights.fills))


def _allocate(options: Options, shape: ModelConfig, weights: WeightStore, groups: Groups) -> Runner:
    memory = torch.cuda.mem_get_info()[1] if weights.device.type == "cuda" else 0
    try:
        model = Decoder(shape, weights, groups)
        limits = choose_limits(options, shape, memory)
        return Runner(model, limits, cache_dtype(options), options.attention_backend)
    except torch.OutOfMemoryError as error:
        raise StartupError("the weights do not fit in the GPU's free memory: raise --tp") from error


def _load(options: Options, shape: ModelConfig, weights: WeightStore, groups: Groups) -> Runner:
    """Kernels compile while the weights are read."""
    with ExitStack() as files, ThreadPoolExecutor(1) as pool:
        parts = load_random(weights)
        if options.load_format != "dummy":
            weights.names = shards = open_checkpoint(options.folder(weights=True), files)
            names = shape.tensor_names
            if (
                shape.mtp_layer
                and names.in_layer(len(shape.layers), names.mtp_marker) not in shards
            ):
                raise StartupError(NO_MTP)
            parts = load_checkpoint(shards, weights, shape, expert_parallel=options.ep_size > 1)
        runner = _allocate(options, shape, weights, groups)
        _describe(options, shape, runner)
        loading = pool.submit(_load_weights, parts, weights)
        if runner.on_triton:
            with _timed("Prepared the kernels"):
                warmup.load_kernels(runner, warmup.compile_kernels(runner))
        loading.result()
    return runner


def _describe(options: Options, shape: ModelConfig, runner: Runner) -> None:
    log.info(
        "%s in %s%s on %s (%s), with %s; %d tokens a step, up to %d running requests",
        shape.model_type, str(runner.dtype).removeprefix("torch."),
        f" and {shape.quantization.format}" if shape.quantization else "",
        runner.device_name,
        options.parallel.flags(), "Triton kernels" if runner.on_triton else "torch references",
        runner.limits.chunk_tokens, runner.limits.running,
    )  # fmt: skip


def _make_ready(options: Options, runner: Runner, weight_bytes: int) -> None:
    graphs = runner.on_triton and not options.disable_cuda_graph
    pages = pool_pages(runner, options, graphs, weight_bytes)
    runner.allocate_cache(pages)
    room = pages * PAGE - runner.limits.spare_slots
    runner.limits = replace(runner.limits, max_length=min(runner.limits.max_length, room))
    if graphs:
        with _timed("Captured the CUDA graphs"):
            runner.capture_graphs()
    if runner.on_triton:  # leaves the allocator holding the blocks that large steps need
        warmup.run_demanding_step(runner, warmup.largest_layout(runner)).result()
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton 3.9 lists its frozen objects as leaks


def start_rank(
    options: Options, process: int = 0, join: Callable[[torch.device], Groups] = lambda _: ALONE
) -> Runner:
    shape, device = options.model_config(), choose_device(options, process)
    dtype = choose_dtype(options, shape, device.type == "cuda")
    if process == 0 and (warning := dtype_warning(options, shape)):
        log.warning(warning)
    if runs_triton(device, dtype):
        check_tileable(options, shape)
    elif (backend := options.attention_backend) != "triton":
        raise StartupError(f"--attention-backend {backend} needs a GPU and a 16-bit --dtype")
    if device.type == "cuda":
        check_fit(options, shape, torch.cuda.mem_get_info()[1])
    elif process == options.processes[0]:  # it judges for the whole node
        check_cpu_fit(options, shape)
    groups = join(device)
    if options.enable_symm_mem:
        symmetric = symmetric_all_reduce(groups.attn_tp.handle, device, dtype)
        groups = groups._replace(attn_tp=replace(groups.attn_tp, symmetric=symmetric))
    weights = WeightStore(device, dtype, shape.quantization)
    runner = _load(options, shape, weights, groups)
    _make_ready(options, runner, weights.nbytes)
    return runner
