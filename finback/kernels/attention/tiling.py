"""The rules that choose attention's kernels and tiles, from a rank's heads and the card."""

import sys
from typing import NamedTuple, Protocol

import numpy as np
import triton
from torch import Tensor

from finback.arrays import Array, cdiv
from finback.config import PAGE
from finback.config.attention import MIN_SPLIT_INDEX_TOKENS
from finback.config.windows import Window
from finback.kernels import device
from finback.kernels.attention.partials import KeptPartials
from finback.kernels.gemm.tiling import Tile

PREFILL_TILE = 128  # queries of one program
MIN_ROWS = 16  # of a tile of queries: the fewest that a tensor core takes
WIDE_ROWS = 64  # from here MLA is compute-bound, and Hopper has a kernel of its own
HOPPER_LATENT_WIDTH = 576  # the one width that this kernel is laid out for
# What a program of `mla_expand_hopper` holds in shared memory: rows of kv_b, and their length.
HOPPER_EXPAND_ROWS = 128
HOPPER_EXPAND_RANK = 512
HOPPER_ROW_WIDTH = 512  # the one that `compressed.attend_hopper` is laid out for
MAX_ROW_SPLITS = 16
MAX_DECODE_STEP = 1024  # a larger step is mostly prompts or drafts
MAX_EXPANDED_ELEMENTS = 2**28  # of MLA's keys and values that exist at one time
# Of tokens times heads. Several programs merge each head's parts, which pays only while SMs idle.
MAX_FUSED_MERGE_HEADS = 32
# Of a step whose `mla_inputs` absorbs W_UK too. In a larger one, that tile would cost occupancy.
MAX_FUSED_INPUT_TOKENS = 16
MAX_INDEX_SCORES = 2**27  # that exist at one time, in float32, rounded up to a whole row
PIECE_BLOCKS = 4  # between fixed cuts. Fewer would slow a large batch, and more a lone query


class Sequences(Protocol):
    """What planning reads of a `ForwardStep`."""

    starts: Array
    counts: Array
    pages: Array
    tokens: Array
    num_decoding: int


class DecodeLibrary(Protocol):
    """Another library's decode attention."""

    max_tokens: int  # larger steps are nearly all prompt, and use our kernel for their few decodes

    def plan(self, tokens: int, step: Sequences) -> None:
        """Prepare for a step that is padded to `tokens`."""

    def attend(
        self, q: Tensor, q_rope: Tensor | None, keys: Tensor, values: Tensor | None, out: Tensor
    ) -> None: ...


class Sparsity(NamedTuple):
    """What a step's plan must know of an indexer, and of the ranks that share its work."""

    top_k: int
    index_heads: int
    max_length: int  # of a context
    rank: int = 0
    ranks: int = 1
    ratio: int = 1  # tokens for each key

    def share(self, tokens: int) -> range:
        """The tokens of a step that this rank chooses for. Taking turns evens out the work."""
        if tokens < max(MIN_SPLIT_INDEX_TOKENS, self.ranks):
            return range(tokens)
        return range(self.rank, tokens, self.ranks)

    @property
    def score_columns(self) -> int:
        """A graph cannot know its contexts, so each query has room for the longest."""
        return cdiv(self.max_length, self.ratio * PAGE) * PAGE

    @property
    def round_queries(self) -> int:
        """How many are scored at one time."""
        return cdiv(MAX_INDEX_SCORES, self.score_columns)


class Heads(NamedTuple):
    """One rank's share of a kind of attention. Layers with equal `Heads` share a step's plan."""

    query: int
    kv: int
    width: int  # of a cached key
    expanded: int = 0  # MLA: the width of a head's key and value together, once they are rebuilt
    window: int | None = None  # the most tokens that a query sees, its own included
    has_sinks: bool = False
    sparsity: Sparsity | None = None
    # Only for compressed attention: the tokens for each compressed row, or 0 if it has none.
    compress_ratio: int | None = None

    @property
    def windows(self) -> tuple[Window, ...]:
        """Those whose page tables it reads. Its plan is written for the first."""
        return (None, self.window) if self.compress_ratio else (self.window,)

    @property
    def is_plain(self) -> bool:
        """Whether it is causal attention and no more, as `prefill_hopper` and FlashInfer are."""
        return not (self.window or self.has_sinks)


class DecodeBounds(NamedTuple):
    """The most that the decode kernel is given, with batch invariance."""

    query_pages: int
    step_pages: int  # summed over the queries
    tokens: int  # of a padded step


