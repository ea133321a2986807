"""The routes that generate nothing: facts about the server, and its tokenizer."""

from dataclasses import asdict

from finback import __version__
from finback.server.api.conversation import chat_prompt
from finback.server.errors import ApiError
from finback.server.schemas import ChatRequest, DetokenizeRequest, Json, TokenizeRequest
from finback.server.service import Service

MOST_TOKENISED = 2**19


def model_info(service: Service) -> Json:
    options = service.options
    return {
        "model_path": options.model_path,
        "tokenizer_path": options.tokenizer_path or options.model_path,
        "served_model_name": service.name,
        "is_generation": True,
        "model_type": service.config.get("model_type"),
        "architectures": service.config.get("architectures"),
    }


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
    return tokens | {"chat_template": service.template.source or None}


def tokenize(service: Service, body: bytearray) -> Json:
    request = TokenizeRequest.model_validate_json(body)
    if request.prompt is not None:
        most, special = max(service.max_length, MOST_TOKENISED), request.add_special_tokens
        tokens = service.tokenizer.encode_within(request.prompt, most, add_special=special).tokens
        if len(tokens) > most:
            raise ApiError(f"prompt: at most {most} tokens", "prompt")
    elif request.messages is not None:
        tokens = chat_prompt(service, ChatRequest.model_validate_json(body)).tokens
    else:
        raise ApiError("give either prompt or messages", "prompt")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.max_length}


def detokenize(service: Service, body: bytearray) -> Json:
    request, tokenizer = DetokenizeRequest.model_validate_json(body), service.tokenizer
    if len(request.tokens) > (most := max(service.max_length, MOST_TOKENISED)):
        raise ApiError(f"tokens: at most {most}", "tokens")
    service.check_tokens(request.tokens, "tokens")
    pieces = tokenizer.plain_pieces if request.skip_special_tokens else tokenizer.pieces
    text = b"".join(pieces[token] for token in request.tokens).decode(errors="replace")
    return {"text": text, "prompt": text}  # SGLang's name, and vLLM's
