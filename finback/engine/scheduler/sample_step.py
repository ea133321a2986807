"""Writing out a `SampleStep`. Every earlier step has been committed, so the rows are exact."""

from typing import NamedTuple

import numpy as np

from finback.arrays import NOTHING, Array, ragged_range, starts_of
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.allowed import restrict
from finback.engine.scheduler.forward_step import Plan
from finback.engine.scheduler.grammar import write_masks
from finback.engine.scheduler.penalties import write_histories, write_penalties
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import ForwardStep, LogitEdits, SampleStep, VerifyInputs


class SamplePlan(NamedTuple):
    """A draw, and what the scheduler needs to hand out its results."""

    plan: Plan
    draw: SampleStep
    samples: Array  # for each of the draw's rows
    scored: list[tuple[int, int]]  # rows, with their counts of prompt logprobs
    dead_ends: Array  # samples for which no token is allowed


def _noise_keys(seeds: Array, positions: Array) -> Array:
    """SplitMix64's output for each seed's stream at each position, as pairs of int32."""
    z = seeds + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)).view(np.int32).reshape(-1, 2)


def _join(edits: list[tuple[int, Array, Array | float]]) -> LogitEdits | None:
    if not (edits := [edit for edit in edits if len(edit[1])]):
        return None
    samples, tokens, values = zip(*edits, strict=True)
    sizes = [len(each) for each in tokens]
    spread = [np.full(size, value, np.float32) for size, value in zip(sizes, values, strict=True)]
    return LogitEdits(np.repeat(samples, sizes), np.concatenate(tokens), np.concatenate(spread))


def _additions(table: RequestTable, sample_rows: Array, positions: Array) -> LogitEdits | None:
    """Each sample's logit bias, and the ban on its stop tokens until it has `min_tokens`."""
    additions: list[tuple[int, Array, Array | float]] = []
    for sample in np.flatnonzero(table.has_bias[sample_rows]).tolist():
        bias = table.requests[sample_rows[sample]].sampling.logit_bias
        additions.append((sample, np.array(list(bias)), np.array(list(bias.values()))))
    for sample in np.flatnonzero(positions < table.min_length[sample_rows]).tolist():
        additions.append((sample, table.requests[sample_rows[sample]].stop_tokens, -np.inf))
    return _join(additions)


def _add_scores(
    draw: SampleStep, table: RequestTable, plan: Plan, live: Array
) -> list[tuple[int, int]]:
    step, scored, at, tokens = plan.step, [], [NOTHING], [NOTHING]
    offsets = starts_of(step.counts)
    for index in np.flatnonzero(table.wants_logprobs[plan.rows] & live).tolist():
        row, start = int(plan.rows[index]), step.starts[index]
        request = table.requests[row]
        draw.top_logprobs = max(draw.top_logprobs, request.top_logprobs or 0)
        first = max(start + 1, request.next_score)
        end = min(start + step.counts[index] + 1, request.prompt_length)
        if first < end:
            scored.append((row, int(end - first)))
            at.append(offsets[index] + np.arange(first, end) - 1 - start)
            tokens.append(table.tokens[row, first:end])
    draw.score_at, draw.score_tokens = np.concatenate(at), np.concatenate(tokens)
    return scored


def _drafting(table: RequestTable, limits: Limits, plan: Plan, chosen: Array) -> VerifyInputs:
    rows, depths, place = plan.rows[chosen], plan.samples[chosen] - 1, np.arange(limits.drafts + 1)
    samples = starts_of(depths + 1)[:, None] + np.minimum(place, depths[:, None])
    wanted = np.where(place < depths[:, None], np.pad(table.drafts[rows], ((0, 0), (0, 1))), -1)
    bases = starts_of(-(-(plan.step.starts + plan.step.counts) // PAGE))[chosen]
    further = []
    for draft in range(1, plan.passes if limits.draft_layer and plan.sequences else 1):
        # Placed as if all of this step's drafts were accepted. The device moves it back.
        ends = table.known[rows] + depths + draft
        pages, codes = table.pages_through(rows, ends), limits.code(rows, draft)
        further.append(
            ForwardStep(ends - 1, np.ones_like(rows), pages, codes, None, [plan.sequences, 0])
        )
    return VerifyInputs(samples, wanted, bases, table.known[rows], further)


def write_draw(table: RequestTable, limits: Limits, plan: Plan) -> SamplePlan:
    live = plan.current(table)[plan.rows]
    chosen = np.flatnonzero(live & (plan.samples > 0))
    rows, samples = plan.rows[chosen], plan.samples[chosen]
    sample_rows, places = rows.repeat(samples), ragged_range(np.zeros_like(samples), samples)
    positions = table.known[sample_rows] + places
    grammar_masks = write_masks(table, rows, samples, limits.vocab)
    masks, masked_out = restrict(table, sample_rows, grammar_masks)
    dead_ends = np.concatenate([masked_out, np.flatnonzero(table.has_no_token[sample_rows])])
    draw = SampleStep(
        rows=rows,
        at=ragged_range(plan.step.counts.cumsum()[chosen] - samples, samples),
        settings=table.settings[sample_rows],
        keys=_noise_keys(table.seeds[sample_rows], positions),
        logprob_samples=np.flatnonzero(table.wants_logprobs[sample_rows]),
        score_at=NOTHING,
        score_tokens=NOTHING,
        histories=write_histories(table, rows),
        penalties=write_penalties(table, rows, samples),
        additions=_additions(table, sample_rows, positions),
        masks=masks,
    )
    if limits.drafts:
        draw.drafting = _drafting(table, limits, plan, chosen)
    return SamplePlan(plan, draw, samples, _add_scores(draw, table, plan, live), dead_ends)
