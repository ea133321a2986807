"""How each family of models writes a tool call, by its name for --tool-call-parser."""

from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.formats.deepseek import DeepSeekV3, DeepSeekV31
from finback.server.chat.formats.envelope import Hermes, Llama3

# A template gets the first that reads its calls, so bare JSON, which is inside Hermes's, is last.
TOOL_FORMATS: dict[str, CallSyntax] = {
    "deepseekv3": DeepSeekV3(),
    "deepseekv31": DeepSeekV31(),
    "hermes": Hermes(),
    "llama3": Llama3(),
}
