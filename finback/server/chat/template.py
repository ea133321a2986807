"""Rendering chat templates. They come with the model, so they run in a sandbox."""

import json
import re
from collections.abc import Collection
from datetime import datetime
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from finback.config import StartupError
from finback.server.schemas import Json

# A JSON string, or a number with an exponent from -5 to -9.
STRING_OR_SMALL_FLOAT = re.compile(r'"(?:[^"\\]++|\\.)*+"|(?P<digits>[\d.]++)e-0(?P<exponent>\d)')


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


class Refusal(jinja2.TemplateError):
    """What a template's `raise_exception` raises."""


def _as_serde(found: re.Match[str]) -> str:
    if not found["digits"]:
        return found[0]
    if found["exponent"] == "5":
        return "0.0000" + found["digits"].replace(".", "")
    return f"{found['digits']}e-{found['exponent']}"


def to_json(
    value: Any, ensure_ascii: bool = False, serde_floats: bool = False, **options: Any
) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on.

    `serde_floats` writes Rust's 0.00001 and 1e-6 for Python's 1e-05 and 1e-06.
    """
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return STRING_OR_SMALL_FLOAT.sub(_as_serde, text) if serde_floats else text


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
