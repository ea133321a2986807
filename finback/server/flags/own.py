"""finback's own flags. Nearly all set the field of `Options` that has the same name."""

import argparse
from collections.abc import Callable
from typing import Any

from finback.config import Options, quantization
from finback.server.chat.built_in import BUILT_IN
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
CACHE_DTYPES = {"fp8": "fp8_e4m3", "bf16": "bfloat16"}
LOAD_FORMATS = {"fastsafetensors": "safetensors", "runai_streamer": "safetensors"}
TOOL_PARSERS = {
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "deepseek_v41": "deepseekv41",
    "glm45": "glm",
    "glm47": "glm",
    "llama3_json": "llama3",
    "openai": "gpt-oss",
    "qwen": "hermes",
    "qwen25": "hermes",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3_coder",
}
REASONING_PARSERS = {
    "deepseek_r1": "deepseek-r1",
    "deepseek_v3": "deepseek-v3",
    "deepseek_v4": "deepseek-v4",
    "deepseek_v41": "deepseek-v41",
    "glm47": "glm45",
    "openai_gptoss": "gpt-oss",
    "qwen3-thinking": "deepseek-r1",  # the same tags, and it too starts in reasoning
}


def _model_flags(add: Callable[..., Any]) -> None:
    add("model", nargs="?", metavar="MODEL", help="A folder or a Hugging Face id")
    add("--model-path", "--model", help="The same as MODEL")
    add("--tokenizer-path", help="The tokenizer's folder or id, if it is not the model's")
    add("--revision", help="A branch, tag or commit on the hub")
    add("--download-dir", help="Where hub files are cached")
    add("--json-model-override-args", type=json_object, help="JSON that is merged into config.json")
    add(
        "--load-format",
        type=renamed(LOAD_FORMATS),
        choices=["auto", "safetensors", "dummy"],
        help="dummy makes random weights",
    )
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    add(
        "--dtype",
        type=renamed(DTYPES),
        choices=dtypes,
        help="auto is the checkpoint's 16-bit type on a GPU, and float32 on a CPU",
    )
    add(
        "--quantization",
        choices=quantization.FLAGS,
        help="The stored format, which is otherwise detected. fp8 also quantizes 16-bit weights",
    )
    caches = {"type": renamed(CACHE_DTYPES), "choices": ["auto", "bfloat16", "fp8_e4m3"]}
    add(
        "--kv-cache-dtype",
        **caches,
        help="auto and bfloat16 are the model's type, but auto is FP8 for DeepSeek-V4 in 16 bits",
    )
    add("--device", choices=["auto", "cuda", "cpu"], help="auto is cuda if there is a GPU")
    add("--attention-backend", help="For decodes: triton or flashinfer")


def _parallel_flags(add: Callable[..., Any]) -> None:
    size = number_in(int, 1, 1024)
    add(
        "--tp-size", "--tp", "--tensor-parallel-size", type=size, help="Ranks that split each layer"
    )
    add(
        "--ep-size",
        "--ep",
        "--expert-parallel-size",
        type=size,
        help="Sets of whole experts among those ranks",
    )
    add("--dp-size", "--dp", "--data-parallel-size", type=size, help="Replicas, of --tp GPUs each")
    add(
        "--enable-dp-attention",
        action="store_true",
        help="--dp-size divides only attention, among the --tp ranks",
    )
    add(
        "--attn-dp-size",
        "--attention-data-parallel-size",
        type=size,
        help="Short for --enable-dp-attention and --dp-size",
    )
    add("--disable-custom-all-reduce", action="store_true", help="Leave every sum to NCCL")
    add("--enable-nccl-nvls", action="store_true", help="Let NCCL reduce in the NVLink switch")
    add("--base-gpu-id", type=number_in(int, 0), help="The first GPU to use")
    add("--nnodes", type=size, help="Machines that the ranks span")
    add("--node-rank", type=number_in(int, 0), help="This machine's number. Node 0 serves HTTP")
    add("--dist-init-addr", "--nccl-init-addr", type=node_address, help="HOST:PORT of node 0")
    add(
        "--dist-timeout",
        type=number_in(float, 0.1),
        help="Seconds to wait for the nodes, for the first all-reduce, and for a trainer",
    )


