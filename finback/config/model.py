"""A model's shape, read from `config.json`. Whatever finback would compute wrongly is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback.config.files import StartupError, read_json
from finback.config.quantization import Quantization, read_quantization
from finback.config.rope import Rope, read_rope
from finback.config.settings import Settings

MODEL_TYPES = ("llama", "qwen2", "deepseek_v2", "deepseek_v3")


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
class ModelConfig:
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
    mtp: bool  # a draft layer follows the others
    quantization: Quantization | None
    end_tokens: tuple[int, ...]  # from config.json and generation_config.json, in ascending order


def _moe(config: Settings, v3: bool) -> MoE:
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


def _latent(config: Settings) -> Latent:
    config.require("rope_interleave", True)
    sizes = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    return Latent(config.get("q_lora_rank", int, None), *sizes)


def _check_supported(config: Settings) -> str:
    kind = config.get("model_type", str)
    architecture = (config.get("architectures", list[str], None) or ["ForCausalLM"])[0]
    if kind not in MODEL_TYPES or not architecture.endswith("ForCausalLM"):
        raise StartupError(
            f"{kind} ({architecture}) is not a supported architecture; "
            f"finback serves the causal language models of {', '.join(MODEL_TYPES)}"
        )
    config.require("hidden_act", "silu")
    config.require("partial_rotary_factor", 1)
    for key in ("attention_bias", "mlp_bias", "use_sliding_window"):
        config.require(key, False)
    return kind


def _end_tokens(folder: Path, config: Settings) -> tuple[int, ...]:
    name = "generation_config.json"
    generation = Settings(read_json(folder / name, optional=True), name)
    tokens = {*config.token_ids("eos_token_id"), *generation.token_ids("eos_token_id")}
    # The model never writes an id outside its vocabulary, such as the -1 that stands for "none".
    vocab = config.size("vocab_size")
    return tuple(token for token in sorted(tokens) if 0 <= token < vocab)


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    stored = read_json(folder / "config.json")
    overrides = overrides or {}
    config = Settings(stored | overrides)
    kind = _check_supported(config)
    deepseek = kind.startswith("deepseek")
    rope = read_rope(stored, overrides)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    context = config.size("max_position_embeddings")
    if rope.rope_type == "yarn":  # Qwen's long-context recipe leaves the stated length unscaled
        context = max(context, int(rope.factor * rope.original_max_position_embeddings))
    return ModelConfig(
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
        mtp=deepseek and config.get("num_nextn_predict_layers", int, 0) > 0,
        quantization=read_quantization(folder, config),
        end_tokens=_end_tokens(folder, config),
    )
