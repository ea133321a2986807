"""Finding a checkpoint's chat templates: by the flag, in its files, or among finback's own."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from finback.config import StartupError, read_text
from finback.server.chat.built_in import BUILT_IN, default_template
from finback.server.chat.format import ChatFormat
from finback.server.text.tokenizer import Tokenizer

# Where transformers saves the two templates that it chooses between.
FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class Sources(NamedTuple):
    templates: dict[str, str]  # by name
    format: type[ChatFormat] = ChatFormat


def find_sources(folder: Path, tokenizer: Tokenizer, model_type: str, flag: str | None) -> Sources:
    """`flag` is --chat-template."""
    if flag and flag not in BUILT_IN:
        return Sources({"default": _read_flagged(flag)})
    if not flag and (own := _checkpoints_own(folder, tokenizer)):
        return Sources(own)
    built_in = BUILT_IN[flag] if flag else default_template(model_type, tokenizer)
    return Sources({"default": built_in.source}, built_in.format) if built_in else Sources({})


def _read_flagged(flag: str) -> str:
    if not Path(flag).is_file():
        known = ", ".join(BUILT_IN)
        raise StartupError(f"--chat-template {flag} is not a file, nor one of {known}")
    if not (text := read_text(Path(flag))).strip():
        raise StartupError(f"--chat-template {flag} is empty")
    return text


def _checkpoints_own(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    saved = {name: folder / file for name, file in FILES.items() if (folder / file).exists()}
    if saved:
        return {name: read_text(path) for name, path in saved.items()}
    try:
        source = msgspec.convert(
            tokenizer.settings.get("chat_template") or [], str | list[dict[str, str]]
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"tokenizer_config.json has a bad chat_template: {error}") from error
    if isinstance(source, str):
        return {"default": source}
    return {each.get("name", ""): each.get("template", "") for each in source}