def _http_flags(add: Callable[..., Any]) -> None:
    add("--host", help="The address to listen on")
    add("--port", type=number_in(int, 0, 65535), help="0 takes any free port")
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="The name in /v1/models, if not the model path",
    )
    add(
        "--chat-template",
        help=f"In place of the tokenizer's: a Jinja file, or one of {', '.join(BUILT_IN)}",
    )
    tools = {"type": renamed(TOOL_PARSERS), "choices": ["auto", *TOOL_FORMATS]}
    add("--tool-call-parser", **tools, help="auto follows the chat template")
    add(
        "--reasoning-parser",
        type=renamed(REASONING_PARSERS),
        choices=[
            "auto",
            "deepseek-r1",
            "deepseek-v3",
            "deepseek-v4",
            "deepseek-v41",
            "glm45",
            "gpt-oss",
            "kimi_k2",
            "mistral",
            "qwen3",
        ],
        help="auto follows the chat template, and deepseek-r1 starts in reasoning",
    )
    add(
        "--enable-cache-report",
        action="store_true",
        help="Count cached tokens in the usage of chats and completions",
    )
    add(
        "--api-key",
        type=api_key,
        action="extend",
        nargs="+",
        metavar="KEY",
        help="One or more keys, in place of FINBACK_API_KEY or VLLM_API_KEY",
    )
    add("--log-requests", action="store_true", help="Log each prompt and answer")
    add(
        "--sampling-defaults",
        choices=["model", "openai"],
        help="model takes them from generation_config.json",
    )
    add(
        "--allow-auto-truncate",
        action="store_true",
        help="Cut a long prompt's end, and do not refuse it",
    )
    add("--stream-interval", type=number_in(int, 1), help="Tokens in a streamed chunk")
    add("--log-level", type=str.lower, choices=LEVELS, help="Of the engine and the frontend")
    add(
        "--log-level-http",
        type=str.lower,
        choices=LEVELS,
        help="Of the HTTP server, if it differs. warning hides access lines",
    )
    add(
        "--decode-log-interval",
        type=number_in(int, 1),
        help="Steps between status lines, in place of one every 10 s",
    )
    add("--metrics-prefix", type=metric_name, help="sglang gives SGLang's names")


def _scheduler_flags(add: Callable[..., Any]) -> None:
    add(
        "--context-length",
        type=token_count,
        help="Most tokens in a prompt and its output, if fewer than the model's",
    )
    add(
        "--max-total-tokens", type=token_count, help="Most tokens in the KV pool, if fewer than fit"
    )
    add(
        "--mem-fraction-static",
        type=number_in(float, 0.01, 1),
        help="Share of memory for weights and the KV pool, which is otherwise measured",
    )
    add(
        "--chunked-prefill-size",
        type=chunk_size,
        help="Tokens in a step, which otherwise follows the GPU's memory. -1 takes whole prompts",
    )
    add("--max-prefill-tokens", type=token_count, help="Caps the chunk size that is chosen")
    add("--max-running-requests", type=number_in(int, 1), help="Sequences that hold KV at one time")
    add(
        "--max-queued-requests",
        type=number_in(int, 0),
        help="Sequences that may wait. More get status 503",
    )
    add(
        "--schedule-conservativeness",
        type=number_in(float, 0, 100),
        help="Lower admits more requests, and retracts more",
    )
    add("--disable-radix-cache", action="store_true", help="Never reuse a prompt's prefix")
    add(
        "--enable-hierarchical-cache",
        action="store_true",
        help="Keep prefixes in a host tier on a CPU too. On a GPU that is the default",
    )
    add(
        "--disable-hierarchical-cache",
        dest="enable_hierarchical_cache",
        action="store_false",
        help="Keep no prefixes in host memory",
    )
    add(
        "--hicache-ratio",
        type=number_in(float, 1, 1000),
        help="The host tier's size as a multiple of the KV pool's, which is otherwise up to 3",
    )
    add(
        "--hicache-size",
        type=number_in(float, 0, 10**6),
        help="The host tier's size in GB for each rank. With 0 the ratio sets it",
    )
    add("--disable-cuda-graph", action="store_true", help="Launch every kernel from Python")
    add(
        "--watchdog-timeout",
        type=number_in(float, 0.1),
        help="Seconds that the engine may be silent while it has work",
    )
    add("--random-seed", type=number_in(int, 0, 2**63 - 1), help="For requests that bring no seed")


def _speculation_flags(add: Callable[..., Any]) -> None:
    add(
        "--speculative-algorithm",
        type=speculative_algorithm,
        help="NEXTN or EAGLE drafts with the model's MTP layer, DSPARK with its DSpark stages, "
        "NGRAM with repeats of earlier text",
    )
    add(
        "--speculative-num-steps",
        "--speculative-dspark-block-size",
        type=number_in(int, 1, 15),
        help="Most drafts for a sequence in a step. The default is 3, or DSpark's own block",
    )
    add(
        "--speculative-num-draft-tokens",
        type=number_in(int, 2, 16),
        help="One more than --speculative-num-steps",
    )
    add("--speculative-eagle-topk", type=int, help=argparse.SUPPRESS)


def _training_flags(add: Callable[..., Any]) -> None:
    add(
        "--enable-deterministic-inference",
        action="store_true",
        help="Give a request the same logprobs, bit for bit, in any batch. It costs some speed",
    )
    add(
        "--enable-weight-updates",
        action="store_true",
        help="Let any caller pause the server, and replace its weights from a folder or a trainer",
    )


def default_of(action: argparse.Action) -> str | None:
    """What `Options` has without the flag, if that is a value worth showing."""
    default = getattr(Options, action.dest, None)
    if isinstance(default, bool) or not isinstance(default, str | int | float):
        return None
    return f"{default:g}" if isinstance(default, float) else str(default)


class HelpWithDefaults(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        default = default_of(action)
        return f"{action.help} (default: {default})" if default else action.help


def add_own_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser.add_argument_group("model").add_argument)
    _parallel_flags(parser.add_argument_group("several GPUs").add_argument)
    _http_flags(parser.add_argument_group("HTTP").add_argument)
    _scheduler_flags(parser.add_argument_group("scheduling and memory").add_argument)
    _speculation_flags(parser.add_argument_group("speculative decoding").add_argument)
    _training_flags(parser.add_argument_group("evaluation and training").add_argument)
