"""The routes that generate nothing: facts about the server, its load and its tokenizer."""

from dataclasses import asdict
from functools import partial
from typing import Any

from finback import __version__
from finback.server.api.chat import ChatRequest
from finback.server.api.conversation import MAX_TOKENISED, early_overflow
from finback.server.errors import ApiError
from finback.server.schemas import Json, Schema, Tokens
from finback.server.service import Service
from finback.server.text.length import Encode, overflow


class TokenizeRequest(Schema):
    prompt: str | None = None
    messages: Any = None  # with the other fields of a chat
    add_special_tokens: bool = True


class DetokenizeRequest(Schema):
    tokens: Tokens
    skip_special_tokens: bool = True


def model_info(service: Service) -> Json:
    options = service.options
    return {
        "model_path": options.model_path,
        "tokenizer_path": options.tokenizer_path or options.model_path,
        "served_model_name": service.name,
        "is_generation": True,
        "model_type": service.config.model_type,
        "architectures": service.config.architectures,
        "weight_version": service.updates.version,
    }


def weight_version(service: Service) -> Json:
    return {"weight_version": service.updates.version}


def server_info(service: Service) -> Json:
    """Benchmarks copy this into their results, so it leaves the API key out."""
    flags = {name: value for name, value in asdict(service.options).items() if name != "api_key"}
    state = {"last_gen_throughput": service.metrics.throughput()}
    if service.options.speculative_algorithm:
        state["avg_spec_accept_length"] = service.metrics.mean_accept_length()
    return flags | {
        "version": __version__,
        "max_req_input_len": service.max_length - 1,
        "max_total_num_tokens": service.metrics.pool_tokens(),
        "internal_states": [state],
    }


def tokenizer_info(service: Service) -> Json:
    named = service.tokenizer.named_tokens
    tokens = {name: named.get(name) for name in ("eos_token", "bos_token", "pad_token")}
    return tokens | {"chat_template": service.chat.source or None}


def _scheduler_loads(service: Service) -> list[Json]:
    service.check_serving()
    return [
        {
            "dp_rank": rank,
            "num_running_reqs": load.running,
            "num_waiting_reqs": load.waiting,
            "num_used_tokens": load.used_tokens,
            "num_waiting_uncached_tokens": load.waiting_tokens,
            "num_total_tokens": load.used_tokens + load.waiting_tokens,
            "max_total_num_tokens": pool_tokens,
            "token_usage": load.used_tokens / pool_tokens,
        }
        for rank, (load, pool_tokens) in enumerate(service.engine.loads())
    ]


def loads(service: Service) -> Json:
    """For gateways, in SGLang's shape."""
    each = _scheduler_loads(service)
    return {"version": __version__, "dp_rank_count": len(each), "loads": each}


def short_loads(service: Service) -> list[Json]:
    """The shape that SGLang's older router reads."""
    return [
        {
            "dp_rank": load["dp_rank"],
            "num_reqs": load["num_running_reqs"] + load["num_waiting_reqs"],
            "num_waiting_reqs": load["num_waiting_reqs"],
            "num_tokens": load["num_total_tokens"],
        }
        for load in _scheduler_loads(service)
    ]


def tokenize(service: Service, key: int, body: Any) -> Json:
    request = TokenizeRequest.model_validate(body)
    most = max(service.max_length, MAX_TOKENISED)
    encode: Encode
    if request.prompt is not None:
        field = "prompt"
        text = request.prompt
        encode = partial(service.tokenizer.encode, add_special=request.add_special_tokens)
    elif request.messages is not None:
        field = "messages"
        # A template writes its own special tokens.
        chat = ChatRequest.model_validate(body | {"add_special_tokens": False})
        conversation = chat.conversation()
        encode = chat.encoder(service, key)
        if early_overflow(conversation, encode, most):
            raise ApiError(f"{field}: at most {most} tokens", field)
        text = service.chat.render(conversation).text
    else:
        raise ApiError("give either prompt or messages", "prompt")
    if overflow(text, encode, most, counted=most) or len(tokens := encode(text).tokens) > most:
        raise ApiError(f"{field}: at most {most} tokens", field)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.max_length}


def detokenize(service: Service, key: int, body: Any) -> Json:
    request = DetokenizeRequest.model_validate(body)
    if len(request.tokens) > (most := max(service.max_length, MAX_TOKENISED)):
        raise ApiError(f"tokens: at most {most}", "tokens")
    service.jobs.check_tokens(request.tokens, "tokens")
    text = service.tokenizer.decode(request.tokens, request.skip_special_tokens)
    return {"text": text, "prompt": text}  # SGLang's name, and vLLM's
