"""Which stored tensors are the embedding and the head, where the config says that they are one."""

import logging

import torch

from finback.config import ModelConfig
from finback.weights.source import Source, SourceTensor

log = logging.getLogger(__name__)

COMPARED_ROWS = 4096  # at a time, so that neither table is held whole


def _are_equal(embedding: SourceTensor, head: SourceTensor) -> bool:
    if len(head.shape) != 2 or head.shape != embedding.shape or head.dtype != embedding.dtype:
        return False
    rows = head.shape[0]
    starts = range(0, rows, COMPARED_ROWS)
    pieces = ((slice(start, min(start + COMPARED_ROWS, rows)),) for start in starts)
    return all(torch.equal(embedding.read(piece), head.read(piece)) for piece in pieces)


def table_names(config: ModelConfig, source: Source | None) -> tuple[str, str]:
    """The embedding's tensor and the head's. As in transformers, tensors outrank the config."""
    embedding = config.tensor_names.embedding
    head = config.tensor_names.head
    if not config.tie_word_embeddings:
        return embedding, head
    if source is None or head not in source:
        return embedding, embedding
    if embedding not in source:
        return head, head
    if _are_equal(source[embedding], source[head]):
        return embedding, embedding
    log.info("config.json ties %s to the embedding, but it is stored apart: using both", head)
    return embedding, head
