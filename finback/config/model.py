"""A model's shape, read from `config.json`. Whatever finback would compute wrongly is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from finback.config.files import StartupError, read_json

MODEL_TYPES = ("llama", "qwen2", "deepseek_v2", "deepseek_v3")


@dataclass(frozen=True)
class Rope:
    """The fields carry the names that `config.json` gives them."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: float = 10000.0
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


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention."""

    q_rank: int | None
    kv_rank: int
    nope: int
    value: int


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    shared: int
    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False  # V3: sigmoid scores and a bias, groups ranked by their two best
    normalise: bool = False
    scale: float = 1.0


@dataclass(frozen=True)
class MoE:
    routing: Routing
    inner: int
    first_layer: int


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    dtype: str
    layers: int
    hidden: int
    inner: int
    vocab: int
    context: int
    heads: int
    kv_heads: int
    rotary: int  # the width that is rotated: a whole head, unless attention is latent
    rope: Rope
    eps: float
    tied: bool
    qkv_bias: bool
    latent: Latent | None
    moe: MoE | None

    def check_split(self, ranks: int) -> None:
        if cause := self._uneven(ranks):
            sizes = ", ".join(str(n) for n in range(1, 33) if not self._uneven(n))
            raise StartupError(f"--tp {ranks} does not divide {cause}; sizes that work: {sizes}")

    def _uneven(self, ranks: int) -> str | None:
        sizes = {"attention heads": self.heads, "MLP channels": self.inner}
        if self.moe:
            sizes["expert channels"] = self.moe.inner
        if ranks % self.kv_heads:  # with more ranks than KV heads, the heads are copied
            sizes["KV heads"] = self.kv_heads
        return next((f"the {n} {name}" for name, n in sizes.items() if n % ranks), None)


class _Config:
    """Typed access to `config.json`, with errors that name the key."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        if key not in self.values:
            if default is ...:
                raise StartupError(f"config.json lacks {key}")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json has a bad {key}: {error}") from error

    def size(self, key: str, default: Any = ...) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise StartupError(f"config.json has a bad {key}: {value} is not positive")
        return value

    def require(self, key: str, *supported: Any) -> Any:
        """The first of the supported values is the default."""
        if (value := self.values.get(key, supported[0])) not in supported:
            raise StartupError(f"config.json sets {key} to {value!r}, which is not supported")
        return value


def _rope(config: _Config) -> Rope:
    found = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
    nested = config.get("rope_parameters", dict, {}).get("rope_theta", 10000.0)
    defaults = {
        "rope_theta": config.get("rope_theta", float, nested),
        "rope_type": found.get("type", "default"),
        "original_max_position_embeddings": config.size("max_position_embeddings"),
    }
    return _Config({"rope setting": defaults | _Config(found).values}).get("rope setting", Rope)


def _moe(config: _Config, v3: bool) -> MoE:
    config.require("moe_layer_freq", 1)
    config.require("scoring_func", "sigmoid" if v3 else "softmax")
    methods = ("noaux_tc",) if v3 else ("greedy", "group_limited_greedy")
    grouped = config.require("topk_method", *methods) != "greedy"
    routing = Routing(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        shared=config.get("n_shared_experts", int, 0),
        groups=config.size("n_group") if grouped else 1,
        kept_groups=config.size("topk_group") if grouped else 1,
        sigmoid=v3,
        # Implementations disagree on what normalising means for V2, and no V2 checkpoint asks.
        normalise=config.require("norm_topk_prob", *((True, False) if v3 else (False,))),
        scale=config.get("routed_scaling_factor", float, 1.0),
    )
    first_layer = config.get("first_k_dense_replace", int, 0)
    return MoE(routing, config.size("moe_intermediate_size"), first_layer)


def _latent(config: _Config) -> Latent:
    config.require("rope_interleave", True)
    sizes = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    return Latent(config.get("q_lora_rank", int, None), *sizes)


def _check_supported(config: _Config, folder: Path) -> str:
    kind = config.get("model_type", str)
    architecture = (config.get("architectures", list[str], None) or ["ForCausalLM"])[0]
    if kind not in MODEL_TYPES or not architecture.endswith("ForCausalLM"):
        raise StartupError(
            f"{kind} ({architecture}) is not a supported architecture; "
            f"finback serves the causal language models of {', '.join(MODEL_TYPES)}"
        )
    if "quantization_config" in config.values or (folder / "hf_quant_config.json").exists():
        raise StartupError("this checkpoint is quantised; finback loads only unquantised weights")
    config.require("hidden_act", "silu")
    config.require("partial_rotary_factor", 1)
    for key in ("attention_bias", "mlp_bias", "use_sliding_window"):
        config.require(key, False)
    return kind


def read_shape(folder: Path, overrides: dict[str, Any] | None = None) -> ModelShape:
    config = _Config(read_json(folder / "config.json") | (overrides or {}))
    kind = _check_supported(config, folder)
    deepseek, rope = kind.startswith("deepseek"), _rope(config)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    context = config.size("max_position_embeddings")
    if rope.rope_type == "yarn":  # Qwen's long-context recipe leaves the stated length unscaled
        context = max(context, int(rope.factor * rope.original_max_position_embeddings))
    return ModelShape(
        model_type=kind,
        dtype=config.get("dtype", str, config.get("torch_dtype", str, "float32")),
        layers=config.size("num_hidden_layers"),
        hidden=hidden,
        inner=config.size("intermediate_size"),
        vocab=config.size("vocab_size"),
        context=context,
        heads=heads,
        kv_heads=1 if deepseek else config.size("num_key_value_heads", heads),
        rotary=config.size("qk_rope_head_dim" if deepseek else "head_dim", hidden // heads),
        rope=rope,
        eps=config.get("rms_norm_eps", float, 1e-6),
        tied=config.get("tie_word_embeddings", bool, False),
        qkv_bias=kind == "qwen2",
        latent=_latent(config) if deepseek else None,
        moe=_moe(config, v3=kind == "deepseek_v3") if deepseek else None,
    )
