"""Writing out the `Step` for the rows and token counts that the scheduler chose."""

from typing import NamedTuple

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.engine.rows import Rows
from finback.engine.step import Edits, Step

NOTHING = np.zeros(0, int)


class Scored(NamedTuple):
    row: int
    tokens: int


class Plan(NamedTuple):
    """A step, and what the scheduler needs to hand out its results."""

    step: Step
    generations: Array  # of all rows: results for a row that was vacated since are dropped
    scored: list[Scored]


def _noise_keys(seeds: Array, positions: Array) -> Array:
    """SplitMix64's output for each seed's stream at each position, as pairs of int32."""
    z = seeds + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)).view(np.int32).reshape(-1, 2)


def _join(edits: list[tuple[int, Array, Array | float]]) -> Edits | None:
    if not (edits := [edit for edit in edits if len(edit[1])]):
        return None
    samples, tokens, values = zip(*edits, strict=True)
    sizes = [len(each) for each in tokens]
    spread = [np.full(size, value, np.float32) for size, value in zip(sizes, values, strict=True)]
    return Edits(np.repeat(samples, sizes), np.concatenate(tokens), np.concatenate(spread))


def _add_edits(step: Step, table: Rows, vocab: int) -> None:
    repetition: list[tuple[int, Array, Array | float]] = []
    presence, additions = repetition.copy(), repetition.copy()
    for sample in np.flatnonzero(table.edits_logits[step.sample_rows]).tolist():
        row = int(step.sample_rows[sample])
        request = table.requests[row]
        table.tokens[row, table.known[row] : table.length[row]] = vocab + row
        s, seen = request.sampling, table.tokens[row, : table.length[row]]
        output = seen[request.prompt_length :]
        if s.repetition_penalty != 1:
            repetition.append((sample, seen, s.repetition_penalty))
        if s.presence_penalty:
            presence.append((sample, output, -s.presence_penalty))
        if s.frequency_penalty:
            additions.append((sample, output, -s.frequency_penalty))
        if bias := s.logit_bias:
            additions.append((sample, np.array(list(bias)), np.array(list(bias.values()))))
        if len(output) < s.min_tokens:
            additions.append((sample, np.array(list(s.stop_tokens)), -np.inf))
    step.repetition, step.presence, step.additions = map(_join, (repetition, presence, additions))


def _add_scores(step: Step, table: Rows, rows: Array) -> list[Scored]:
    scored, at, tokens, offsets = [], [NOTHING], [NOTHING], starts_of(step.counts)
    for index in np.flatnonzero(table.wants_logprobs[rows]).tolist():
        row, start = int(rows[index]), step.starts[index]
        request = table.requests[row]
        step.top_logprobs = max(step.top_logprobs, request.top_logprobs or 0)
        first = max(start + 1, request.next_score)
        end = min(start + step.counts[index] + 1, request.prompt_length)
        if first < end:
            scored.append(Scored(row, int(end - first)))
            at.append(offsets[index] + np.arange(first, end) - 1 - start)
            tokens.append(table.tokens[row, first:end])
    step.score_at, step.score_tokens = np.concatenate(at), np.concatenate(tokens)
    return scored


def write_plan(table: Rows, rows: Array, counts: Array, vocab: int) -> Plan:
    """`table.computed` already includes the `counts`, and `table.length` not yet the samples."""
    # Short chunks first, as the kernels need; then neighbours that may share their first pages.
    order = np.lexsort((table.pages[rows, 0], counts))
    rows, counts = rows[order], counts[order]
    ends = table.computed[rows]
    token_rows, positions = rows.repeat(counts), ragged_range(ends - counts, counts)
    on_host = positions < table.known[token_rows]
    sampled = np.flatnonzero(ends == table.length[rows])
    sample_rows = rows[sampled]
    step = Step(
        starts=ends - counts,
        counts=counts,
        pages=table.pages.take(ragged_range(rows * table.pages.shape[1], -(-ends // PAGE))),
        tokens=np.where(on_host, table.tokens[token_rows, positions], vocab + token_rows),
        sample_at=counts.cumsum()[sampled] - 1,
        sample_rows=sample_rows,
        settings=table.settings[sample_rows],
        keys=_noise_keys(table.seeds[sample_rows], ends[sampled]),
        logprob_samples=np.flatnonzero(table.wants_logprobs[sample_rows]),
        score_at=NOTHING,
        score_tokens=NOTHING,
    )
    _add_edits(step, table, vocab)
    return Plan(step, table.generation.copy(), _add_scores(step, table, rows))
