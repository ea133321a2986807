"""Reading the text files that users bring."""

import json
import math
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Windows tools write the last two


class StartupError(Exception):
    """A cause that the operator can mend. It is shown as one line, with no traceback."""


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with Unix line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    # The library's own ranking goes by how much a text looks like prose, and so takes some valid
    # UTF-8 for cp1252. Without a threshold it gives each encoding that fits, and the first counts.
    matches = from_bytes(
        data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in str(match):
        raise StartupError(f"{path} is not text: save it as UTF-8")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
