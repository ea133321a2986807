"""Which tokens run in each step. Pure Python and NumPy: it needs no model.

A request is its tokens and how many of them have KV, so a prefix hit, a chunk and a resumed
request are one case. A step's `plan` may come before the previous step's `commit`, and its `draw`
may not. Pages and rows can be reused at once, because the device runs steps in order.
"""

import itertools

import numpy as np
from llguidance import LLMatcher

from finback.arrays import Array
from finback.config import PAGE
from finback.engine.limits import MOST_DRAFTS, Limits
from finback.engine.messages import Load, Submit, Update
from finback.engine.scheduler.commit import commit_scores, commit_tokens
from finback.engine.scheduler.draft_length import StepSeconds, choose_depths
from finback.engine.scheduler.forward_step import Plan, write_plan
from finback.engine.scheduler.page_pool import PagePool
from finback.engine.scheduler.sample_step import SamplePlan, write_draw
from finback.engine.scheduler.table import Request, RequestTable
from finback.engine.scheduler.waiting import Waiting
from finback.engine.step import StepOutput

# Admission keeps pages for a share of the output that running requests may still produce. The
# share falls while all goes well, and starts afresh after a retraction.
RESERVED_SHARE = 0.7
LEAST_CAUTION, CAUTION_STEPS = 0.14, 600
MOST_RESERVED_TOKENS = 4096


