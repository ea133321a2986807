"""Learning that a text is too long without tokenising it whole.

A tokenizer needs about 100 bytes of memory for each byte of the text that it is given at once.
"""

from collections.abc import Callable
from typing import NamedTuple

from finback.server.text.tokenizer import Encoded

Encode = Callable[[str], Encoded]

USUAL_BYTES = 5  # more than a token of ordinary text has
SLICE = 2**16  # characters
CUT_TOKENS = 64  # that a cut in the middle of a word may add


class Overflow(NamedTuple):
    """A beginning of a text that has too many tokens."""

    tokens: int  # within a few for each slice
    characters: int


def overflow(text: str, encode: Encode, most: int, counted: float) -> Overflow | None:
    """None if the text is short or may fit `most` tokens, and so is safe to tokenise whole.

    Counting stops soon after `counted` tokens.
    """
    if len(text) <= USUAL_BYTES * most and len(text.encode()) <= USUAL_BYTES * most:
        return None
    tokens = 0
    slices = 0
    while slices * SLICE < len(text) and tokens <= counted + slices * CUT_TOKENS:
        tokens += len(encode(text[slices * SLICE : (slices + 1) * SLICE]).tokens)
        slices += 1
    return Overflow(tokens, slices * SLICE) if tokens > most + slices * CUT_TOKENS else None
