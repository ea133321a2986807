"""What start-up works out where the flags are silent: device, types and limits."""

import os

import torch

from finback.config import ModelConfig, Options, StartupError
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
    needed, found = options.base_gpu_id + len(local), torch.cuda.device_count()
    if found < needed:
        advice = (
            f"give --tp {1 << found.bit_length() - 1}, or" if found else "give --device cpu, or"
        )
        raise StartupError(
            f"these flags need {needed} GPUs here; found {found}: {advice} add nodes"
        )
    device = torch.device("cuda", options.base_gpu_id + local.index(process))
    torch.cuda.set_device(device)
    torch.set_num_threads(1)  # the weight readers bring their own
    if card().capability < 80:
        raise StartupError(f"{torch.cuda.get_device_name()} is older than the A100's generation")
    return device


def choose_dtype(options: Options, shape: ModelConfig, on_gpu: bool) -> torch.dtype:
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    elif not on_gpu:  # few CPUs multiply 16-bit floats quickly
        dtype = torch.float32
    else:
        dtype = torch.bfloat16 if shape.dtype == "bfloat16" else torch.float16
    if dtype == torch.float16 and shape.overflows_float16:
        return torch.bfloat16
    return dtype


def dtype_warning(options: Options, shape: ModelConfig) -> str | None:
    if options.dtype == "float16" and shape.overflows_float16:
        return "--dtype float16: using bfloat16, as DeepSeek's activations overflow in float16"
    return None


def cache_dtype(options: Options) -> torch.dtype | None:
    return FP8 if options.kv_cache_dtype == "fp8_e4m3" else None


def check_tileable(options: Options, shape: ModelConfig) -> None:
    least = 32 if cache_dtype(options) else 16
    widths = [width for layer in shape.distinct_layers for width in layer.attention.tiled_dims]
    if odd := [width for width in widths if width < least or width.bit_count() != 1]:
        raise StartupError(
            f"the GPU kernels need head widths that are powers of two from {least}, not {odd[0]}; "
            "--dtype float32 runs without them"
        )


def choose_limits(options: Options, shape: ModelConfig, gpu_memory: float) -> Limits:
    """For one scheduler. Attention groups share the MLPs, so they share these budgets too."""
    context, chunk = options.context_length or shape.context_length, options.chunked_prefill_size
    if chunk == -1:
        chunk = max(options.max_prefill_tokens, context) * options.parallel.attn_dp_size
    elif chunk is None:
        doublings = sum(gpu_memory >= size * GIB for size in (20, 60))
        chunk = min(2048 << doublings, options.max_prefill_tokens)
    running, chunk = (
        -(-n // options.parallel.attn_dp_size) for n in (options.max_running_requests, chunk)
    )
    drafts = options.speculative_num_steps if options.speculative_algorithm else 0
    return Limits(shape.vocab_size, context, running, chunk, drafts, shape.mtp_layer is not None)
