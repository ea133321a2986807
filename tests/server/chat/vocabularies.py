"""Small tokenizers with the markup of real models' chats."""

import json

import tokenizers

from finback.config import Options
from finback.server.chat.detect import detect_format
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.text.tokenizer import Tokenizer
from tests.checkpoints import byte_tokenizer
from tests.server.chat.templates import NoTemplate

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|unused|>"]
SPECIAL += ["[INST]", "[TOOL_RESULTS]"]
ROLES = ["<｜User｜>", "<｜Assistant｜>", "<｜System｜>"]  # added, but not marked special
TAGS = ["<think>", "</think>", "[THINK]", "[/THINK]"]
TAGS += dict.fromkeys(tag for syntax in TOOL_FORMATS.values() for tag in syntax.tags)


def write_vocabulary(folder, template, tags="added"):
    """`tags` says how it holds the think and call tags: "special", "added" or "text"."""
    backend = byte_tokenizer()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([*ROLES, "<|fim|>", "    "])
    if tags != "text":
        backend.add_tokens([tokenizers.AddedToken(tag, special=tags == "special") for tag in TAGS])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    if not isinstance(template, NoTemplate):
        settings["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder, backend.get_vocab_size())


def chat_format(folder, template, tags="added", **flags):
    tokenizer = write_vocabulary(folder, template, tags)
    model_type = template.model_type if isinstance(template, NoTemplate) else "llama"
    return detect_format(folder, tokenizer, Options("", **flags), model_type), tokenizer
