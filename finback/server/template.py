"""Chat templates. They come with the model, so they run only in Jinja's sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from finback.config import StartupError, read_text
from finback.server.errors import ApiError
from finback.server.schemas import Message
from finback.server.tokenizer import Tokenizer


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _find_source(folder: Path, tokenizer: Tokenizer) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    source = tokenizer.settings.get("chat_template") or ""
    if isinstance(source, list):
        return next((each["template"] for each in source if each["name"] == "default"), "")
    return source


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, file: str | None) -> None:
        self.source = read_text(Path(file)) if file else _find_source(folder, tokenizer)
        self._tokens = tokenizer.named_tokens
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._template = environment.from_string(self.source)
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template is broken: {error}") from error

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if not self.source:
            raise ApiError(
                "this model has no chat template: use /v1/completions, or serve it with "
                "--chat-template",
                "messages",
            )
        fixed = {"messages": [self._plain(m) for m in messages], "add_generation_prompt": True}
        try:
            return self._template.render(variables | self._tokens | fixed)
        except Exception as error:  # templates meet a bad conversation with any kind of error
            raise ApiError(f"messages: the chat template says: {error}", "messages") from error

    def _plain(self, message: Message) -> dict[str, Any]:
        role, content = message.role, message.content
        if role == "developer" and "developer" not in self.source:
            role = "system"
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        extra = {key: value for key, value in (message.model_extra or {}).items() if value}
        return extra | {"role": role, "content": text}
