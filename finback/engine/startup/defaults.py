"""What start-up works out where the flags are silent: device, types and limits."""

import os

import torch

from finback.arrays import cdiv
from finback.config import PAGE, ModelConfig, Options, StartupError
from finback.config.roofline import GIB
from finback.engine.limits import Limits
from finback.engine.startup.driver import cuda_is_available, driver_fault
from finback.kernels.device import card
from finback.kernels.quant.weight import FP8


def choose_device(options: Options, process: int) -> torch.device:
    local = options.processes
    if options.device != "cpu" and (fault := driver_fault()):
        raise StartupError(f"{fault}. To serve without the GPUs, give --device cpu")
    if (options.device or ("cuda" if cuda_is_available() else "cpu")) == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // len(local), 1))
        return torch.device("cpu")
    needed = options.base_gpu_id + len(local)
    found = torch.cuda.device_count()
    if found < needed:
        flag = f"--tp {1 << (found.bit_length() - 1)}" if found else "--device cpu"
        raise StartupError(
            f"these flags need {needed} GPUs here; found {found}: give {flag}, or add nodes"
        )
    device = torch.device("cuda", options.base_gpu_id + local.index(process))
    torch.cuda.set_device(device)
    torch.set_num_threads(1)  # the weight readers bring their own
    if card().capability < 80:
        raise StartupError(f"{torch.cuda.get_device_name()} is older than the A100's generation")
    return device


def choose_dtype(options: Options, config: ModelConfig, on_gpu: bool) -> torch.dtype:
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    elif not on_gpu:  # few CPUs multiply 16-bit floats quickly
        dtype = torch.float32
    else:
        dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float16
    if dtype == torch.float16 and config.overflows_float16:
        return torch.bfloat16
    return dtype


def dtype_warning(options: Options, config: ModelConfig) -> str | None:
    if options.dtype == "float16" and config.overflows_float16:
        return "--dtype float16: using bfloat16, as DeepSeek's activations overflow in float16"
    return None


def cache_dtype(options: Options, config: ModelConfig, dtype: torch.dtype) -> torch.dtype:
    """A model that was trained with an FP8 cache gets one, unless float32 asks for exactness."""
    if options.kv_cache_dtype == "auto":
        return FP8 if config.trained_with_fp8_cache and dtype != torch.float32 else dtype
    return FP8 if options.kv_cache_dtype == "fp8_e4m3" else dtype


def check_tileable(options: Options, config: ModelConfig, dtype: torch.dtype) -> None:
    least = 32 if cache_dtype(options, config, dtype) == FP8 else 16
    widths = [width for layer in config.distinct_layers for width in layer.attention.tiled_dims]
    if odd := [width for width in widths if width < least or width.bit_count() != 1]:
        raise StartupError(
            f"the GPU kernels need head widths that are powers of two from {least}, not {odd[0]}; "
            "--dtype float32 runs without them"
        )


def _default_chunk_tokens(gpu_memory: float) -> int:
    if gpu_memory >= 60 * GIB:
        return 8192
    return 4096 if gpu_memory >= 20 * GIB else 2048


def choose_limits(options: Options, config: ModelConfig, gpu_memory: float) -> Limits:
    """For one scheduler. Attention groups share the MLPs, so they share these budgets too."""
    context = options.context_length or config.context_length
    chunk = options.chunked_prefill_size
    if chunk == -1:
        chunk = max(options.max_prefill_tokens, context) * options.parallel.attn_dp_size
    elif chunk is None:
        chunk = min(_default_chunk_tokens(gpu_memory), options.max_prefill_tokens)
    invariant = options.enable_deterministic_inference
    least_chunk = PAGE if invariant else 1  # its chunks end with a page
    return Limits(
        vocab=config.vocab_size,
        max_length=context,
        running=cdiv(options.max_running_requests, options.parallel.attn_dp_size),
        chunk_tokens=max(cdiv(chunk, options.parallel.attn_dp_size), least_chunk),
        drafts=config.max_drafts,
        draft_layer=config.mtp_layer is not None,
        windows=config.windows,
        page_tokens=config.page_tokens,
        invariant=invariant,
        # Attention groups would be padded to each other in both passes, which could cost more.
        upper_warmup=config.upper_warmup if options.parallel.attn_dp_size == 1 else None,
    )
