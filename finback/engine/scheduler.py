"""Which tokens run in each step. Pure Python and NumPy: it needs no model.

A request is its tokens and how many of them have KV, so a prefix hit, a chunk and a resumed
request are one case. `plan` may be called for a step before the previous step's `commit`. Pages
and rows can be reused at once even so, because the device runs steps in order.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from finback.arrays import Array
from finback.config import PAGE
from finback.engine.messages import Finish, Load, Logprob, Submit, Update
from finback.engine.pages import PagePool
from finback.engine.planning import Plan, write_plan
from finback.engine.rows import Request, Rows
from finback.engine.step import Logprobs, Sampled

# Admission keeps pages for a share of the output that running requests may still produce. The
# share falls while all goes well, and starts afresh after a retraction.
RESERVED_SHARE = 0.7
LEAST_CAUTION, CAUTION_STEPS = 0.14, 600
MOST_RESERVED_TOKENS = 4096


@dataclass(frozen=True)
class Limits:
    vocab: int
    max_length: int  # of a prompt and its output: no more than the pool holds
    running: int
    chunk_tokens: int  # a step's budget; decodes that exceed it get further ones

    @property
    def step_tokens(self) -> int:
        return -(-self.running // self.chunk_tokens) * self.chunk_tokens

    @property
    def chunk_pages(self) -> int:
        """Pages that a step's chunks may attend to: it bounds their time and scratch memory."""
        return max(-(-self.max_length // PAGE), 4096)


class Scheduler:
    def __init__(
        self, limits: Limits, pages: int, conservativeness: float = 1.0, reuse: bool = True
    ) -> None:
        self.limits, self.reuse = limits, reuse
        self.pool, self.table = PagePool(pages), Rows(limits.running, limits.max_length)
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self._reserved_share = min(RESERVED_SHARE * conservativeness, 1.0)
        self._calm_steps = self._retractions = 0
        self._admitted: dict[int, int] = {}
        self._stops_some_request = np.zeros(limits.vocab, bool)

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.table.requests

    def submit(self, submit: Submit) -> None:
        self.waiting[submit.id] = Request(submit)
        self._stops_some_request[list(submit.sampling.stop_tokens)] = True

    def abort(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        if request_id in self.table.row_of:
            self._release(self.table.row_of[request_id])

    def plan(self) -> Plan | None:
        """Every running decode, then as many prompt tokens as the budget allows."""
        table = self.table
        decodes, prompts = self._grow()
        table.computed[decodes] += 1
        budget = self.limits.chunk_tokens
        chunks = self._chunks(prompts.tolist(), budget - len(decodes) % budget)
        if not len(decodes) and not chunks:
            return None
        rows = np.concatenate([decodes, list(chunks)]).astype(int)
        counts = np.concatenate([np.ones_like(decodes), list(chunks.values())]).astype(int)
        plan = write_plan(table, rows, counts, self.limits.vocab)
        table.length[plan.step.sample_rows] += 1
        self._calm_steps += 1
        return plan

    def _grow(self) -> tuple[Array, Array]:
        """Give each decode a slot, retracting the newest requests if the pool has none."""
        table = self.table
        while True:
            rows = table.running()
            rows = rows[table.length[rows] < table.limit[rows]]
            decoding = table.length[rows] - table.computed[rows] == 1
            short = rows[table.length[rows] > table.held[rows] * PAGE]
            if len(short) <= self.pool.available:
                break
            request = self._release(next(reversed(table.requests)))
            self.waiting[request.id] = request
            self.waiting.move_to_end(request.id, last=False)
            self._calm_steps, self._retractions = 0, self._retractions + 1
        table.pages[short, table.held[short]] = self.pool.allocate(len(short))
        table.held[short] += 1
        return rows[decoding], rows[~decoding]

    def _chunks(self, begun: list[int], tokens: int) -> dict[int, int]:
        """Tokens to run by row: of prompts already begun, then of newly admitted ones."""
        table, chunks = self.table, {}
        pages = self.limits.chunk_pages
        reserved = self._reserve(table.running()) if self.waiting else 0
        while tokens > 0:
            if begun:
                row = begun.pop(0)
            elif (admitted := self._admit(reserved, pages)) is not None:
                row = admitted
                reserved += self._reserve(np.array([row]))
            else:
                break
            chunks[row] = int(min(table.length[row] - table.computed[row], tokens))
            table.computed[row] += chunks[row]
            tokens, pages = tokens - chunks[row], pages - table.held[row]
            # A layer writes all of a step's KV before it attends, so the next request may hit.
            self._publish(row)
        return chunks

    def _expected_pages(self, length: Array | int, limit: Array | int) -> Array:
        caution = max(1 - (1 - LEAST_CAUTION) * self._calm_steps / CAUTION_STEPS, LEAST_CAUTION)
        output = np.minimum(limit - length, MOST_RESERVED_TOKENS)
        return np.ceil((length + self._reserved_share * caution * output) / PAGE)

    def _reserve(self, rows: Array) -> int:
        expected = self._expected_pages(self.table.length[rows], self.table.limit[rows])
        return int((expected - self.table.held[rows]).sum())

    def _admit(self, reserved: int, page_budget: int) -> int | None:
        """Give the first waiting request a row and its prompt's pages, if there is room."""
        if not self.waiting or self.table.full:
            return None
        request = next(iter(self.waiting.values()))
        pages = -(-len(request.tokens) // PAGE)
        cached = self.pool.match(request.reusable_tokens, request.salt)
        expected = self._expected_pages(len(request.tokens), request.limit)
        needed = expected - len(cached) + self.pool.count_idle(cached)
        if pages > page_budget or needed + reserved > self.pool.available:
            return None
        del self.waiting[request.id]
        if not request.admitted:
            request.admitted, self._admitted[request.id] = True, len(cached) * PAGE
        self.pool.hold(cached)
        fresh = self.pool.allocate(pages - len(cached))
        return self.table.add(request, cached + fresh, len(cached) * PAGE)

    def _publish(self, row: int) -> None:
        if self.reuse:
            table = self.table
            confirmed = table.tokens[row, : min(table.computed[row], table.known[row])]
            self.pool.publish(table.pages_of(row), confirmed, table.requests[row].salt)

    def _release(self, row: int) -> Request:
        """The one way out of a row: for finished, aborted and retracted requests alike."""
        self._publish(row)
        self.pool.release(self.table.pages_of(row))
        return self.table.remove(row)

    def commit(self, plan: Plan, sampled: Sampled) -> Update:
        table, update = self.table, self.report()
        current = plan.generations == table.generation
        self._commit_logprobs(plan, sampled, current, update)
        kept = current[plan.step.sample_rows]
        rows, tokens = plan.step.sample_rows[kept], sampled.tokens[kept]
        table.tokens[rows, table.known[rows]] = tokens
        table.known[rows] += 1
        update.ids, update.tokens = table.ids[rows].tolist(), tokens.tolist()
        may_end = (table.known[rows] == table.limit[rows]) | self._stops_some_request[tokens]
        for index in np.flatnonzero(may_end)[::-1].tolist():
            row = int(rows[index])
            if reason := self._finish_reason(row, update.tokens[index]):
                request = self._release(row)
                update.finished[request.id] = reason
                if not request.sampling.max_tokens:
                    del update.ids[index], update.tokens[index]
                    update.logprobs.pop(request.id, None)
        update.load = self._load()
        return update

    def _finish_reason(self, row: int, token: int) -> Finish | None:
        request = self.table.requests[row]
        if token in request.sampling.stop_tokens and request.sampling.max_tokens:
            return "stop"
        return "length" if self.table.known[row] == request.limit else None

    def _commit_logprobs(
        self, plan: Plan, sampled: Sampled, current: Array, update: Update
    ) -> None:
        for index, row in enumerate(plan.step.sample_rows[plan.step.logprob_samples].tolist()):
            if current[row]:
                request = self.table.requests[row]
                update.logprobs[request.id] = _logprob(sampled.logprobs, index, request)
        first = 0
        for row, count in plan.scored:
            if current[row]:
                request = self.table.requests[row]
                request.next_score += count
                update.prompt_logprobs[request.id] = [
                    _logprob(sampled.scores, first + i, request) for i in range(count)
                ]
            first += count

    def report(self) -> Update:
        """An update with no tokens."""
        admitted, self._admitted = self._admitted, {}
        return Update(self._load(), [], [], admitted, {}, {}, {})

    def _load(self) -> Load:
        used = (self.pool.size - self.pool.available) * PAGE
        return Load(len(self.table.requests), len(self.waiting), used, self._retractions)


def _logprob(found: Logprobs | None, index: int, request: Request) -> Logprob:
    assert found is not None
    top = (index, slice(request.top_logprobs))
    value = float(found.values[index])
    return Logprob(value, found.top_tokens[top].tolist(), found.top_values[top].tolist())
