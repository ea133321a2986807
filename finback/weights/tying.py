"""Which stored tensors are the embedding and the head, where the config says that they are one."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from finback.config import ModelConfig

log = logging.getLogger(__name__)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
COMPARED_ROWS = 4096  # at a time, so that neither table is held whole


def _stored_alike(shards: Mapping[str, Any]) -> bool:
    embedding = shards[EMBEDDING].get_slice(EMBEDDING)
    head = shards[HEAD].get_slice(HEAD)
    size = head.get_shape()
    if len(size) != 2 or (size, head.get_dtype()) != (embedding.get_shape(), embedding.get_dtype()):
        return False
    starts = range(0, size[0], COMPARED_ROWS)
    pieces = (slice(start, min(start + COMPARED_ROWS, size[0])) for start in starts)
    return all(torch.equal(embedding[rows], head[rows]) for rows in pieces)


def table_names(shape: ModelConfig, shards: Mapping[str, Any] | None) -> tuple[str, str]:
    """The embedding's tensor and the head's. As in transformers, tensors outrank the config."""
    if not shape.tied:
        return EMBEDDING, HEAD
    if shards is None or HEAD not in shards:
        return EMBEDDING, EMBEDDING
    if EMBEDDING not in shards:
        return HEAD, HEAD
    if _stored_alike(shards):
        return EMBEDDING, EMBEDDING
    log.info("config.json ties %s to the embedding, but it is stored apart: using both", HEAD)
    return EMBEDDING, HEAD
