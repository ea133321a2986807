"""A checkpoint's rope settings. One that would be ignored, or has to be guessed, is refused."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from finback.config.files import StartupError
from finback.config.settings import Settings

TRAINED = "original_max_position_embeddings"
PARTIAL = "partial_rotary_factor"
UNSCALED = ("rope_theta", PARTIAL)  # the settings that every type has
SECTIONS = ("rope_scaling", "rope_parameters")  # the second is transformers 5's name
REQUIRED = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", TRAINED, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", TRAINED},
}
YARN_OPTIONAL = {
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "attention_factor",
    "truncate",
}
# Exporters write these, and with these values they change nothing under any type.
NEUTRAL: dict[str, list[float]] = {
    "factor": [1],
    "extrapolation_factor": [1],
    "attn_factor": [1],
    "mscale_all_dim": [0],
    "finetuned": [True, False],
}


@dataclass(frozen=True)
class Rope:
    """The fields carry the names that `config.json` gives them."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0  # the share of a head, from its start, that is rotated
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None
    truncate: bool = True


def _merged(first: dict[str, Any], second: dict[str, Any], source: str) -> dict[str, Any]:
    for key in sorted(first.keys() & second.keys()):
        if first[key] != second[key]:
            raise StartupError(
                f"{source} gives rope's {key} twice, as {first[key]!r} and {second[key]!r}"
            )
    return first | second


def _gather(config: Settings) -> dict[str, Any]:
    """The settings from every place where one may be written."""
    found = {key: config.values[key] for key in (*UNSCALED, TRAINED) if key in config.values}
    for name in SECTIONS:
        section = Settings(config.get(name, dict, {})).values
        if "type" in section:  # the older name
            found = _merged(found, {"rope_type": section.pop("type")}, config.source)
        found = _merged(found, section, config.source)
    return found


def _with_overrides(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An overriding section replaces the stored scaling under either name, and keeps the rest."""
    source = "--json-model-override-args"
    if misplaced := sorted(overrides.keys() & {"rope_type", "factor"}):
        raise StartupError(f"{source} must give {misplaced[0]} inside rope_scaling")
    if overrides.keys() & set(SECTIONS):
        # The stored scaling may contradict itself, and replacing it is the way out.
        stored = {
            **_unscaled(stored),
            TRAINED: stored.get(TRAINED),
            **{name: _unscaled(Settings(stored).get(name, dict, {})) for name in SECTIONS},
        }
    return _gather(Settings(stored)) | _gather(Settings(overrides, source))


def _unscaled(section: dict[str, Any]) -> dict[str, Any]:
    return {key: section.get(key) for key in UNSCALED}


def _used(given: Settings) -> dict[str, Any]:
    """Those settings that the type of rope uses, which must be all that would change anything."""
    kind = given.require("rope_type", *REQUIRED)
    if missing := sorted(REQUIRED[kind] - given.values.keys()):
        raise StartupError(f"{given.source} is {kind}, which needs {' and '.join(missing)}")
    keys = {"rope_type", *UNSCALED, *REQUIRED[kind], *(YARN_OPTIONAL if kind == "yarn" else ())}
    used = {}
    for key, value in given.values.items():
        neutral = value in NEUTRAL.get(key, [])
        if key in REQUIRED[kind] or (key in keys and not neutral):
            used[key] = value
        elif not neutral and key != TRAINED:  # by itself, that only records a fact
            cause = (
                f"{kind} rope does not use" if "rope_type" in given.values else "needs a rope_type"
            )
            raise StartupError(f"{given.source} has {key}, which {cause}")
    return used


def _fault(rope: Rope, used: dict[str, Any]) -> str | None:
    for key in sorted(used.keys() - {"rope_type", "truncate"}):
        least = 1 if key == "rope_theta" else 0
        if not least < getattr(rope, key) < math.inf:
            return f"{key} above {least}, not {used[key]}"
    if rope.high_freq_factor <= rope.low_freq_factor:
        return "a high_freq_factor above its low_freq_factor"
    if rope.beta_fast < rope.beta_slow:
        return "a beta_fast no lower than its beta_slow"
    # DeepSeek's own code applies either alone, and transformers ignores it.
    lone_mscale = rope.mscale != 1 and "mscale_all_dim" not in used
    if lone_mscale or ("mscale_all_dim" in used and "mscale" not in used):
        return "both mscale and mscale_all_dim, or neither"
    return None


def read_rope(stored: dict[str, Any], overrides: dict[str, Any], defaults: dict[str, Any]) -> Rope:
    """`stored` is config.json, and `defaults` are its family's."""
    values = _gather(Settings(defaults)) | _with_overrides(stored, overrides)
    given = Settings(values, "config.json's rope")
    if PARTIAL not in defaults:
        given.require(PARTIAL, 1)
    used = _used(given)
    rope = Settings({"rope setting": used}).get("rope setting", Rope)
    if fault := _fault(rope, used):
        raise StartupError(f"{given.source} needs {fault}")
    return rope
