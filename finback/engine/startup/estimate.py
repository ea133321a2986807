"""Whether a model fits in memory, worked out from its config before any weight is read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from finback.arrays import cdiv
from finback.config import ModelConfig, Options, ParallelConfig, Quantization, StartupError
from finback.config.collectives import GPUS_PER_NODE
from finback.config.mlp import MLPConfig, MoEConfig
from finback.config.parallel import suggested_parallel_configs
from finback.config.roofline import GIB, Costs
from finback.engine.startup.defaults import cache_dtype, choose_dtype, choose_limits
from finback.engine.startup.host_memory import PROCESS_BYTES, host_memory
from finback.engine.startup.memory import kept_for_steps
from finback.kernels.attention.tiling import MAX_INDEX_SCORES
from finback.models.footprint import rank_costs

CONTEXT_BYTES = 0.8 * GIB  # CUDA's own, as measured
NCCL_BYTES = 1.5 * GIB  # a guess
# Batch invariance keeps a buffer of partial results. MLA's is about this size, and GQA's smaller.
KEPT_PARTIALS_BYTES = 2 * GIB


class Fit(NamedTuple):
    costs: Costs
    reserve: float  # an estimate of what the server measures and keeps
    pool_tokens: int  # for each scheduler


def _activation_width(hidden_size: int, mlp: MLPConfig, tp_size: int) -> int:
    """Roughly how many values a layer holds for a token at its peak."""
    if isinstance(mlp, MoEConfig):
        return (4 + mlp.routing.top_k + mlp.routing.num_shared_experts) * hidden_size
    return max(4 * hidden_size, 3 * mlp.intermediate_size // tp_size)


def estimate_fit(options: Options, config: ModelConfig, memory: float) -> Fit:
    dtype = choose_dtype(options, config, on_gpu=True)
    parallel = options.parallel
    costs = rank_costs(config, parallel, dtype, cache_dtype(options, config, dtype))
    limits = choose_limits(options, config, memory)
    # Logits exist three times over when every request asks for logprobs.
    logits = 3 * limits.samples * config.vocab_size * torch.float32.itemsize
    mlps = [layer.mlp for layer in config.distinct_layers]
    width = max(_activation_width(config.hidden_size, mlp, parallel.tp_size) for mlp in mlps)
    if hyper := config.hyper_connections:  # the streams, before and after a block
        width += 2 * hyper.streams * config.hidden_size
    activations = limits.step_tokens * parallel.attn_dp_size * width * dtype.itemsize
    reserve = kept_for_steps(max(logits, activations) + activations // 4) + CONTEXT_BYTES
    if config.index_top_k:  # the indexer's scores, in a large step and again in the graphs
        reserve += 2 * MAX_INDEX_SCORES * torch.float32.itemsize
    if parallel.tp_size > 1:
        reserve += NCCL_BYTES
    if limits.invariant:
        reserve += KEPT_PARTIALS_BYTES
    reserve += limits.running * config.vocab_size * torch.int16.itemsize  # the penalties' table
    room = min(memory - reserve, memory * (options.mem_fraction_static or 1)) - costs.weight_bytes
    tokens = min(int(room / costs.kv_bytes), options.max_total_tokens or 2**31)
    return Fit(costs, reserve, max(tokens - tokens % config.page_tokens, 0))


def with_parallel(options: Options, parallel: ParallelConfig) -> Options:
    sized = replace(
        options, tp_size=parallel.tp_size, ep_size=parallel.ep_size, dp_size=parallel.attn_dp_size
    )
    return replace(sized, enable_dp_attention=parallel.attn_dp_size > 1)


def layouts_that_fit(options: Options, config: ModelConfig, memory: float) -> Iterator[str]:
    """The smallest for the weights as they are stored, and for a smaller format."""
    choices = {"": config}
    if not config.quantization:
        choices[" --quantization fp8"] = replace(config, quantization=Quantization("fp8_on_load"))
    elif config.quantization.format == "fp8_on_load":
        choices = {" --quantization fp8": config}
    elif config.quantization.format.startswith("fp8"):
        packed = Quantization("nvfp4", 16, ("self_attn",))
        choices[", with a 4-bit export (NVFP4 or AWQ)"] = replace(config, quantization=packed)
    for flag, stored in choices.items():
        for parallel in suggested_parallel_configs(stored):
            if estimate_fit(with_parallel(options, parallel), stored, memory).pool_tokens:
                nodes = cdiv(parallel.tp_size, GPUS_PER_NODE)
                yield parallel.flags() + (f" --nnodes {nodes}" if nodes > 1 else "") + flag
                break


def check_fit(options: Options, config: ModelConfig, memory: float) -> None:
    """Only the weights are judged. What the steps need is measured later."""
    dtype = choose_dtype(options, config, on_gpu=True)
    costs = rank_costs(config, options.parallel, dtype)
    needed = costs.weight_bytes
    if needed + CONTEXT_BYTES > memory:
        others = "; ".join(layouts_that_fit(options, config, memory)) or "none up to --tp 32"
        raise StartupError(
            f"with {options.parallel.flags()} each GPU needs {needed / GIB:.1f} GiB for weights, "
            f"and has {memory / GIB:.1f}. These fit: {others}"
        )
    if costs.host_weight_bytes > host_memory():
        raise StartupError(
            f"this model keeps {costs.host_weight_bytes / GIB:.1f} GiB of tables in host memory, "
            f"and the machine or its cgroup allows {host_memory() / GIB:.1f}"
        )


def check_cpu_fit(options: Options, config: ModelConfig) -> None:
    """Linux would grant the memory, and kill the ranks without a word once they filled it."""
    dtype = choose_dtype(options, config, on_gpu=False)
    costs = rank_costs(config, options.parallel, dtype)
    needed = len(options.processes) * (costs.weight_bytes + PROCESS_BYTES) + costs.host_weight_bytes
    memory = host_memory()
    if needed > memory:
        smaller = "--dtype bfloat16" if dtype == torch.float32 else "a smaller model"
        raise StartupError(
            f"on the CPU these flags need {needed / GIB:.1f} GiB, and the machine or its cgroup "
            f"allows {memory / GIB:.1f}: use GPUs, more memory or {smaller}"
        )
