"""Writing a step's output into the request table, and into the update for the frontend."""

import numpy as np

from finback.arrays import Array, ragged_range, running_totals, starts_of
from finback.engine.messages import Finish, Logprob, Update
from finback.engine.scheduler.draft_length import record_acceptance
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.sample_step import SamplePlan
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import Logprobs, StepOutput

# In place of a token. The device gives the first also where every token was masked out.
NOT_FINITE = -1
DEAD_END = -2


def _logprobs(logprobs: Logprobs | None, start: int, count: int, request: Request) -> list[Logprob]:
    """A request's run of the step's logprobs, with as many alternatives as it asked for."""
    assert logprobs is not None
    own = slice(start, start + count)
    values = logprobs.values[own].tolist()
    top_tokens = logprobs.top_tokens[own, : request.top_logprobs].tolist()
    top_values = logprobs.top_values[own, : request.top_logprobs].tolist()
    return list(map(Logprob, values, map(tuple, top_tokens), map(tuple, top_values)))


def _check_finish(
    request: Request, num_confirmed: int, tokens: list[int]
) -> tuple[int, Finish | None]:
    """How many of these tokens the request keeps, and whether that ends it.

    Its grammar, if it has one, consumes them.
    """
    for index, token in enumerate(tokens):
        if token == NOT_FINITE:
            return index, "not finite"
        if request.sampling.max_tokens == 0:
            return 0, "length"
        if token == DEAD_END or (request.matcher and not request.matcher.consume_token(token)):
            return index, "grammar failed"
        if token in request.sampling.stop_tokens:
            return index + 1, "stop"
    if num_confirmed + len(tokens) == request.max_length:
        return len(tokens), "length"
    return len(tokens), None


def _commit_drafts(
    table: RequestTable, plan: SamplePlan, output: StepOutput, live: Array, first_samples: Array
) -> Array:
    """Roll the counters back over rejected drafts, and keep the new drafts.

    Returns how many drafts each live sequence had accepted. The next forward step is already
    launched, and `FutureTokens` rolls its positions back by the same distance.
    """
    if output.num_accepted is None or output.drafts is None:
        return np.zeros(len(live), int)
    rows = plan.step.rows[live]
    num_drafts = plan.num_samples[live] - 1
    num_accepted = output.num_accepted[live]
    record_acceptance(table, rows, num_drafts, num_accepted, output.tokens[first_samples])
    rollback = num_drafts - num_accepted
    table.num_planned[rows] -= rollback
    table.num_computed[rows] -= rollback
    table.drafts[rows] = output.drafts[live]
    return num_accepted.astype(int)


def commit_tokens(
    table: RequestTable, plan: SamplePlan, output: StepOutput, may_stop: Array, update: Update
) -> None:
    """`may_stop` marks every token that ends some request, so that few rows need a closer look."""
    if len(plan.dead_ends):
        output = output._replace(tokens=output.tokens.copy())
        output.tokens[plan.dead_ends] = DEAD_END
    live = np.flatnonzero(plan.forward.live_rows(table)[plan.step.rows])
    rows = plan.step.rows[live]
    first_samples = starts_of(plan.num_samples)[live]
    # A sequence gains its accepted drafts, and the token that was sampled after the last of them.
    counts = _commit_drafts(table, plan, output, live, first_samples) + 1

    num_confirmed = table.num_confirmed[rows]
    stops_before = running_totals(may_stop[output.tokens] | (output.tokens < 0))
    has_stop = stops_before[first_samples + counts] > stops_before[first_samples]
    at_max_length = num_confirmed + counts == table.max_length[rows]
    for index in np.flatnonzero(has_stop | at_max_length | table.has_grammar[rows]):
        request = table.requests[int(rows[index])]
        gained = output.tokens[first_samples[index] :][: counts[index]].tolist()
        counts[index], reason = _check_finish(request, num_confirmed[index], gained)
        if reason:
            update.finished[request.id] = reason

    tokens = output.tokens[ragged_range(first_samples, counts)]
    token_rows = rows.repeat(counts)
    table.tokens[token_rows, ragged_range(num_confirmed, counts)] = tokens
    table.num_confirmed[rows] = num_confirmed + counts
    update.ids = table.ids[token_rows].tolist()
    update.tokens = tokens.tolist()
    update.accepted = len(tokens) - int(np.count_nonzero(counts))

    first_logprobs = plan.step.logprob_samples.searchsorted(first_samples)
    for index in np.flatnonzero(table.wants_logprobs[rows] & (counts > 0)):
        request = table.requests[rows[index]]
        logprobs = _logprobs(output.logprobs, first_logprobs[index], counts[index], request)
        update.logprobs[request.id] = logprobs


def commit_prompt_logprobs(
    table: RequestTable, plan: SamplePlan, output: StepOutput, update: Update
) -> None:
    is_live = plan.forward.live_rows(table)
    start = 0
    for row, count in plan.num_prompt_logprobs.items():
        if is_live[row]:
            request = table.requests[row]
            request.next_prompt_logprob += count
            logprobs = _logprobs(output.prompt_logprobs, start, count, request)
            update.prompt_logprobs[request.id] = logprobs
        start += count