class FixedCuts:
    """For batch invariance, every context is cut at the multiples of `piece` tokens."""

    def __init__(self, piece: int, bounds: DecodeBounds) -> None:
        self.piece = piece
        self._bounds = bounds
        self.partials = KeptPartials(self.max_pieces(bounds.tokens))

    def max_pieces(self, tokens: int) -> int:
        query_pieces = cdiv(self._bounds.query_pages * PAGE, self.piece)
        step_pieces = cdiv(self._bounds.step_pages * PAGE, self.piece)
        # A query's last piece is partial, and the MTP layer's passes may begin another.
        return min(tokens * query_pieces, step_pieces + 2 * tokens)


class DecodeTiling(NamedTuple):
    programs: int  # that share the work; each is run once for each block of heads
    heads: int  # query heads in a block: they have one KV head
    rows: int  # of a tile: that block for each of several queries
    block: int  # cached tokens in one iteration
    warps: int
    stages: int
    hopper_mla: bool = False  # whether the kernel is the one in `mla_decode_hopper`
    cuts: FixedCuts | None = None  # without them, contexts are cut where the programs' shares end

    @property
    def queries(self) -> int:
        return self.rows // self.heads

    def max_items(self, tokens: int) -> int:
        return self.cuts.max_pieces(tokens) if self.cuts else 2 * tokens + self.programs

    def max_partials(self, tokens: int) -> int:
        """A cut between programs adds one or two to a query, and a shared prefix adds two."""
        assert not self.cuts
        from_cuts = 2 * self.programs * self.queries
        from_prefixes = 2 * tokens if self.queries > 1 else 0
        return from_cuts + from_prefixes