class Scheduler:
    def __init__(
        self, limits: Limits, pages: int, conservativeness: float = 1.0, reuse: bool = True,
        step_seconds: StepSeconds = np.ones_like,
    ) -> None:  # fmt: skip
        self.limits, self.reuse, self._step_seconds = limits, reuse, step_seconds
        self.pool, self.table = PagePool(pages, int(limits.draft_layer)), RequestTable(limits)
        self.waiting, self._arrivals = Waiting(), itertools.count()
        self._reserved_share = min(RESERVED_SHARE * conservativeness, 1.0)
        self._calm_steps = self._retractions = 0
        self._admitted: dict[int, int] = {}
        self._stops_some_request = np.zeros(limits.vocab, bool)

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.table.requests

    def submit(self, submit: Submit, matcher: LLMatcher | None = None) -> None:
        request = Request(submit, next(self._arrivals), matcher)
        self.waiting.add(request)
        self._stops_some_request[request.stop_tokens] = True

    def abort(self, request_id: int) -> None:
        self.waiting.remove(request_id)
        if request_id in self.table.row_of:
            self._release(self.table.row_of[request_id])

    def plan(self) -> Plan:
        """Every running decode and its drafts, then as many prompt tokens as the budget allows."""
        table, limits = self.table, self.limits
        decodes, prompts = self._grow()
        budget = limits.chunk_tokens - len(decodes) % limits.chunk_tokens
        budget = min(budget, limits.step_tokens - len(decodes))
        depths, passes = self._depths(decodes, min(budget // 2, MOST_DRAFTS))
        table.computed[decodes] += 1 + depths
        chunks = self._chunks(prompts.tolist(), budget - depths.sum())
        rows = np.concatenate([decodes, list(chunks)]).astype(int)
        counts = np.concatenate([1 + depths, list(chunks.values())]).astype(int)
        depths = np.append(depths, np.zeros(len(chunks), int))
        plan = write_plan(table, limits, rows, counts, depths, passes)
        table.length[plan.rows] += plan.samples
        self._calm_steps += bool(len(rows))
        return plan

    def _depths(self, rows: Array, most: int) -> tuple[Array, int]:
        """Each row's drafts for this step, and how many to make for the next."""
        if not self.limits.drafts:
            return np.zeros_like(rows), 0
        table = self.table
        wanted = choose_depths(table, rows, most, self._step_seconds)
        room = np.minimum(table.drafted[rows], table.limit[rows] - table.length[rows] - 1)
        passes = int(wanted.max(initial=1)) if self.limits.draft_layer else self.limits.drafts
        return np.minimum(wanted, room), passes

    def draw(self, plan: Plan) -> SamplePlan:
        drawn = write_draw(self.table, self.limits, plan)
        rows = drawn.draw.rows
        self.table.drafted[rows] = plan.passes
        self.table.entered[rows] = self.table.known[rows]
        return drawn

    def _grow(self) -> tuple[Array, Array]:
        """Give each decode a slot, retracting the newest requests if the pool has none."""
        table = self.table
        while True:
            rows = table.running()
            rows = rows[table.length[rows] < table.limit[rows]]
            decoding = table.length[rows] - table.computed[rows] == 1
            short = rows[table.length[rows] + self.limits.spare_slots > table.held[rows] * PAGE]
            if len(short) <= self.pool.available:
                break
            self.waiting.add(self._release(next(reversed(table.requests))))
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
            if self.reuse:
                self.pool.publish(*self._cacheable(row))
        return chunks

    def _expected_pages(self, length: Array | int, limit: Array | int) -> Array:
        caution = max(1 - (1 - LEAST_CAUTION) * self._calm_steps / CAUTION_STEPS, LEAST_CAUTION)
        output = np.minimum(limit - length, MOST_RESERVED_TOKENS)
        slots = length + self.limits.spare_slots + self._reserved_share * caution * output
        return np.ceil(slots / PAGE)

    def _reserve(self, rows: Array) -> int:
        """The further pages that these rows are expected to take."""
        expected = self._expected_pages(self.table.length[rows], self.table.limit[rows])
        # After rejected drafts a row may hold more than that, but it gives none back.
        return int(np.maximum(expected - self.table.held[rows], 0).sum())

    def _admit(self, reserved: int, page_budget: int) -> int | None:
        """Give the first waiting request a row and its prompt's pages, if there is room."""
        if not self.waiting or self.table.full:
            return None
        request = self.waiting.first()
        pages = -(-(len(request.tokens) + self.limits.spare_slots) // PAGE)
        reusable = request.tokens[: request.reusable_tokens + self.pool.next_tokens]
        cached = self.pool.match(reusable, request.salt)
        expected = self._expected_pages(len(request.tokens), request.limit)
        needed = expected - len(cached) + self.pool.count_idle(cached)
        if pages > page_budget or needed + reserved > self.pool.available:
            return None
        self.waiting.remove(request.id)
        if not request.admitted:
            request.begin()
            self._admitted[request.id] = len(cached) * PAGE
        self.pool.hold(cached)
        fresh = self.pool.allocate(pages - len(cached))
        return self.table.add(request, cached + fresh, len(cached) * PAGE)

    def _cacheable(self, row: int) -> tuple[list[int], Array, str]:
        """A row's pages, those of its tokens whose KV is certain, and its salt."""
        table = self.table
        confirmed = min(table.computed[row] + self.pool.next_tokens, table.known[row])
        return table.pages_of(row), table.tokens[row, :confirmed], table.requests[row].salt

    def _release(self, row: int) -> Request:
        """The one way out of a row: for finished, aborted and retracted requests alike."""
        if self.reuse:
            self.pool.retire(*self._cacheable(row))
        else:
            self.pool.release(self.table.pages_of(row))
        return self.table.remove(row)

    def commit(self, drawn: SamplePlan, sampled: StepOutput) -> Update:
        update = self.report()
        update.prefill_tokens = drawn.plan.prefill_tokens
        commit_scores(self.table, drawn, sampled, update)
        commit_tokens(self.table, drawn, sampled, self._stops_some_request, update)
        for request_id in update.finished:
            self._release(self.table.row_of[request_id])
        if "not finite" in update.finished.values():  # its KV must not reach another request
            self.pool.forget()
        update.load = self._load()
        return update

    def report(self) -> Update:
        """An update with no tokens."""
        admitted, self._admitted = self._admitted, {}
        return Update(self._load(), admitted)

    def _load(self) -> Load:
        return Load(
            running=len(self.table.requests),
            waiting=len(self.waiting),
            used_tokens=(self.pool.size - self.pool.available) * PAGE,
            retractions=self._retractions,
            waiting_tokens=self.waiting.prompt_tokens,
        )
