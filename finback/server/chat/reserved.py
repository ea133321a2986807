"""Keeping a caller's text from spelling the tokens that give a chat its structure.

A template joins its own markup and the caller's text into one string. Before that, a mark is put
inside each reserved token that the text spells, which also hides the token from the template's own
tests. Afterwards the tokens that are still whole are the template's. Each is renamed to a secret
alias, the marks are removed, and a tokenizer that knows these tokens only by alias does the rest.
"""

import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import groupby, pairwise
from typing import Any

import regex
import tokenizers

from finback.server.errors import ApiError
from finback.server.text.tokenizer import Tokenizer

# Digits, because no filter of a template's changes them. The first is unlike the others, so that
# digits beside a mark never shift where it is found.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(19))
MAX_MARKS = 2**18  # in one conversation
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, as a trie: DeepSeek has 800 that begin alike."""
    words = sorted(set(words))
    branches = [
        regex.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if "" in words:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class ReservedTokens:
    """The special tokens, and whatever else a chat format uses as markup."""

    def __init__(self, tokenizer: Tokenizer, markup: Collection[str]) -> None:
        """Markup that is no token is hidden from the template all the same."""
        spellings = tokenizer.special.union(markup)
        self.spelling = regex.compile(_any_of(spellings))
        self.beginnings = {word[:size] for word in spellings for size in range(1, len(word))}
        self.longest = max(map(len, spellings), default=0)
        secret = secrets.token_hex(8)
        self._aliases = {
            word: f"<{secret}{tokenizer.added[word]}>"
            for word in spellings.intersection(tokenizer.added)
        }
        self._whole_token = regex.compile(f"{_any_of(self._aliases)}(?!{MARK})")

        own = tokenizer.backend
        self._backend = tokenizers.Tokenizer(own.model)  # shared, not copied
        self._backend.normalizer = own.normalizer
        self._backend.pre_tokenizer = own.pre_tokenizer
        renamed = {
            token_id: tokenizers.AddedToken(
                self._aliases.get(token.content, token.content),
                **{flag: getattr(token, flag) for flag in FLAGS},
            )
            for token_id, token in own.get_added_tokens_decoder().items()
        }
        self._backend.add_tokens(list(renamed.values()))
        self._real_ids = {
            self._backend.token_to_id(token.content): token_id
            for token_id, token in renamed.items()
        }
        cuts = [
            token.content
            for token in renamed.values()
            if token.content.startswith(f"<{secret}") and _ignores_what_precedes(token, own)
        ]
        self._cut = regex.compile(_any_of(cuts))

    def parts(self, rendered: str) -> list[str]:
        """A prompt with its aliases, cut at markup into parts that can be tokenised separately."""
        aliased = unmarked(self._whole_token.sub(lambda found: self._aliases[found[0]], rendered))
        starts = [found.start() for found in self._cut.finditer(aliased)]
        return [aliased[start:end] for start, end in pairwise([0, *starts, len(aliased)])]

    def encode(self, parts: list[str]) -> list[list[int]]:
        # Only the batch forms let other threads run.
        encodings = self._backend.encode_batch_fast(parts, add_special_tokens=False)
        return [[self._real_ids.get(token, token) for token in each.ids] for each in encodings]


def _ignores_what_precedes(token: tokenizers.AddedToken, backend: tokenizers.Tokenizer) -> bool:
    """A tokenizer splits its text at added tokens first, so most can as well begin a text."""
    if token.lstrip or token.single_word:
        return False
    if not token.normalized or backend.normalizer is None:
        return True
    # It is found only after normalising, which may add to a text's start or trim its end.
    normalize = backend.normalizer.normalize_str
    return normalize("a ") + normalize(token.content) == normalize(f"a {token.content}")


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


class Marker:
    """Marks the texts of one conversation."""

    def __init__(self, reserved: ReservedTokens) -> None:
        self._reserved = reserved
        self._marks = 0

    def text(self, text: str, keep: Collection[str] = ()) -> str:
        """The tags in `keep` stay whole."""
        pieces = []
        position = 0
        for start in self._starts(text, keep):
            self._marks += 1
            if self._marks > MAX_MARKS:
                raise ApiError(f"messages: at most {MAX_MARKS} special tokens as text", "messages")
            pieces.append(text[position : start + 1])
            position = start + 1
        return MARK.join([*pieces, text[position:]])

    def _starts(self, text: str, keep: Collection[str]) -> Iterable[int]:
        reserved = self._reserved
        after = 0
        for found in reserved.spelling.finditer(text, overlapped=True):
            after = found.start() + 1
            if found[0] not in keep:
                yield found.start()
        # The text that the template puts next could finish a token that this one begins.
        trimmed = text.rstrip()
        for start in range(max(len(trimmed) - reserved.longest, after), len(trimmed)):
            if trimmed[start:] in reserved.beginnings:
                yield start

    def json(self, value: Any) -> Any:
        return _with_each_text(value, self.text)

    def definition(self, value: Any) -> Any:
        """Qwen3-Coder's template makes tags of a schema's keys, so `|im_end|` would be a token."""
        return _with_each_text(value, self._tag_name)

    def _tag_name(self, text: str) -> str:
        marked = self.text(text)
        name = text[: self._reserved.longest]
        if any(self._reserved.spelling.match(f"{lead}{name}>") for lead in ("<", "</")):
            return marked[:1] + MARK + marked[1:]
        return marked


def _with_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_each_text(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_each_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
