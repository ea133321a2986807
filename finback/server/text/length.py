"""Learning that a text is too long without tokenising it whole.

A tokenizer needs about 100 bytes of memory for each byte of the text that it is given at once.
"""

from collections.abc import Callable, Iterable, Iterator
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
    return joint_overflow([text], encode, most, counted)


def joint_overflow(
    texts: Iterable[str], encode: Encode, most: int, counted: float
) -> Overflow | None:
    """Of the texts end to end, which are never joined whole."""
    tokens = 0
    characters = 0
    slack = 0
    for piece in _slices(texts):
        tokens += len(encode(piece).tokens)
        characters += len(piece)
        slack += CUT_TOKENS
        if tokens > counted + slack:
            break
    return Overflow(tokens, characters) if tokens > most + slack else None


def _slices(texts: Iterable[str]) -> Iterator[str]:
    piece = ""
    for text in texts:
        for start in range(0, len(text), SLICE):
            piece += text[start : start + SLICE]
            if len(piece) >= SLICE:
                yield piece
                piece = ""
    if piece:
        yield piece
