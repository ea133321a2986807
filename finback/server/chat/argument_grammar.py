"""The grammar of one tool's arguments, as a JSON object or each in its own tags."""

import json
import re
from typing import Any

from finback.server.chat.argument_types import ArgumentTypes, as_object
from finback.server.chat.conversation import Tool
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.formats.tagged import TaggedSyntax
from finback.server.chat.lark import ANY_TEXT, Lark, quoted
from finback.server.chat.strict import NO_PARAMETERS
from finback.server.errors import ApiError
from finback.server.grammar.build import JSON_STYLE, check_size, schema_grammar
from finback.server.schemas import Json

LENIENT = JSON_STYLE | {"lenient": True, "coerce_one_of": True}
ANY_OBJECT = {"json_schema": {"type": "object"}}
# Look-around and back-references, which no finite automaton can follow.
UNENFORCEABLE = re.compile(r"\(\?<?[=!]|\\[1-9k]")

# For tagged arguments. llguidance reads a schema only as a grammar of JSON, which these are not.
LOGIC = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
OBJECT_LIMITS = LOGIC | {
    "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames",
    "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties",
}  # fmt: skip
# A schema's classes are ASCII, and a slash or a line break would end Lark's pattern.
IN_RUST = {
    r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]",
    "/": r"\/", "\n": r"\n",
}  # fmt: skip
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def arguments_rule(lark: Lark, syntax: CallSyntax, tool: Tool, bound: bool = True) -> str:
    """Arguments that are not `bound` by the tool's schema may be any."""
    schema = _enforced_schema(tool) if bound else {}
    if isinstance(syntax, TaggedSyntax):
        return _TaggedArguments(lark, syntax, tool, schema).rule()
    return lark.part(_json_grammar(schema, tool) if bound else ANY_OBJECT)


def _enforced_schema(tool: Tool) -> Json:
    schema = (tool.parameters or NO_PARAMETERS) | {"type": "object"}
    if tool.strict:
        return schema
    return json.loads(json.dumps(schema), object_hook=_without_unenforceable_patterns)


def _without_unenforceable_patterns(schema: Json) -> Json:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and UNENFORCEABLE.search(pattern):
        del schema["pattern"]
    return schema


def _json_grammar(schema: Json, tool: Tool) -> Json:
    return schema_grammar(schema, "tools", JSON_STYLE if tool.strict else LENIENT)


def _below_defs(schema: Json) -> Json:
    """For a reference into the tool's schema, once that is the definition `tool` of another."""
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        schema["$ref"] = "#/$defs/tool" + reference[1:]
    return schema


def _in_rust(pattern: str) -> str:
    return re.sub(r"(?s)\\.|[/\n]", lambda found: IN_RUST.get(found[0], found[0]), pattern)


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, and a lexeme's matches all of it."""
    ends = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern)
    inner = _in_rust((pattern[:-1] if ends else pattern).removeprefix("^"))
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return f"/{before}(?:{inner}){'' if ends else '(?s:.*)'}/"


