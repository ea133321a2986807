"""One argparse parser that knows finback's flags, their aliases, and other engines' flags."""

import argparse
import sys
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from finback.server.flags.aliases import ALIASES
from finback.server.flags.own import HelpWithDefaults, add_own_flags
from finback.server.flags.unsupported import NEUTRAL, REFUSED, SGLANG_IDLE, VLLM_IDLE, Neutral

VLLM_NAMES = {*ALIASES, *VLLM_IDLE.switches, *VLLM_IDLE.settings, *VLLM_IDLE.lists}
EPILOG = (
    "A flag may be shortened to any beginning that names only it. vLLM's spellings work too. "
    "Flags that pick among another engine's internals are accepted, with no effect."
)


class _RefusedFlag(Exception):
    """Why one flag cannot be taken."""


class _SetFields(argparse.Action):
    """Sets several fields: those of its `const` for a switch, else those that its `type` read."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        vars(namespace).update(self.const or values)


class _FullNames(argparse.ArgumentParser):
    """Spells each flag in full before argparse sees it.

    argparse's own abbreviations would not do. They take two names of one flag for two flags, and
    each vLLM name would spoil abbreviations that SGLang takes.
    """

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = []
        causes = []
        for word in sys.argv[1:] if args is None else args:
            try:
                words.append(self._spelt_in_full(word))
            except _RefusedFlag as cause:
                causes.append(str(cause))
        if causes:
            self.error("; ".join(causes))
        return super().parse_known_args(words, namespace)

    def _spelt_in_full(self, word: str) -> str:
        name, equals, value = word.partition("=")
        whole_config = name.partition(".")[0]
        if whole_config in VLLM_IDLE.settings:  # vLLM sets one key as -cc.mode=none
            return whole_config + equals + value
        if not name.startswith("--") or name == "--" or " " in name:
            return word
        return self._full_name(name.replace("_", "-")) + equals + value

    def _full_name(self, name: str) -> str:
        known = self._option_string_actions
        if name in known:
            return name
        longer = [flag for flag in known if flag.startswith(name)]
        longer = [flag for flag in longer if flag not in VLLM_NAMES] or longer
        reason = _reason_to_refuse(name, abbreviated=bool(longer))
        if reason:
            raise _RefusedFlag(f"{name} is not supported: {reason}")
        if not longer:
            close = get_close_matches(name, known, n=1, cutoff=0.85)
            advice = f" (did you mean {close[0]}?)" if close else ""
            raise _RefusedFlag(f"{name} is not a flag that finback knows{advice}")
        # --log-l is --log-level, although --log-level-http begins so too.
        shortest = min(longer, key=len)
        rivals = [flag for flag in longer if not flag.startswith(shortest)]
        if any(known[flag] is not known[shortest] for flag in rivals):
            raise _RefusedFlag(f"{name} could be {' or '.join(longer)}")
        return shortest


def _reason_to_refuse(name: str, abbreviated: bool) -> str | None:
    """If `name` abbreviates a flag that is taken, only a refused flag's exact name outranks it."""
    for refusal in REFUSED:
        if name in refusal.flags:
            return refusal.reason
        for pattern in [] if abbreviated else refusal.flags:
            if fnmatchcase(name, pattern) or pattern.startswith(name):
                return refusal.reason
    return None


def _add_aliases(parser: argparse.ArgumentParser) -> None:
    for alias, meaning in ALIASES.items():
        how: dict[str, Any]
        if isinstance(meaning, str):
            own = parser._option_string_actions[meaning]
            how = {"dest": own.dest, "type": own.type, "choices": own.choices}
        elif isinstance(meaning, dict):
            how = {"action": _SetFields, "nargs": 0, "const": meaning}
        else:
            how = {"action": _SetFields, "type": meaning}
        parser.add_argument(alias, help=argparse.SUPPRESS, **how)


def _neutral_value(neutral: Neutral) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in neutral.values:
            raise argparse.ArgumentTypeError(f"{text} is not supported: {neutral.reason}")
        return text

    return check


def _add_idle_flags(parser: argparse.ArgumentParser) -> None:
    """Each is stored under its own name, dashes and all, which is how `settle` tells them."""

    def add(*flags: str, **how: Any) -> None:
        for flag in flags:
            parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS, **how)

    for idle in (SGLANG_IDLE, VLLM_IDLE):
        add(*idle.switches, action="store_true")
        add(*idle.settings)
        add(*idle.lists, nargs="+")
    for neutral in NEUTRAL:
        add(*neutral.flags, type=_neutral_value(neutral))


def server_parser(
    command: str = "serve", kind: type[argparse.ArgumentParser] = argparse.ArgumentParser
) -> argparse.ArgumentParser:
    """A tool may add flags of its own. `kind` decides what an error does."""
    parser_class = type("ServerParser", (_FullNames, kind), {})
    parser = parser_class(
        prog=f"finback {command}",
        usage=f"finback {command} MODEL [flags]",
        epilog=EPILOG,
        formatter_class=HelpWithDefaults,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add_own_flags(parser)
    _add_aliases(parser)
    _add_idle_flags(parser)
    return parser
