"""Reading one flag's value. Each reader is an argparse `type`."""

import argparse
import json
import math
import re
from collections.abc import Callable
from typing import Any

SGLANG_UNITS = {"": 1, "k": 1000, "K": 1000, "Ki": 1024, "M": 10**6, "Mi": 2**20}
VLLM_UNITS = SGLANG_UNITS | {"K": 1024, "m": 10**6, "M": 2**20}  # a capital is a power of two


def number_in(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return value

    return number


def token_count(text: str, units: dict[str, int] = SGLANG_UNITS) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(\D*)", text)
    count = int(float(match[1]) * units.get(match[2], 0)) if match else 0
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a count such as 4096, 32k or 32Ki")
    return count


def chunk_size(text: str) -> int:
    return -1 if text == "-1" else token_count(text)


def node_address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if host in ("", "0.0.0.0", "[::]") or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise argparse.ArgumentTypeError(f"{text} is not a HOST:PORT that other nodes can reach")
    return text


def metric_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} cannot begin a Prometheus name: use letters, _ and, after the first, digits"
        )
    return text


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object") from None


def api_key(text: str) -> str:
    """A secret file often ends in a newline, which no HTTP header could carry."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the key is empty; a server without one is open to all")
    return text.strip()


def speculative_algorithm(name: str) -> str:
    if name.upper() in ("NEXTN", "EAGLE"):
        return "NEXTN"
    if name.upper() in ("DSPARK", "NGRAM"):
        return name.upper()
    raise argparse.ArgumentTypeError(
        f"{name} is not supported, as finback runs no separate draft model: "
        "NEXTN and DSPARK draft with the checkpoint's own layers, and NGRAM with any model"
    )


def renamed(names: dict[str, str]) -> Callable[[str], str]:
    return lambda name: names.get(name, name)
