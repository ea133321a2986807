"""From parsed flags to `Options`: what depends on several flags, or on the environment."""

import argparse
import os
import sys
from dataclasses import fields

from finback.config import Options
from finback.server.flags.aliases import Fields
from finback.server.flags.parser import server_parser
from finback.server.flags.values import api_key, node_address

KEY_VARIABLES = ["FINBACK_API_KEY", "VLLM_API_KEY"]  # the first that is set counts
VLLM_MASTER_PORT = 29501


def _settle_model(given: Fields) -> None:
    paths = [given[key] for key in ("model", "model_path") if key in given]
    if not paths:
        raise ValueError("a model is required: name it first, or with --model-path")
    if len(set(paths)) > 1:
        raise ValueError(f"{paths[0]} belongs to no flag, and --model-path names the model")
    given["model_path"] = paths[0]
    if "served_model_name" in given:  # vLLM takes several, and here a request may carry any name
        given["served_model_name"] = given["served_model_name"][0]
    if given.get("device") == "auto":
        del given["device"]
    for key in ("rope_scaling", "rope_theta"):
        if key in given:
            given.setdefault("json_model_override_args", {})[key] = given[key]


def _settle_keys(given: Fields) -> None:
    variable = next((name for name in KEY_VARIABLES if name in os.environ), None)
    if variable and "api_key" not in given:
        try:
            given["api_key"] = [api_key(os.environ[variable])]
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{variable}: {error}. Unset it, if that is meant") from None
    given["api_key"] = tuple(given.get("api_key", ()))


def _settle_layout(given: Fields) -> None:
    if groups := given.get("attn_dp_size"):
        given["dp_size"] = groups
        given["enable_dp_attention"] = True
    groups = given.get("dp_size", 1)
    if given.get("expert_parallel") and groups > 1 and not given.get("enable_dp_attention"):
        # vLLM's groups share the experts, and its sizes are those of one group, not of all.
        given["enable_dp_attention"] = True
        given["tp_size"] = given.get("tp_size", 1) * groups
        for budget in ("max_running_requests", "chunked_prefill_size"):
            if given.get(budget, 0) > 0:
                given[budget] *= groups
    if given.get("expert_parallel") or given.get("ep_moe"):
        given.setdefault("ep_size", given.get("tp_size", 1))


def _settle_address(given: Fields) -> None:
    if "master_addr" not in given:
        return
    host = given["master_addr"]
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    try:
        address = node_address(f"{host}:{given.get('master_port', VLLM_MASTER_PORT)}")
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"--master-addr: {error}") from None
    given.setdefault("dist_init_addr", address)


def _settle_drafts(given: Fields) -> None:
    if given.get("speculative_eagle_topk", 1) != 1:
        raise ValueError("--speculative-eagle-topk must be 1: drafts are a chain, not a tree")
    tokens = given.get("speculative_num_draft_tokens")
    if tokens and given.setdefault("speculative_num_steps", tokens - 1) != tokens - 1:
        raise ValueError(
            "--speculative-num-draft-tokens must be --speculative-num-steps + 1: drafts are a chain"
        )


def parse_options(
    arguments: list[str] | None = None, parser: argparse.ArgumentParser | None = None
) -> Options:
    parser = parser or server_parser()
    given = vars(parser.parse_args(arguments))
    try:
        _settle_model(given)
        _settle_keys(given)
        _settle_layout(given)
        _settle_address(given)
        _settle_drafts(given)
    except ValueError as error:
        parser.error(str(error))
    idle = [name for name in given if name.startswith("-")]
    if given.get("attention_backend", "triton") not in ("triton", "flashinfer"):
        idle.append(f"--attention-backend {given.pop('attention_backend')}")
    if idle:
        print(f"Accepted, with no effect here: {' '.join(idle)}", file=sys.stderr)
    return Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})
