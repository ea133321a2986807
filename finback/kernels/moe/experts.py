"""The experts of a MoE layer: sort by expert, then two grouped GEMMs, the first one gated.

    x             [tokens, width]
    ids, weights  [tokens, pairs a token], from `routing`
    banks         gate and up of [experts * 2 * intermediate, width],
                  then down of [experts * width, intermediate]

A pair is one token's use of one expert. Up to about 300 pairs an expert the time is that of
reading the chosen experts' weights once; beyond that it is compute-bound.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from finback.kernels import device
from finback.kernels.gemm.linear import (
    Projections,
    gated_linear_reference,
    gated_mlp,
    linear_reference,
)
from finback.kernels.moe.combine import combine, combine_reference
from finback.kernels.moe.gemv import pair_gemv, token_experts_triton
from finback.kernels.moe.grouped_gemm import grouped_gemm
from finback.kernels.moe.grouped_gemm_hopper import grouped_gemm_hopper
from finback.kernels.moe.sort import sort_pairs
from finback.kernels.moe.tiling import choose_experts, fuses_shared_mlp
from finback.kernels.quant.fp8 import Activations, plain
from finback.kernels.quant.weight import Weight
from finback.kernels.streams import on_two_streams


def _mlp_reference(x: Tensor, gate_up: Weight, down: Weight) -> Tensor:
    return linear_reference(gated_linear_reference(x, gate_up), down)


def experts_reference(
    x: Activations, banks: Projections, ids: Tensor, weights: Tensor, ep_size: int = 1
) -> Tensor:
    """Each pair's weighted output, [tokens, pairs a token, width].

    A token's experts must differ. Expert -1 leaves its output unset. About one pair in `ep_size`
    has an expert here.
    """
    x = plain(x)
    gate_up, down = banks
    width = gate_up.k
    rows = 2 * down.k
    out = x.new_zeros(*ids.shape, width)
    for expert in ids[ids >= 0].unique().tolist():
        token, place = torch.where(ids == expert)
        own_gate_up = gate_up.slice(expert * rows, rows)
        y = _mlp_reference(x[token], own_gate_up, down.slice(expert * width, width))
        out[token, place] = (y * weights[token, place, None]).to(x.dtype)
    return out


def experts_triton(
    x: Activations, banks: Projections, ids: Tensor, weights: Tensor, ep_size: int = 1
) -> Tensor:
    gate_up, down = banks
    pairs = ids.numel()
    num_experts = down.rows // gate_up.k
    choice = choose_experts(len(ids), pairs // ep_size, num_experts, banks)
    by_expert = sort_pairs(ids, num_experts) if choice.sorts else None

    def project(source: Activations, bank: Weight, width: int, factors: Tensor | None) -> Tensor:
        out = torch.empty(pairs, width, dtype=x.dtype, device=x.device)
        if choice.kernel == "gemv":
            pair_gemv(plain(source), bank, out, factors, ids, ep_size)
        elif choice.kernel == "grouped_hopper":
            assert by_expert
            grouped_gemm_hopper(plain(source), bank, out, factors, by_expert)
        else:
            grouped_gemm(source, bank, out, factors, ids, by_expert, ep_size, choice.overlaps)
        return out

    hidden = project(x, gate_up, down.k, None)
    return project(hidden, down, gate_up.k, weights).view(*ids.shape, -1)


def token_experts_reference(
    x: Tensor, routed: Projections, shared: Projections, ids: Tensor, weights: Tensor, ep_size: int
) -> Tensor:
    """One token's weighted experts, plus the shared MLP."""
    pairs = experts_reference(x, routed, ids, weights)
    return combine_reference(pairs, ids, _mlp_reference(x, *shared))


experts = device.dispatch(experts_triton, experts_reference)
token_experts = device.dispatch(token_experts_triton, token_experts_reference)


def experts_with_shared_mlp(
    x: Activations,
    routed: Projections,
    shared: Projections,
    route: Callable[[], tuple[Tensor, Tensor]],
    top_k: int,
    ep_size: int,
) -> Tensor:
    """The sum of each token's experts and of a shared MLP that is not among them, [tokens, width].

    `route` gives the ids and the weights. The shared MLP does not wait for it.
    """
    if fuses_shared_mlp(x.shape[0], top_k, ep_size, routed, shared):
        return token_experts(plain(x), routed, shared, *route(), ep_size)

    def run_routed() -> tuple[Tensor, Tensor]:
        ids, weights = route()
        return experts(x, routed, ids, weights, ep_size), ids

    routed_out, shared_out = on_two_streams(x.device, run_routed, partial(gated_mlp, x, shared))
    pairs, ids = routed_out
    return combine(pairs, ids, shared_out)
