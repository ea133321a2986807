"""A pretend device for the scheduler, whose every output depends on the whole context."""

from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from finback.arrays import cdiv, ragged_range
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.overlap import OverlapLoop
from finback.engine.scheduler.scheduler import Scheduler
from finback.engine.step import NO_DRAFT, Logprobs, Penalties, StepOutput, decode_step, encode_step

VOCAB, STOP = 50, 7


def digest(tokens):
    return hash(tuple(map(int, tokens))) % 1_000_003


class Device:
    """A slot's KV is its token, so a wrong, stale or unwritten page changes the next token.

    With an MTP layer a slot also holds the token after it. One draft in `wrong_every` is wrong.
    It keeps the penalty table as it is told to, and checks that against each sample's context.
    A copy to or from the host is made only `copy_delay` steps late, or when a step waits for it.

    A window's slot holds a number that stands for all the tokens up to it, as real KV does. Each
    query checks every slot of its window. A window's page is the start of a wide page's memory.

    With batch invariance a slot also holds which kernel ran its token, as their roundings differ.

    With upper layers, a window's slot also holds how many of them cached exact rows for it.
    """

    def __init__(self, pages, limits, wrong_every, host_pages, copy_delay, upper_layers=0):
        self.limits = limits
        self.wrong_every = wrong_every
        self.seen = np.full((limits.running, VOCAB), -1)
        self.memory = np.full((4, pages, limits.page_tokens), -1)
        self.cache, self.mtp_cache, self.was_decoded, self.depths = self.memory.reshape(4, -1, PAGE)
        self.upper_layers = upper_layers
        self.prompt_lengths = None  # by row; only the test looks at them
        self.host = np.full((4, host_pages, limits.page_tokens), -1)
        self.copy_delay = copy_delay
        self.late_copies = deque()  # each with the step at which it is due
        self.num_copied = 0
        self.idle_calls = 0
        # Both by token id or placeholder, as in `FutureTokens`.
        self.resolved = np.arange(limits.placeholder(limits.running, 0))
        self.rollback = np.zeros_like(self.resolved)
        self.prefixes = {}  # by such a number: the one before it, and its tokens
        self.steps = []
        self.sample_step_bytes = []

    def locate(self, step, table_index=0):
        """Each token's page table and position, and each token's slot."""
        pages = np.split(step.pages, len(self.limits.windows))[table_index]
        if self.limits.windows[table_index]:
            pages = pages * self.limits.page_span
        tables = np.split(pages, cdiv(step.starts + step.counts, PAGE).cumsum()[:-1])
        positions = ragged_range(step.starts, step.counts) - self.rollback[step.tokens]
        token_tables = [tables[i] for i in np.arange(len(step.counts)).repeat(step.counts)]
        where = list(zip(token_tables, positions, strict=True))
        slots = [table[position // PAGE] * PAGE + position % PAGE for table, position in where]
        assert len(set(slots)) == len(slots)
        return where, slots

    def context(self, index):
        """The tokens up to this one. Every page table must tell the same."""
        contexts = []
        for window, (where, _) in zip(self.limits.windows, self.located, strict=True):
            table, position = where[index]
            tokens = self.cache[table].ravel()[: position + 1].tolist()
            contexts.append(self.check_window(tokens[-window:]) if window else tokens)
        assert all(each == contexts[0] for each in contexts)
        return contexts[0]

    def check_window(self, numbers):
        """Returns the tokens that the last number stands for."""
        assert [self.prefixes[number][0] for number in numbers[1:]] == numbers[:-1]
        return list(self.prefixes[numbers[-1]][1])

    def copy(self, copy):
        copy = decode_step(encode_step(copy))
        self.late_copies.append((copy, len(self.steps) + self.copy_delay))
        self.make_copies()

    def copies_done(self):
        """Time passes without steps too, though slowly, so that copies stay late."""
        self.idle_calls += 1
        if self.idle_calls % 20 == 0:
            self.make_copies(self.num_copied + 1)
        return self.num_copied

    def make_copies(self, awaited=0):
        while self.late_copies:
            copy, due = self.late_copies[0]
            if due > len(self.steps) and copy.number > awaited:
                break
            if copy.to_host:
                self.host[:, copy.host_pages] = self.memory[:, copy.pages]
            else:
                self.memory[:, copy.pages] = self.host[:, copy.host_pages]
            self.num_copied = self.late_copies.popleft()[0].number

    def forward(self, step):
        step = decode_step(encode_step(step))  # as the other ranks get it
        self.make_copies(step.after_copy)
        self.steps.append(step)
        self.idle_calls = 0
        if step.shallow:
            self.run_pass(step.shallow, is_shallow=True)
        self.run_pass(step, is_shallow=False)

    def run_pass(self, step, is_shallow):
        self.located = [self.locate(step, index) for index in range(len(self.limits.windows))]
        self.where, self.slots = self.located[0]
        tokens = self.resolved[step.tokens].tolist()
        for window, (where, slots) in zip(self.limits.windows, self.located, strict=True):
            if window:
                self.run_window(window, where, slots, tokens)
            else:
                self.cache.flat[slots] = tokens
        if self.limits.invariant:
            self.note_kernels(step)
        if self.upper_layers:
            self.note_depths(is_shallow)

    def least_depth(self, table, position):
        """In the window of a query at this position, without its own slot."""
        seen = self.depths[table].ravel()[max(position + 1 - self.limits.windows[-1], 0) : position]
        return seen.min(initial=self.upper_layers)

    def note_depths(self, is_shallow):
        """A layer's row is exact if the layer before it saw only exact rows."""
        where, slots = self.located[-1]
        for index in np.argsort([position for _, position in where]):
            seen = self.least_depth(*where[index])
            assert seen >= 0
            self.depths.flat[slots[index]] = 0 if is_shallow else min(seen + 1, self.upper_layers)
            if is_shallow:  # even the lower layers must find their context
                self.context(index)

    def note_kernels(self, step):
        is_decoding = np.arange(len(step.counts)) < step.num_decoding
        self.was_decoded.flat[self.slots] = is_decoding.repeat(step.counts)
        assert not (step.starts[~is_decoding] % PAGE).any()
        lengths = ragged_range(step.starts, step.counts)[is_decoding.repeat(step.counts)] + 1
        assert cdiv(lengths, PAGE).sum() <= self.limits.decode_kernel_pages

    def check_kernels(self, step):
        """The prefill kernel made all of a sample's prompt, and the decode kernel the rest."""
        first_samples = step.verify.sample_indices[:, 0] if step.verify else slice(None)
        for row, index in zip(step.rows, step.token_indices[first_samples], strict=True):
            table, position = self.where[index]
            is_output = np.arange(position + 1) >= self.prompt_lengths[row]
            assert (self.was_decoded[table].ravel()[: position + 1] == is_output).all()

    def run_window(self, window, where, slots, tokens):
        # By position, since a sequence may hit the pages that another writes in this step.
        for index in np.argsort([position for _, position in where]):
            table, position = where[index]
            seen = self.cache[table].ravel()[max(position + 1 - window, 0) : position].tolist()
            prefix = (*(self.check_window(seen) if seen else ()), tokens[index])
            assert len(prefix) == position + 1
            self.prefixes[hash(prefix)] = (seen[-1] if seen else None, prefix)
            self.cache.flat[slots[index]] = hash(prefix)

    def sample(self, step):
        def digests(indices):
            if self.upper_layers:
                where, _ = self.located[-1]
                depths = {self.least_depth(*where[i]) for i in indices}
                assert depths <= {self.upper_layers}, "logits from rows that are not exact"
            return np.array([digest(self.context(i)) for i in indices], int)

        def logprobs(values):
            return Logprobs(values, *np.zeros((2, len(values), 0)))

        self.sample_step_bytes.append(len(encode_step(step)))
        step = decode_step(encode_step(step))
        if new := step.histories:
            self.seen[new.rows] = 0
            self.seen[new.rows.repeat(new.prompt_lengths), new.prompts] = 1
            self.seen[new.output_rows, new.output_tokens] = 1 + new.output_counts
        if step.penalties:
            self.check_penalties(step)
        if self.limits.invariant:
            self.check_kernels(step)
        if (read := self.steps[-1].read_tokens) is not None:
            assert np.isin([*step.token_indices, *step.prompt_logprob_indices], read).all()
        sampled = digests(step.token_indices)
        prompt_values = digests(step.prompt_logprob_indices) + step.prompt_logprob_tokens
        output = StepOutput(
            tokens=sampled % VOCAB,
            logprobs=logprobs(sampled[step.logprob_samples]),
            prompt_logprobs=logprobs(prompt_values),
        )
        if step.verify:
            output = self.verify_and_draft(step, output)
        else:
            self.resolved[self.limits.placeholder(step.rows, 0)] = output.tokens
        return SimpleNamespace(result=lambda: output)

    def check_penalties(self, step):
        """A test's request gives its prompt's length as its repetition penalty."""

        def enter(entries, tokens):
            for token in tokens:
                entries[token] = max(entries[token], 1) + 1
            return entries

        for one in map(Penalties._make, zip(*step.penalties, strict=True)):
            enter(self.seen[one.rows], one.confirmed[one.confirmed >= 0])
            for column in range(one.sample_counts):
                context = self.context(step.token_indices[one.first_samples + column])
                wanted = np.isin(np.arange(VOCAB), context).astype(int)
                wanted += np.bincount(context[int(one.repetition) :], minlength=VOCAB)
                assert (enter(self.seen[one.rows].copy(), one.drafts[:column]) == wanted).all()

    def verify_and_draft(self, step, output):
        verify = step.verify
        num_accepted = (output.tokens[verify.sample_indices] != verify.drafts).argmax(1)
        drafts = []
        if self.limits.draft_layer:
            self.mtp_cache.flat[self.slots] = self.steps[-1].next_tokens
            self.mtp_cache.flat[[self.slots[i] for i in step.token_indices]] = output.tokens
        for i, row in enumerate(step.rows):
            last = verify.sample_indices[i, num_accepted[i]]
            tokens = [*self.context(step.token_indices[last]), output.tokens[last]]
            table, position = self.where[step.token_indices[last]]
            dropped = len(tokens) - (verify.history_lengths[i] + num_accepted[i] + 1)
            assert dropped <= max(len(tokens) - (self.limits.windows[0] or np.inf), 0)
            assert self.steps[-1].pages[verify.page_offsets[i]] == table[dropped // PAGE]
            if self.limits.draft_layer:
                successors = self.mtp_cache[table].ravel()[dropped : position + 1].tolist()
                assert successors == tokens[dropped + 1 :]
            for _ in range(self.limits.drafts):
                error = 1 if digest(tokens) % self.wrong_every == 0 else 0
                tokens.append((digest(tokens) + error) % VOCAB)
            placeholders = self.limits.placeholder(row, np.arange(self.limits.drafts + 1))
            self.resolved[placeholders] = tokens[-len(placeholders) :]
            num_drafts = np.count_nonzero(verify.drafts[i] != NO_DRAFT)
            self.rollback[placeholders] = num_drafts - num_accepted[i]
            drafts.append(tokens[-self.limits.drafts :])
        for mtp_step in verify.mtp_steps:
            _, slots = self.locate(mtp_step)
            self.mtp_cache.flat[slots] = -1
        return output._replace(
            num_accepted=num_accepted, drafts=np.reshape(drafts, (-1, self.limits.drafts))
        )


def engine(
    pages=100, running=8, chunk=1000, conservativeness=0.0, prefix_caching=True, drafts=(0, False),
    wrong_every=7, host_pages=0, copy_delay=0, windows=(None,), max_length=None,
    page_tokens=PAGE, invariant=False, upper_layers=0, **more
):  # fmt: skip
    limits = Limits(
        VOCAB, max_length or pages * page_tokens, running, chunk, *drafts, windows, page_tokens
    )
    warmup = (upper_layers - 1) * (windows[-1] - 1) if upper_layers else None
    limits = replace(limits, invariant=invariant, upper_warmup=warmup).fitted_to(pages)
    device = Device(pages, limits, wrong_every, host_pages, copy_delay, upper_layers)
    scheduler = Scheduler(
        limits, pages, conservativeness, prefix_caching, host_pages=host_pages, **more
    )
    device.prompt_lengths = scheduler.table.prompt_length
    return OverlapLoop(scheduler, device), device


def alone(submit):
    """The tokens, logprobs and prompt logprobs that a request must get."""
    prompt = submit.prompt
    tokens = list(prompt)
    values = []
    while len(values) < submit.sampling.max_tokens:
        values.append(digest(tokens))
        tokens.append(values[-1] % VOCAB)
        if tokens[-1] in submit.sampling.stop_tokens:
            break
    first = submit.prompt_logprobs_from or len(prompt)
    prompt_logprobs = [digest(prompt[:i]) + prompt[i] for i in range(first, len(prompt))]
    return tokens[len(prompt) :], values if submit.top_logprobs is not None else [], prompt_logprobs


def prompt_of(family, shared, own=0):
    """Prompts of one family begin alike."""
    common = np.random.default_rng(family).integers(VOCAB, size=shared).tolist()
    return common + np.random.default_rng(100 + own).integers(VOCAB, size=own).tolist()
