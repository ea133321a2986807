"""Building a `SampleStep`. Every earlier step has been committed, so the rows are exact.

A sequence has one sample after its confirmed tokens, and one more after each of its drafts.
"""

from typing import NamedTuple

import numpy as np

from finback.arrays import NOTHING, Array, ragged_range, starts_of
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.allowed import restrict_to_allowed
from finback.engine.scheduler.forward_step import ForwardPlan
from finback.engine.scheduler.grammar import build_grammar_masks
from finback.engine.scheduler.kv_manager import KVManager
from finback.engine.scheduler.penalties import build_histories, build_penalties
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import (
    NO_DRAFT,
    Extent,
    ForwardStep,
    LogitEdits,
    SampleStep,
    VerifyInputs,
)


class SamplePlan(NamedTuple):
    """A `SampleStep`, and what the scheduler keeps of it to commit its results."""

    forward: ForwardPlan
    step: SampleStep
    num_samples: Array  # for each of `step.rows`
    num_prompt_logprobs: dict[int, int]  # by row, in the step's order
    dead_ends: Array  # samples for which no token is allowed


def _noise_keys(seeds: Array, positions: Array) -> Array:
    """SplitMix64's output for each seed's stream at each position, as pairs of int32."""
    z = seeds + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)).view(np.int32).reshape(-1, 2)


def _logit_edits(table: RequestTable, sample_rows: Array, positions: Array) -> LogitEdits | None:
    """Each sample's logit bias, and the ban on its stop tokens until it has `min_tokens`."""
    samples: list[int] = []
    tokens: list[Array] = []
    values: list[Array] = []
    for sample in np.flatnonzero(table.has_bias[sample_rows]).tolist():
        bias = table.requests[sample_rows[sample]].sampling.logit_bias
        samples.append(sample)
        tokens.append(np.array(list(bias)))
        values.append(np.array(list(bias.values()), np.float32))
    for sample in np.flatnonzero(positions < table.min_length[sample_rows]).tolist():
        stop_tokens = table.requests[sample_rows[sample]].stop_tokens
        if len(stop_tokens):
            samples.append(sample)
            tokens.append(stop_tokens)
            values.append(np.full(len(stop_tokens), -np.inf, np.float32))
    if not samples:
        return None
    sizes = [len(each) for each in tokens]
    return LogitEdits(np.repeat(samples, sizes), np.concatenate(tokens), np.concatenate(values))


def _ask_for_logprobs(
    step: SampleStep, table: RequestTable, forward: ForwardPlan, is_live: Array
) -> dict[int, int]:
    """Fill in the step's `top_logprobs` and its prompt logprobs. Returns their counts by row."""
    counts: dict[int, int] = {}
    indices = [NOTHING]
    tokens = [NOTHING]
    token_offsets = starts_of(forward.step.counts)
    for sequence in np.flatnonzero(table.wants_logprobs[forward.rows] & is_live).tolist():
        row = int(forward.rows[sequence])
        request = table.requests[row]
        step.top_logprobs = max(step.top_logprobs, request.top_logprobs or 0)
        # A token's logprob comes from the logits of the position before it.
        chunk_start = forward.step.starts[sequence]
        start = max(chunk_start + 1, request.next_prompt_logprob)
        end = min(chunk_start + forward.step.counts[sequence] + 1, request.prompt_length)
        if start < end:
            counts[row] = int(end - start)
            indices.append(token_offsets[sequence] + np.arange(start, end) - 1 - chunk_start)
            tokens.append(table.tokens[row, start:end])
    step.prompt_logprob_indices = np.concatenate(indices)
    step.prompt_logprob_tokens = np.concatenate(tokens)
    return counts


def _later_mtp_steps(
    kv: KVManager, limits: Limits, forward: ForwardPlan, rows: Array, num_computed: Array
) -> list[ForwardStep]:
    """The MTP layer's passes after the first. Each runs one draft a sequence, to guess the next."""
    if not (limits.draft_layer and forward.draft_batch_size):
        return []
    steps = []
    for column in range(1, forward.num_next_drafts):
        # Placed as if all of this step's drafts were accepted. The device rolls it back.
        ends = num_computed + column
        step = ForwardStep(
            starts=ends - 1,
            counts=np.ones_like(rows),
            pages=kv.step_pages(rows, ends).pages,
            tokens=limits.placeholder(rows, column),
            padded_to=Extent(tokens=forward.draft_batch_size, prefill_pages=0),
            num_decoding=len(rows),
        )
        steps.append(step)
    return steps


def _verify_inputs(
    table: RequestTable, kv: KVManager, limits: Limits, forward: ForwardPlan, sequences: Array
) -> VerifyInputs:
    rows = forward.rows[sequences]
    num_samples = forward.num_samples[sequences]
    num_drafts = num_samples - 1
    num_confirmed = table.num_confirmed[rows]
    num_dropped = kv.num_dropped(rows)
    columns = np.arange(limits.drafts + 1)
    drafts = np.pad(table.drafts[rows], ((0, 0), (0, 1)))
    return VerifyInputs(
        sample_indices=starts_of(num_samples)[:, None] + np.minimum(columns, num_drafts[:, None]),
        drafts=np.where(columns < num_drafts[:, None], drafts, NO_DRAFT),
        page_offsets=forward.page_offsets[sequences] + num_dropped,
        history_lengths=num_confirmed - num_dropped * PAGE,
        mtp_steps=_later_mtp_steps(kv, limits, forward, rows, num_confirmed + num_drafts),
        draft_batch_size=forward.draft_batch_size,
    )


def build_sample_plan(
    table: RequestTable, kv: KVManager, limits: Limits, forward: ForwardPlan
) -> SamplePlan:
    is_live = forward.live_rows(table)[forward.rows]
    sequences = np.flatnonzero(is_live & (forward.num_samples > 0))  # of the forward step
    rows = forward.rows[sequences]
    num_samples = forward.num_samples[sequences]
    token_ends = forward.step.counts.cumsum()[sequences]

    # For each sample, its row and the position of the token that it gives.
    sample_rows = rows.repeat(num_samples)
    positions = ragged_range(table.num_confirmed[rows], num_samples)

    grammar_masks = build_grammar_masks(table, rows, num_samples)
    masks, masked_out = restrict_to_allowed(table, sample_rows, grammar_masks)
    dead_ends = np.concatenate([masked_out, np.flatnonzero(table.has_no_token[sample_rows])])
    step = SampleStep(
        rows=rows,
        token_indices=ragged_range(token_ends - num_samples, num_samples),
        sampling_params=table.sampling_params[sample_rows],
        noise_keys=_noise_keys(table.seeds[sample_rows], positions),
        logprob_samples=np.flatnonzero(table.wants_logprobs[sample_rows]),
        prompt_logprob_indices=NOTHING,
        prompt_logprob_tokens=NOTHING,
        histories=build_histories(table, rows),
        penalties=build_penalties(table, rows, num_samples),
        logit_edits=_logit_edits(table, sample_rows, positions),
        masks=masks,
    )
    if limits.drafts:
        step.verify = _verify_inputs(table, kv, limits, forward, sequences)
    num_prompt_logprobs = _ask_for_logprobs(step, table, forward, is_live)
    return SamplePlan(forward, step, num_samples, num_prompt_logprobs, dead_ends)
