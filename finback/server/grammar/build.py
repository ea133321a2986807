"""What a request asks of its output's form, written as a list of llguidance grammars."""

import json
from typing import Any, Literal, NamedTuple

from finback.server.errors import ApiError

Json = dict[str, Any]
Grammars = list[Json]  # the first is the whole, and may refer to the others by name

MAX_BYTES = 2**20
# One space after each separator and no other, so that an answer cannot loop on whitespace.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ESCAPES = str.maketrans({mark: "\\" + mark for mark in "\\.+*?()|[]{}^$/"})


class Constraint(NamedTuple):
    """A caller's own grammar for the answer."""

    field: str  # that asked for it
    kind: Literal["json", "regex", "ebnf", "choice"]
    value: Any

    def grammar(self) -> Json:
        # Before it is parsed or escaped, which takes many times its size.
        texts = self.value if self.kind == "choice" else [self.value]
        check_size(sum(map(len, texts)), self.field)
        if self.kind == "json":
            return schema_grammar(self.value, self.field)
        if self.kind == "choice":
            return {"regex": "|".join(map(escaped, self.value))}
        return {self.kind: self.value}


def check_size(characters: int, field: str) -> None:
    if characters > MAX_BYTES:
        raise ApiError(f"{field}: a grammar may take {MAX_BYTES >> 20} MiB", field)


def escaped(text: str) -> str:
    """For Rust's regular expressions, in which an escaped letter or `<` has a meaning."""
    return text.translate(ESCAPES)


def schema_grammar(schema: str | Json, field: str, style: Json = JSON_STYLE) -> Json:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        return {"json_schema": parsed | {"x-guidance": style}}
    except (ValueError, TypeError, RecursionError) as error:
        raise ApiError(f"{field}: the schema is not a JSON object", field) from error
