"""Request bodies. Unknown fields are ignored, and null means unset."""

import json
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from finback.engine.messages import MAX_TOP_LOGPROBS
from finback.server.chat.formats import NAME
from finback.server.errors import ApiError

MAX_N, MAX_STOPS, MAX_STOP_LENGTH, MAX_LISTED_TOKENS = 128, 256, 1024, 1024
MAX_STOP_PATTERNS = 16

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Salt = Annotated[str, Field(max_length=1024)]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)]
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # a million bad items make one error
Texts = Many[str]
Tokens = Many[StrictInt]
TokenLists = Many[Tokens]


def _named(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class SamplingParams(Schema):
    """The fields that every route has, under OpenAI's, vLLM's and SGLang's names."""

    max_tokens: Count | None = _named("max_completion_tokens", "max_tokens", "max_new_tokens")
    min_tokens: Count = _named("min_tokens", "min_new_tokens", default=0)
    n: int = Field(default=1, ge=1, le=MAX_N)
    seed: int | None = _named("seed", "sampling_seed")
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_k: int = Field(default=-1, ge=-1)
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Bias] = Field(default_factory=dict, max_length=MAX_LISTED_TOKENS)
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = ""
    stop_token_ids: Tokens = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    no_stop_trim: bool = _named("no_stop_trim", "include_stop_str_in_output", default=False)
    skip_special_tokens: bool = True
    cache_salt: Salt = ""
    priority: Priority = 0
    stop_regex: Stop | Annotated[list[Stop], Field(max_length=MAX_STOP_PATTERNS)] = ""
    regex: str = _named("regex", "guided_regex", default="")
    ebnf: str = _named("ebnf", "guided_grammar", default="")
    json_schema: str | Json = _named("json_schema", "guided_json", default="")

    def constraints(self) -> Json:
        """By the field that asks for each."""
        given = {name: getattr(self, name) for name in ("regex", "ebnf", "json_schema")}
        return {name: value for name, value in given.items() if value != ""}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    definition: Json | None = _named("schema")


class ResponseFormat(NamedSchema):
    """Chat nests the schema. Responses and Messages put it beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()

    def wanted(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        for holder in (self.json_schema, self):
            if holder.definition is not None:
                return holder.definition
        raise ApiError("response_format: json_schema needs a schema", "response_format")


class OpenAIRequest(SamplingParams):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def constraints(self) -> Json:
        schema = self.response_format.wanted()
        return super().constraints() | ({} if schema is None else {"response_format": schema})


class CompletionRequest(OpenAIRequest):
    prompt: str | Tokens | Texts | TokenLists
    echo: bool = False
    logprobs: Top | None = None
    best_of: int = 1
    suffix: str = ""


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text"]
    text: str


def joined(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Function(Schema):
    name: str
    arguments: str | Json = "{}"

    @property
    def arguments_text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False)


class ToolCall(Schema):
    id: str = ""
    function: Function


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_call_id` and the like

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] = ""
    tool_calls: Many[ToolCall] = Field(default_factory=list)


class Definition(Schema):
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = Field(default=False, exclude=True)


class Tool(Schema):
    type: Literal["function"]
    function: Definition


class Named(Schema):
    name: str


class NamedChoice(Schema):
    type: Literal["function"] = "function"
    function: Named


class ChatRequest(OpenAIRequest):
    messages: Many[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def offered_functions(self) -> list[Definition]:
        return [] if self.tool_choice == "none" else [tool.function for tool in self.tools]

    def forced_functions(self) -> list[Definition]:
        """Those of which the model must call one."""
        choice = self.tool_choice
        if choice in ("auto", "none"):
            return []
        named = choice.function.name if isinstance(choice, NamedChoice) else None
        if forced := [each for each in self.offered_functions if named in (None, each.name)]:
            return forced
        raise ApiError("tool_choice: tools holds no such function", "tool_choice")

    @cached_property
    def offered_tools(self) -> list[Json]:
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude_none=True) for tool in tools]

    def template_variables(self) -> Json:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        on = self.reasoning_effort != "none"  # DeepSeek's name for it, and Qwen's
        asked = {"thinking": on, "enable_thinking": on, "reasoning_effort": self.reasoning_effort}
        return asked | self.chat_template_kwargs


class TokenizeRequest(Schema):
    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool = True


class DetokenizeRequest(Schema):
    tokens: Tokens
    skip_special_tokens: bool = True


class GenerateRequest(Schema):
    text: str | Texts | None = None
    input_ids: Tokens | TokenLists | None = None
    sampling_params: SamplingParams | Many[SamplingParams] = SamplingParams()
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)
    top_logprobs_num: Top = 0
    return_text_in_logprobs: bool = False
    rid: str | Texts | None = None
    cache_salt: Salt = ""
    priority: Priority = 0
    lora_path: None = None
