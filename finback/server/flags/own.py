"""finback's own flags. Nearly all set the field of `Options` that has the same name."""

import argparse
from collections.abc import Callable
from typing import Any

from finback.config import quantization
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.flags.values import (
    api_key,
    chunk_size,
    json_object,
    metric_name,
    node_address,
    number_in,
    renamed,
    speculative_algorithm,
    token_count,
)

LEVELS = ["debug", "info", "warning", "error", "critical"]
# Other names for a value, from SGLang and vLLM.
DTYPES = {"half": "float16", "float": "float32"}
CACHE_DTYPES = {"fp8": "fp8_e4m3", "bf16": "auto", "bfloat16": "auto"}
LOAD_FORMATS = {"fastsafetensors": "safetensors", "runai_streamer": "safetensors"}
TOOL_PARSERS = {
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "llama3_json": "llama3",
    "qwen": "hermes",
    "qwen25": "hermes",
    "qwen3_json": "hermes",
}
REASONING_PARSERS = {
    "deepseek_r1": "deepseek-r1",
    "deepseek_v3": "deepseek-v3",
    "qwen3-thinking": "deepseek-r1",  # the same tags, and it too starts in reasoning
}


def _model_flags(add: Callable[..., Any]) -> None:
    add("model", nargs="?", metavar="MODEL", help="a folder or a Hugging Face id")
    add("--model-path", "--model", help="the same")
    add("--tokenizer-path", help="if it is not the model's")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--download-dir", help="where to cache hub files")
    add("--json-model-override-args", type=json_object, help="merged into config.json")
    add(
        "--load-format",
        type=renamed(LOAD_FORMATS),
        choices=["auto", "safetensors", "dummy"],
        help="dummy: random weights",
    )
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    add("--dtype", type=renamed(DTYPES), choices=dtypes)
    add("--quantization", choices=quantization.FLAGS, help="fp8 also rounds a 16-bit checkpoint")
    caches = {"type": renamed(CACHE_DTYPES), "choices": ["auto", "fp8_e4m3"]}
    add("--kv-cache-dtype", **caches, help="auto: the model's type")
    add("--device", choices=["auto", "cuda", "cpu"], help="auto: cuda if there is a GPU")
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
    add("--attn-dp-size", "--attention-data-parallel-size", type=size, help="short for those two")
    add("--enable-symm-mem", action="store_true", help="all-reduce through symmetric memory")
    add("--enable-nccl-nvls", action="store_true", help="let NCCL reduce in the NVLink switch")
    add("--base-gpu-id", type=number_in(int, 0), help="the first GPU to use (0)")
    add("--nnodes", type=size, help="(1)")
    add("--node-rank", type=number_in(int, 0), help="node 0 serves HTTP (0)")
    add("--dist-init-addr", "--nccl-init-addr", type=node_address, help="HOST:PORT of node 0")
    add("--dist-timeout", type=number_in(float, 0.1), help="seconds to wait for the nodes (600)")


def _http_flags(add: Callable[..., Any]) -> None:
    add("--host", help="(127.0.0.1)")
    add("--port", type=number_in(int, 0, 65535), help="(30000)")
    add("--served-model-name", nargs="+", metavar="NAME", help="default: the model path")
    add("--chat-template", help="a Jinja file, chatml or llama-3; default: the tokenizer's")
    tools = {"type": renamed(TOOL_PARSERS), "choices": ["auto", *TOOL_FORMATS]}
    add("--tool-call-parser", **tools, help="auto: from the chat template")
    add(
        "--reasoning-parser",
        type=renamed(REASONING_PARSERS),
        choices=["auto", "deepseek-r1", "deepseek-v3", "qwen3"],
    )
    add("--enable-cache-report", action="store_true", help="count cached tokens in usage")
    add(
        "--api-key",
        type=api_key,
        action="extend",
        nargs="+",
        metavar="KEY",
        help="one or more; or set FINBACK_API_KEY",
    )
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
    add("--metrics-prefix", type=metric_name, help="sglang gives SGLang's names (finback)")


def _scheduler_flags(add: Callable[..., Any]) -> None:
    add("--context-length", type=token_count, help="most tokens in a prompt and its output")
    add("--max-total-tokens", type=token_count, help="most tokens in the KV pool")
    add("--mem-fraction-static", type=number_in(float, 0.01, 1), help="for weights and the KV pool")
    add("--chunked-prefill-size", type=chunk_size, help="tokens in a step; -1: whole prompts")
    add("--max-prefill-tokens", type=token_count, help="caps the default chunk size (16384)")
    add("--max-running-requests", type=number_in(int, 1), help="(2048)")
    add("--max-queued-requests", type=number_in(int, 0), help="more get status 503 (65536)")
    add("--schedule-conservativeness", type=number_in(float, 0, 100), help="lower admits more (1)")
    add("--disable-radix-cache", action="store_true", help="never reuse a prompt's prefix")
    add("--disable-cuda-graph", action="store_true")
    add("--watchdog-timeout", type=number_in(float, 0.1), help="most seconds for a step (300)")
    add("--random-seed", type=number_in(int, 0, 2**63 - 1), help="for requests that bring no seed")


def _speculation_flags(add: Callable[..., Any]) -> None:
    add(
        "--speculative-algorithm",
        type=speculative_algorithm,
        help="NEXTN (or EAGLE): DeepSeek's MTP layer; NGRAM: repeats of earlier text",
    )
    add("--speculative-num-steps", type=number_in(int, 1, 15), help="most drafts a step (3)")
    add("--speculative-num-draft-tokens", type=number_in(int, 2, 16), help="one more than that")
    add("--speculative-eagle-topk", type=int, help=argparse.SUPPRESS)


def add_own_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser.add_argument_group("model").add_argument)
    _parallel_flags(parser.add_argument_group("several GPUs").add_argument)
    _http_flags(parser.add_argument_group("HTTP").add_argument)
    _scheduler_flags(parser.add_argument_group("scheduling and memory").add_argument)
    _speculation_flags(parser.add_argument_group("speculative decoding").add_argument)
