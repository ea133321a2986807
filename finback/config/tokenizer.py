"""A checkpoint's tokenizer as one JSON text, for the frontend and the grammar compiler alike."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from finback.config import tiktoken
from finback.config.files import StartupError, read_json, read_text
from finback.config.settings import Settings


class AddedToken(Struct):
    """An entry of `added_tokens` in tokenizer.json, or of the settings' `added_tokens_decoder`."""

    content: str
    id: int = -1  # the settings give it as the entry's key
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


def listed_tokens(folder: Path) -> dict[int, AddedToken]:
    """The added tokens that tokenizer_config.json lists, by id."""
    path = folder / "tokenizer_config.json"
    settings = Settings(read_json(path, optional=True), path.name)
    try:
        return msgspec.convert(
            settings.get("added_tokens_decoder", dict, {}), dict[int, AddedToken], str_keys=True
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"{path.name} has a bad added_tokens_decoder: {error}") from error


def _read_tokenizer_json(path: Path) -> tuple[dict[str, Any], list[AddedToken]]:
    try:
        # The vocabulary is large, and stays unparsed.
        sections = msgspec.json.decode(read_text(path), type=dict[str, Raw])
        stored = msgspec.json.decode(sections.get("added_tokens", b"[]"), type=list[AddedToken])
    except msgspec.MsgspecError as error:
        raise StartupError(f"{path} is damaged: {error}") from error
    return sections, stored


def _read_tiktoken(
    path: Path, listed: dict[int, AddedToken]
) -> tuple[dict[str, Any], list[AddedToken]]:
    if not any(token.content == tiktoken.KIMI_TOKEN for token in listed.values()):
        raise StartupError(
            f"{path} does not say how to split text, and tokenizer_config.json does not list "
            "Kimi's tokens: give --tokenizer-path a folder that has a tokenizer.json"
        )
    ranks = tiktoken.read_ranks(path)
    reserved = [
        AddedToken(f"<|reserved_token_{token_id}|>", token_id, special=True)
        for token_id in tiktoken.special_ids(path, ranks, listed)
    ]
    return tiktoken.sections(ranks), reserved


def tokenizer_json(folder: Path) -> str:
    """The vocabulary with the listed tokens, which fine-tunes often add only to the settings."""
    listed = listed_tokens(folder)
    path = folder / "tokenizer.json"
    if not path.exists() and (folder / tiktoken.FILE).exists():
        sections, stored = _read_tiktoken(folder / tiktoken.FILE, listed)
    else:
        sections, stored = _read_tokenizer_json(path)
    added = {token.id: token for token in stored}
    for token_id, token in listed.items():
        added[token_id] = msgspec.structs.replace(token, id=token_id)
    in_order = [added[token_id] for token_id in sorted(added)]
    return msgspec.json.encode({**sections, "added_tokens": in_order}).decode()
