"""One reader for each family of checkpoints, by the `model_type` in its config.json."""

from finback.config.families.base import Family
from finback.config.families.deepseek import DeepSeekV2, DeepSeekV3
from finback.config.families.deepseek_v4 import DeepSeekV4
from finback.config.families.deepseek_v32 import DeepSeekV32
from finback.config.families.deepseek_v41 import DeepSeekV41
from finback.config.families.glm4 import Glm4MoE, Glm4MoELite
from finback.config.families.glm5 import GlmMoeDsa
from finback.config.families.gpt_oss import GptOss
from finback.config.families.kimi import KimiK25
from finback.config.families.llama import Llama
from finback.config.families.mistral import Mistral
from finback.config.families.qwen2 import Qwen2
from finback.config.families.qwen3 import Qwen3, Qwen3MoE

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
    "deepseek_v2": DeepSeekV2,
    "deepseek_v3": DeepSeekV3,
    "deepseek_v32": DeepSeekV32,
    "deepseek_v4": DeepSeekV4,
    "deepseek_v41": DeepSeekV41,
    "glm4_moe": Glm4MoE,
    "glm4_moe_lite": Glm4MoELite,
    "glm_moe_dsa": GlmMoeDsa,
    "gpt_oss": GptOss,
    "kimi_k2": DeepSeekV3,
    "kimi_k25": KimiK25,
}
