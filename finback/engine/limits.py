"""The bounds on a step, which the scheduler keeps and the runner is sized for."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from finback.arrays import Array, cdiv
from finback.config import PAGE
from finback.config.windows import Window

MAX_STEP_DRAFTS = 512  # of all sequences together
REPLAY_TOKENS = 32  # of a retracted request's output in one step, with batch invariance
STEP_MULTIPLE = 128  # on a GPU, a large step's tokens are padded to a multiple of it


@dataclass(frozen=True)
class Limits:
    """What the scheduler and the runner agree on at start-up."""

    vocab: int
    max_length: int  # of a prompt and its output: no more than the pool holds
    running: int  # requests at one time, so rows of the request table
    chunk_tokens: int  # a step's budget; decodes that exceed it get further ones
    drafts: int = 0  # for one sequence in one step
    draft_layer: bool = False  # whether an MTP layer makes them, and not n-gram lookup
    windows: tuple[Window, ...] = (None,)  # one for each page table
    page_tokens: int = PAGE  # in a page of the full table; a window's page always has PAGE
    invariant: bool = False  # whether a token's bits must not depend on the step that runs it
    # If prompts may skip the upper layers, the tokens after which those cache exact rows again.
    upper_warmup: int | None = None

    @property
    def page_span(self) -> int:
        """How many entries of a step's page table a page of the full table takes."""
        return self.page_tokens // PAGE

    @property
    def step_tokens(self) -> int:
        return cdiv(self.running, self.chunk_tokens) * self.chunk_tokens

    @property
    def samples(self) -> int:
        """In one step: one for each sequence, and one for each draft."""
        drafts = min(self.running * self.drafts, MAX_STEP_DRAFTS)
        return min(self.running + drafts, self.step_tokens)

    @property
    def spare_slots(self) -> int:
        """Past a sequence's end: for its drafts, and for the MTP layer's passes beyond those."""
        return 2 * self.drafts if self.draft_layer else self.drafts

    @property
    def sequence_pages(self) -> int:
        return cdiv(self.max_length + self.spare_slots, self.page_tokens) * self.page_span

    @property
    def chunk_pages(self) -> int:
        """Pages that a step's chunks may attend to: it bounds their time and scratch memory."""
        return max(self.sequence_pages, 4096)

    @property
    def decode_pages(self) -> int:
        """With batch invariance, the pages that a step's decodes and drafts may read between them.

        Their contexts are cut at fixed positions, so this bounds their partial results.
        """
        return max(2**16, (1 + self.drafts) * self.sequence_pages)

    @property
    def decode_kernel_pages(self) -> int:
        """Those, and the pages that replayed tokens may read."""
        return self.decode_pages + REPLAY_TOKENS * self.chunk_pages

    def window_reach(self, window: int) -> int:
        """The pages before its own that a query may read. Rejected drafts can move it back."""
        return cdiv(window - 1 + self.drafts, PAGE)

    def window_pages(self, window: int, tokens: int) -> int:
        """The most that a sequence holds for a window, in a step that runs `tokens` of it."""
        in_flight = 1 + self.drafts
        lookahead = 1 if self.draft_layer else 0
        own_pages = cdiv(lookahead + in_flight + tokens + self.spare_slots, PAGE) + 1
        num_windows = 2 if self.page_span > 1 else 1  # see `AnchoredWindowTable`
        return num_windows * self.window_reach(window) + own_pages

    def fitted_to(self, pool_pages: int) -> "Limits":
        """With a `max_length` that one sequence can reach in such a pool."""

        def pages_held(length: int) -> int:
            pages = cdiv(length + self.spare_slots, PAGE)
            return sum(
                min(pages, self.window_pages(window, self.chunk_tokens))
                if window
                else cdiv(pages, self.page_span)
                for window in self.windows
            )

        lengths = range(1, self.max_length + 1)
        return replace(self, max_length=bisect_right(lengths, pool_pages, key=pages_held))

    def placeholder(self, rows: Array, columns: Array | int) -> Array:
        """An id past the vocabulary, for a token that only the device has: see `FutureTokens`.

        Column 0 stands for a row's newest sample, and the columns after it for its drafts.
        """
        return self.vocab + rows * (self.drafts + 1) + columns
