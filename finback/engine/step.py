"""A step, as plain data that tells a runner all it needs. Further ranks get it over ZMQ.

It comes in two halves. A `ForwardStep` runs the network, and is planned before the previous step's
results are known. Its `SampleStep` samples, and is written after they are.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from finback.arrays import Array


class LogitEdits(NamedTuple):
    """Values to add to single logits."""

    samples: Array
    tokens: Array
    values: Array


class Masks(NamedTuple):
    samples: Array
    allowed: Array  # for each of those, int32 words with a bit for each token


class Histories(NamedTuple):
    """Rows of the penalties' table to start afresh, at the first draw after an admission."""

    rows: Array
    prompt_lengths: Array
    prompts: Array  # end to end
    # A request that was retracted has output too. For each distinct token of that:
    output_rows: Array
    output_tokens: Array
    output_counts: Array


class Penalties(NamedTuple):
    """For each sampled sequence that has a penalty. `kernels.penalties` explains the fields."""

    rows: Array
    first_samples: Array
    sample_counts: Array
    repetition: Array
    presence: Array
    frequency: Array
    confirmed: Array
    drafts: Array


class ForwardStep(Struct, tag=True):
    # For each sequence, short chunks first: tokens that have KV, and new ones.
    starts: Array
    counts: Array
    pages: Array
    tokens: Array  # ids, or codes for those that only the device has yet: see `FutureTokens`
    following: Array | None = None  # for a draft layer: each token's successor, where it is known
    padded_to: list[int] | None = None  # the largest `Batches.extent` among the attention groups


class VerifyInputs(NamedTuple):
    """For each sequence that is sampled."""

    samples: Array  # [sequences, drafts + 1]: its samples, the last repeated to fill the row
    wanted: Array  # beside each, the draft that it must equal for the next to count, or -1
    bases: Array  # where it begins in `Step.pages`
    lengths: Array  # its tokens before the first sample
    further: list[ForwardStep]  # a draft layer's steps after the first


class SampleStep(Struct, tag=True):
    rows: Array  # of the sequences that are sampled
    at: Array  # for each sample, an index into `Step.tokens`
    settings: Array  # see `kernels.sampling`
    keys: Array
    logprob_samples: Array

    score_at: Array  # indices into `Step.tokens`, whose next tokens get prompt logprobs
    score_tokens: Array
    top_logprobs: int = 0

    histories: Histories | None = None
    penalties: Penalties | None = None
    additions: LogitEdits | None = None
    masks: Masks | None = None
    drafting: VerifyInputs | None = None


class Logprobs(NamedTuple):
    values: Array
    top_tokens: Array
    top_values: Array


class StepOutput(NamedTuple):
    tokens: Array  # -1 where the logits were not finite
    logprobs: Logprobs | None = None
    scores: Logprobs | None = None
    accepted: Array | None = None  # of each sequence's drafts
    drafts: Array | None = None  # for the next step


def _pack_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> Array:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)


encode_step = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
decode_step = msgspec.msgpack.Decoder(ForwardStep | SampleStep, dec_hook=_unpack_array).decode
