"""A Messages request, translated onto a conversation."""

import json
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Discriminator, Field, Tag

from finback.server.api.content import (
    Content,
    Part,
    check_readable,
    message_of,
    newest_user_turn,
    reasoning_of,
)
from finback.server.api.conversation import (
    ConversationRequest,
    Function,
    Mode,
    ToolName,
    choose_tools,
    json_note,
    shown_format,
)
from finback.server.chat.conversation import Call, Conversation, Ending, Message, Tool, paragraphs
from finback.server.errors import ApiError
from finback.server.grammar.build import Constraint
from finback.server.schemas import (
    MAX_TOKENS_NAMES,
    Count,
    Json,
    Many,
    ResponseFormat,
    Schema,
    named,
)

# The caller runs these, but only Claude knows their arguments.
TRAINED_TOOLS = ("bash_", "text_editor_", "computer_", "memory_", "browser_", "wait_")
MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class MessagesTool(Schema):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Many[Json] = Field(default_factory=list)
    strict: bool = False

    def tools(self) -> list[Tool]:
        """None for a tool that Anthropic's servers would run."""
        if self.name and self.input_schema is not None:
            examples = json_note("Examples of its input", self.input_examples)
            function = Function(
                name=self.name,
                description=paragraphs(self.description, examples) or self.description,
                parameters=self.input_schema,
                strict=self.strict,
            )
            return [function.tool()]
        # "function" is OpenAI's type, which would pass for a server's tool.
        if self.type in ("custom", "function") or self.type.startswith(TRAINED_TOOLS):
            raise ApiError(f"tools: a {self.type} tool needs a name and an input_schema", "tools")
        return []


class ToolUse(Schema):
    id: str
    name: str
    input: Json


class ToolResult(Schema):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False

    def message(self) -> Message:
        message = message_of("tool", self.content, prefix="Error: " if self.is_error else "")
        return replace(message, extra={"tool_call_id": self.tool_use_id})


class ChangedTool(Schema):
    name: str = ""
    definition: MessagesTool | None = None


class ToolChange(Schema):
    """A tool that comes or goes in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def name(self) -> str:
        return (self.tool.definition and self.tool.definition.name) or self.tool.name

    def part(self) -> Part:
        state = "available" if self.type == "tool_addition" else "no longer available"
        return Part(type="text", text=f"[The tool {self.name} is {state}]")


def _kind(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in ("tool_addition", "tool_removal"):
        return "tool_change"
    return str(kind) if kind in ("tool_use", "tool_result") else "part"


Block = Annotated[
    Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ToolChange, Tag("tool_change")]
    | Annotated[Part, Tag("part")],
    Discriminator(_kind),
]


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: Many[Block]

    @classmethod
    def prepared(cls, data: Json) -> Json:
        if isinstance(text := data.get("content"), str):
            return data | {"content": [{"type": "text", "text": text}]}
        return data

    def parts(self) -> list[Part]:
        blocks = (b.part() if isinstance(b, ToolChange) else b for b in self.content)
        return [block for block in blocks if isinstance(block, Part)]

    def check_readable(self) -> None:
        parts = self.parts()
        if any(isinstance(block, ToolResult) for block in self.content):
            # Claude Code puts a PDF that a tool has read beside the result, not inside it.
            parts = [part for part in parts if part.is_image]
        check_readable(parts, "messages")

    def messages(self) -> list[Message]:
        results = [block.message() for block in self.content if isinstance(block, ToolResult)]
        calls = [
            Call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            for block in self.content
            if isinstance(block, ToolUse)
        ]
        parts = self.parts()
        own = replace(message_of(self.role, parts), reasoning=reasoning_of(parts), calls=calls)
        return results if results and not (own.text or calls) else [*results, own]


class ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str
    budget_tokens: Count | None = None


class OutputConfig(Schema):
    format: ResponseFormat | None = None
    effort: str | None = None


class KeptTurns(Schema):
    type: Literal["thinking_turns", "all"]
    value: int = Field(default=2**31, ge=1)


class ClearThinking(Schema):
    """The one edit of a context that finback makes."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = KeptTurns(type="thinking_turns", value=1)

    def apply(self, messages: list[Message]) -> None:
        if isinstance(self.keep, KeptTurns):
            for message in [each for each in messages if each.reasoning][: -self.keep.value]:
                message.reasoning = ""


class ContextManagement(Schema):
    edits: Many[ClearThinking] = Field(default_factory=list, max_length=16)


class CountRequest(ConversationRequest):
    messages: Many[Turn] = Field(min_length=1)
    system: Content = ""
    tools: Many[MessagesTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the earlier name of `output_config.format`
    context_management: ContextManagement = ContextManagement()

    def constraints(self) -> list[Constraint]:
        asked = self.output_config.format or self.output_format
        return super().constraints() + (asked.constraints("output_config") if asked else [])

    def conversation(self) -> Conversation:
        if (newest := newest_user_turn([turn.role for turn in self.messages])) is not None:
            self.messages[newest].check_readable()
        system = message_of("system", self.system)
        messages = [system] if system.text else []
        messages += [message for turn in self.messages for message in turn.messages()]
        for edit in self.context_management.edits:
            edit.apply(messages)

        choice = self.tool_choice
        tools = [] if choice.type == "none" else self._tools()
        names = [choice.name] if choice.type == "tool" else None
        parallel = not (names or choice.disable_parallel_tool_use)
        chosen = choose_tools(tools, MODES[choice.type], names, parallel)
        ending: Ending = "continue" if messages[-1].role == "assistant" else "new turn"
        shown = shown_format(self.output_config.format or self.output_format, "output_config")
        return Conversation(messages, tools, chosen, self._variables(), ending, shown)

    def _tools(self) -> list[Tool]:
        tools = {tool.name: tool for each in self.tools for tool in each.tools()}
        changes = (b for turn in self.messages for b in turn.content if isinstance(b, ToolChange))
        removed = set()
        for change in changes:
            if change.type == "tool_removal":
                removed.add(change.name)
                continue
            removed.discard(change.name)
            if change.tool.definition:
                tools |= {tool.name: tool for tool in change.tool.definition.tools()}
        return [tool for name, tool in tools.items() if name not in removed]

    def _variables(self) -> Json:
        effort = self.output_config.effort
        if not self.thinking:  # there, an effort alone does not turn thinking on
            return ({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs
        thinks = self.thinking.type != "disabled"
        effort = (effort or "high") if thinks else "none"
        return self.variables(thinks, effort, thinking_budget=self.thinking.budget_tokens)


class MessagesRequest(CountRequest):
    max_tokens: Count = named(
        "max_tokens", *MAX_TOKENS_NAMES, default=...
    )  # an error names the first
