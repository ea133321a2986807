"""FlashInfer's decode attention, in place of ours. Importing this needs the optional package.

A CUDA graph fixes the number of queries, so each padded size has a planner of its own, and tokens
that are not decodes attend to one arbitrary slot. Their results are overwritten or unused.
"""

from typing import Any

import numpy as np
import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.attention.batch import DecodeKernel, Sequences
from finback.kernels.attention.tiling import Heads, Tiling

LATENT_ROPE = 64  # the only rotary width that its MLA kernel has


def _workspace_bytes(heads: Heads) -> int:
    """Its GQA kernel keeps a tile of 16 float32 results for each head of each of 2,048 queries."""
    return 2**28 + (0 if heads.expanded else 2048 * heads.query * 16 * heads.width * 4)


class FlashInfer:
    def __init__(self, tiling: Tiling, scale: float, like: Tensor, most_pages: int) -> None:
        """`most_pages` bounds the sum over a step's decodes of their contexts' pages."""
        self._tiling, self._scale, self._dtype = tiling, scale, like.dtype
        self._workspace = like.new_zeros(_workspace_bytes(tiling.heads), dtype=torch.uint8)
        self._pages = like.new_zeros(most_pages, dtype=torch.int32)
        self._planners: dict[int, Any] = {}
        self._planned = torch.cuda.Event()

    def plan(self, tokens: int, sequences: Sequences) -> DecodeKernel:
        """The kernel for a step that is padded to `tokens`."""
        if tokens not in self._planners:
            self._planners[tokens] = self._planner(tokens)
        planner, heads = self._planners[tokens], self._tiling.heads
        bounds, pages, lengths = map(_pinned, self._contexts(tokens, sequences))
        pages = pages.to(self._pages.device, non_blocking=True)  # or its copy would wait
        self._planned.synchronize()  # a planner sends its plan from one pinned buffer
        if heads.expanded:
            sizes = (heads.query, heads.width - LATENT_ROPE, LATENT_ROPE, PAGE)
            rest = (False, self._scale, self._dtype, self._dtype)
            planner.plan(_pinned(np.arange(tokens + 1)), bounds, pages, lengths, *sizes, *rest)
        else:
            tails, sizes = ((lengths - 1) % PAGE + 1).pin_memory(), (*heads[:3], PAGE)
            planner.plan(
                bounds, pages, tails, *sizes, q_data_type=self._dtype, sm_scale=self._scale
            )
        self._planned.record()

        def attend(
            q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None, out: Tensor
        ) -> None:
            if values is None:
                planner.run(q, q_rope, *keys[:, 0].tensor_split([q.shape[2]], -1), out=out)
            else:
                planner.run(q, (keys, values), out=out)

        return attend

    def _planner(self, tokens: int) -> Any:
        queries, bounds, lengths = (self._pages.new_zeros(tokens + more) for more in (1, 1, 0))
        tables = (bounds, self._pages, lengths)
        if self._tiling.heads.expanded:
            return BatchMLAPagedAttentionWrapper(self._workspace, True, queries, *tables)
        return BatchDecodeWithPagedKVCacheWrapper(self._workspace, "HND", True, True, *tables)

    def _contexts(self, tokens: int, sequences: Sequences) -> tuple[Array, Array, Array]:
        """Where each token's pages begin in the list, that list, and each token's length."""
        short = sequences.counts <= self._tiling.short_chunk
        counts, (bases, positions) = sequences.counts[short], np.zeros((2, tokens), int)
        bases[: counts.sum()] = starts_of(sequences.page_counts)[short].repeat(counts)
        positions[: counts.sum()] = ragged_range(sequences.starts[short], counts)
        sizes = positions // PAGE + 1
        pages = np.append(sequences.pages, 0)[ragged_range(bases, sizes)]
        return np.append(0, sizes.cumsum()), pages, positions + 1


def _pinned(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()
