"""A batch of DSpark's blocks. It is built on the device, as only that knows where each begins.

A block's tokens all see one window, which ends before the block, and they all see one another.
Their own rows are needed only within a layer, so they go to scratch memory and not to the cache.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.kernels.attention.batch import NO_SLOT, Batch, TokenPages


@dataclass(frozen=True, kw_only=True)
class BlockBatch(Batch):
    """Its slots are those of the scratch memory, which has one for each token."""

    window_ends: Tensor  # for each token, where its block begins
    block_slots: Tensor  # [tokens, block]: the slots of each token's block


def block_batch(
    tokens: Tensor, starts: Tensor, page_offsets: Tensor, pages: Tensor, window: int
) -> BlockBatch:
    """`tokens` is [sequences, block], and `starts` their first positions, with 0 for padding.

    `page_offsets` says where each sequence's table for the `window` begins in `pages`.
    """
    sequences, block = tokens.shape

    def by_token(values: Tensor) -> Tensor:
        return torch.stack([values] * block, dim=1).flatten(0, 1)

    slots = torch.arange(tokens.numel(), dtype=torch.int32, device=tokens.device)
    window_ends = by_token(starts)
    own_pages = TokenPages(by_token(page_offsets), slots.where(window_ends > 0, NO_SLOT))
    return BlockBatch(
        tokens=tokens.flatten(),
        positions=window_ends + slots % block,
        by_window={window: own_pages},
        pages=pages,
        plans={},
        compressed_plans={},
        window_ends=window_ends,
        block_slots=by_token(slots.view(sequences, block)),
    )
