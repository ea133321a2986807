"""The experts of a MoE layer: sort by expert, then two grouped GEMMs, the first one gated.

    x             [tokens, width]
    ids, weights  [tokens, pairs a token], from `routing`
    banks         gate and up of [experts * 2 * intermediate, width],
                  then down of [experts * width, intermediate]
    biases        one for each of the banks' rows, if the experts have any

A pair is one token's use of one expert. Up to about 300 pairs an expert the time is that of
reading the chosen experts' weights once; beyond that it is compute-bound.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.activation import swiglu_reference
from finback.kernels.gemm.linear import Projections, gated_mlp, linear_reference
from finback.kernels.moe.combine import combine, combine_reference
from finback.kernels.moe.gemv import pair_gemv, token_experts_triton
from finback.kernels.moe.grouped_gemm import grouped_gemm
from finback.kernels.moe.grouped_gemm_hopper import grouped_gemm_hopper
from finback.kernels.moe.sort import sort_pairs
from finback.kernels.moe.tiling import Kernel, choose_experts, fuses_shared_mlp
from finback.kernels.quant.fp8 import Activations, plain
from finback.kernels.quant.weight import Weight
from finback.kernels.streams import on_two_streams

Biases = tuple[Tensor | None, Tensor | None]
NO_BIASES: Biases = (None, None)


def _project_reference(
    x: Tensor, bank: Weight, bias: Tensor | None, expert: int, rows: int
) -> Tensor:
    first = expert * rows
    own_bias = None if bias is None else bias[first : first + rows]
    return linear_reference(x, bank.slice(first, rows), own_bias)


def _expert_reference(
    x: Tensor, banks: Projections, expert: int = 0, biases: Biases = NO_BIASES,
    clamped: ClampedSwiGLU | None = None,
) -> Tensor:  # fmt: skip
    gate_up, down = banks
    gate_up_bias, down_bias = biases
    hidden = _project_reference(x, gate_up, gate_up_bias, expert, rows=2 * down.k)
    hidden = swiglu_reference(hidden, clamped)
    return _project_reference(hidden, down, down_bias, expert, rows=gate_up.k)


def experts_reference(
    x: Activations, banks: Projections, ids: Tensor, weights: Tensor, ep_size: int = 1,
    biases: Biases = NO_BIASES, clamped: ClampedSwiGLU | None = None,
) -> Tensor:  # fmt: skip
    """Each pair's weighted output, [tokens, pairs a token, width].

    A token's experts must differ. Expert -1 leaves its output unset. About one pair in `ep_size`
    has an expert here.
    """
    x = plain(x)
    out = x.new_zeros(*ids.shape, x.shape[1])
    for expert in ids[ids >= 0].unique().tolist():
        token, place = torch.where(ids == expert)
        y = _expert_reference(x[token], banks, expert, biases, clamped)
        out[token, place] = (y * weights[token, place, None]).to(x.dtype)
    return out


def experts_triton(
    x: Activations, banks: Projections, ids: Tensor, weights: Tensor, ep_size: int = 1,
    biases: Biases = NO_BIASES, clamped: ClampedSwiGLU | None = None,
) -> Tensor:  # fmt: skip
    gate_up, down = banks
    gate_up_bias, down_bias = biases
    pairs = ids.numel()
    num_experts = down.rows // gate_up.k
    has_biases = down_bias is not None
    choice = choose_experts(len(ids), pairs // ep_size, num_experts, banks, ep_size, has_biases)
    by_expert = sort_pairs(ids, num_experts) if choice.sorts else None

    def project(
        kernel: Kernel, source: Activations, bank: Weight, bias: Tensor | None,
        factors: Tensor | None,
    ) -> Tensor:  # fmt: skip
        width = down.k if factors is None else gate_up.k
        out = torch.empty(pairs, width, dtype=x.dtype, device=x.device)
        if kernel == "gemv":
            pair_gemv(plain(source), bank, out, factors, ids, ep_size, bias, clamped)
        elif kernel == "grouped_hopper":
            assert by_expert
            grouped_gemm_hopper(
                source, bank, out, factors, by_expert, choice.overlaps, bias, clamped
            )
        else:
            grouped_gemm(
                source, bank, out, factors, ids, by_expert, ep_size, choice.overlaps, bias, clamped
            )
        return out

    hidden = project(choice.gated, x, gate_up, gate_up_bias, None)
    return project(choice.down, hidden, down, down_bias, weights).view(*ids.shape, -1)


def token_experts_reference(
    x: Tensor, routed: Projections, shared: Projections, ids: Tensor, weights: Tensor, ep_size: int
) -> Tensor:
    """One token's weighted experts, plus the shared MLP."""
    pairs = experts_reference(x, routed, ids, weights)
    return combine_reference(pairs, ids, _expert_reference(x, shared))


experts = device.dispatch(experts_triton, experts_reference)
token_experts = device.dispatch(token_experts_triton, token_experts_reference)


def experts_with_shared_mlp(
    x: Activations,
    routed: Projections,
    shared: Projections,
    route: Callable[[], tuple[Tensor, Tensor]],
    top_k: int,
    ep_size: int,
    clamped: ClampedSwiGLU | None = None,
) -> Tensor:
    """The sum of each token's experts and of a shared MLP that is not among them, [tokens, width].

    `route` gives the ids and the weights. The shared MLP does not wait for it.
    """
    if not clamped and fuses_shared_mlp(x.shape[0], top_k, ep_size, routed, shared):
        return token_experts(plain(x), routed, shared, *route(), ep_size)

    def run_routed() -> tuple[Tensor, Tensor]:
        ids, weights = route()
        return experts(x, routed, ids, weights, ep_size, clamped=clamped), ids

    run_shared = partial(gated_mlp, x, shared, clamped)
    routed_out, shared_out = on_two_streams(x.device, run_routed, run_shared)
    pairs, ids = routed_out
    return combine(pairs, ids, shared_out)
