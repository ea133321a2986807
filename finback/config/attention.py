"""The kinds of attention. All answer the same questions, so no caller asks which it has."""

from collections.abc import Iterator
from dataclasses import dataclass

from finback.config.files import StartupError
from finback.config.partition import Partition
from finback.config.windows import PAGE, WIDE_PAGE, Window

# From here a step's ranks each index a share of its queries, which pays for gathering the choices.
MIN_SPLIT_INDEX_TOKENS = 64


def split_width(width: int) -> tuple[int, int]:
    """A tile's side is a power of two, so 192 is taken as 128 and 64. The second may be 0."""
    first = 1 << width.bit_length() - 1
    return first, width - first


@dataclass(frozen=True)
class GQAConfig:
    """Grouped-query attention, which includes multi-head and multi-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head of the queries and the keys, before rope
    window: int | None = None  # a sliding window: the most tokens a query sees, its own included
    has_sinks: bool = False  # a learnt logit for each head, which joins its softmax

    @property
    def sparse(self) -> None:
        return None

    @property
    def windows(self) -> tuple[Window, ...]:
        """Those whose page tables it uses."""
        return (self.window,)

    @property
    def page_tokens(self) -> int:
        """That a page of the full table must hold."""
        return PAGE

    @property
    def rope_head_dim(self) -> int:
        """The part of a head that rope is given."""
        return self.head_dim

    @property
    def tiled_dims(self) -> tuple[int, ...]:
        """The widths that a GPU kernel takes as one side of a tile."""
        return (self.head_dim,)

    @property
    def pair_flops(self) -> int:
        """For one query and one key of a prompt, over all heads: the score, then the value."""
        return 2 * self.num_heads * 2 * self.head_dim

    @property
    def decode_pair_flops(self) -> int:
        return self.pair_flops

    @property
    def context_flops(self) -> int:
        """For each cached token that a chunk attends to, however many queries it has."""
        return 0

    def partitions(self, tp_size: int) -> Iterator[Partition]:
        yield Partition("attention heads", self.num_heads, tp_size)
        if tp_size % self.num_kv_heads:  # otherwise each rank holds a copy of one KV head
            yield Partition("KV heads", self.num_kv_heads, tp_size)
        yield Partition("attention channels", self.num_heads * self.head_dim, tp_size, "o_proj")


@dataclass(frozen=True)
class SparseConfig:
    """DeepSeek sparse attention: an indexer chooses the cached tokens that each query sees."""

    top_k: int  # how many
    index_heads: int
    index_head_dim: int
    rope_interleave: bool  # whether the indexer's rope pairs neighbours, and not halves
    has_indexer: bool = True  # otherwise the layer takes the choice of the last one that has
    ratio: int = 1  # tokens for each index key, and so for each choice

    @property
    def index_pair_flops(self) -> int:
        """To score one key for one query."""
        return 2 * self.index_heads * self.index_head_dim


@dataclass(frozen=True)
class MLAConfig:
    """Multi-head latent attention. Every rank caches the whole latent, which all heads share."""

    num_heads: int
    q_lora_rank: int | None  # None: the queries come from one projection
    kv_lora_rank: int
    qk_nope_head_dim: int
    rope_head_dim: int  # qk_rope_head_dim in config.json
    v_head_dim: int
    sparse: SparseConfig | None = None

    @property
    def window(self) -> None:
        return None

    @property
    def windows(self) -> tuple[Window, ...]:
        return (None,)

    @property
    def page_tokens(self) -> int:
        return PAGE

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.rope_head_dim

    @property
    def tiled_dims(self) -> tuple[int, ...]:
        nope = self.qk_nope_head_dim
        nope_dims = split_width(nope) if nope.bit_count() == 2 else (nope,)
        index_dims = (self.sparse.index_head_dim,) if self.sparse else ()
        return (self.rope_head_dim, self.kv_lora_rank, *nope_dims, self.v_head_dim, *index_dims)

    @property
    def pair_flops(self) -> int:
        """Prompts attend to expanded keys and values, not to the latent."""
        return 2 * self.num_heads * (self.qk_head_dim + self.v_head_dim)

    @property
    def decode_pair_flops(self) -> int:
        """Decodes attend to the latent itself, and so does sparse attention."""
        return 2 * self.num_heads * (2 * self.kv_lora_rank + self.rope_head_dim)

    @property
    def context_flops(self) -> int:
        return 2 * self.num_heads * (self.qk_nope_head_dim + self.v_head_dim) * self.kv_lora_rank

    def partitions(self, tp_size: int) -> Iterator[Partition]:
        yield Partition("attention heads", self.num_heads, tp_size)
        yield Partition("attention channels", self.num_heads * self.v_head_dim, tp_size, "o_proj")


@dataclass(frozen=True)
class CompressedConfig:
    """DeepSeek-V4's attention: to a sliding window, and to one row for every `ratio` tokens."""

    num_heads: int
    head_dim: int  # of a cached row, which is every head's key and value
    rope_head_dim: int  # its last values
    q_rank: int
    o_groups: int  # of heads, each with an output projection of its own
    o_rank: int  # of each of those
    window: int
    ratio: int  # 0: there is only the window
    overlaps: bool  # whether a row also pools the `ratio` tokens before its own
    sparse: SparseConfig | None  # without it a query sees all compressed rows

    def __post_init__(self) -> None:
        if self.num_heads % self.o_groups:
            raise StartupError(f"config.json's o_groups does not divide {self.num_heads} heads")
        if self.window < 2:  # a compressor's state lies with the previous token's row
            raise StartupError("config.json needs a sliding_window of at least 2")
        if min(self.tiled_dims) < self.rope_head_dim:
            raise StartupError(
                f"config.json's head_dim and index_head_dim need room for the "
                f"{self.rope_head_dim} values that rope rotates"
            )

    @property
    def windows(self) -> tuple[Window, ...]:
        return (None, self.window) if self.ratio else (self.window,)

    @property
    def page_tokens(self) -> int:
        return WIDE_PAGE if self.ratio else PAGE

    @property
    def tiled_dims(self) -> tuple[int, ...]:
        return (self.head_dim, self.sparse.index_head_dim) if self.sparse else (self.head_dim,)

    @property
    def pair_flops(self) -> int:
        """For one query and one row."""
        return 2 * self.num_heads * 2 * self.head_dim

    @property
    def decode_pair_flops(self) -> int:
        return self.pair_flops

    @property
    def context_flops(self) -> int:
        return 0

    def partitions(self, tp_size: int) -> Iterator[Partition]:
        yield Partition("groups of attention heads", self.o_groups, tp_size)
        yield Partition("attention channels", self.o_groups * self.o_rank, tp_size, "wo_b")


@dataclass(frozen=True)
class Candidates:
    """The blocks of rows that one indexer leaves for the later ones to choose from."""

    num_blocks: int
    block: int  # rows


@dataclass(frozen=True)
class SharedRowsConfig(CompressedConfig):
    """DeepSeek-V4.1's, in which most layers use an earlier one's compressed rows and choice."""

    makes_rows: bool = False
    candidates: Candidates | None = None  # it chooses them if it makes rows, or else keeps to them


AttentionConfig = GQAConfig | MLAConfig | CompressedConfig
