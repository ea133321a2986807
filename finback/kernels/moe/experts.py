"""The experts of a MoE layer: sort by expert, then two grouped products, the first one gated.

A pair is one token's use of one expert. Up to about 300 pairs an expert the time is that of
reading the chosen experts' weights once; beyond that it is arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.gemv import suits_vector
from finback.kernels.gemm.linear import gated_linear_reference, linear_reference
from finback.kernels.moe.combine import combine_reference
from finback.kernels.moe.gemv import Projections, pair_products, token_experts_triton
from finback.kernels.moe.grouped_gemm import Pairs, grouped_product
from finback.kernels.moe.grouped_gemm_hopper import are_busy, busy_product
from finback.kernels.quant.fp8 import Activations, act_quant_group, plain
from finback.kernels.quant.weight import Weight

# So few tokens rarely meet at a routed expert, so each pair is a tile and nothing is sorted.
UNSORTED_TOKENS = 2


def experts_reference(
    x: Activations, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor, spread: int = 1
) -> Tensor:
    """Each pair's weighted output, [tokens, experts a token, width].

    A token's experts must differ. Expert -1 leaves its output unset. About one pair in `spread`
    has an expert here.
    """
    x, width, rows = plain(x), gate_up.depth, 2 * down.depth
    out = x.new_zeros(*ids.shape, width)
    for expert in ids[ids >= 0].unique().tolist():
        token, place = torch.where(ids == expert)
        hidden = gated_linear_reference(x[token], gate_up.slice(expert * rows, rows))
        y = linear_reference(hidden, down.slice(expert * width, width))
        out[token, place] = (y * weights[token, place, None]).to(x.dtype)
    return out


def token_experts_reference(
    x: Tensor, routed: Projections, shared: Projections, ids: Tensor, weights: Tensor, spread: int
) -> Tensor:
    """One token's weighted experts, plus the shared MLP."""
    common = linear_reference(gated_linear_reference(x, shared[0]), shared[1])
    return combine_reference(experts_reference(x, *routed, ids, weights), ids, common)


@triton.jit(do_not_specialize=["tokens"])
def _sort(ids: tl.tensor, lists: tl.tensor, counts: tl.tensor, written: tl.tensor,
          tokens: tl.tensor, PER_TOKEN: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr,
          HOPPER: tl.constexpr) -> None:  # fmt: skip
    """One program for each expert lists and counts its pairs."""
    pdl_launch_and_wait(HOPPER)
    expert, place, count = tl.program_id(0), tl.arange(0, PLACES)[None, :], 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)[:, None]
        pairs = token * PER_TOKEN + place
        chosen = tl.load(ids + pairs, (token < tokens) & (place < PER_TOKEN), -1)
        pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(found) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)
    tl.store(written + expert, 0)


def _sorted(ids: Tensor, experts: int) -> Pairs:
    tokens, per_token = ids.shape
    found = Pairs(ids.new_empty(experts, tokens), ids.new_empty(experts), ids.new_empty(experts))
    block, warps = (128, 4) if tokens <= 256 else (1024, 16)
    sizes = (tokens, per_token, triton.next_power_of_2(per_token), block)
    device.launch(_sort, (experts,), ids, *found, *sizes, num_warps=warps)
    return found


def _too_few_tiles(pairs: int, gate_up: Weight, down: Weight) -> bool:
    """Whether tiles of 64 rows would leave SMs idle, so that `vector` is faster."""
    few = pairs * 2 * down.depth // 64 < 2 * device.card().sms
    return few and suits_vector(gate_up) and suits_vector(down)


def _may_overlap(down: Weight) -> bool:
    """A kernel that rounds between the two products waits for the whole of the first."""
    return not act_quant_group(down)


def suits_token_experts(
    per_token: int, spread: int, routed: Projections, shared: Projections
) -> bool:
    """Its second product takes the experts in turn, so most of them must be elsewhere."""
    alike = all(a.kind == b.kind and suits_vector(b) for a, b in zip(routed, shared, strict=True))
    return spread > 1 and alike and _too_few_tiles(per_token // spread, *routed)


def experts_triton(
    x: Activations, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor, spread: int = 1
) -> Tensor:
    tokens, pairs, count = len(ids), ids.numel(), down.rows // gate_up.depth
    hidden, out = (plain(x).new_empty(pairs, bank.depth) for bank in (down, gate_up))
    chosen = Pairs(ids) if tokens <= UNSORTED_TOKENS else _sorted(ids, count)
    if not _may_overlap(down):
        chosen = chosen._replace(written=None)
    untiled = chosen.counts is None and _too_few_tiles(pairs // spread, gate_up, down)
    busy = are_busy(pairs // spread, count, gate_up, down)
    for source, bank, target, gains in ((x, gate_up, hidden, None), (hidden, down, out, weights)):
        if untiled:
            pair_products(plain(source), bank, target, gains, ids, spread)
        elif chosen.counts is not None and busy:
            busy_product(plain(source), bank, target, gains, chosen.lists, chosen.counts)
        else:
            grouped_product(source, bank, target, gains, chosen, tokens, count, spread)
    return out.view(*ids.shape, -1)


experts = device.dispatch(experts_triton, experts_reference)
token_experts = device.dispatch(token_experts_triton, token_experts_reference)
