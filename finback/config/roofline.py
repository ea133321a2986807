"""What one rank's step must read and multiply, and so the least time that a GPU needs for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from finback.config.attention import MIN_SPLIT_INDEX_TOKENS

GIB = 2**30


class Gpu(NamedTuple):
    memory: float
    bytes_per_second: float
    flops: float  # in 16 bits
    fp8_flops: float


# The H100's figures are measured. The others' are their data sheets', scaled as the H100's are.
GPUS = {
    "h100": Gpu(79.2 * GIB, 3.1e12, 720e12, 1300e12),
    "h800": Gpu(79.2 * GIB, 3.1e12, 720e12, 1300e12),
    "h200": Gpu(139.8 * GIB, 4.4e12, 720e12, 1300e12),
    "a100": Gpu(79.2 * GIB, 1.9e12, 230e12, 230e12),
    "a800": Gpu(79.2 * GIB, 1.9e12, 230e12, 230e12),
}


def known_gpu(name: str) -> Gpu | None:
    return next((gpu for model, gpu in GPUS.items() if model in name.lower()), None)


@dataclass(frozen=True)
class Costs:
    """The roofline of one rank: bytes and FLOPs, summed over its layers."""

    weight_bytes: float = 0
    host_weight_bytes: float = 0  # tables that a node holds once, for all of its ranks
    always_bytes: float = 0  # that every step reads
    expert_bytes: float = 0  # of the routed experts
    token_flops: float = 0  # for each token, in 16 bits
    token_fp8_flops: float = 0
    head_flops: float = 0  # for each sample
    pair_flops: float = 0  # for each query and key of a prompt
    context_flops: float = 0  # for each cached token that a chunk attends to: MLA's expansion
    full_kv_bytes: float = 0  # for each token
    full_host_bytes: float = 0  # the same in the host tier, where a replicated cache is sharded
    # Those four leave out the layers that have a sliding window. For these:
    window_pair_flops: float = 0
    window_kv_bytes: float = 0
    window: int = 0  # the widest
    # What their page takes, with any state that it holds, for each token of `Limits.page_tokens`:
    window_pool_bytes: float = 0
    window_host_bytes: float = 0
    # With sparse attention, the first two hold only within a prompt's first `top_k` tokens. Then:
    top_k: int = 0
    chosen_pair_flops: float = 0  # for each query and each key that was chosen for it
    index_pair_flops: float = 0  # to score a key for a query, on the one rank that does
    index_fp8_pair_flops: float = 0
    index_kv_bytes: float = 0  # the indexers' part of `full_kv_bytes`
    shared_kv_bytes: float = 0  # read beyond `full_kv_bytes`, where layers share their caches
    index_ranks: int = 0  # that split a large step's queries
    # A sparse model's layers that have no indexer, and see all of their compressed context:
    unindexed_pair_flops: float = 0
    unindexed_kv_bytes: float = 0  # their part of `full_kv_bytes`
    expert_share: float = 0  # of the routed experts, that one token uses

    @property
    def kv_bytes(self) -> float:
        """Of the pool, for each token. A page holds either kind of layer: see `KVCache`."""
        return max(self.full_kv_bytes, self.window_pool_bytes)

    @property
    def host_kv_bytes(self) -> float:
        return max(self.full_host_bytes, self.window_host_bytes)

    def _reading_kv(self, gpu: Gpu, context: int, sequences: int = 1) -> float:
        in_windows = min(context, sequences * self.window)
        kv_bytes = in_windows * self.window_kv_bytes + context * self.unindexed_kv_bytes
        if not self.top_k or context <= sequences * self.top_k:
            kv_bytes += context * self._attended_kv_bytes
        else:
            kv_bytes += sequences * self.top_k * self._attended_kv_bytes
            kv_bytes += context * self.index_kv_bytes / self._indexing_ranks(sequences)
        return kv_bytes / gpu.bytes_per_second

    @property
    def _attended_kv_bytes(self) -> float:
        read_bytes = self.full_kv_bytes + self.shared_kv_bytes
        return read_bytes - self.index_kv_bytes - self.unindexed_kv_bytes

    def _indexing_ranks(self, tokens: int) -> int:
        return self.index_ranks if tokens >= MIN_SPLIT_INDEX_TOKENS else 1

    def _attention_seconds(self, gpu: Gpu, length: int) -> float:
        """Of a whole prompt."""
        if 0 < self.top_k < length:
            return self._attention_seconds(gpu, self.top_k) + self._sparse_seconds(gpu, length)
        pairs = length**2 / 2
        beyond_window = max(length - self.window, 0) ** 2 / 2
        flops = pairs * self.pair_flops + (pairs - beyond_window) * self.window_pair_flops
        return flops / gpu.flops

    def _sparse_seconds(self, gpu: Gpu, length: int) -> float:
        """Of a prompt's tokens past `top_k`. Each reads its own rows, which bounds few heads."""
        reading = self._attended_kv_bytes / gpu.bytes_per_second
        chosen_pair = max(self.chosen_pair_flops / gpu.flops, reading)
        index_pair = self.index_pair_flops / gpu.flops + self.index_fp8_pair_flops / gpu.fp8_flops
        chosen_pairs = (length - self.top_k) * self.top_k
        index_pairs = (length**2 - self.top_k**2) / 2
        unindexed_reading = self.unindexed_kv_bytes / gpu.bytes_per_second
        unindexed_pair = max(self.unindexed_pair_flops / gpu.flops, unindexed_reading)
        window_pairs = (length - self.top_k) * self.window
        return (
            chosen_pairs * chosen_pair
            + index_pairs * index_pair / self.index_ranks
            + index_pairs * unindexed_pair
            + window_pairs * self.window_pair_flops / gpu.flops
        )

    def _arithmetic(self, gpu: Gpu, tokens: float) -> float:
        return tokens * (self.token_flops / gpu.flops + self.token_fp8_flops / gpu.fp8_flops)

    def times(self, gpu: Gpu, tokens: Any, hit: float | None = None) -> tuple[Any, Any]:
        """Seconds to read the weights for a decode step, and to multiply by them.

        `tokens` may be an array. `hit` is the share of the experts that are used; the default
        assumes uniform routing.
        """
        hit = 1 - (1 - self.expert_share) ** tokens if hit is None else hit
        reading = (self.always_bytes + hit * self.expert_bytes) / gpu.bytes_per_second
        return reading, self._arithmetic(gpu, tokens) + tokens * self.head_flops / gpu.flops

    def decode_seconds(
        self, gpu: Gpu, tokens: int, context: int, hit: float | None = None
    ) -> float:
        """`context` is the sum over the step's sequences."""
        return max(self.times(gpu, tokens, hit)) + self._reading_kv(gpu, context, tokens)

    def prefill_seconds(self, gpu: Gpu, length: int, prompts: int = 1) -> float:
        attention = prompts * self._attention_seconds(gpu, length)
        return self._arithmetic(gpu, prompts * length) + attention

    def chunk_seconds(self, gpu: Gpu, start: int, count: int) -> float:
        """What `count` tokens of a prompt add to a step, after `start` cached ones."""
        seconds = self._attention_seconds(gpu, start + count) - self._attention_seconds(gpu, start)
        if not 0 < self.top_k <= start:
            seconds += start * self.context_flops / gpu.flops
        return self._arithmetic(gpu, count) + seconds + self._reading_kv(gpu, start)

    def first_token_seconds(self, gpu: Gpu, length: int, prompts: int = 1) -> float:
        """A step of prompts alone must also read the weights."""
        reading, _ = self.times(gpu, prompts * length)
        return max(self.prefill_seconds(gpu, length, prompts), reading)
