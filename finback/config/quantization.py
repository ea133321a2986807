"""Which format a checkpoint declares for its weights, and which modules it leaves out."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from finback.config.files import StartupError, read_json
from finback.config.settings import Settings

FormatName = Literal[
    "fp8_blocks", "fp8", "fp8_on_load", "awq", "gptq", "gptq_v2", "int4", "nvfp4", "mxfp4"
]
SUPPORTED = (
    "finback loads FP8 (per tensor, row or 128 x 128 block, or 32 x 32 with ue8m0 scales), INT4 in "
    "groups (AWQ, GPTQ or compressed-tensors), MXFP4 and ModelOpt's NVFP4"
)
# The values of --quantization, and the formats that each may be said of.
FLAGS: dict[str, tuple[FormatName, ...]] = {
    "fp8": ("fp8_blocks", "fp8"),
    "w8a8_fp8": ("fp8",),
    "fbgemm_fp8": ("fp8",),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "auto_awq": ("awq",),
    "gptq": ("gptq", "gptq_v2"),
    "gptq_marlin": ("gptq", "gptq_v2"),
    "auto_gptq": ("gptq", "gptq_v2"),
    "moe_wna16": ("awq", "gptq", "gptq_v2"),
    "mxfp4": ("mxfp4",),
    "gpt_oss_mxfp4": ("mxfp4",),
    "modelopt_fp4": ("nvfp4",),
    "modelopt_fp8": ("fp8",),
    "modelopt": ("fp8", "nvfp4"),
    "compressed-tensors": ("fp8_blocks", "fp8", "int4", "mxfp4"),
}
INT4_GROUPS = (128, 64, 32)
MXFP4_GROUP = 32  # inputs that share a scale
SMALL_BLOCK = 32  # the side of DeepSeek-V4.1's FP8 blocks
GPTQ_SKIP = "-:"  # before a regular expression among the keys of `dynamic`
TEXT_MODEL = "language_model."  # where a multimodal checkpoint keeps it
NEVER_QUANTIZED = ("eh_proj", "weights_proj")  # MTP's and the indexer's, which exporters don't list


@dataclass(frozen=True)
class Quantization:
    format: FormatName
    group_size: int = 1  # inputs that share a scale, which a rank's share must not cut
    skipped: tuple[str, ...] = ()
    symmetric: bool = False  # INT4 whose zero points are all in the middle
    has_mxfp4_experts: bool = False  # the routed ones, whatever the format of the rest

    def block_of(self, module: str) -> int:
        """How many of the module's inputs must stay on one rank."""
        if not self.covers(module):
            return 1
        return MXFP4_GROUP if self.is_mxfp4_expert(module) else self.group_size

    def is_mxfp4_expert(self, module: str) -> bool:
        return self.has_mxfp4_experts and ".experts." in module

    def covers(self, module: str) -> bool:
        # Exporters name modules from the whole model, or from its text model.
        inner = module.removeprefix(TEXT_MODEL)
        patterns = (*self.skipped, *NEVER_QUANTIZED)
        return not any(
            _names(pattern, name) for pattern in patterns for name in (inner, TEXT_MODEL + inner)
        )


def _names(pattern: str, module: str) -> bool:
    """Whether the pattern names the module, or one that holds it."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], module) is not None
    return f".{pattern}." in f".{module}." or fnmatchcase(f"{module}.", f"{pattern}.*")


def _skipped(settings: Settings, patterns: tuple[str, ...]) -> tuple[str, ...]:
    """These patterns, and those of the lists that any exporter may write."""
    keys = ("ignored_layers", "ignore", "modules_to_not_convert", "exclude_modules")
    patterns += tuple(name for key in keys for name in settings.get(key, list[str], []))
    try:
        for pattern in patterns:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
    except re.error as error:
        raise StartupError(f"{settings.source} has a bad pattern {pattern!r}: {error}") from error
    return patterns


def _fp8(settings: Settings, block_key: str) -> Quantization:
    blocks = [[128, 128]]
    if settings.values.get("scale_fmt") == "ue8m0":  # only powers of two widen exactly
        blocks.append([SMALL_BLOCK, SMALL_BLOCK])
    block = settings.require(block_key, None, *blocks)
    return Quantization("fp8_blocks", block[0]) if block else Quantization("fp8")


def _compressed_weights(weights: Settings) -> Quantization:
    if weights.require("type", "float", "int") == "int":
        weights.require("num_bits", 4)
        weights.require("strategy", "group")
        group_size = weights.require("group_size", *INT4_GROUPS)
        return Quantization("int4", group_size, symmetric=weights.get("symmetric", bool, True))
    if weights.require("num_bits", 8, 4) == 4:
        weights.require("strategy", "group")
        return Quantization("mxfp4", weights.require("group_size", MXFP4_GROUP))
    weights.require("strategy", "tensor", "channel", "block")
    return _fp8(weights, "block_structure")


def _compressed_tensors(settings: Settings) -> Quantization:
    groups = settings.section("config_groups")
    found = {
        _compressed_weights(group.section("weights"))
        for group in map(groups.section, groups.values)
        if "weights" in group.values  # a group may quantise only activations
    }
    if len(found) != 1:
        raise StartupError(f"{groups.source} must give all weights one format")
    return found.pop()


def _gptq(settings: Settings) -> Quantization:
    """Whether `desc_act` has reordered any inputs shows only in the tensors."""
    settings.require("bits", 4)
    rules = settings.get("dynamic", dict, {})
    if not all(rule.startswith(GPTQ_SKIP) for rule in rules):
        raise StartupError(f"{settings.source}'s dynamic must give all weights one format")
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    return Quantization(
        settings.require(key, "gptq", "gptq_v2"),
        settings.require("group_size", *INT4_GROUPS),
        skipped=tuple(f"re:{rule.removeprefix(GPTQ_SKIP)}" for rule in rules),
        symmetric=settings.get("sym", bool, True),
    )


def _declared(settings: Settings, method: str) -> Quantization:
    if method == "fp8":
        settings.require("fmt", "e4m3")
        return _fp8(settings, "weight_block_size")
    if method == "fbgemm_fp8":
        return Quantization("fp8")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "awq":
        settings.require("bits", 4)
        settings.require("zero_point", True)
        settings.require("version", "gemm", "GEMM")
        return Quantization("awq", settings.require("group_size", *INT4_GROUPS))
    if method == "gptq":
        return _gptq(settings)
    if method == "mxfp4":
        return Quantization("mxfp4", MXFP4_GROUP)
    if method == "modelopt":
        fp8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        if settings.require("quant_algo", "NVFP4", "W4A16_NVFP4", *fp8) in fp8:
            return Quantization("fp8")
        return Quantization("nvfp4", settings.require("group_size", 16))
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
        declared = _declared(settings, method)
        return replace(declared, skipped=_skipped(settings, declared.skipped))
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
