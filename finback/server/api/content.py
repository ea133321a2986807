"""A message's content as text. The three chat APIs write their parts almost alike."""

import re
from itertools import accumulate
from typing import Any

from finback.server.chat.conversation import Message, Role
from finback.server.errors import ApiError
from finback.server.schemas import Many, Schema

TEXT_TYPES = ("text", "input_text", "output_text")
THINKING_TYPES = ("thinking", "redacted_thinking")
# Claude Code's line for accounting. It differs between conversations, and spoils every prefix.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Source(Schema):
    """Of one of Anthropic's images or documents."""

    type: str = ""
    data: str = ""
    content: "str | Many[Part] | None" = None


class Part(Schema):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str = ""
    tool_name: str | None = None
    title: str | None = None
    context: str | None = None
    filename: str | None = None
    source: str | Source | None = None
    content: "str | Many[Part] | dict[str, Any] | None" = None

    @classmethod
    def prepared(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("type") in TEXT_TYPES and "text" not in data:
            raise ValueError("a text part needs its text")
        return data

    @property
    def is_image(self) -> bool:
        return "image" in self.type

    def readable(self) -> str | None:
        """None if a model that takes only text can read nothing of it."""
        source = self.source if isinstance(self.source, Source) else Source()
        if self.tool_name is not None:
            return f"[The tool {self.tool_name} is available]"
        plain = source.data if source.type == "text" else None
        inner = None if isinstance(self.content, dict) else self.content
        bodies = (self.text, self.refusal, plain, source.content, inner)
        body = next((each for each in bodies if each is not None), None)
        if body is None:
            return None
        origin = self.source if isinstance(self.source, str) else None
        return "\n".join([*filter(None, (self.title, origin, self.context)), text_of(body)])

    def placeholder(self) -> str:
        kind = "image" if self.is_image else self.type.removeprefix("input_")[:40]
        name = self.title or self.filename
        return f"[{kind} {name} omitted]" if name else f"[{kind} omitted]"


Source.model_rebuild()
Content = str | Many[Part]


def _texts(content: Content) -> list[str]:
    if isinstance(content, str):
        return [content]
    shown = (part for part in content if part.type not in THINKING_TYPES)
    return [part.placeholder() if (text := part.readable()) is None else text for part in shown]


def text_of(content: Content) -> str:
    """What has no text leaves a placeholder: a refusal would meet every later turn too."""
    return "\n".join(_texts(content))


def message_of(role: Role, content: Content, prefix: str = "") -> Message:
    """With only its text, which begins with `prefix`."""
    texts = _texts(content)
    if role in ("system", "developer"):
        texts = list(filter(None, (BILLING_LINE.sub("", text) for text in texts)))
    starts = accumulate(len(text) + 1 for text in texts[:-1])
    joints = [len(prefix) + start - 1 for start in starts]
    return Message(role, prefix + "\n".join(texts), joints=joints)


def reasoning_of(content: Content) -> str:
    return "" if isinstance(content, str) else "".join(part.thinking for part in content)


def check_readable(content: Content, field: str) -> None:
    """For the newest user message, whose sender expects the model to see all of it."""
    for part in [] if isinstance(content, str) else content:
        if part.type not in THINKING_TYPES and part.readable() is None:
            kind = "images" if part.is_image else f"{part.type[:40]} parts"
            raise ApiError(f"{field}: this model takes no {kind}, only text", field)


def newest_user_turn(roles: list[str]) -> int | None:
    """Its index, unless the assistant has answered it. A last turn may be a prefill."""
    for index in reversed(range(len(roles))):
        if roles[index] == "user":
            return index
        if roles[index] in ("assistant", "tool") and index < len(roles) - 1:
            break
    return None
