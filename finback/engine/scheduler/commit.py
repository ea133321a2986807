"""Writing a draw's results into the rows, and into the update for the frontend."""

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.engine.messages import Finish, Logprob, Update
from finback.engine.scheduler import draft_length as depth
from finback.engine.scheduler.sample_step import SamplePlan
from finback.engine.scheduler.table import Request, RequestTable
from finback.engine.step import Logprobs, StepOutput

# In place of a token. The device gives the first also where every token was masked out.
NOT_FINITE = -1
DEAD_END = -2


def _logprobs(found: Logprobs | None, first: int, count: int, request: Request) -> list[Logprob]:
    assert found is not None
    some, top = slice(first, first + count), slice(request.top_logprobs)
    columns = (found.values[some], found.top_tokens[some, top], found.top_values[some, top])
    return list(map(Logprob, *(column.tolist() for column in columns)))


def _ending(request: Request, known: int, tokens: list[int]) -> tuple[int, Finish | None]:
    """How many of these tokens the request keeps, and whether that ends it."""
    for count, token in enumerate(tokens, start=1):
        if token == NOT_FINITE:
            return count - 1, "not finite"
        if not request.sampling.max_tokens:
            return 0, "length"
        if token == DEAD_END or (request.matcher and not request.matcher.consume_token(token)):
            return count - 1, "grammar failed"
        if token in request.sampling.stop_tokens:
            return count, "stop"
    return len(tokens), "length" if known + len(tokens) == request.limit else None


def _take_drafts(table: RequestTable, drawn: SamplePlan, sampled: StepOutput, kept: Array) -> Array:
    """Correct the rows for the drafts that were rejected. Returns those that were accepted."""
    if sampled.accepted is None or sampled.drafts is None:
        return np.zeros(len(kept), int)
    rows, depths, accepted = drawn.draw.rows[kept], drawn.samples[kept] - 1, sampled.accepted[kept]
    depth.record(table, rows, depths, accepted, sampled.tokens[starts_of(drawn.samples)[kept]])
    table.length[rows] -= depths - accepted
    table.computed[rows] -= depths - accepted
    table.drafts[rows] = sampled.drafts[kept]
    return accepted.astype(int)


def commit_tokens(
    table: RequestTable, drawn: SamplePlan, sampled: StepOutput, stops: Array, update: Update
) -> None:
    """`stops` marks every token that ends some request, so that few rows need a closer look."""
    if len(drawn.dead_ends):
        sampled = sampled._replace(tokens=sampled.tokens.copy())
        sampled.tokens[drawn.dead_ends] = DEAD_END
    kept = np.flatnonzero(drawn.plan.current(table)[drawn.draw.rows])
    rows, firsts = drawn.draw.rows[kept], starts_of(drawn.samples)[kept]
    counts = _take_drafts(table, drawn, sampled, kept) + 1
    marks = np.append(0, (stops[sampled.tokens] | (sampled.tokens < 0)).cumsum())
    may_end = (marks[firsts + counts] > marks[firsts]) | table.has_grammar[rows]
    for index in np.flatnonzero(may_end | (table.known[rows] + counts == table.limit[rows])):
        row, tokens = int(rows[index]), sampled.tokens[firsts[index] :][: counts[index]].tolist()
        counts[index], reason = _ending(table.requests[row], table.known[row], tokens)
        if reason:
            update.finished[table.requests[row].id] = reason
    tokens = sampled.tokens[ragged_range(firsts, counts)]
    table.tokens[rows.repeat(counts), ragged_range(table.known[rows], counts)] = tokens
    table.known[rows] += counts
    update.ids, update.tokens = table.ids[rows].repeat(counts).tolist(), tokens.tolist()
    update.accepted = len(tokens) - int(np.count_nonzero(counts))
    places = drawn.draw.logprob_samples.searchsorted(firsts)
    for index in np.flatnonzero(table.wants_logprobs[rows] & (counts > 0)):
        request = table.requests[rows[index]]
        update.logprobs[request.id] = _logprobs(
            sampled.logprobs, places[index], counts[index], request
        )


def commit_scores(
    table: RequestTable, drawn: SamplePlan, sampled: StepOutput, update: Update
) -> None:
    first, current = 0, drawn.plan.current(table)
    for row, count in drawn.scored:
        if current[row]:
            request = table.requests[row]
            request.next_score += count
            update.prompt_logprobs[request.id] = _logprobs(sampled.scores, first, count, request)
        first += count
