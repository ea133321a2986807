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
from finback.server.tool_formats import TOOL_FORMATS

LEVELS = ["debug", "info", "warning", "error", "critical"]
DTYPES = {"half": "float16", "float": "float32"}
CACHE_DTYPES = {"fp8": "fp8_e4m3", "bf16": "auto", "bfloat16": "auto"}
PARSER_NAMES = {"qwen": "hermes", "qwen25": "hermes", "llama3_json": "llama3"}
# These ask for what finback always does, or pick among another engine's internals.
IDLE_SWITCHES = [
    "--trust-remote-code", "--enable-mla", "--disable-flashinfer", "--enable-metrics",
    "--enable-symm-mem", "--skip-server-warmup",
]  # fmt: skip
IDLE_SETTINGS = [
    "--moe-runner-backend", "--grammar-backend", "--cuda-graph-max-bs",
    "--cuda-graph-max-bs-decode", "--page-size", "--schedule-policy", "--stream-interval",
]  # fmt: skip
# Scripts often spell out these defaults. Any other value is refused.
ONLY_VALUES = {
    ("--dp-size", "--dp", "--data-parallel-size"): "1",
    ("--ep-size", "--ep", "--expert-parallel-size"): "1",
    ("--nnodes",): "1",
    ("--node-rank",): "0",
}


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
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


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object") from None


def _model_flags(add: Callable[..., Any]) -> None:
    add("--model-path", "--model", required=True, help="a folder or a Hugging Face id")
    add("--tokenizer-path", help="if it is not the model's")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--download-dir", help="where to cache hub files")
    add("--json-model-override-args", type=_json_object, help="merged into config.json")
    add("--load-format", choices=["auto", "safetensors", "dummy"], help="dummy: random weights")
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    add("--dtype", type=lambda name: DTYPES.get(name, name), choices=dtypes)
    add("--quantization", choices=quantisation.FLAGS, help="fp8 also rounds a 16-bit checkpoint")
    caches = {"type": lambda name: CACHE_DTYPES.get(name, name), "choices": ["auto", "fp8_e4m3"]}
    add("--kv-cache-dtype", **caches, help="auto: the model's type")
    add("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    tp = ("--tp-size", "--tp", "--tensor-parallel-size")
    add(*tp, type=_number(int, 1), help="ranks that split each layer (1)")
    add("--base-gpu-id", type=_number(int, 0), help="the first GPU to use (0)")
    add("--attention-backend", help="for decodes: triton or flashinfer (triton)")


def _http_flags(add: Callable[..., Any]) -> None:
    add("--host", help="(127.0.0.1)")
    add("--port", type=_number(int, 0, 65535), help="(30000)")
    add("--served-model-name", help="default: the model path")
    add("--chat-template", help="a Jinja file; default: the tokenizer's")
    tools = {"type": lambda name: PARSER_NAMES.get(name, name), "choices": ["auto", *TOOL_FORMATS]}
    add("--tool-call-parser", **tools, help="auto: from the chat template")
    add("--reasoning-parser", choices=["auto", "deepseek-r1", "deepseek-v3", "qwen3"])
    add("--enable-cache-report", action="store_true", help="count cached tokens in usage")
    add("--api-key", default=os.environ.get("FINBACK_API_KEY"), help="or set FINBACK_API_KEY")
    add("--log-requests", action="store_true", help="log each prompt and answer")
    add("--sampling-defaults", choices=["model", "openai"], help="model: generation_config.json's")
    add("--log-level", type=str.lower, choices=LEVELS)
    add("--log-level-http", type=str.lower, choices=LEVELS, help="warning hides access lines")


def _scheduler_flags(add: Callable[..., Any]) -> None:
    add("--context-length", type=_tokens, help="most tokens in a prompt and its output")
    add("--max-total-tokens", type=_tokens, help="most tokens in the KV pool")
    add("--mem-fraction-static", type=_number(float, 0.01, 1), help="for weights and the KV pool")
    add("--chunked-prefill-size", type=_chunk, help="tokens in a step; -1: whole prompts")
    add("--max-prefill-tokens", type=_tokens, help="caps the default chunk size (16384)")
    add("--max-running-requests", type=_number(int, 1), help="(2048)")
    add("--max-queued-requests", type=_number(int, 0), help="more get status 503")
    add("--schedule-conservativeness", type=_number(float, 0, 100), help="lower admits more (1)")
    add("--disable-radix-cache", action="store_true", help="never reuse a prompt's prefix")
    add("--disable-cuda-graph", action="store_true")
    add("--watchdog-timeout", type=_number(float, 0.1), help="most seconds for a step (300)")
    add("--random-seed", type=_number(int, 0, 2**63 - 1), help="for requests that bring no seed")


def parse_options(
    arguments: list[str] | None = None,
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
) -> Options:
    usage = "finback serve --model-path MODEL [flags]"
    parser = kind("finback serve", usage, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    _model_flags(parser.add_argument_group("model").add_argument)
    _http_flags(parser.add_argument_group("HTTP").add_argument)
    _scheduler_flags(parser.add_argument_group("scheduling and memory").add_argument)
    for flag in IDLE_SWITCHES + IDLE_SETTINGS:
        action = "store_true" if flag in IDLE_SWITCHES else "store"
        parser.add_argument(flag, dest=flag, action=action, help=argparse.SUPPRESS)
    for names, value in ONLY_VALUES.items():
        parser.add_argument(*names, choices=[value], help=argparse.SUPPRESS)
    given = vars(parser.parse_args(arguments))
    idle = [name for name in given if name.startswith("--")]
    if given.get("attention_backend", "triton") not in ("triton", "flashinfer"):
        idle.append(f"--attention-backend {given.pop('attention_backend')}")
    if idle:
        print(f"Accepted, with no effect here: {' '.join(idle)}", file=sys.stderr)
    return Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})
