"""Bringing one rank up: device, weights, kernels, KV pool and graphs."""

import gc
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from finback.config import PAGE, ModelShape, Options, StartupError
from finback.engine import warmup
from finback.engine.memory import GIB, pool_pages
from finback.engine.runner import Runner
from finback.engine.scheduler import Limits
from finback.kernels.device import card, runs_triton
from finback.kernels.matrix import FP8
from finback.models import build_model
from finback.models.checkpoint import load_checkpoint, open_checkpoint
from finback.models.parallel import Group, Groups
from finback.models.random_weights import load_random
from finback.models.weights import Weights

log = logging.getLogger(__name__)


@contextmanager
def _timed(what: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    log.info("%s in %.1f s", what, time.monotonic() - start)


def _choose_device(options: Options, rank: int) -> torch.device:
    if (options.device or ("cuda" if torch.cuda.is_available() else "cpu")) == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // options.tp_size, 1))
        return torch.device("cpu")
    needed, found = options.base_gpu_id + options.tp_size, torch.cuda.device_count()
    if found < needed:
        raise StartupError(f"--tp {options.tp_size} on cuda needs {needed} GPUs; found {found}")
    torch.cuda.set_device(options.base_gpu_id + rank)
    torch.set_num_threads(1)  # the weight readers bring their own
    if card().capability < 80:
        raise StartupError(f"{torch.cuda.get_device_name()} is older than the A100's generation")
    return torch.device("cuda", options.base_gpu_id + rank)


def _choose_dtype(options: Options, shape: ModelShape, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if device.type == "cpu":  # few CPUs multiply 16-bit floats quickly
        return torch.float32
    return torch.bfloat16 if shape.dtype == "bfloat16" else torch.float16


def _check_tileable(shape: ModelShape) -> None:
    widths, latent = [shape.rotary], shape.latent
    if latent:
        widths += [latent.kv_rank, latent.nope, latent.value]
    if odd := [width for width in widths if width < 16 or width.bit_count() != 1]:
        raise StartupError(
            f"the GPU kernels need head widths that are powers of two from 16, not {odd[0]}; "
            "--dtype float32 runs without them"
        )


def choose_limits(options: Options, shape: ModelShape, device: torch.device) -> Limits:
    context, chunk = options.context_length or shape.context, options.chunked_prefill_size
    if chunk is None:
        memory = torch.cuda.mem_get_info()[1] / GIB if device.type == "cuda" else 0
        chunk = min(2048 << sum(memory >= size for size in (20, 60)), options.max_prefill_tokens)
    elif chunk == -1:
        chunk = max(options.max_prefill_tokens, context)
    return Limits(shape.vocab, context, options.max_running_requests, chunk)


def _load_weights(loading: Iterator[None], weights: Weights) -> None:
    if weights.device.type == "cuda":
        torch.cuda.set_device(weights.device)  # each thread has its own
    shown = time.monotonic()
    with _timed(f"Loaded {weights.nbytes / GIB:.1f} GiB of weights"):
        for done, _ in enumerate(loading):
            if time.monotonic() > shown + 2:
                shown = time.monotonic()
                log.info("Loading weights: %d%%", 100 * done // len(weights.fills))


def _allocate(options: Options, shape: ModelShape, weights: Weights, groups: Groups) -> Runner:
    try:
        model, limits = (
            build_model(shape, weights, groups),
            choose_limits(options, shape, weights.device),
        )
        return Runner(model, limits, FP8 if options.kv_cache_dtype == "fp8_e4m3" else None)
    except torch.OutOfMemoryError as error:
        raise StartupError("the weights do not fit in GPU memory: raise --tp") from error


def start_rank(options: Options, rank: int, meeting_place: Path) -> Runner:
    shape, device = options.shape(), _choose_device(options, rank)
    dtype = _choose_dtype(options, shape, device)
    if on_triton := runs_triton(device, dtype):
        _check_tileable(shape)
    graphs = on_triton and not options.disable_cuda_graph
    group, files = Group.join(rank, options.tp_size, device, meeting_place), ExitStack()
    dummy = options.load_format == "dummy"
    shards = None if dummy else open_checkpoint(options.folder(weights=True), files)
    weights = Weights(device, dtype, shape.quantisation, shards)
    runner = _allocate(options, shape, weights, Groups(group, group, Group(), group))
    if options.attention_backend == "flashinfer":
        if not on_triton:
            raise StartupError("--attention-backend flashinfer needs a GPU and a 16-bit --dtype")
        runner.use_flashinfer()
    log.info(
        "%s in %s on %d x %s, with %s; %d tokens a step, up to %d running requests",
        shape.model_type, str(dtype).removeprefix("torch."), options.tp_size,
        torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "Triton kernels" if on_triton else "torch references",
        runner.limits.chunk_tokens, runner.limits.running,
    )  # fmt: skip
    parts = (
        load_random(weights) if shards is None else load_checkpoint(shards, weights, shape, False)
    )
    with files, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(_load_weights, parts, weights)
        if on_triton:
            with _timed("Prepared the kernels"):
                warmup.load_kernels(runner, warmup.compile_kernels(runner))
        loading.result()
    pages = pool_pages(runner, options, graphs)
    runner.allocate_cache(pages)
    runner.limits = replace(runner.limits, max_length=min(runner.limits.max_length, pages * PAGE))
    if graphs:
        with _timed(f"Captured {len(runner.graph_layouts())} CUDA graphs"):
            runner.capture_graphs()
    if on_triton:  # leaves the allocator holding the blocks that large steps need
        layout = warmup.largest_layout(runner)
        runner.launch(warmup.demanding_step(runner, layout.tokens), layout).result()
    gc.collect()
    gc.freeze()
    return runner
