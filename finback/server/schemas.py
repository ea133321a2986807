"""The fields that all APIs share. Null means unset."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator

from finback.engine.messages import MAX_TOP_LOGPROBS
from finback.server.errors import ApiError
from finback.server.grammar.build import Constraint
from finback.server.unsupported import refuse_unsupported

MAX_N = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_PATTERNS = 16
MAX_LISTED_TOKENS = 1024
MAX_ALLOWED_TOKENS = 2**18
MAX_TOKENS_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Label = Annotated[str, Field(max_length=1024)]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)]
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # a million bad items make one error
Texts = Many[str]
Tokens = Many[StrictInt]
TokenLists = Many[Tokens]
Choices = Annotated[Texts, Field(min_length=1)]


def named(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


def without_nulls(data: Json) -> Json:
    return {key: value for key, value in data.items() if value is not None}


class Schema(BaseModel):
    """An object in a request. Unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, data: Any) -> Any:
        return cls.prepared(without_nulls(data)) if isinstance(data, dict) else data

    @classmethod
    def prepared(cls, data: Json) -> Json:
        return data


class Parameters(Schema):
    """An object of options, in which a field that is known to matter works or is refused."""

    @classmethod
    def prepared(cls, data: Json) -> Json:
        refuse_unsupported(data, cls.model_fields)
        return data


class NamedSchema(Schema):
    definition: Json | None = named("schema")


class ResponseFormat(NamedSchema):
    """Chat nests the schema. Responses and Messages put it beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()

    def constraints(self, field: str) -> list[Constraint]:
        if self.type == "text":
            return []
        if self.type == "json_object":
            return [Constraint(field, "json", {"type": "object"})]
        for holder in (self.json_schema, self):
            if holder.definition is not None:
                return [Constraint(field, "json", holder.definition)]
        raise ApiError(f"{field}: json_schema needs a schema", field)


class StructuredOutputs(Parameters):
    """vLLM's object for all kinds of grammar."""

    json_schema: str | Json | None = named("json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        field = "structured_outputs"
        given = [
            Constraint(field, "json", self.json_schema),
            Constraint(field, "json", {"type": "object"} if self.json_object else None),
            Constraint(field, "regex", self.regex),
            Constraint(field, "choice", self.choice),
            Constraint(field, "ebnf", self.grammar),
        ]
        return [each for each in given if each.value is not None]


class SamplingParams(Parameters):
    """The fields that every route has, under each API's names."""

    max_tokens: Count | None = named(*MAX_TOKENS_NAMES)
    min_tokens: Count = named("min_tokens", "min_new_tokens", default=0)
    n: int = Field(default=1, ge=1, le=MAX_N)
    seed: int | None = named("seed", "sampling_seed")
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_k: int = Field(default=-1, ge=-1)
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Bias] = Field(default_factory=dict, max_length=MAX_LISTED_TOKENS)
    allowed_token_ids: Tokens | None = Field(
        default=None, min_length=1, max_length=MAX_ALLOWED_TOKENS
    )
    stop: Stop | Annotated[Many[Stop], Field(max_length=MAX_STOPS)] = named(
        "stop", "stop_sequences", default=""
    )
    stop_regex: Stop | Annotated[Many[Stop], Field(max_length=MAX_STOP_PATTERNS)] = ""
    stop_token_ids: Tokens = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    no_stop_trim: bool = named("no_stop_trim", "include_stop_str_in_output", default=False)
    skip_special_tokens: bool = True
    cache_salt: Label = ""
    extra_key: Label = ""
    priority: Priority = 0
    regex: str = named("regex", "guided_regex", default="")
    ebnf: str = named("ebnf", "guided_grammar", default="")
    json_schema: str | Json = named("json_schema", "guided_json", default="")
    guided_choice: Choices | None = None
    structured_outputs: StructuredOutputs | None = None

    @classmethod
    def prepared(cls, data: Json) -> Json:
        # The library would judge every entry before it counts them.
        if isinstance(bias := data.get("logit_bias"), dict) and len(bias) > MAX_LISTED_TOKENS:
            raise ApiError(f"logit_bias: at most {MAX_LISTED_TOKENS} tokens", "logit_bias")
        return super().prepared(data)

    def salt(self) -> str:
        """`cache_salt` and `extra_key` as one text. No two pairs give the same."""
        return f"{len(self.cache_salt)}:{self.cache_salt}{self.extra_key}"

    def constraints(self) -> list[Constraint]:
        given = [
            Constraint("regex", "regex", self.regex),
            Constraint("ebnf", "ebnf", self.ebnf),
            Constraint("json_schema", "json", self.json_schema),
            Constraint("guided_choice", "choice", self.guided_choice),
        ]
        structured = self.structured_outputs.constraints() if self.structured_outputs else []
        return [each for each in given if each.value not in ("", None)] + structured

    def constraint(self) -> Constraint | None:
        if len(given := self.constraints()) > 1:
            fields = " and ".join(each.field for each in given)
            raise ApiError(f"give only one of {fields}", given[0].field)
        return given[0] if given else None


class GenerationRequest(SamplingParams):
    """A request that has the sampling fields in its body, as all but /generate do."""

    stream: bool = False
    rid: Label | Many[Label] | None = named("rid", "request_id")  # for /abort_request
