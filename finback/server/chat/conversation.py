"""A conversation as every chat API hands it over, before a model's format is applied."""

from typing import Any, Literal

from msgspec import Struct, field

from finback.server.schemas import Json

Role = Literal["system", "developer", "user", "assistant", "tool"]
# What follows the messages: a new assistant turn, more of the last message, or nothing.
Ending = Literal["new turn", "continue", "none"]
# The template variable that turns thinking on: DeepSeek's name for it, and Qwen's.
THINKING_KEYS = ("thinking", "enable_thinking")


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


class Call(Struct):
    id: str
    name: str
    arguments: str  # JSON as the model wrote it, so perhaps broken


class Message(Struct, omit_defaults=True):
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    extra: Json = {}  # further fields for the template, such as `name` and `tool_call_id`
    joints: list[int] = []  # where `text` has a line break that joins two parts of the content

    @property
    def call_id(self) -> str:
        """Of the call that a result answers."""
        return str(self.extra.get("tool_call_id", ""))

    @property
    def tool_name(self) -> str:
        """Some clients give a result the name of its tool, with the id or in place of it."""
        return str(self.extra.get("name", ""))


class Tool(Struct):
    name: str
    parameters: Json | None
    strict: bool
    definition: Json  # what the template is given: {"type": "function", "function": {...}}


class ToolChoice(Struct):
    """What the model may call in this turn."""

    tools: list[Tool] = []
    forced: bool = False  # it must call one
    parallel: bool = True


class Conversation(Struct):
    messages: list[Message]
    tools: list[Tool] = []  # those that the prompt describes
    choice: ToolChoice = field(default_factory=ToolChoice)
    variables: Json = {}  # for the template
    ending: Ending = "new turn"
    # The answer's schema, or {"type": "json_object"}. Only some formats show it to the model.
    response_format: Json | None = None

    def texts(self) -> list[str]:
        """Those that reach every model's prompt. A template may leave out the rest."""
        texts = [message.text for message in self.messages]
        texts += [call.arguments for message in self.messages for call in message.calls]
        values: list[Any] = [tool.definition["function"] for tool in self.tools]
        while values:
            value = values.pop()
            if isinstance(value, str):
                texts.append(value)
            elif isinstance(value, dict):
                texts += value.keys()
                values += value.values()
            elif isinstance(value, list):
                values += value
        return texts
