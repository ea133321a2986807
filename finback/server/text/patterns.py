"""Callers' regular expressions. RE2 never backtracks, so none can hold up the event loop."""

from typing import Any

import re2

# Of RE2's memory and program, which bound its time.
PATTERN_BYTES = 2**20
PATTERN_STEPS = 1000


def compile_pattern(pattern: str) -> Any:
    """Raises ValueError with the cause."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = PATTERN_BYTES
    options.never_capture = True
    try:
        compiled = re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    if compiled.programsize > PATTERN_STEPS:
        raise ValueError("the pattern is too large")
    return compiled
