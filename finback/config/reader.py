"""Reading a checkpoint's config.json. Whatever finback would compute wrongly is refused."""

from pathlib import Path
from typing import Any

from finback.config.families import FAMILIES, Family
from finback.config.files import StartupError, read_json
from finback.config.model import ModelConfig
from finback.config.quantization import read_quantization
from finback.config.rope import Rope, read_rope
from finback.config.settings import Settings


def _find_family(settings: Settings) -> type[Family]:
    model_type = settings.get("model_type", str)
    family = FAMILIES.get(model_type)
    suffix = (family or Family).architecture_suffix
    architecture = (settings.get("architectures", list[str], None) or [suffix])[0]
    if not family or not architecture.endswith(suffix):
        raise StartupError(
            f"{model_type} ({architecture}) is not a supported architecture; "
            f"finback serves the causal language models of {', '.join(FAMILIES)}"
        )
    return family


def _refuse_what_it_lacks(family: Family) -> None:
    family.settings.require("hidden_act", "silu")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window"):
        if key not in family.defaults:
            family.settings.require(key, False)


def _context_length(settings: Settings, rope: Rope) -> int:
    stated = settings.size("max_position_embeddings")
    if rope.rope_type == "yarn":  # Qwen's long-context recipe leaves the stated length unscaled
        return max(stated, int(rope.factor * rope.original_max_position_embeddings))
    return stated


def _eos_token_ids(folder: Path, settings: Settings) -> tuple[int, ...]:
    name = "generation_config.json"
    generation = Settings(read_json(folder / name, optional=True), name)
    tokens = {*settings.token_ids("eos_token_id"), *generation.token_ids("eos_token_id")}
    # The model never writes an id outside its vocabulary, such as the -1 that stands for "none".
    vocab_size = settings.size("vocab_size")
    return tuple(token for token in sorted(tokens) if 0 <= token < vocab_size)


def read_config(
    folder: Path, overrides: dict[str, Any] | None = None, with_dspark: bool = False
) -> ModelConfig:
    """`overrides` take the place of config.json's values.

    DSpark's settings are read only on request, as they name layers that an override may remove.
    """
    stored = read_json(folder / "config.json")
    overrides = overrides or {}
    kind = _find_family(Settings(stored | overrides))
    stored = kind.text_settings(stored)
    overrides = kind.text_settings(overrides)
    settings = Settings(kind.defaults | stored | overrides)
    family = kind(settings)
    _refuse_what_it_lacks(family)
    rope = read_rope(stored, overrides, family.defaults)
    *layers, next_layer = family.layers(settings.size("num_hidden_layers") + 1, rope)
    return ModelConfig(
        model_type=settings.get("model_type", str),
        architectures=settings.get("architectures", tuple[str, ...], None),
        dtype=settings.get("dtype", str, settings.get("torch_dtype", str, "float32")),
        overflows_float16=family.overflows_float16,
        hidden_size=settings.size("hidden_size"),
        vocab_size=settings.size("vocab_size"),
        context_length=_context_length(settings, rope),
        rms_norm_eps=settings.get("rms_norm_eps", float, 1e-6),
        tie_word_embeddings=settings.get("tie_word_embeddings", bool, False),
        layers=tuple(layers),
        mtp_layer=next_layer if family.has_mtp_layer() else None,
        quantization=family.quantization(read_quantization(folder, settings)),
        eos_token_ids=_eos_token_ids(folder, settings),
        tensor_names=family.tensor_names,
        hyper_connections=family.hyper_connections(),
        trained_with_fp8_cache=family.trained_with_fp8_cache,
        num_upper_layers=family.num_upper_layers(),
        dspark=family.dspark(rope) if with_dspark else None,
    )
