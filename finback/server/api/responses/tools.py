"""Responses' kinds of tool, each shown to the model as a plain function."""

import json
from typing import Literal, NamedTuple

import pydantic_core
from pydantic import Field

from finback.server.api.conversation import Function, ToolName, json_note
from finback.server.chat.conversation import Tool, paragraphs
from finback.server.errors import ApiError
from finback.server.schemas import Json, Many, Schema

# The caller runs these, but only OpenAI's models know their arguments.
TRAINED_TOOLS = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")


class CustomFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponsesTool(Schema):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    output_schema: Json | None = None
    strict: bool = False
    format: CustomFormat = CustomFormat()
    tools: "Many[ResponsesTool]" = Field(default_factory=list)  # of a namespace


class Target(NamedTuple):
    """The caller's tool behind one of the model's functions."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes free text, which the model writes as the argument `input`


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Arguments that are not one string are handed over as they are."""
    try:
        values = [*pydantic_core.from_json(arguments, allow_partial="trailing-strings").values()]
    except ValueError:
        return arguments
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def _custom_parameters(form: CustomFormat) -> Json:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if form.type == "grammar" and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif form.type == "grammar":
        text["description"] += f" It must follow this Lark grammar:\n{form.definition}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return schema | {"additionalProperties": False}


class Toolbox:
    """A request's tools. Those that OpenAI's servers would run are left out."""

    def __init__(self, given: list[ResponsesTool]) -> None:
        self._tools: dict[str, Tool] = {}
        self._targets: dict[str, Target] = {}
        for each in given:
            if each.type != "namespace":
                self._add(each)
                continue
            for index, inner in enumerate(each.tools):
                # Said once, since an MCP server may have dozens of tools.
                self._add(inner, each.name, preface=None if index else each.description)

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def target(self, name: str) -> Target:
        return self._targets.get(name, Target(name))

    def _add(
        self, tool: ResponsesTool, namespace: str | None = None, preface: str | None = None
    ) -> None:
        if tool.type in TRAINED_TOOLS:
            message = f"tools: the model does not know {tool.type}: describe it as a function"
            raise ApiError(message, "tools")
        if tool.type not in ("function", "custom"):
            if tool.name:  # a hosted tool has none, so this one is the caller's
                raise ApiError(f"tools: {tool.name} must be a function or a custom tool", "tools")
            return
        if not tool.name:
            raise ApiError(f"tools: a {tool.type} tool needs a name", "tools")
        name = flat_name(tool.name, namespace)
        target = Target(tool.name, namespace, custom=tool.type == "custom")
        if self._targets.setdefault(name, target) != target:
            raise ApiError(f"tools: two tools would both be called {name!r}", "tools")
        has_pattern = tool.format.type == "grammar" and tool.format.syntax == "regex"
        output = json_note("The JSON schema of its output", tool.output_schema)
        self._tools[name] = Function(
            name=name,
            description=paragraphs(preface, tool.description, output) or None,
            parameters=_custom_parameters(tool.format) if target.custom else tool.parameters,
            strict=has_pattern if target.custom else tool.strict,
        ).tool()
