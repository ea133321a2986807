"""The sum of a token's experts, for when the next norm cannot take it as it reads them.

It takes [tokens, pairs a token, width] and gives [tokens, width]. It is bound by memory, or with
few tokens by its launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

BLOCK = 1024


def combine_reference(pairs: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
    """`shared`, plus those of a token's `pairs` whose expert is not -1."""
    total = pairs.float().where(ids[..., None] >= 0, 0).sum(1)
    return (total if shared is None else total + shared).to(pairs.dtype)


@triton.jit
def _combine(pairs: tl.tensor, ids: tl.tensor, shared: tl.tensor, out: tl.tensor,
             PAIRS_PER_TOKEN: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
             HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    first_pair = token * PAIRS_PER_TOKEN
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    experts = ()  # type: tuple
    for place in tl.static_range(PAIRS_PER_TOKEN):  # the gated projection has waited for these
        experts += (tl.load(ids + first_pair + place, cache_modifier=".cg"),)
    pdl_launch_and_wait(HOPPER)
    total = tl.zeros((BLOCK,), tl.float32)
    if shared is not None:
        total += tl.load(shared + token * N + n, n < N, 0.0)
    for place in tl.static_range(PAIRS_PER_TOKEN):
        total += tl.load(pairs + (first_pair + place) * N + n, (n < N) & (experts[place] >= 0), 0.0)
    tl.store(out + token * N + n, total, n < N)


def combine_triton(pairs: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
    tokens, pairs_per_token, width = pairs.shape
    out = pairs.new_empty(tokens, width)
    device.launch(
        _combine, (tokens, cdiv(width, BLOCK)), pairs, ids, shared, out,
        PAIRS_PER_TOKEN=pairs_per_token, N=width, BLOCK=BLOCK,
        maxnreg=64,  # without it, ptxas saves registers by serialising the loads
    )  # fmt: skip
    return out


combine = device.dispatch(combine_triton, combine_reference)
