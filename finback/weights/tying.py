"""Which stored tensors are the embedding and the head, where the config says that they are one."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from finback.config import ModelConfig

log = logging.getLogger(__name__)

COMPARED_ROWS = 4096  # at a time, so that neither table is held whole


def _stored_alike(shards: Mapping[str, Any], embedding_name: str, head_name: str) -> bool:
    embedding = shards[embedding_name].get_slice(embedding_name)
    head = shards[head_name].get_slice(head_name)
    size = head.get_shape()
    if len(size) != 2 or (size, head.get_dtype()) != (embedding.get_shape(), embedding.get_dtype()):
        return False
    starts = range(0, size[0], COMPARED_ROWS)
    pieces = (slice(start, min(start + COMPARED_ROWS, size[0])) for start in starts)
    return all(torch.equal(embedding[rows], head[rows]) for rows in pieces)


def table_names(config: ModelConfig, shards: Mapping[str, Any] | None) -> tuple[str, str]:
    """The embedding's tensor and the head's. As in transformers, tensors outrank the config."""
    embedding = config.tensor_names.embedding
    head = config.tensor_names.head
    if not config.tie_word_embeddings:
        return embedding, head
    if shards is None or head not in shards:
        return embedding, embedding
    if embedding not in shards:
        return head, head
    if _stored_alike(shards, embedding, head):
        return embedding, embedding
    log.info("config.json ties %s to the embedding, but it is stored apart: using both", head)
    return embedding, head
