"""The templates that come with finback, by their names for --chat-template."""

from pathlib import Path
from typing import NamedTuple

from finback.config import read_text
from finback.server.chat.deepseek.format import DeepSeekV4Format
from finback.server.chat.format import ChatFormat
from finback.server.chat.formats.dsml import DSML
from finback.server.text.tokenizer import Tokenizer


class BuiltIn(NamedTuple):
    source: str
    format: type[ChatFormat] = ChatFormat


_DEEPSEEK = Path(__file__).with_name("deepseek")
_V4 = read_text(_DEEPSEEK / "v4.jinja")

BUILT_IN = {
    "chatml": BuiltIn(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "deepseek-v32": BuiltIn(read_text(_DEEPSEEK / "v32.jinja")),
    "deepseek-v4": BuiltIn("{% set v41 = false %}\n" + _V4, DeepSeekV4Format),
    "deepseek-v41": BuiltIn("{% set v41 = true %}\n" + _V4, DeepSeekV4Format),
    "llama-3": BuiltIn(
        "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}"
        "<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
}
BY_MODEL_TYPE = {
    "deepseek_v4": "deepseek-v4",
    "deepseek_v41": "deepseek-v41",
    "deepseek_v41_text": "deepseek-v41",
}


def default_template(model_type: str, tokenizer: Tokenizer) -> BuiltIn | None:
    """For a checkpoint that has none. V3.2 goes by its vocabulary, as V3.2-Exp shares its type."""
    if DSML not in tokenizer.added:
        return None
    return BUILT_IN[BY_MODEL_TYPE.get(model_type, "deepseek-v32")]
