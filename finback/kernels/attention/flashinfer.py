"""FlashInfer's decode attention, in place of ours. Importing this needs the optional package.

A CUDA graph fixes the number of queries, so each padded size has a wrapper of its own, and tokens
that are not decodes attend to one arbitrary slot. Their results are overwritten or unused.
"""

from typing import Any

import numpy as np
import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from finback.arrays import Array, ragged_range, running_totals, starts_of
from finback.config import PAGE
from finback.kernels.attention.plan import page_counts
from finback.kernels.attention.tiling import Heads, Sequences, Tiling

MLA_ROTARY_DIM = 64  # the only one that its MLA kernel has
WORKSPACE_BYTES = 2**28


def _workspace_bytes(heads: Heads, max_tokens: int) -> int:
    """Its GQA kernel also keeps a tile of 16 float32 results for each head of each query."""
    if heads.expanded:
        return WORKSPACE_BYTES
    return WORKSPACE_BYTES + max_tokens * heads.query * 16 * heads.width * 4


def _pinned(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


class FlashInfer:
    """A `DecodeLibrary` for one kind of attention."""

    def __init__(
        self, tiling: Tiling, scale: float, like: Tensor, max_tokens: int, sequence_pages: int
    ) -> None:
        self.max_tokens = max_tokens
        self._heads = tiling.heads
        self._short_chunk = tiling.short_chunk
        self._scale = scale
        self._dtype = like.dtype
        workspace_bytes = _workspace_bytes(tiling.heads, max_tokens)
        self._workspace = like.new_zeros(workspace_bytes, dtype=torch.uint8)
        self._pages = like.new_zeros(max_tokens * sequence_pages, dtype=torch.int32)
        self._wrappers: dict[int, Any] = {}
        self._planned = torch.cuda.Event()

    def plan(self, tokens: int, step: Sequences) -> None:
        if tokens not in self._wrappers:
            self._wrappers[tokens] = self._new_wrapper(tokens)
        wrapper = self._wrappers[tokens]
        heads = self._heads
        indptr, pages, lengths = map(_pinned, self._page_tables(tokens, step))
        pages = pages.to(self._pages.device, non_blocking=True)  # or its copy would wait
        self._planned.synchronize()  # a wrapper sends its plan from one pinned buffer
        if heads.expanded:
            query_indptr = _pinned(np.arange(tokens + 1))
            sizes = (heads.query, heads.width - MLA_ROTARY_DIM, MLA_ROTARY_DIM, PAGE)
            causal = False
            dtypes = (self._dtype, self._dtype)
            wrapper.plan(query_indptr, indptr, pages, lengths, *sizes, causal, self._scale, *dtypes)
        else:
            in_last_page = ((lengths - 1) % PAGE + 1).pin_memory()
            sizes = (heads.query, heads.kv, heads.width, PAGE)
            wrapper.plan(
                indptr, pages, in_last_page, *sizes, q_data_type=self._dtype, sm_scale=self._scale
            )
        self._planned.record()

    def attend(
        self, q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None, out: Tensor
    ) -> None:
        wrapper = self._wrappers[len(q)]
        if values is None:
            latents, k_rope = keys[:, 0].tensor_split([q.shape[2]], -1)
            wrapper.run(q, q_rope, latents, k_rope, out=out)
        else:
            wrapper.run(q, (keys, values), out=out)

    def _new_wrapper(self, tokens: int) -> Any:
        indptr = self._pages.new_zeros(tokens + 1)
        lengths = self._pages.new_zeros(tokens)
        tables = (indptr, self._pages, lengths)
        if self._heads.expanded:
            query_indptr = torch.zeros_like(indptr)
            return BatchMLAPagedAttentionWrapper(self._workspace, True, query_indptr, *tables)
        return BatchDecodeWithPagedKVCacheWrapper(self._workspace, "HND", True, True, *tables)

    def _page_tables(self, tokens: int, step: Sequences) -> tuple[Array, Array, Array]:
        """Where each token's pages begin in the list, that list, and each token's length."""
        is_short = step.counts <= self._short_chunk
        counts = step.counts[is_short]
        page_offsets = np.zeros(tokens, int)
        positions = np.zeros(tokens, int)
        page_offsets[: counts.sum()] = starts_of(page_counts(step))[is_short].repeat(counts)
        positions[: counts.sum()] = ragged_range(step.starts[is_short], counts)
        num_pages = positions // PAGE + 1
        pages = np.append(step.pages, 0)[ragged_range(page_offsets, num_pages)]
        return running_totals(num_pages), pages, positions + 1
