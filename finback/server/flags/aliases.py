"""vLLM's spellings of finback's flags, and a few that SGLang has since dropped."""

import argparse
from collections.abc import Callable
from typing import Any

from finback.server.flags.values import (
    VLLM_UNITS,
    json_object,
    number_in,
    token_count,
)

Fields = dict[str, Any]  # of `Options`, or ones that `settle` turns into those

DRAFT_METHODS = {
    "mtp": "NEXTN", "deepseek_mtp": "NEXTN", "dspark": "DSPARK", "ngram": "NGRAM",
    "ngram_gpu": "NGRAM",
}  # fmt: skip
# All but the first two only tune which drafts are made and kept, so they cannot change an answer.
DRAFT_KEYS = {
    "method", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max",
    "draft_sample_method", "rejection_sample_method", "enable_adaptive_verification",
}  # fmt: skip


def _max_model_len(text: str) -> Fields:
    if text in ("-1", "auto"):  # as much as fits, which is the default here
        return {"context_length": None}
    return {"context_length": token_count(text, VLLM_UNITS)}


def _generation_config(text: str) -> Fields:
    if text not in ("auto", "vllm"):
        raise argparse.ArgumentTypeError(
            "give auto or vllm; other defaults go in the model's own generation_config.json"
        )
    return {"sampling_defaults": "model" if text == "auto" else "openai"}


def _tokenizer_mode(text: str) -> Fields:
    encodings = ("deepseek_v32", "deepseek_v4", "deepseek_v41")
    if text not in ("auto", "hf", *encodings):
        raise argparse.ArgumentTypeError(
            f"{text} is not supported, as the vocabulary is read as it is: "
            f"give one of auto, hf, {', '.join(encodings)}"
        )
    return {"chat_template": text.replace("_", "-")} if text in encodings else {}


def _speculative_config(text: str) -> Fields:
    config = json_object(text)
    method = str(config.get("method"))
    if method not in DRAFT_METHODS:
        raise argparse.ArgumentTypeError(
            "its method must be dspark, mtp or ngram, as finback runs no separate draft model"
        )
    if unknown := sorted(config.keys() - DRAFT_KEYS):
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not supported: leave it out")
    if config.get("rejection_sample_method") == "synthetic":  # it keeps drafts at a made-up rate
        raise argparse.ArgumentTypeError(
            "a draft counts only if it is the token that would have been sampled: "
            "leave rejection_sample_method out"
        )
    fields: Fields = {"speculative_algorithm": DRAFT_METHODS[method]}
    if "num_speculative_tokens" in config:
        steps = str(config["num_speculative_tokens"])
        fields["speculative_num_steps"] = number_in(int, 1, 15)(steps)
    return fields


# An alias is another name for a flag, or a switch that sets fields, or reads fields from a value.
ALIASES: dict[str, str | Fields | Callable[[str], Fields]] = {
    "--tokenizer": "--tokenizer-path",
    "--tokenizer-mode": _tokenizer_mode,
    "--hf-overrides": "--json-model-override-args",
    "--rope-scaling": lambda text: {"rope_scaling": json_object(text)},
    "--rope-theta": lambda text: {"rope_theta": number_in(float, 1)(text)},
    "-q": "--quantization",
    "-tp": "--tp-size",
    "-dp": "--dp-size",
    "-ep": {"expert_parallel": True},
    "--enable-expert-parallel": {"expert_parallel": True},
    "--no-enable-expert-parallel": {"expert_parallel": False},
    "--enable-ep-moe": {"ep_moe": True},
    "-n": "--nnodes",
    "-r": "--node-rank",
    "--master-addr": lambda text: {"master_addr": text},
    "--master-port": lambda text: {"master_port": number_in(int, 1, 65535)(text)},
    "--distributed-timeout-seconds": "--dist-timeout",
    "--max-model-len": _max_model_len,
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--device-memory-utilization": "--mem-fraction-static",
    "--max-num-seqs": "--max-running-requests",
    "--max-num-batched-tokens": lambda text: {
        "chunked_prefill_size": token_count(text, VLLM_UNITS)
    },
    "--no-enable-chunked-prefill": {"chunked_prefill_size": -1},
    "--enable-prefix-caching": {"disable_radix_cache": False},
    "--no-enable-prefix-caching": {"disable_radix_cache": True},
    "--enforce-eager": {"disable_cuda_graph": True},
    "--no-enforce-eager": {"disable_cuda_graph": False},
    "--seed": "--random-seed",
    "--generation-config": _generation_config,
    "--speculative-config": _speculative_config,
    "-sc": _speculative_config,
    "--enable-prompt-tokens-details": {"enable_cache_report": True},
    "--enable-log-requests": {"log_requests": True},
    "--no-enable-log-requests": {"log_requests": False},
    "--disable-log-requests": {"log_requests": False},
    "--uvicorn-log-level": "--log-level-http",
    "--disable-uvicorn-access-log": {"log_level_http": "warning"},
}
