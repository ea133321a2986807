"""Applying a grammar's token bitmask: the logit of each token whose bit is clear becomes -inf.

`logits` is float32 [samples, vocab], and is changed in place. `bitmask` is int32
[masks, cdiv(vocab, 32)], with token t at bit t % 32 of word t // 32. `samples` says which row of
the logits each mask is for.

The kernel reads no logits, so it is bound by writing those that are forbidden.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

BLOCK = 4096


def apply_token_bitmask_reference(logits: Tensor, samples: Tensor, bitmask: Tensor) -> None:
    bits = (bitmask[..., None] >> torch.arange(32, device=logits.device)) & 1
    forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
    logits[samples] = logits[samples].masked_fill(forbidden, -torch.inf)


@triton.jit
def _apply_token_bitmask(
    logits: tl.tensor, samples: tl.tensor, bitmask: tl.tensor,
    VOCAB: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """A program applies one mask to one block of the vocabulary."""
    pdl_launch_and_wait(HOPPER)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # Tokens past the vocabulary read as allowed, so nothing is stored for them.
    word = tl.load(bitmask + tl.program_id(0) * WORDS + token // 32, token < VOCAB, -1)
    row = logits + tl.load(samples + tl.program_id(0)).to(tl.int64) * VOCAB
    tl.store(row + token, -float("inf"), ((word >> (token % 32)) & 1) == 0)


def apply_token_bitmask_triton(logits: Tensor, samples: Tensor, bitmask: Tensor) -> None:
    vocab = logits.shape[1]
    device.launch(
        _apply_token_bitmask, (len(samples), cdiv(vocab, BLOCK)), logits, samples, bitmask,
        VOCAB=vocab, WORDS=bitmask.shape[1], BLOCK=BLOCK,
    )  # fmt: skip


apply_token_bitmask = device.dispatch(
    apply_token_bitmask_triton, apply_token_bitmask_reference, float32=True
)
