"""A Responses request, translated onto a conversation."""

from typing import Literal

from pydantic import Field

from finback.server.api.content import check_readable, message_of, newest_user_turn
from finback.server.api.conversation import ConversationRequest, Mode, choose_tools, shown_format
from finback.server.api.responses.items import (
    CallOutput,
    CustomCall,
    FunctionCall,
    Item,
    MoreTools,
    Reference,
    Said,
    append_items,
    read_item,
)
from finback.server.api.responses.store import Store
from finback.server.api.responses.tools import ResponsesTool, Toolbox, flat_name
from finback.server.chat.conversation import Conversation, Tool, ToolChoice
from finback.server.errors import ApiError
from finback.server.grammar.build import Constraint
from finback.server.schemas import Json, Label, Many, ResponseFormat, Schema

ROLES = {FunctionCall: "assistant", CustomCall: "assistant", CallOutput: "tool"}


class Text(Schema):
    format: ResponseFormat = ResponseFormat()
    verbosity: Label | None = None


class Reasoning(Schema):
    effort: Label | None = None


class NamedChoice(Schema):
    type: Literal["function", "custom"] = "function"
    name: Label
    namespace: Label | None = None


class AllowedTool(Schema):
    name: Label | None = None  # a hosted tool has none
    namespace: Label | None = None


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: Many[AllowedTool] = Field(max_length=1024)


class ResponsesRequest(ConversationRequest):
    input: Many[Item]
    instructions: str | None = None
    previous_response_id: Label | None = None
    tools: Many[ResponsesTool] = Field(default_factory=list)
    tool_choice: Mode | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    include: Many[str] = Field(default_factory=list)

    @classmethod
    def prepared(cls, data: Json) -> Json:
        if isinstance(text := data.get("input"), str):
            data["input"] = [{"role": "user", "content": text}]
        return super().prepared(data)

    def constraints(self) -> list[Constraint]:
        return super().constraints() + self.text.format.constraints("text")

    def toolbox(self) -> Toolbox:
        more = [tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools]
        return Toolbox(self.tools + more)

    def conversation(self, store: Store, tools: list[Tool]) -> Conversation:
        if "message.output_text.logprobs" in self.include:
            raise ApiError("include: logprobs are given by /v1/chat/completions", "include")
        messages = store.history(self.previous_response_id) if self.previous_response_id else []
        items = self._resolved(store)
        roles = [i.role if isinstance(i, Said) else ROLES.get(type(i), "") for i in items]
        newest = newest_user_turn(roles)
        if newest is not None and isinstance(question := items[newest], Said):
            check_readable(question.content, "input")
        append_items(messages, items)
        if self.instructions:
            messages.insert(0, message_of("system", self.instructions))
        if not messages:
            raise ApiError("input: there is no message", "input")
        tools = [] if self.tool_choice == "none" else tools
        variables = self.variables(None, self.reasoning.effort, verbosity=self.text.verbosity)
        shown = shown_format(self.text.format, "text")
        return Conversation(messages, tools, self._choice(tools), variables, response_format=shown)

    def _resolved(self, store: Store) -> list[Item]:
        names = [item.id for item in self.input if isinstance(item, Reference)]
        # Or a small body could grow without bound.
        if len(set(names)) < len(names):
            raise ApiError("input: an item is referred to twice", "input")
        stored = store.items(set(names))
        return [read_item(stored[i.id]) if isinstance(i, Reference) else i for i in self.input]

    def _choice(self, tools: list[Tool]) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            name = flat_name(choice.name, choice.namespace)
            return choose_tools(tools, "required", [name], parallel=False)
        if isinstance(choice, AllowedChoice):
            names = {flat_name(each.name, each.namespace) for each in choice.tools if each.name}
            return choose_tools(tools, choice.mode, names, self.parallel_tool_calls)
        return choose_tools(tools, choice, None, self.parallel_tool_calls)