class Tiling(NamedTuple):
    """All that is decided at start-up for one kind of attention."""

    heads: Heads
    decode: DecodeTiling
    short_chunk: int  # up to here a chunk's tokens attend as decodes, unless `is_invariant`
    sms: int
    max_rollback: int  # the device may move a decode this far back, after rejected drafts
    library: DecodeLibrary | None = None

    @property
    def decode_reach(self) -> int | None:
        """How many tokens a window may see, counting back from where the host planned its query."""
        return self.heads.window and self.heads.window + self.max_rollback

    @property
    def is_invariant(self) -> bool:
        return self.decode.cuts is not None

    def num_decoding(self, step: Sequences) -> int:
        """How many of the step's first sequences the decode kernel takes."""
        if self.is_invariant:
            return step.num_decoding
        return int(np.count_nonzero(step.counts <= self.short_chunk))

    def library_for(self, tokens: int) -> DecodeLibrary | None:
        """What takes our decode kernel's place in a step of this size."""
        return self.library if self.library and tokens <= self.library.max_tokens else None

    def fuses_merge(self, tokens: int) -> bool:
        """Whether MLA's partial results are merged by the kernel that projects them."""
        is_small = tokens * self.heads.query <= MAX_FUSED_MERGE_HEADS
        return is_small and not self.library_for(tokens) and not self.is_invariant

    def prefill_heads(self, pages: int) -> int:
        """How many heads one launch of the prefill kernel takes."""
        elements_per_head = max(pages * PAGE * self.heads.expanded, 1)
        return min(max(MAX_EXPANDED_ELEMENTS // elements_per_head, 1), self.heads.query)


class IndexTile(NamedTuple):
    programs: int
    queries: int  # of one sequence, that are scored from one read of its keys
    heads: int  # columns for each query
    warps: int
    stages: int


class TopKTile(NamedTuple):
    lanes: int
    warps: int


class CompressedTile(NamedTuple):
    heads: int  # of all its queries together
    block: int  # rows in one iteration
    stages: int
    warps: int = 4
    splits: int = 1  # programs that share a query's rows
    queries: int = 1  # neighbours in a chunk that share one read of their rows
    hopper: bool = False  # whether the kernel is the one in `compressed.attend_hopper`


class PrefillTile(NamedTuple):
    values: int  # of a value's columns that one program takes; each computes the scores anew
    stages: int


class MergeTile(NamedTuple):
    partials: int  # that are added side by side, which sets the order of the sum
    columns: int
    unroll: int = 1  # such groups that are loaded at one time
    warps: int = 4
    thread_columns: int = 8  # one thread's load, which never spans two heads


def _heads_and_programs(heads: Heads, max_heads: int, programs_per_sm: int) -> tuple[int, int]:
    """The largest block that divides a KV head's query heads, and the programs for each block."""
    group = heads.query // heads.kv
    block = max(size for size in range(1, max_heads + 1) if group % size == 0)
    num_blocks = heads.query // block
    return block, max(programs_per_sm * device.card().sms // num_blocks, 1)


def _choose_decode(heads: Heads, queries: int, item_bytes: int) -> DecodeTiling:
    card = device.card()
    group = heads.query // heads.kv
    # The general kernel reads a context once for each 16 heads, and is slow with more rows.
    many_heads = group > 2 * MIN_ROWS
    many_draft_rows = queries > 1 and group * queries > MIN_ROWS
    if card.hopper and heads.width == HOPPER_LATENT_WIDTH and (many_heads or many_draft_rows):
        block_heads, programs = _heads_and_programs(heads, WIDE_ROWS, programs_per_sm=1)
        return DecodeTiling(
            programs, block_heads, WIDE_ROWS, block=PAGE, warps=4, stages=2, hopper_mla=True
        )
    is_mla = heads.expanded > 0
    rows = triton.next_power_of_2(min(group, MIN_ROWS) * queries)
    rows = min(max(rows, MIN_ROWS), 32 if is_mla else 64)
    block = 32 if is_mla and item_bytes == 2 else PAGE
    # Two programs on each SM hide each other's stalls. Each keeps up to three blocks in flight.
    block_heads, programs = _heads_and_programs(heads, MIN_ROWS, programs_per_sm=2)
    query_bytes = 2 * rows * heads.width
    free_bytes = card.shared_bytes // 2 - query_bytes - 3072
    cached_tensors = 1 if is_mla else 2  # a latent is both key and value
    block_bytes = item_bytes * block * heads.width * cached_tensors
    in_flight = min(max(free_bytes // block_bytes, 1), 3)
    if heads.sparsity and item_bytes == 1:  # with more, Triton 3.8 fits only one program on an SM
        in_flight = 1
    return DecodeTiling(programs, block_heads, rows, block, warps=4, stages=1 + in_flight)


def _choose_short_chunk(heads: Heads) -> int:
    """For MLA, where a long context costs about the same absorbed as expanded."""
    if heads.compress_ratio is not None:
        return sys.maxsize  # it has no prefill kernel
    if not heads.expanded:
        return 16
    # Few heads are bound by reading the context once for each query, so their turn comes sooner.
    return 96 if heads.query >= WIDE_ROWS else 32


def _choose_piece(heads: Heads, decode: DecodeTiling) -> int:
    """Tokens between fixed cuts: enough that a piece reads 8 times the values that it writes."""
    values_per_token = heads.kv * heads.width * (1 if heads.expanded else 2)
    piece = 8 * heads.query * heads.width // values_per_token
    return max(triton.next_power_of_2(piece), PIECE_BLOCKS * decode.block)


def choose_tiling(
    heads: Heads, queries: int = 1, item_bytes: int = 2, bounds: DecodeBounds | None = None
) -> Tiling:
    """A decoding sequence brings up to `queries` tokens. A cached value takes `item_bytes`."""
    if device.batch_invariant:
        assert bounds
        # A tile that grew with the drafts would add in another order than a server without them.
        decode = _choose_decode(heads, 1, item_bytes)
        decode = decode._replace(cuts=FixedCuts(_choose_piece(heads, decode), bounds))
        return Tiling(heads, decode, short_chunk=1, sms=device.card().sms, max_rollback=queries - 1)
    # Each sparse query sees tokens of its own, so a sequence's queries cannot share a tile.
    decode = _choose_decode(heads, 1 if heads.sparsity else queries, item_bytes)
    return Tiling(heads, decode, _choose_short_chunk(heads), device.card().sms, queries - 1)


def with_backend(
    tiling: Tiling, backend: str, scale: float, like: Tensor, max_tokens: int, sequence_pages: int
) -> Tiling:
    """Apply `--attention-backend` to steps of up to `max_tokens`. `like` is as the queries are."""
    if backend == "triton" or not tiling.heads.is_plain or tiling.heads.sparsity:
        return tiling
    from finback.kernels.attention.flashinfer import FlashInfer

    return tiling._replace(library=FlashInfer(tiling, scale, like, max_tokens, sequence_pages))


def choose_index_tile(index_heads: int) -> IndexTile:
    """Two programs on each SM, so that one sums over heads while the other multiplies."""
    card = device.card()
    heads = max(triton.next_power_of_2(index_heads), MIN_ROWS)
    # Before Hopper the queries pass through registers, and leave room for fewer results.
    columns = 256 if card.hopper else 128
    # With more than four, the sums would crowd the second program out of shared memory.
    queries = min(max(columns // heads, 1), 4)
    return IndexTile(2 * card.sms, queries, heads, warps=4, stages=3)


def choose_top_k_tile(top_k: int) -> TopKTile:
    lanes = 2 * triton.next_power_of_2(top_k)
    return TopKTile(lanes, warps=min(max(lanes // 256, 1), 32))


def choose_compressed_tile(
    heads: Heads, tokens: int, is_rounded: bool, is_sparse: bool
) -> CompressedTile:
    """A graph cannot know its contexts, so the step's size alone decides how queries are split.

    Sparse queries each have rows of their own, so they cannot share a tile.
    All but the widest tile fit twice on an SM.
    """
    assert heads.window
    card = device.card()
    if card.hopper and is_rounded and heads.width == HOPPER_ROW_WIDTH:
        tile = CompressedTile(8 if heads.query <= 8 else 16, block=64, stages=1, hopper=True)
    else:
        tile = CompressedTile(MIN_ROWS, block=32 if card.hopper else 16, stages=3)
    splits = 2 * card.sms // (tokens * cdiv(heads.query, tile.heads))
    if splits:
        max_splits = MAX_ROW_SPLITS if heads.compress_ratio else cdiv(heads.window, tile.block)
        return tile._replace(splits=min(splits, max_splits))
    # The card is full, so a read of the rows should serve as many heads as registers allow.
    has_neighbors = not is_sparse and tokens > MAX_DECODE_STEP
    if tile.hopper and (has_neighbors or heads.query >= WIDE_ROWS):
        tile = tile._replace(heads=WIDE_ROWS, warps=8)
    elif not is_sparse:
        tile = tile._replace(heads=MIN_ROWS)
    return tile._replace(queries=1 if is_sparse else max(tile.heads // heads.query, 1))


def choose_merge_tile(tokens: int) -> MergeTile:
    """Few queries each have many partial results, and many queries have few."""
    if device.batch_invariant:  # adding one partial at a time gives every tile the same order
        if tokens <= 8:
            return MergeTile(partials=1, columns=64, unroll=32, warps=1, thread_columns=2)
        return MergeTile(partials=1, columns=1024, unroll=4)
    if tokens <= 4:
        return MergeTile(partials=64, columns=64)
    return MergeTile(partials=8 if tokens <= 128 else 4, columns=1024)


def choose_expand_tile() -> Tile:
    return Tile(m=128, n=256 if device.card().hopper else 128, k=64, warps=8, stages=3)


def expand_grid(heads: int, column_blocks: int) -> tuple[int, int, int]:
    """Blocks of columns, heads, then as many programs as fill the SMs once."""
    return column_blocks, heads, max(device.card().sms // (column_blocks * heads), 1)


def fits_expand_hopper(width: int, rank: int, item_bytes: int) -> bool:
    laid_out_for = width % HOPPER_EXPAND_ROWS == 0 and rank == HOPPER_EXPAND_RANK
    return device.card().hopper and laid_out_for and item_bytes == 2


def fits_prefill_hopper(
    heads: Heads, width: int, v_width: int, rotary_dim: int, item_bytes: int
) -> bool:
    """Whether prefill takes the kernel in `prefill_hopper`. `rotary_dim` is 0 but for MLA."""
    laid_out_for = width in (64, 128) and v_width in (64, 128) and rotary_dim in (0, 64)
    return device.card().hopper and laid_out_for and item_bytes == 2 and heads.is_plain


def choose_prefill_tile(width: int, v_width: int) -> PrefillTile:
    """`width` is that of a query."""
    card = device.card()
    # Before Hopper, operands pass through registers, and leave no room there for a wider result.
    values = v_width if card.hopper else min(v_width, 128)
    query_bytes = 2 * PREFILL_TILE * width
    buffers = (card.shared_bytes - query_bytes) // (2 * PAGE * (width + values))
    stages = buffers if card.hopper else buffers + 1  # and so the last stage needs no buffer
    return PrefillTile(values, min(stages, 3 if card.shared_bytes > 128 * 1024 else 2))
