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
from finback.server.tool_formats import NAME

MAX_N, MAX_STOPS, MAX_STOP_LENGTH, MAX_LISTED_TOKENS = 128, 256, 1024, 1024

Count = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Salt = Annotated[str, Field(max_length=1024)]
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
    # Ignoring a constraint would return text that the caller cannot use.
    regex: Any = None
    ebnf: Any = None
    json_schema: Any = None
    stop_regex: Any = None

    def unsupported(self) -> str | None:
        names = ("regex", "ebnf", "json_schema", "stop_regex")
        return next((name for name in names if getattr(self, name)), None)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(Schema):
    type: str = "text"


class OpenAIRequest(SamplingParams):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def unsupported(self) -> str | None:
        return "response_format" if self.response_format.type != "text" else super().unsupported()


class CompletionRequest(OpenAIRequest):
    prompt: str | Tokens | Texts | TokenLists
    echo: bool = False
    logprobs: Top | None = None
    best_of: int = 1
    suffix: str = ""

    def unsupported(self) -> str | None:
        if self.best_of > self.n:
            return "best_of"
        return "suffix" if self.suffix else super().unsupported()


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text"]
    text: str


def joined(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Function(Schema):
    name: str
    arguments: str | dict[str, Any] = "{}"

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
    parameters: dict[str, Any] | None = None


class Tool(Schema):
    type: Literal["function"]
    function: Definition


class ChatRequest(OpenAIRequest):
    messages: Many[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"

    @cached_property
    def offered_tools(self) -> list[dict[str, Any]]:
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude_none=True) for tool in tools]

    def template_variables(self) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        on = self.reasoning_effort != "none"  # DeepSeek's name for it, and Qwen's
        asked = {"thinking": on, "enable_thinking": on, "reasoning_effort": self.reasoning_effort}
        return asked | self.chat_template_kwargs

    def unsupported(self) -> str | None:
        return super().unsupported() if self.tool_choice in ("auto", "none") else "tool_choice"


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
    lora_path: None = None
