"""Compiling a caller's grammar in a process of its own, which may be slow, grow or crash.

Run as a program, it reads a list of grammars and prints the text that the engine is to compile.
"""

import json
import resource
import sys
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

SECONDS = 5
MEMORY_BYTES = 2 * 2**30
REFUSED = 3  # the exit status, when what it prints is the reason


def _converted(grammar: dict[str, Any]) -> dict[str, Any]:
    if "ebnf" in grammar:
        grammar["lark_grammar"] = any_to_lark(grammar.pop("ebnf"))
    if "regex" in grammar:
        (converted,) = json.loads(LLMatcher.grammar_from_regex(grammar.pop("regex")))["grammars"]
        return converted | grammar  # the name by which a chat's grammar refers to it stays
    return grammar


def engine_text(grammars: list[dict[str, Any]]) -> str:
    return json.dumps({"grammars": list(map(_converted, grammars))})


def main() -> None:
    # The soft limit sends SIGXCPU, which unlike SIGKILL nothing else would.
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        text = engine_text(json.load(sys.stdin.buffer))
        brief = LLParserLimits(verbose_errors=False)
        failed, messages = LLMatcher.validate_grammar_with_warnings(text, limits=brief)
    except Exception as error:  # the converter raises nothing narrower
        failed = True
        messages = [str(error)]
    print(json.dumps(messages[0]) if failed else text)
    sys.exit(REFUSED if failed else 0)


if __name__ == "__main__":
    main()
