"""The end of attention to rows: a query's partial results are merged, rotated back and rounded.

There is little to read, so the time is the launch's.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.attention.compressed.rows import rotate_tail, round_as_window
from finback.kernels.attention.partials import Partials
from finback.kernels.attention.tiling import MAX_ROW_SPLITS
from finback.kernels.device import pdl_launch_and_wait, prefetch


@triton.jit
def finish(result: tl.tensor, angles: tl.tensor, ROPE: tl.constexpr, ROUNDS: tl.constexpr,
           HOPPER: tl.constexpr, pairs: tl.tensor = None) -> tl.tensor:  # fmt: skip
    """`result` is [heads, width] in float32. `rotate_tail` explains `pairs`."""
    result = rotate_tail(result, angles, ROPE, BACK=True, pairs=pairs)
    if ROUNDS:
        result = round_as_window(result, HOPPER)
    return result


@triton.jit(do_not_specialize=["splits"])
def _merge_and_rotate(partials: tl.tensor, partial_lse: tl.tensor, angles: tl.tensor,
                      positions: tl.tensor, out: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr,
                      WIDTH: tl.constexpr, ROPE: tl.constexpr, MAX_SPLITS: tl.constexpr,
                      ROUNDS: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: tokens, then heads. A thread takes its channels of all splits, so none is exchanged."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    angles += tl.load(positions + token) * ROPE
    d = tl.arange(0, WIDTH)[None, :]
    prefetch(angles, 4 * ROPE, HOPPER)
    pdl_launch_and_wait(HOPPER)
    lses = ()  # type: tuple
    results = ()  # type: tuple
    largest = -float("inf")
    for split in tl.static_range(MAX_SPLITS):
        place = (token * splits + split) * HEADS + head
        lses += (tl.load(partial_lse + place, split < splits, -float("inf")),)
        results += (tl.load(partials + place * WIDTH + d, split < splits, 0.0),)
        largest = tl.maximum(largest, lses[split])
    total = 0.0
    weighted = tl.zeros(d.shape, tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        weight = tl.exp2(lses[split] - largest)
        total += weight
        weighted += weight * results[split]
    result = finish(weighted * (1 / total), angles, ROPE, ROUNDS, HOPPER)
    tl.store(out + (token * HEADS + head) * WIDTH + d, result)


def merge_and_rotate(
    partials: Partials, angles: Tensor, positions: Tensor, out: Tensor, rounds: bool
) -> None:
    """Every query has the same number of partial results."""
    tokens, heads, width = out.shape
    device.launch(
        _merge_and_rotate, (tokens, heads), *partials, angles, positions, out,
        len(partials.lse) // tokens, HEADS=heads, WIDTH=width, ROPE=angles.shape[1],
        MAX_SPLITS=MAX_ROW_SPLITS, ROUNDS=rounds,
        maxnreg=96,  # without it, ptxas saves registers by serialising the loads
    )  # fmt: skip
