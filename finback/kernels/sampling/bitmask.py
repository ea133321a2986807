"""Applying a grammar's masks: the logit of each token whose bit is clear becomes -inf."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

BLOCK = 4096


def apply_token_bitmask_reference(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    bits = (allowed[..., None] >> torch.arange(32, device=logits.device) & 1).flatten(1)
    logits[rows] = logits[rows].masked_fill(bits[:, : logits.shape[1]] == 0, -torch.inf)


@triton.jit
def _apply_token_bitmask(logits: tl.tensor, rows: tl.tensor, allowed: tl.tensor,
                         VOCAB: tl.constexpr,
            WORDS: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    pdl_launch_and_wait(HOPPER)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(allowed + tl.program_id(0) * WORDS + token // 32, token < VOCAB, -1)
    row = logits + tl.load(rows + tl.program_id(0)).to(tl.int64) * VOCAB
    tl.store(row + token, -float("inf"), (word >> token % 32 & 1) == 0)


def apply_token_bitmask_triton(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    grid = (len(rows), triton.cdiv(logits.shape[1], BLOCK))
    device.launch(
        _apply_token_bitmask, grid, logits, rows, allowed, logits.shape[1], allowed.shape[1], BLOCK
    )


apply_token_bitmask = device.dispatch(
    apply_token_bitmask_triton, apply_token_bitmask_reference, float32=True
)
