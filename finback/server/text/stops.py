"""Ending a text at a stop string or pattern. However the text is cut, it ends in the same place."""

from bisect import bisect_left
from collections.abc import Iterable

from finback.server.errors import ApiError
from finback.server.text.patterns import compile_pattern

PATTERN_REACH = 1024  # characters that a stop pattern looks back


class Stops:
    """What ends a request's text. Its choices share one."""

    def __init__(self, strings: Iterable[str], patterns: Iterable[str] = (), keep: bool = False):
        """`keep` leaves a stop string in the text. A pattern's match always stays."""
        self.strings = sorted(filter(None, strings))
        self.longest = max(map(len, self.strings), default=0)
        self.keep = keep
        either = "|".join(f"(?:{pattern})" for pattern in patterns if pattern)
        try:
            self.pattern = compile_pattern(either) if either else None
        except ValueError as error:
            raise ApiError(f"stop_regex: {error}", "stop_regex") from None

    def __bool__(self) -> bool:
        return bool(self.strings or self.pattern)

    def may_begin(self, tail: str) -> bool:
        index = bisect_left(self.strings, tail)
        return index < len(self.strings) and self.strings[index].startswith(tail)


class StopMatcher:
    """Holds back whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._recent = ""  # what a pattern looks back on
        self._held = ""
        self.matched: str | None = None

    def add(self, new: str, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. Once `matched` is set, the text has ended."""
        if self._stops.pattern and new:
            earlier = self._recent[-PATTERN_REACH:]
            self._recent = earlier + new
            if may_stop and (found := self._stops.pattern.search(self._recent)) and found[0]:
                within = new[: max(found.end() - len(earlier), 0)]
                text = self._before_strings(within, last=True, may_stop=True)
                self.matched = self.matched or found[0]
                return text
        return self._before_strings(new, last, may_stop) if self._stops.strings else new

    def _before_strings(self, new: str, last: bool, may_stop: bool) -> str:
        stops = self._stops
        text = self._held + new
        old = len(self._held)
        # The stop that ends first wins, as it would if the text came a character at a time.
        starts = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in stops.strings)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if found and may_stop:
            end, start, self.matched = min(found)
            return text[: end if stops.keep else start]
        certain = len(text) if last else max(len(text) - stops.longest, 0)
        while certain < len(text) and not stops.may_begin(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]
