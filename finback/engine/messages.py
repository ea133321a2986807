"""What the frontend and the engine say to each other. The engine trusts what it is sent."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct, msgpack
from msgspec.structs import replace

T = TypeVar("T")

MAX_TOP_LOGPROBS = 20
FIRST_WEIGHT_VERSION = "default"  # SGLang's name for the weights that a server starts with
# What a trainer may send, by torch's names, with safetensors'.
TENSOR_DTYPES = {
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64",
}  # fmt: skip


class Sampling(Struct, omit_defaults=True, frozen=True):
    """How one sequence is sampled, and when it ends."""

    max_tokens: int
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0  # 64 bits, unsigned
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 2**30
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    allowed_tokens: tuple[int, ...] = ()  # if there are any, no other token is sampled


class Grammar(Struct, frozen=True):
    text: str  # in llguidance's Lark; the frontend has seen it compile within its bounds
    ends: tuple[int, ...]  # the tokens that may follow it


class Submit(Struct, tag=True, omit_defaults=True):
    """One sequence to generate. A request for several choices sends one for each."""

    id: int
    prompt: list[int]
    sampling: Sampling
    top_logprobs: int | None = None  # None asks for no logprobs at all
    prompt_logprobs_from: int | None = None  # the first prompt token to get a logprob: 1 or more
    cache_salt: str = ""
    priority: int = 0
    grammar: Grammar | None = None


class Abort(Struct, tag=True):
    id: int


class FlushCache(Struct, tag=True):
    """Forget the cached prefixes."""


class StartProfile(Struct, tag=True):
    """Start torch's profiler."""


class StopProfile(Struct, tag=True):
    """Stop the profiler, and write its trace."""

    trace: str  # a path


# What becomes of open requests: they finish first, wait without their KV, or wait with it.
PauseMode = Literal["drain", "retract", "in_place"]


class Pause(Struct, tag=True):
    """Hold new requests back until `Resume`. It is answered once the last step has ended."""

    mode: PauseMode


class Resume(Struct, tag=True):
    new_weights: bool


class CheckCheckpoint(Struct, tag=True):
    folder: str


class LoadCheckpoint(Struct, tag=True):
    folder: str


class JoinTrainer(Struct, tag=True):
    """Join a trainer's process group. The server's ranks follow each other from `first_rank`."""

    group: str
    host: str
    port: int
    first_rank: int
    size: int
    backend: Literal["nccl", "gloo"]


class LeaveTrainer(Struct, tag=True):
    group: str


class Announced(Struct, array_like=True):
    """A whole tensor that a trainer is about to broadcast."""

    name: str
    dtype: str  # one of `TENSOR_DTYPES`
    shape: tuple[int, ...]


class CheckTensors(Struct, tag=True):
    tensors: list[Announced]


class ReceiveTensors(Struct, tag=True):
    group: str
    tensors: list[Announced]  # in the order of their broadcasts
    restart: bool = False  # they begin a new version, which owes every tensor
    discard: bool = False


# Every rank runs these beside its other work, and ends each with a `RankReport`.
UpdateCommand = (
    CheckCheckpoint | LoadCheckpoint | JoinTrainer | LeaveTrainer | CheckTensors | ReceiveTensors
)
Command = FlushCache | StartProfile | StopProfile | Pause | Resume | UpdateCommand


class Control(Struct, tag=True):
    """A command that a scheduler's rank runs between steps, and answers with a `ControlReply`."""

    id: int
    command: Command


class ControlReply(Struct, tag=True):
    """The scheduler's rank has run the command, or has passed an `UpdateCommand` to its group.

    A command that raises an error stops the engine, as a step that does so would.
    """

    id: int
    scheduler: int
    is_paused: bool


class RankReport(Struct, tag=True):
    """How far one rank is with an `UpdateCommand`."""

    id: int  # of the `Control`
    done: bool
    error: str | None = None
    lacking: str | None = None  # a tensor that must arrive before the rank's weights are whole


class Logprob(Struct, array_like=True, gc=False):
    value: float
    # The collector stops tracking a tuple of numbers, and a large reply has millions.
    top_tokens: tuple[int, ...]
    top_values: tuple[float, ...]


