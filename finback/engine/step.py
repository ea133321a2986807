"""A step, as plain data that tells a runner all it needs. Further ranks get it over ZMQ.

It comes in two halves. A `ForwardStep` runs the model, and is planned before the previous step's
output is known. Its `SampleStep` samples, verifies and drafts, and is planned after that is known.

A sequence is a request's part in one step, and a row is the index that the request keeps while it
runs. A sample is one position at which a token is sampled: a sequence with k drafts has k + 1.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from finback.arrays import Array
from finback.engine.messages import Control

NUM_SAMPLING_PARAMS = 4  # temperature, top-k, top-p and min-p, in that order
MASK_WORD_BITS = 32
NO_DRAFT = -1


class Extent(NamedTuple):
    """What decides the shape that a forward step is padded to."""

    tokens: int
    prefill_pages: int  # that its long chunks attend to


class ForwardStep(Struct, tag=True):
    """A batch for the model. The sequences that the decode kernel takes come first."""

    starts: Array  # for each sequence, its tokens that have KV already
    counts: Array  # and its new ones
    pages: Array  # the sequences' page tables end to end, for each of `Limits.windows` in turn
    tokens: Array  # ids, or placeholders for those that only the device has: see `FutureTokens`
    next_tokens: Array | None = None  # for the MTP layer: each token's successor, or 0 if unknown
    padded_to: Extent | None = None  # the largest among the data-parallel attention groups
    after_copy: int = 0  # the number of the last `PageCopy` that it must wait for
    # How many sequences the decode kernel takes. Only batch invariance sets or reads it.
    num_decoding: int = 0
    read_tokens: Array | None = None  # the tokens whose outputs are read; None stands for all
    # Prompt tokens to run first, and without the model's upper layers: see `scheduler.tail`.
    shallow: "ForwardStep | None" = None

    @property
    def has_tokens(self) -> bool:
        return len(self.tokens) > 0 or self.shallow is not None


class PageCopy(Struct, tag=True):
    """Pages to copy between the GPU and the host, after the steps that were launched before."""

    number: int
    pages: list[int]
    host_pages: list[int]
    to_host: bool


class LogitEdits(NamedTuple):
    """Values to add to single logits."""

    samples: Array
    tokens: Array
    values: Array


class Masks(NamedTuple):
    """The tokens that some samples are confined to."""

    samples: Array
    allowed: Array  # for each of those, int32 words with a bit for each token


class Histories(NamedTuple):
    """Rows of the penalty table to start afresh, at their first sample after an admission."""

    rows: Array
    prompt_lengths: Array
    prompts: Array  # end to end
    # A request that was retracted has output too. For each distinct token of that:
    output_rows: Array
    output_tokens: Array
    output_counts: Array


class Penalties(NamedTuple):
    """For each sampled sequence that has a penalty. `kernels.sampling.penalties` explains them."""

    rows: Array
    first_samples: Array
    sample_counts: Array
    repetition: Array
    presence: Array
    frequency: Array
    confirmed: Array
    drafts: Array


class VerifyInputs(NamedTuple):
    """For each sampled sequence, what it takes to verify its drafts and to make the next ones.

    With up to three drafts a sequence, one that has the drafts a and b and one that has none give:

        sample_indices = [[0, 1, 2, 2],      drafts = [[ a,  b, -1, -1],
                          [3, 3, 3, 3]]                [-1, -1, -1, -1]]
    """

    sample_indices: Array  # its samples, with the last repeated to fill the width
    drafts: Array  # beside each sample, the token that it must be for the next to count
    page_offsets: Array  # where the pages that it still holds begin in `ForwardStep.pages`
    history_lengths: Array  # its tokens from there to the first sample
    mtp_steps: list[ForwardStep]  # the MTP layer's passes after the first
    draft_batch_size: int  # sequences that a drafter's own passes are padded to


class SampleStep(Struct, tag=True):
    """What to do with the hidden states of the `ForwardStep` before it."""

    rows: Array  # of the sequences that are sampled
    # For each sample:
    token_indices: Array  # into `ForwardStep.tokens`: the one whose logits it uses
    sampling_params: Array  # [samples, NUM_SAMPLING_PARAMS]
    noise_keys: Array  # [samples, 2], from the request's seed and the position

    logprob_samples: Array  # the samples that get logprobs
    prompt_logprob_indices: Array  # into `ForwardStep.tokens`: those whose successors get logprobs
    prompt_logprob_tokens: Array  # the successors
    top_logprobs: int = 0  # the most alternatives that any sequence asks for

    histories: Histories | None = None
    penalties: Penalties | None = None
    logit_edits: LogitEdits | None = None
    masks: Masks | None = None
    verify: VerifyInputs | None = None  # whenever speculation is on


class Logprobs(NamedTuple):
    values: Array
    top_tokens: Array
    top_values: Array


class StepOutput(NamedTuple):
    """What a `SampleStep` gives back to the host."""

    tokens: Array  # for each sample; -1 where the logits were not finite
    logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None
    num_accepted: Array | None = None  # of each sequence's drafts
    drafts: Array | None = None  # for the next step


# What a group's first rank sends to the others, which must act on each in order.
ToFollower = ForwardStep | SampleStep | PageCopy | Control


def _pack_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> Array:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)


encode_step = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
decode_step = msgspec.msgpack.Decoder(ToFollower, dec_hook=_unpack_array).decode
