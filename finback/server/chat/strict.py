"""Checking a strict tool's arguments, for calls that the model wrote outside the tools' grammar.

The schema is the caller's, so the check fetches nothing, never backtracks, and gives up when long.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from finback.server.schemas import Json
from finback.server.text.patterns import compile_pattern

Errors = Iterator[ValidationError]

NO_PARAMETERS = {"additionalProperties": False}
MAX_KEYWORDS = 2000  # checked for one call: about 20 ms


def _matches(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(text) is not None


def _pattern(_: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("it does not match the pattern")


def _additional_properties(validator: Any, additional: Any, value: Any, schema: Json) -> Errors:
    if "patternProperties" in schema:
        _cannot_check()
    yield from Draft202012Validator.VALIDATORS["additionalProperties"](
        validator, additional, value, schema
    )


def _cannot_check(*_: Any) -> Errors:
    raise TimeoutError("the library would match these with an engine that backtracks")


KEYWORDS = Draft202012Validator.VALIDATORS | {
    "pattern": _pattern,
    "additionalProperties": _additional_properties,
    "patternProperties": _cannot_check,
    "unevaluatedProperties": _cannot_check,
}


def _without_dialect(schema: Json) -> Json:
    """`$schema` would bring back the library's own keywords."""
    return {k: v for k, v in schema.items() if k != "$schema" or not isinstance(v, str)}


def obeys_schema(arguments: Json, schema: Json | None) -> bool | None:
    """None if that cannot be told within the bounds."""
    budget = iter(range(MAX_KEYWORDS))

    def counted(check: Callable[..., Errors]) -> Callable[..., Errors]:
        def keyword(*args: Any) -> Errors:
            if next(budget, None) is None:
                raise TimeoutError("too many keywords")
            return check(*args)

        return keyword

    kind = validators.extend(Draft202012Validator, {k: counted(v) for k, v in KEYWORDS.items()})
    schema = json.loads(json.dumps(schema or NO_PARAMETERS), object_hook=_without_dialect)
    try:
        return kind(schema, registry=Registry()).is_valid(arguments)
    except Exception:  # a malformed schema may raise any kind of error
        return None