class _TaggedArguments:
    """They come in the schema's order, as the properties of a JSON object do."""

    def __init__(self, lark: Lark, syntax: TaggedSyntax, tool: Tool, schema: Json) -> None:
        self._lark = lark
        self._syntax = syntax
        self._tool = tool
        self._schema = schema
        self._types = ArgumentTypes(schema)
        self._size = 0  # of the values' schemas, each of which may repeat the tool's
        before_key, self._before_string, self._after_value = syntax.markup(is_string=True)
        _, self._before_json, _ = syntax.markup(is_string=False)
        # The text between a tag and the key is one lexeme with the key, declared or not.
        self._key_lead = lark.split_at_tags(before_key)[-1]
        self._key_tag = lark.literal(before_key.removesuffix(self._key_lead))

    def rule(self) -> str:
        lark = self._lark
        return lark.rule(" | ".join(self._object(each) for each in self._types.objects))

    def _cannot_enforce(self, what: str) -> None:
        if self._tool.strict:
            cause = f"{what} in {self._tool.name} cannot be enforced in this model's calls"
            raise ApiError(f"tools: {cause}: leave it out, or strict", "tools")

    def _object(self, schema: Json) -> str:
        for keyword in sorted(OBJECT_LIMITS.intersection(schema)):
            self._cannot_enforce(keyword)
        given = schema.get("required")
        required = dict.fromkeys(map(str, given if isinstance(given, list) else ()))
        declared = as_object(schema.get("properties"))
        further = schema.get("additionalProperties", not declared)
        properties = declared | {key: further for key in required if key not in declared}
        items = []
        for key, value in properties.items():
            if set(key).intersection(self._syntax.key_breaks):
                self._cannot_enforce(f"the name {key!r}")
            elif value is not False:
                head = f"{self._key_tag} {quoted(self._key_lead + key)}"
                items.append(f"({head} {self._value(value)}){'' if key in required else '?'}")
        if further is not False:
            items.append(f"({self._key_other_than(list(properties))} {self._value(further)})*")
        arguments = " ".join(items) or '""'
        return arguments if required else f"{arguments} | {quoted(self._syntax.no_arguments)}"

    def _key_other_than(self, keys: list[str]) -> str:
        key = f"/[^{_in_rust(self._syntax.key_breaks)}]{{1,128}}/"
        if keys:
            key += f" & ~({' | '.join(map(quoted, keys))})"
        return f"{self._key_tag} {self._lark.lexeme(f'{quoted(self._key_lead)} ({key})')}"

    def _value(self, schema: Any) -> str:
        """With the markup on both sides."""
        lark = self._lark
        alternatives = self._types.alternatives(schema)
        for each in alternatives:
            self._count(each)
        bare = [each for each in alternatives if self._is_bare(each)]
        others = [each for each in alternatives if not self._is_bare(each)]
        if self._syntax.declares_strings:  # then a value of any type needs both forms of the tag
            others += [each for each in bare if "type" not in each]
        values = [f"{lark.literal(self._before_string)} {self._string(each)}" for each in bare]
        if others:
            grammar = self._json({"anyOf": others} if bare else as_object(schema))
            before = lark.literal(self._before_json)
            values.append(f"{before} {lark.part(grammar)} {lark.literal(self._after_value)}")
        return f"({' | '.join(values)})"

    @staticmethod
    def _is_bare(schema: Json) -> bool:
        """A schema without a type is taken for a string's, unless it describes other values."""
        describes_others = (LOGIC | {"properties", "items"}).intersection(schema)
        return schema.get("type", None if describes_others else "string") == "string"

    def _json(self, schema: Json) -> Json:
        if '"$ref"' in json.dumps(schema):
            self._count(self._schema)
            whole = json.dumps(schema | {"$defs": {"tool": self._schema}})
            schema = json.loads(whole, object_hook=_below_defs)
        return _json_grammar(schema, self._tool)

    def _count(self, schema: Json) -> None:
        self._size += len(json.dumps(schema))
        check_size(self._size, "tools")

    def _string(self, schema: Json) -> str:
        lark = self._lark
        breaks = " | ".join(map(quoted, self._syntax.breaks))
        limits = " & ".join([*self._string_limits(schema), f"~({ANY_TEXT} ({breaks}) {ANY_TEXT})"])
        gap, tag, rest = lark.split_at_tags(self._after_value)
        if lark.is_token(tag):
            return f"{lark.lexeme(f'({limits}) {quoted(gap)}')} {lark.literal(tag + rest)}"
        return f"{lark.lazy(f'{lark.lexeme(limits)} {quoted(gap + tag)}')} {lark.literal(rest)}"

    def _string_limits(self, schema: Json) -> list[str]:
        for keyword in sorted(LOGIC.intersection(schema)):
            self._cannot_enforce(keyword)
        least = schema.get("minLength", 0)
        most = schema.get("maxLength", "")
        if not re.fullmatch(r"\d+,\d*", f"{least},{most}"):
            raise ApiError(f"tools: {self._tool.name} has a length that is no count", "tools")
        limits = [f"/(?s:.{{{least},{most}}})/"]
        if isinstance(values := schema.get("enum"), list):
            strings = [quoted(value) for value in values if isinstance(value, str)]
            limits.append(f"({' | '.join(strings)})")
        if isinstance(pattern := schema.get("pattern"), str):
            limits.append(_searched(pattern))
        if form := STRING_FORMATS.get(str(schema.get("format"))):
            limits.append(f"/{form}/")
        elif "format" in schema:
            self._cannot_enforce(f"the format {schema['format']}")
        return limits
