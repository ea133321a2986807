"""Request bodies. Unknown fields are ignored, and null means unset."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from finback.engine.messages import MAX_TOP_LOGPROBS

MAX_N, MAX_STOPS, MAX_STOP_LENGTH, MAX_STOP_TOKENS = 128, 256, 1024, 1024

Count = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
TokenLists = Annotated[list[Tokens], Field(fail_fast=True)]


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
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = ""
    stop_token_ids: Tokens = Field(default_factory=list, max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    no_stop_trim: bool = _named("no_stop_trim", "include_stop_str_in_output", default=False)
    skip_special_tokens: bool = True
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
    type: Literal["text"]
    text: str


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_calls` and the like

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""


class ChatRequest(OpenAIRequest):
    messages: Annotated[list[Message], Field(fail_fast=True)] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"

    def unsupported(self) -> str | None:
        if self.continue_final_message:
            return "continue_final_message"
        return "tools" if self.tools and self.tool_choice != "none" else super().unsupported()


class GenerateRequest(Schema):
    text: str | Texts | None = None
    input_ids: Tokens | TokenLists | None = None
    sampling_params: SamplingParams | Annotated[list[SamplingParams], Field(fail_fast=True)] = (
        SamplingParams()
    )
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)
    top_logprobs_num: Top = 0
    return_text_in_logprobs: bool = False
    lora_path: None = None
