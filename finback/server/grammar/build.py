"""What a request asks of its output's form, written as a list of llguidance grammars."""

import json
import re

from finback.server.chat.formats import ToolFormat
from finback.server.errors import ApiError
from finback.server.schemas import ChatRequest, Definition, Json, SamplingParams
from finback.server.text.tokenizer import Tokenizer

Grammars = list[Json]  # the first is the whole, and may refer to the others by name

# One space after each separator and no other, so that an answer cannot loop on whitespace.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LENIENT = {"lenient": True, "coerce_one_of": True}


def _of_schema(schema: str | Json, field: str, style: Json = JSON_STYLE) -> Json:
    try:
        return {
            "json_schema": (json.loads(schema) if isinstance(schema, str) else schema)
            | {"x-guidance": style}
        }
    except (ValueError, TypeError, RecursionError) as error:
        raise ApiError(f"{field}: the schema is not a JSON object", field) from error


def answer_grammars(params: SamplingParams) -> Grammars:
    """Empty if the answer is free."""
    if len(given := params.constraints()) > 1:
        raise ApiError(f"give only one of {' and '.join(given)}", next(iter(given)))
    for field, value in given.items():
        return [{field: value} if field in ("regex", "ebnf") else _of_schema(value, field)]
    return []


def _literal(text: str, tokenizer: Tokenizer) -> str:
    """llguidance does not let text match an added token, so those go by their ids.

    Its lexer never backs up, so text is cut where a JSON answer that begins alike would be.
    """
    pieces = filter(None, re.split(r"(<[^<>]*>|\{|: |, )", text))
    return " ".join(
        f"<[{tokenizer.added[piece]}]>" if piece in tokenizer.added else json.dumps(piece)
        for piece in pieces
    )


def _calls(
    functions: list[Definition], several: bool, form: ToolFormat, tokenizer: Tokenizer
) -> tuple[str, Grammars]:
    """A Lark expression for a turn's calls, and the grammars of their arguments."""
    before, _, after = form.call.partition("ARGUMENTS")
    choices, arguments = [], []
    for number, function in enumerate(functions):
        schema = (function.parameters or {"additionalProperties": False}) | {"type": "object"}
        style = JSON_STYLE if function.strict else JSON_STYLE | LENIENT
        arguments.append(_of_schema(schema, "tools", style) | {"name": f"tool{number}"})
        choices.append(
            f"{_literal(before.replace('NAME', function.name), tokenizer)} @tool{number}"
        )
    call = f"(({' | '.join(choices)}) {_literal(after, tokenizer)})"
    first, between, last = (
        _literal(text, tokenizer) for text in (form.around[0], form.between, form.around[1])
    )
    return f"{first} {call} {f'({between} {call})*' if several else ''} {last}", arguments


def _after_reasoning(answer: str, opened: bool, tokenizer: Tokenizer) -> str:
    opening, closing = (_literal(tag, tokenizer) for tag in ("<think>", "</think>"))
    thought = f"thought: /(?s:.*)/ {closing}"
    if "</think>" not in tokenizer.added:
        thought = r"thought[lazy]: /(?s:.*)<\/think>/"
    reasoning = r"thought /\n{1,2}/?"
    return f"start: {reasoning if opened else f'({opening} {reasoning})?'} ({answer})\n{thought}"


def chat_grammars(
    request: ChatRequest, form: ToolFormat, tokenizer: Tokenizer, reasoning: str | None
) -> Grammars:
    """`reasoning` is "open" if the prompt began it, and "allowed" if the model may."""
    parts = [each | {"name": "answer"} for each in answer_grammars(request)]
    forced, choices = request.forced_functions(), []
    if parts and not forced:
        choices.append("@answer")
    if functions := forced or (request.offered_functions if parts else []):
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        calls, arguments = _calls(functions, several, form, tokenizer)
        choices, parts = [*choices, calls], (parts * (not forced)) + arguments
    if not choices:
        return []
    answer = " | ".join(choices)
    whole = (
        _after_reasoning(answer, reasoning == "open", tokenizer)
        if reasoning
        else f"start: {answer}"
    )
    return [{"lark_grammar": whole}, *parts]
