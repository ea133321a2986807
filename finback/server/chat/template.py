"""Finding and rendering chat templates. They come with the model, so they run in a sandbox."""

import json
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.parser
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from finback.config import StartupError, read_text
from finback.server.chat.formats.dsml import DSML
from finback.server.schemas import Json
from finback.server.text.tokenizer import Tokenizer

BUILT_IN = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "deepseek-v32": read_text(Path(__file__).with_name("deepseek_v32.jinja")),
    "llama-3": "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}"
    "<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
}
# Where transformers saves the two templates that it chooses between.
FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


class Refusal(jinja2.TemplateError):
    """What a template's `raise_exception` raises."""


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def find_sources(folder: Path, tokenizer: Tokenizer, flag: str | None) -> dict[str, str]:
    """The templates by name. `flag` is --chat-template."""
    if flag in BUILT_IN:
        return {"default": BUILT_IN[flag]}
    if flag and not Path(flag).is_file():
        known = ", ".join(BUILT_IN)
        raise StartupError(f"--chat-template {flag} is not a file, nor one of {known}")
    if flag:
        if not (text := read_text(Path(flag))).strip():
            raise StartupError(f"--chat-template {flag} is empty")
        return {"default": text}
    saved = {name: folder / file for name, file in FILES.items() if (folder / file).exists()}
    if saved:
        return {name: read_text(path) for name, path in saved.items()}
    try:
        source = msgspec.convert(
            tokenizer.settings.get("chat_template") or "", str | list[dict[str, str]]
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"tokenizer_config.json has a bad chat_template: {error}") from error
    if not source and DSML in tokenizer.added:
        return {"default": BUILT_IN["deepseek-v32"]}
    if isinstance(source, str):
        return {"default": source}
    return {each.get("name", ""): each.get("template", "") for each in source}


class Template:
    """A Jinja template, with the filters and variables that transformers gives it."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = to_json
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template is broken: {error}") from error

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        new_turn: bool = True,
        waived: Collection[str] = (),
    ) -> str:
        """A bad conversation raises any kind of error, but not a `waived` refusal."""

        def refuse(message: str) -> str:
            if message not in waived:
                raise Refusal(message)
            return ""

        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": new_turn}
        fixed = self._named_tokens | given | {"raise_exception": refuse}
        return self._compiled.render({"documents": None} | variables | fixed)
