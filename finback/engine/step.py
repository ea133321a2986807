"""A step: plain data that tells a runner all it needs. Ranks after the first get it over ZMQ."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from finback.arrays import Array


class Edits(NamedTuple):
    """Sparse changes to the logits. Tokens are coded as in `Step.tokens`."""

    samples: Array
    tokens: Array
    values: Array


class Step(Struct):
    # For each sequence, short chunks first: tokens that have KV, and new ones.
    starts: Array
    counts: Array
    pages: Array
    # An id, or vocabulary size + row for that row's last sample, which only the device has yet.
    tokens: Array

    sample_at: Array  # indices into `tokens`
    sample_rows: Array
    settings: Array  # see `kernels.sampling`
    keys: Array
    logprob_samples: Array  # indices into `sample_at`

    score_at: Array  # indices into `tokens`, whose next tokens get prompt logprobs
    score_tokens: Array
    top_logprobs: int = 0

    repetition: Edits | None = None  # shrinks a logit, once for each distinct token
    presence: Edits | None = None  # is added once for each distinct token
    additions: Edits | None = None  # are all added


class Logprobs(NamedTuple):
    values: Array
    top_tokens: Array
    top_values: Array


class Sampled(NamedTuple):
    tokens: Array
    logprobs: Logprobs | None = None
    scores: Logprobs | None = None


def _pack_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> Array:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)


encode_step = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
decode_step = msgspec.msgpack.Decoder(Step, dec_hook=_unpack_array).decode
