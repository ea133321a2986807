"""Which format a checkpoint declares for its weights, and which modules it leaves out."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from finback.config.files import StartupError, read_json
from finback.config.settings import Settings

FormatName = Literal["fp8_blocks", "fp8", "fp8_on_load", "awq", "nvfp4"]
SUPPORTED = "finback loads FP8 (per tensor, row or 128 x 128 block), 4-bit AWQ and ModelOpt's NVFP4"
# The values of --quantization, and the formats that each may be said of.
FLAGS: dict[str, tuple[FormatName, ...]] = {
    "fp8": ("fp8_blocks", "fp8"),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "modelopt_fp4": ("nvfp4",),
    "modelopt_fp8": ("fp8",),
    "modelopt": ("fp8", "nvfp4"),
    "compressed-tensors": ("fp8_blocks", "fp8"),
}


@dataclass(frozen=True)
class Quantization:
    format: FormatName
    group_size: int = 1  # inputs that share a scale, which a rank's share must not cut
    skipped: tuple[str, ...] = ()

    def covers(self, module: str) -> bool:
        def names(pattern: str) -> bool:
            if pattern.startswith("re:"):
                return re.match(pattern[3:], module) is not None
            return fnmatchcase(module, pattern) or f".{pattern}." in f".{module}."

        return not any(map(names, (*self.skipped, "eh_proj")))  # no exporter quantises MTP's


def _skipped(settings: Settings) -> tuple[str, ...]:
    keys = ("ignored_layers", "ignore", "modules_to_not_convert", "exclude_modules")
    patterns = tuple(name for key in keys for name in settings.get(key, list[str], []))
    try:
        for pattern in patterns:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
    except re.error as error:
        raise StartupError(f"{settings.source} has a bad pattern {pattern!r}: {error}") from error
    return patterns


def _fp8(settings: Settings, block_key: str) -> tuple[FormatName, int]:
    return ("fp8_blocks", 128) if settings.require(block_key, None, [128, 128]) else ("fp8", 1)


def _compressed_tensors(settings: Settings) -> tuple[FormatName, int]:
    groups = settings.section("config_groups")
    found = set()
    for name in groups.values:
        weights = groups.section(name).section("weights")
        weights.require("type", "float")
        weights.require("num_bits", 8)
        weights.require("strategy", "tensor", "channel", "block")
        found.add(_fp8(weights, "block_structure"))
    if len(found) != 1:
        raise StartupError(f"{groups.source} must give all weights one format")
    return found.pop()


def _declared(settings: Settings, method: str) -> tuple[FormatName, int]:
    if method == "fp8":
        settings.require("fmt", "e4m3")
        return _fp8(settings, "weight_block_size")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "awq":
        settings.require("bits", 4)
        settings.require("zero_point", True)
        settings.require("version", "gemm", "GEMM")
        return "awq", settings.require("group_size", 128, 64, 32)
    if method == "modelopt":
        if settings.require("quant_algo", "NVFP4", "FP8") == "FP8":
            return "fp8", 1
        return "nvfp4", settings.require("group_size", 16)
    raise StartupError(f"this checkpoint is quantised with {method}")


def read_quantization(folder: Path, config: Settings) -> Quantization | None:
    if modelopt := read_json(folder / "hf_quant_config.json", optional=True):
        settings = Settings(modelopt, "hf_quant_config.json").section("quantization")
        if "quant_algo" not in settings.values:  # it quantises only the KV cache
            return None
    elif "quantization_config" in config.values:
        settings = config.section("quantization_config")
    else:
        return None
    try:
        method = "modelopt" if modelopt else settings.get("quant_method", str).lower()
        return Quantization(*_declared(settings, method), _skipped(settings))
    except StartupError as error:
        raise StartupError(f"{error}; {SUPPORTED}") from error


def with_flag(stored: Quantization | None, flag: str | None) -> Quantization | None:
    if stored is None and flag == "fp8":
        return Quantization("fp8_on_load")
    if flag and (stored is None or stored.format not in FLAGS[flag]):
        found = f"stored as {stored.format}" if stored else "not quantised"
        advice = "" if stored else ", or give fp8 to quantise it while it loads"
        raise StartupError(
            f"--quantization {flag} contradicts the checkpoint, which is {found}: "
            f"leave the flag out{advice}"
        )
    return stored
