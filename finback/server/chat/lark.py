"""Writing a grammar in llguidance's Lark, for one tokenizer.

llguidance lets no text match an added token, so those go by their ids. Its lexer takes the longest
match and never backs up, so free text must end at a token or at a lazy lexeme.
"""

import json
import re
from collections.abc import Collection
from itertools import groupby

from finback.server.grammar.build import Grammars
from finback.server.schemas import Json
from finback.server.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
# Where a JSON answer that begins like a call would be cut, since the lexer cannot back up.
JSON_CUTS = r"\{|: |, "


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any_tag(tags: Collection[str]) -> str:
    """What a tokenizer may hold as one token: one of the tags, or other markup in brackets."""
    known = "|".join(map(re.escape, sorted(tags, key=len, reverse=True))) or "(?!)"
    # A tag may stand inside brackets, which are then plain text.
    return rf"{known}|<(?:(?!{known})[^<>])*>|\[(?:(?!{known})[^\[\]])*\]"


class Lark:
    """One grammar while it is written. Each method returns an expression to use in a rule."""

    def __init__(self, tokenizer: Tokenizer, tags: Collection[str]) -> None:
        """`tags` are the chat format's."""
        self._tokenizer = tokenizer
        self._tag = _any_tag(tags)
        self._rules: dict[tuple[str, str], str] = {}  # names, by attributes and body
        self._parts: list[Json] = []

    def grammars(self, start: str) -> Grammars:
        rules = [f"{name}{how}: {body}" for (how, body), name in self._rules.items()]
        return [{"lark_grammar": "\n".join([f"start: {start}", *rules])}, *self._parts]

    def rule(self, body: str) -> str:
        return self._rules.setdefault(("", body), f"rule{len(self._rules)}")

    def lexeme(self, body: str) -> str:
        """Only here may patterns be joined with `&` and negated with `~`."""
        return self._rules.setdefault((" ", body), f"LEXEME{len(self._rules)}")

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it matches."""
        return self._rules.setdefault(("[lazy]", body), f"lazy{len(self._rules)}")

    def part(self, grammar: Json) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append(grammar | {"name": name})
        return f"@{name}"

    def is_token(self, text: str) -> bool:
        return text in self._tokenizer.added

    def split_at_tags(self, markup: str) -> list[str]:
        """Texts and tags in turn, with a text at each end."""
        return re.split(f"({self._tag})", markup)

    def literal(self, text: str) -> str:
        added = self._tokenizer.added
        pieces = filter(None, re.split(f"({self._tag}|{JSON_CUTS})", text))
        return " ".join(f"<[{added[p]}]>" if p in added else quoted(p) for p in pieces)

    def text(self, without: Collection[str] = ()) -> str:
        return f"{self.text_and_tokens(without)} {ANY_TEXT}"

    def text_up_to(self, tag: str, without: Collection[str] = ()) -> str:
        """Any text and then the tag."""
        if self.is_token(tag):
            return f"{self.text([tag, *without])} {self.literal(tag)}"
        return f"{self.text_and_tokens(without)} {self.lazy(f'{ANY_TEXT} {quoted(tag)}')}"

    def text_and_tokens(self, without: Collection[str] = ()) -> str:
        """Text up to its last added token, if it has any."""
        tokenizer = self._tokenizer
        ids = {token for text, token in tokenizer.added.items() if text not in without}
        numbered = enumerate(sorted(ids - tokenizer.end_tokens))
        runs = [list(run) for _, run in groupby(numbered, key=lambda pair: pair[1] - pair[0])]
        ranges = ",".join(f"{run[0][1]}-{run[-1][1]}" for run in runs)
        return f"({ANY_TEXT} <[{ranges}]>)*" if ranges else ""
