"""The embedding and the LM head, split by vocabulary among an attention group's ranks."""

import torch
from torch import Tensor

from finback.arrays import cdiv
from finback.config import ModelConfig
from finback.kernels.gemm.linear import linear
from finback.kernels.quant.weight import Weight
from finback.kernels.sampling.sample import VocabularyShard, argmax_sharded
from finback.weights.shards import Shard
from finback.weights.store import WeightStore
from finback.weights.tying import table_names


class Vocabulary:
    """Each rank holds `shard_size` rows of both tables. The last rank may have fewer."""

    def __init__(self, weights: WeightStore, config: ModelConfig) -> None:
        self.group = weights.group
        self.size = config.vocab_size
        self.shard_size = cdiv(self.size, self.group.size)
        self.first_token = self.group.rank * self.shard_size
        self.shard = VocabularyShard(self.first_token, self.size, self.group.all_gather_columns)
        num_rows = min(self.shard_size, self.size - self.first_token)

        def table(name: str) -> Tensor:
            shape = (self.size, config.hidden_size)
            return weights.tensor(Shard(name, shape, 0, self.first_token, num_rows))

        embedding_name, head_name = table_names(config, weights.source)
        self.embedding = table(embedding_name)
        self.head = self.embedding if head_name == embedding_name else table(head_name)

    def embed(self, tokens: Tensor) -> Tensor:
        """This rank's partial sum: zeros for the tokens that other ranks hold."""
        if self.group.size == 1:
            return self.embedding.index_select(0, tokens)
        rows = (tokens - self.first_token).clamp(0, len(self.embedding) - 1)
        is_local = rows == tokens - self.first_token
        return self.embedding.index_select(0, rows) * is_local[:, None]

    def local_logits(self, hidden: Tensor) -> Tensor:
        """[tokens, shard_size] in float32. Columns past the vocabulary's end can never win."""
        logits = linear(hidden, Weight.plain(self.head), dtype=torch.float32)
        if missing := self.shard_size - len(self.head):
            return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
        return logits

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab_size] in float32, on every rank."""
        return self.group.all_gather_columns(self.local_logits(hidden))[:, : self.size].contiguous()

    def argmax(self, hidden: Tensor) -> Tensor:
        """Each row's likeliest token."""
        return self.argmax_of_local(self.local_logits(hidden))

    def argmax_of_local(self, local_logits: Tensor) -> Tensor:
        """Ranks exchange only their own best, not their logits."""
        return argmax_sharded(local_logits, self.shard)