class Load(Struct):
    """How busy a scheduler is."""

    running: int = 0
    waiting: int = 0  # for a row, for a grammar to compile, or for a pause to end
    used_tokens: int = 0
    retractions: int = 0
    waiting_tokens: int = 0  # in the prompts of the waiting requests
    host_tokens: int = 0  # that the host tier has
    restored_tokens: int = 0  # from there, since the start


# "grammar failed" stands for any constraint that leaves no token to sample.
Finish = Literal["stop", "length", "not finite", "grammar failed"]


class Update(Struct, tag=True):
    """What one step produced. The dictionaries are keyed by request id."""

    load: Load
    cached_tokens: dict[int, int]  # of each newly admitted prompt
    ids: list[int] = []  # for each token
    tokens: list[int] = []
    accepted: int = 0  # of those, how many a draft gained
    prefill_tokens: int = 0  # prompt tokens that the step computed, so none that were cached
    logprobs: dict[int, list[Logprob]] = {}
    prompt_logprobs: dict[int, list[Logprob]] = {}
    finished: dict[int, Finish] = {}
    scheduler: int = 0


class Ready(Struct, tag=True):
    """A scheduler has started, and takes messages at `inbox`."""

    pool_tokens: int
    max_length: int  # of a prompt and its output together
    scheduler: int = 0
    inbox: str = ""
    gpu: str = ""
    host_pool_tokens: int = 0


class Failed(Struct, tag=True):
    """A rank's last message."""

    cause: str


ToEngine = list[Submit | Abort | Control]
FromEngine = Update | ControlReply | RankReport | Ready | Failed


class _Packed(Struct, tag=True):
    """A `Submit` without its large fields, and the index of each in the `_Batch`."""

    rest: Submit
    prompt: int
    grammar: int
    stop_tokens: int
    logit_bias: int
    allowed_tokens: int


class _Batch(Struct, array_like=True):
    """`ToEngine` as it is sent."""

    messages: list[_Packed | Abort | Control]
    prompts: list[list[int]]
    grammars: list[Grammar | None]
    stop_tokens: list[frozenset[int]]
    logit_biases: list[dict[int, float]]
    allowed_tokens: list[tuple[int, ...]]


class _Distinct(Generic[T]):
    """Numbers objects by identity, which costs the same however large they are."""

    def __init__(self, values: list[T]) -> None:
        self._values = values
        self._indices: dict[int, int] = {}

    def index(self, value: T) -> int:
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._values)
            self._values.append(value)
        return self._indices[id(value)]


def encode_batch(messages: ToEngine) -> bytes:
    """An object that several `Submit`s share, as a request's choices do, is written once."""
    batch = _Batch(
        messages=[], prompts=[], grammars=[], stop_tokens=[], logit_biases=[], allowed_tokens=[]
    )
    prompts = _Distinct(batch.prompts)
    grammars = _Distinct(batch.grammars)
    stop_tokens = _Distinct(batch.stop_tokens)
    logit_biases = _Distinct(batch.logit_biases)
    allowed_tokens = _Distinct(batch.allowed_tokens)

    def pack(submit: Submit) -> _Packed:
        sampling = submit.sampling
        bare = replace(sampling, stop_tokens=frozenset(), logit_bias={}, allowed_tokens=())
        return _Packed(
            rest=replace(submit, prompt=[], sampling=bare, grammar=None),
            prompt=prompts.index(submit.prompt),
            grammar=grammars.index(submit.grammar),
            stop_tokens=stop_tokens.index(sampling.stop_tokens),
            logit_bias=logit_biases.index(sampling.logit_bias),
            allowed_tokens=allowed_tokens.index(sampling.allowed_tokens),
        )

    batch.messages = [pack(each) if isinstance(each, Submit) else each for each in messages]
    return msgpack.encode(batch)


def decode_batch(data: bytes) -> ToEngine:
    """What the `Submit`s shared when they were encoded, they share again."""
    batch = msgpack.decode(data, type=_Batch)

    def unpack(packed: _Packed) -> Submit:
        sampling = replace(
            packed.rest.sampling,
            stop_tokens=batch.stop_tokens[packed.stop_tokens],
            logit_bias=batch.logit_biases[packed.logit_bias],
            allowed_tokens=batch.allowed_tokens[packed.allowed_tokens],
        )
        return replace(
            packed.rest,
            prompt=batch.prompts[packed.prompt],
            sampling=sampling,
            grammar=batch.grammars[packed.grammar],
        )

    return [unpack(each) if isinstance(each, _Packed) else each for each in batch.messages]
