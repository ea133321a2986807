"""The types that a tool's schema gives its arguments, for calls that write strings bare.

The schema is the caller's, so it may be malformed or endless. What it does not settle has any type.
"""

import json
from collections.abc import Iterator
from types import NoneType
from typing import Any

import msgspec
from referencing import Registry, Resource

from finback.server.schemas import Json

TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "null": (NoneType,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
}
# Qwen3-Coder's template writes these as Python does, and so the model does too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
MAX_STEPS = 64  # through references and unions, for one value
MAX_LISTED = 256  # values of an enum whose types are looked at


def as_object(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else {}


def without(schema: Json, *keywords: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keywords}


def _is_a(value: Any, type_name: Any) -> bool:
    return type(value) in TYPES.get(str(type_name), ())


def read_value(text: str) -> tuple[str, Any]:
    """The text as JSON, and its value. Text that is no JSON is a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        return written, msgspec.json.decode(written)
    except (msgspec.MsgspecError, RecursionError):
        return json.dumps(text, ensure_ascii=False), text


def _by_type(schema: Json) -> Iterator[Json]:
    """A schema for each type that this one allows."""
    named = schema.get("type")
    names = [name for name in TYPES if name in named] if isinstance(named, list) else [named]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        yield from (schema | {"type": name} if name else schema for name in names)
        return
    for name in names if named else TYPES:
        if any(_is_a(value, name) for value in values[:MAX_LISTED]):
            yield without(schema, "const") | {"type": name, "enum": values}


class ArgumentTypes:
    """Those of one tool."""

    def __init__(self, parameters: Json | None) -> None:
        root = parameters or {}
        self._resolver = Registry().resolver_with_root(Resource.opaque(root))
        self.objects = self.alternatives(root)  # that the arguments may be

    def schema_of(self, key: str) -> Any:
        for each in self.objects:
            if key in (properties := as_object(each.get("properties"))):
                return properties[key]
        return self.objects[0].get("additionalProperties", {})

    def alternatives(self, schema: Any) -> list[Json]:
        """Schemas of one type or of none, of which a value obeys at least one."""
        pending = [as_object(schema)]
        found: list[Json] = []
        for step, each in enumerate(pending):
            if step > MAX_STEPS or len(each) > MAX_STEPS:
                return [as_object(schema)]
            branches = self._branches(each)
            pending += branches
            found += () if branches else _by_type(each)
        return found or [as_object(schema)]

    def is_string(self, key: str) -> bool:
        return all(each.get("type") == "string" for each in self.alternatives(self.schema_of(key)))

    def as_json(self, key: str, text: str) -> str:
        """The text is a string unless it is other JSON, of a type that suits the argument."""
        names = [each.get("type") for each in self.alternatives(self.schema_of(key))]
        written, value = read_value(text)
        suits = "string" not in names or any(_is_a(value, name) for name in names)
        is_other = suits and not isinstance(value, str)
        return written if is_other else json.dumps(text, ensure_ascii=False)

    def _branches(self, schema: Json) -> list[Json]:
        """What a reference or a union stands for, each with the keywords beside it."""
        for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
            given = self._referred(schema) if keyword == "$ref" else schema.get(keyword)
            if isinstance(given, list) and (keyword != "allOf" or len(given) == 1):
                beside = without(schema, keyword)
                return [as_object(each) | beside for each in given[: MAX_STEPS + 1]]
        return []

    def _referred(self, schema: Json) -> list[Any] | None:
        try:
            return [self._resolver.lookup(schema["$ref"]).contents]
        except Exception:  # it has none, or one that is malformed in any way
            return None
