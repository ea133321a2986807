"""What the frontend and the engine say to each other. The engine trusts what it is sent."""

from typing import Literal

from msgspec import Struct

MAX_TOP_LOGPROBS = 20


class Sampling(Struct, omit_defaults=True, frozen=True):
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
    id: int
    prompt: list[int]
    sampling: Sampling
    top_logprobs: int | None = None  # None asks for no logprobs at all
    score_from: int | None = None  # the first prompt token to get a logprob: 1 or more
    cache_salt: str = ""
    priority: int = 0
    grammar: Grammar | None = None


class Abort(Struct, tag=True):
    id: int


class Flush(Struct, tag=True):
    """Forget the cached prefixes."""


class Profile(Struct, tag=True):
    trace: str | None = None  # None starts; a path stops, and writes the trace there


class Logprob(Struct, array_like=True):
    value: float
    top_tokens: list[int]
    top_values: list[float]


class Load(Struct):
    running: int = 0
    waiting: int = 0  # for a row, or for a grammar to compile
    used_tokens: int = 0
    retractions: int = 0
    waiting_tokens: int = 0  # in the prompts of the waiting requests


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
    pool_tokens: int
    max_length: int  # of a prompt and its output together
    scheduler: int = 0
    inbox: str = ""
    gpu: str = ""


class Failed(Struct, tag=True):
    cause: str


ToEngine = list[Submit | Abort | Flush | Profile]
FromEngine = Update | Ready | Failed
