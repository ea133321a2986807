"""How each family of models writes a tool call, by its name for --tool-call-parser."""

from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.formats.deepseek import DeepSeekV3, DeepSeekV31
from finback.server.chat.formats.dsml import DSML_V4, DSML_V32, DSML_V41
from finback.server.chat.formats.envelope import Hermes, Llama3
from finback.server.chat.formats.harmony import Harmony
from finback.server.chat.formats.kimi import Kimi
from finback.server.chat.formats.mistral import Mistral
from finback.server.chat.formats.tagged import Glm, Qwen3Coder

# A template gets the first that reads its calls, so bare JSON, which is inside others, is last.
TOOL_FORMATS: dict[str, CallSyntax] = {
    "deepseekv3": DeepSeekV3(),
    "deepseekv31": DeepSeekV31(),
    "deepseekv32": DSML_V32,
    "deepseekv4": DSML_V4,
    "deepseekv41": DSML_V41,
    "glm": Glm(),
    "gpt-oss": Harmony(),
    "hermes": Hermes(),
    "kimi_k2": Kimi(),
    "mistral": Mistral(),
    "qwen3_coder": Qwen3Coder(),
    "llama3": Llama3(),
}
