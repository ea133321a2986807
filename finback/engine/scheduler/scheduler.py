"""Which tokens run in each step. Pure Python and NumPy: it needs no model."""

import itertools
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher

from finback.arrays import NOTHING, Array
from finback.engine.limits import MAX_STEP_DRAFTS, Limits
from finback.engine.messages import Load, Submit, Update
from finback.engine.scheduler.admission import Admission
from finback.engine.scheduler.budget import ChunkSeconds, Prefill, PrefillBudget
from finback.engine.scheduler.chunking import Chunking, InvariantChunking
from finback.engine.scheduler.commit import commit_prompt_logprobs, commit_tokens
from finback.engine.scheduler.draft_length import StepSeconds, choose_num_drafts
from finback.engine.scheduler.forward_step import ForwardPlan, build_forward_plan
from finback.engine.scheduler.kv_manager import KVManager
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.sample_step import SamplePlan, build_sample_plan
from finback.engine.scheduler.shallow_pass import add_shallow_pass, choose_shallow_tokens
from finback.engine.scheduler.table import RequestTable
from finback.engine.scheduler.waiting import WaitingQueue
from finback.engine.step import StepOutput


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and speculation.

    A request is its tokens and how many of them have KV, so a prefix hit, a chunk and a resumed
    request are one case. The scheduler counts tokens, and leaves pages to its `KVManager`.

    Each step takes three calls: `plan_forward`, `plan_sample` and `commit`. A step's `plan_forward`
    may come before the previous step's `commit`, and its `plan_sample` may not: see `OverlapLoop`.
    Rows can be reused at once, as pages can, because the device runs steps in order.
    """

    def __init__(
        self,
        limits: Limits,
        pool_pages: int,
        conservativeness: float = 1.0,
        prefix_caching: bool = True,
        step_seconds: StepSeconds = np.ones_like,
        chunk_seconds: ChunkSeconds = lambda start, count: 0,
        host_pages: int = 0,
    ) -> None:
        self.limits = limits
        self.is_paused = False  # it then plans only empty steps
        self.waiting = WaitingQueue()
        self.table = RequestTable(limits)
        self.kv = KVManager(self.table, limits, pool_pages, prefix_caching, host_pages)
        self.admission = Admission(self.waiting, self.table, self.kv, conservativeness)
        self._budget = PrefillBudget(limits, chunk_seconds)
        self._chunking = (InvariantChunking if limits.invariant else Chunking)(self.table, limits)
        self._step_seconds = step_seconds
        self._arrivals = itertools.count()
        self._num_retractions = 0
        self._copies_done = 0  # a copy that a step waits for counts as done
        self._stops_some_request = np.zeros(limits.vocab, bool)  # by token
        self._num_weight_updates = 0
        self._salt_prefix = ""  # keeps the KV of each set of weights apart

    @property
    def idle(self) -> bool:
        return self.is_paused or (not self.waiting and not self.table.requests)

    def submit(self, submit: Submit, matcher: LLMatcher | None = None) -> None:
        request = Request(submit, next(self._arrivals), matcher)
        request.salt = self._salt_prefix + request.salt
        self.waiting.add(request)
        self._stops_some_request[request.stop_tokens] = True

    def abort(self, request_id: int) -> None:
        self.waiting.remove(request_id)
        if request_id in self.table.row_of:
            self._release(self.table.row_of[request_id])

    def retract_all(self) -> None:
        for row in list(self.table.requests):
            self.waiting.add(self._release(row))

    def outdate_cache(self) -> None:
        """The weights have changed. Only requests that are running keep their KV.

        Those go on caching their pages, so all other requests move to new salts.
        """
        self.kv.flush()
        old_prefix = self._salt_prefix
        self._num_weight_updates += 1
        self._salt_prefix = f"weights {self._num_weight_updates}/"
        requests = []
        while self.waiting:
            requests.append(self.waiting.first())
            self.waiting.remove(requests[-1].id)
        for request in requests:
            request.salt = self._salt_prefix + request.salt.removeprefix(old_prefix)
            self.waiting.add(request)

    def plan_forward(self, copies_done: int = 0) -> ForwardPlan:
        """Every running decode and its drafts, then as many prompt tokens as the budget allows.

        A request whose pages are still being copied is skipped, unless nothing else can run.
        """
        table = self.table
        self._copies_done = max(self._copies_done, copies_done)
        running = NOTHING if self.is_paused else self._grow_or_retract()
        running = running[self.kv.ready_after[running] <= self._copies_done]
        decodes, unfinished = self._chunking.split(running)
        budget = self._budget_after(len(decodes))

        num_drafts, num_next_drafts = self._plan_drafts(decodes, min(budget // 2, MAX_STEP_DRAFTS))
        decode_counts = 1 + num_drafts
        table.num_computed[decodes] += decode_counts
        chunks = self._plan_prefills(unfinished.tolist(), budget - int(num_drafts.sum()))
        if not len(decodes) and not chunks and (copy := self._next_awaited_copy()):
            return self.plan_forward(copy)  # the device waits, so that the host need not

        shallow = choose_shallow_tokens(table, self.kv, self.limits, chunks)
        rests = {row: rest for row in chunks if (rest := chunks[row] - shallow.get(row, 0))}
        plan = build_forward_plan(
            table,
            self.kv,
            self.limits,
            rows=np.concatenate([decodes, list(rests)]).astype(int),
            counts=np.concatenate([decode_counts, list(rests.values())]).astype(int),
            num_drafts=np.concatenate([num_drafts, np.zeros(len(rests), int)]),
            num_next_drafts=num_next_drafts,
        )
        if shallow:
            add_shallow_pass(plan, table, self.kv, chunks, shallow)
        table.num_planned[plan.rows] += plan.num_samples
        if plan.step.has_tokens:
            self.admission.steps_since_retraction += 1
        return plan

    def plan_sample(self, forward: ForwardPlan) -> SamplePlan:
        """The second half of a step. Every earlier step must have been committed."""
        plan = build_sample_plan(self.table, self.kv, self.limits, forward)
        rows = plan.step.rows
        self.table.num_proposed[rows] = forward.num_next_drafts
        self.table.num_seen[rows] = self.table.num_confirmed[rows]
        return plan

    def commit(self, plan: SamplePlan, output: StepOutput) -> Update:
        """Take in a step's results, end the requests that they finish, and say what is new."""
        # Its load is filled in last, once the finished requests have given up their pages.
        update = Update(Load(), self.admission.take_cached_tokens())
        update.prefill_tokens = plan.forward.prefill_tokens
        commit_prompt_logprobs(self.table, plan, output, update)
        commit_tokens(self.table, plan, output, self._stops_some_request, update)
        for request_id in update.finished:
            self._release(self.table.row_of[request_id])
        if "not finite" in update.finished.values():  # its KV must not reach another request
            self.kv.forget()
        update.load = self._load()
        return update

    def report(self) -> Update:
        """An update with no tokens."""
        return Update(self._load(), self.admission.take_cached_tokens())

    def _grow_or_retract(self) -> Array:
        """Make room for each decode, retracting requests while the pool has none.

        Returns the rows that have tokens to run. The others only wait for their last step.
        """
        table = self.table
        while table.requests:
            rows = table.running()
            rows = rows[table.num_planned[rows] < table.max_length[rows]]
            if self.kv.grow(rows):
                return rows
            # The lowest priority, and of those the newest, which has the least work to lose.
            victim = min(reversed(table.requests), key=lambda row: table.requests[row].priority)
            self.waiting.add(self._release(victim))
            self.admission.steps_since_retraction = 0
            self._num_retractions += 1
        return NOTHING

    def _next_awaited_copy(self) -> int | None:
        awaited = self.kv.ready_after[self.table.running()]
        return min(awaited[awaited > self._copies_done].tolist(), default=None)

    def _budget_after(self, num_decodes: int) -> int:
        """Tokens for drafts and prompts: what the decodes leave of the last chunk they reach."""
        chunk_tokens = self.limits.chunk_tokens
        return min(chunk_tokens - num_decodes % chunk_tokens, self.limits.step_tokens - num_decodes)

    def _plan_drafts(self, rows: Array, budget: int) -> tuple[Array, int]:
        """How many drafts each row verifies in this step, and how many to make for the next."""
        if not self.limits.drafts:
            return np.zeros(len(rows), int), 0
        table = self.table
        worthwhile = choose_num_drafts(table, rows, budget, self._step_seconds)
        room = table.max_length[rows] - table.num_planned[rows] - 1
        num_drafts = np.minimum(worthwhile, np.minimum(table.num_proposed[rows], room))
        if self.limits.draft_layer:  # each draft takes a pass of the MTP layer
            return num_drafts, int(worthwhile.max(initial=1))
        return num_drafts, self.limits.drafts

    def _plan_prefills(self, unfinished: list[int], tokens: int) -> dict[int, int]:
        """Each row's chunk, in tokens: of prompts already begun, then of newly admitted ones.

        If the begun ones would fill the step, those that half of it can finish go first. The
        begun ones then get only the other half, so that those first tokens come sooner.
        """
        chunks: dict[int, int] = {}
        if self.is_paused or (not unfinished and not self.waiting):
            return chunks
        admit = self.admission.admit
        left_of = self._chunking.next_prefill
        budget = self._budget
        row: int | None
        budget.begin_step(tokens)
        self.admission.begin_step()

        def run(row: int, take: Callable[[Prefill], int]) -> None:
            if self.kv.ready_after[row] <= self._copies_done and (count := take(left_of(row))):
                chunks[row] = count
                self.table.num_computed[row] += count
                self.kv.publish(row)

        if not budget.is_spent and budget.is_filled_by(map(left_of, unfinished)):
            budget.keep_half(left_of(unfinished[0]))
            for row in unfinished[1:]:
                if budget.fits_whole(left_of(row)):
                    run(row, budget.take_whole)
            while (row := admit(budget.fits_whole)) is not None:
                run(row, budget.take_whole)
            if chunks:
                budget.end_early()
        for row in unfinished:
            if row not in chunks and not budget.is_spent and budget.fits_context(left_of(row)):
                run(row, budget.take_chunk)
        while not budget.is_spent and (row := admit(budget.fits_context)) is not None:
            run(row, budget.take_chunk)
        return chunks

    def _release(self, row: int) -> Request:
        """The one way out of a row: for finished, aborted and retracted requests alike."""
        self.kv.release(row)
        return self.table.remove(row)

    def _load(self) -> Load:
        return Load(
            running=len(self.table.requests),
            waiting=len(self.waiting),
            used_tokens=self.kv.used_tokens,
            retractions=self._num_retractions,
            waiting_tokens=self.waiting.prompt_tokens,
            host_tokens=len(self.kv.pool.host.pages) * self.limits.page_tokens,
            restored_tokens=self.kv.pool.copies.restored_pages * self.limits.page_tokens,
        )
