"""The server's command line. The names are SGLang's."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from finback.config import Options, quantisation
from finback.server.chat.formats import TOOL_FORMATS

LEVELS = ["debug", "info", "warning", "error", "critical"]
DTYPES = {"half": "float16", "float": "float32"}
CACHE_DTYPES = {"fp8": "fp8_e4m3", "bf16": "auto", "bfloat16": "auto"}
PARSER_NAMES = {"qwen": "hermes", "qwen25": "hermes", "llama3_json": "llama3"}
# These ask for what finback always does, or pick among another engine's internals.
IDLE_SWITCHES = [
    "--trust-remote-code", "--enable-mla", "--disable-flashinfer", "--enable-metrics",
    "--skip-server-warmup",
]  # fmt: skip
IDLE_SETTINGS = [
    "--moe-runner-backend", "--grammar-backend", "--cuda-graph-max-bs",
    "--cuda-graph-max-bs-decode", "--page-size", "--schedule-policy",
]  # fmt: skip


def number_in(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return value

    return number


def _tokens(text: str) -> int:
    units = {"": 1, "k": 1000, "K": 1000, "Ki": 1024, "M": 10**6, "Mi": 2**20}
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKM]?|Ki|Mi)", text)
    if not match or (count := int(float(match[1]) * units[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a count such as 4096, 32k or 32Ki")
    return count


def _chunk(text: str) -> int:
    return -1 if text == "-1" else _tokens(text)


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if host in ("", "0.0.0.0", "[::]") or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise argparse.ArgumentTypeError(f"{text} is not a HOST:PORT that other nodes can reach")
    return text


def _metric_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} cannot begin a Prometheus name: use letters, _ and, after the first, digits"
        )
    return text


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object") from None


def _model_flags(add: Callable[..., Any]) -> None:
    add("--model-path", "--model", required=True, help="a folder or a Hugging Face id")
    add("--tokenizer-path", help="if it is not the model's")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--download-dir", help="where to cache hub files")
    add("--json-model-override-args", type=json_object, help="merged into config.json")
    add("--load-format", choices=["auto", "safetensors", "dummy"], help="dummy: random weights")
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    add("--dtype", type=lambda name: DTYPES.get(name, name), choices=dtypes)
    add("--quantization", choices=quantisation.FLAGS, help="fp8 also rounds a 16-bit checkpoint")
    caches = {"type": lambda name: CACHE_DTYPES.get(name, name), "choices": ["auto", "fp8_e4m3"]}
    add("--kv-cache-dtype", **caches, help="auto: the model's type")
    add("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    add("--attention-backend", help="for decodes: triton or flashinfer (triton)")


def _parallel_flags(add: Callable[..., Any]) -> None:
    size = number_in(int, 1, 1024)
    add(
        "--tp-size",
        "--tp",
        "--tensor-parallel-size",
        type=size,
        help="ranks that split a layer (1)",
    )
    add("--ep-size", "--ep", "--expert-parallel-size", type=size, help="sets of whole experts (1)")
    add(
        "--dp-size",
        "--dp",
        "--data-parallel-size",
        type=size,
        help="replicas, of --tp GPUs each (1)",
    )
    add("--enable-dp-attention", action="store_true", help="--dp-size divides attention instead")
    add("--attn-dp-size", type=size, help="short for those two")
    add("--enable-symm-mem", action="store_true", help="all-reduce through symmetric memory")
    add("--enable-nccl-nvls", action="store_true", help="let NCCL reduce in the NVLink switch")
    add("--base-gpu-id", type=number_in(int, 0), help="the first GPU to use (0)")
    add("--nnodes", type=size, help="(1)")
    add("--node-rank", type=number_in(int, 0), help="node 0 serves HTTP (0)")
    add("--dist-init-addr", "--nccl-init-addr", type=_address, help="HOST:PORT of node 0")
    add("--dist-timeout", type=number_in(float, 0.1), help="seconds to wait for the nodes (600)")


def _http_flags(add: Callable[..., Any]) -> None:
    add("--host", help="(127.0.0.1)")
    add("--port", type=number_in(int, 0, 65535), help="(30000)")
    add("--served-model-name", help="default: the model path")
    add("--chat-template", help="a Jinja file, chatml or llama-3; default: the tokenizer's")
    tools = {"type": lambda name: PARSER_NAMES.get(name, name), "choices": ["auto", *TOOL_FORMATS]}
    add("--tool-call-parser", **tools, help="auto: from the chat template")
    add("--reasoning-parser", choices=["auto", "deepseek-r1", "deepseek-v3", "qwen3"])
    add("--enable-cache-report", action="store_true", help="count cached tokens in usage")
    add("--api-key", action="append", help="or set FINBACK_API_KEY")
    add("--log-requests", action="store_true", help="log each prompt and answer")
    add("--sampling-defaults", choices=["model", "openai"], help="model: generation_config.json's")
    add("--allow-auto-truncate", action="store_true", help="cut a long prompt's end; do not refuse")
    add("--stream-interval", type=number_in(int, 1), help="tokens in a streamed chunk (1)")
    add("--log-level", type=str.lower, choices=LEVELS)
    add("--log-level-http", type=str.lower, choices=LEVELS, help="warning hides access lines")
    add(
        "--decode-log-interval",
        type=number_in(int, 1),
        help="steps between status lines; default: one every 10 s",
    )
    add("--metrics-prefix", type=_metric_name, help="sglang gives SGLang's names (finback)")


def _scheduler_flags(add: Callable[..., Any]) -> None:
    add("--context-length", type=_tokens, help="most tokens in a prompt and its output")
    add("--max-total-tokens", type=_tokens, help="most tokens in the KV pool")
    add("--mem-fraction-static", type=number_in(float, 0.01, 1), help="for weights and the KV pool")
    add("--chunked-prefill-size", type=_chunk, help="tokens in a step; -1: whole prompts")
    add("--max-prefill-tokens", type=_tokens, help="caps the default chunk size (16384)")
    add("--max-running-requests", type=number_in(int, 1), help="(2048)")
    add("--max-queued-requests", type=number_in(int, 0), help="more get status 503 (65536)")
    add("--schedule-conservativeness", type=number_in(float, 0, 100), help="lower admits more (1)")
    add("--disable-radix-cache", action="store_true", help="never reuse a prompt's prefix")
    add("--disable-cuda-graph", action="store_true")
    add("--watchdog-timeout", type=number_in(float, 0.1), help="most seconds for a step (300)")
    add("--random-seed", type=number_in(int, 0, 2**63 - 1), help="for requests that bring no seed")


def _speculation_flags(add: Callable[..., Any]) -> None:
    algorithms = {
        "type": lambda name: name.upper().replace("EAGLE", "NEXTN"),
        "choices": ["NEXTN", "NGRAM"],
    }
    add("--speculative-algorithm", **algorithms, help="NEXTN (or EAGLE): DeepSeek's MTP layer")
    add("--speculative-num-steps", type=number_in(int, 1, 15), help="most drafts a step (3)")
    add("--speculative-num-draft-tokens", type=number_in(int, 2, 16), help="one more than that")
    add("--speculative-eagle-topk", type=int, help=argparse.SUPPRESS)


def _settle_drafts(given: dict[str, Any], refuse: Callable[[str], Any]) -> None:
    if given.get("speculative_eagle_topk", 1) != 1:
        refuse("--speculative-eagle-topk must be 1: drafts are a chain, not a tree")
    tokens = given.get("speculative_num_draft_tokens")
    if tokens and given.setdefault("speculative_num_steps", tokens - 1) != tokens - 1:
        refuse(
            "--speculative-num-draft-tokens must be --speculative-num-steps + 1: drafts are a chain"
        )


def server_parser(
    command: str = "serve", kind: type[argparse.ArgumentParser] = argparse.ArgumentParser
) -> argparse.ArgumentParser:
    usage = f"finback {command} --model-path MODEL [flags]"
    parser = kind(
        f"finback {command}", usage, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    _model_flags(parser.add_argument_group("model").add_argument)
    _parallel_flags(parser.add_argument_group("several GPUs").add_argument)
    _http_flags(parser.add_argument_group("HTTP").add_argument)
    _scheduler_flags(parser.add_argument_group("scheduling and memory").add_argument)
    _speculation_flags(parser.add_argument_group("speculative decoding").add_argument)
    for flag in IDLE_SWITCHES + IDLE_SETTINGS:
        action = "store_true" if flag in IDLE_SWITCHES else "store"
        parser.add_argument(flag, dest=flag, action=action, help=argparse.SUPPRESS)
    return parser


def parse_options(
    arguments: list[str] | None = None, parser: argparse.ArgumentParser | None = None
) -> Options:
    parser = parser or server_parser()
    given = vars(parser.parse_args(arguments))
    _settle_drafts(given, parser.error)
    if "api_key" not in given and (key := os.environ.get("FINBACK_API_KEY")):
        given["api_key"] = [key]
    given["api_key"] = tuple(given.get("api_key", ()))
    if groups := given.get("attn_dp_size"):
        given |= {"dp_size": groups, "enable_dp_attention": True}
    idle = [name for name in given if name.startswith("--")]
    if given.get("attention_backend", "triton") not in ("triton", "flashinfer"):
        idle.append(f"--attention-backend {given.pop('attention_backend')}")
    if idle:
        print(f"Accepted, with no effect here: {' '.join(idle)}", file=sys.stderr)
    return Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})
