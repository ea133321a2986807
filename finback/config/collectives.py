"""An estimate of the time that a decode step spends in collectives. None of it is measured here.

The timings are published in NVIDIA's aiconfigurator (ai-dynamo/aiconfigurator at 095f58a), for one
all-reduce on eight GPUs of a node. They include no norm and no waiting for a slow rank. Smaller
groups are given the same times, and the H800 and A800 those of cards with wider links.
"""

from typing import NamedTuple

import numpy as np

from finback.arrays import cdiv
from finback.config.attention import MIN_SPLIT_INDEX_TOKENS
from finback.config.model import ModelConfig
from finback.config.options import Options

GPUS_PER_NODE = 8
KIB = 2**10
MIB = 2**20
SIZES = (8 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, 512 * KIB, 2 * MIB, 4 * MIB, 16 * MIB, 128 * MIB)


class Links(NamedTuple):
    """Microseconds for an all-reduce of each of `SIZES`."""

    nccl: tuple[float, ...]
    custom: tuple[float, ...]  # SGLang's own kernel, which stands in for the fused all-reduce


HOPPER = Links(  # H100s, with NCCL 2.29.2 and SGLang 0.5.14
    nccl=(16.0, 19.0, 18.7, 19.2, 20.1, 38.2, 50.5, 121.9, 578.7),
    custom=(3.6, 3.7, 4.8, 9.4, 10.6, 20.1, 33.3, 110.5, 576.6),
)
AMPERE = Links(  # A100s, with NCCL 2.27.3 and SGLang 0.5.10
    nccl=(21.3, 22.6, 28.1, 27.5, 30.1, 53.7, 77.3, 216.5, 1169.1),
    custom=(6.4, 6.7, 8.5, 17.2, 19.9, 28.8, 44.8, 215.7, 1163.5),
)
LINKS = {"h100": HOPPER, "h800": HOPPER, "h200": HOPPER, "a100": AMPERE, "a800": AMPERE}

# What aiconfigurator assumes between nodes of H100s. These are not timings.
NETWORK_BYTES_PER_SECOND = 25e9  # for each GPU
NETWORK_LATENCY = 10e-6


def _all_reduce_seconds(timings: tuple[float, ...], nbytes: float, nodes: int) -> float:
    """Between nodes, each GPU's share is then reduce-scattered and all-gathered."""
    within = 1e-6 * float(np.interp(nbytes, SIZES, timings)) * max(nbytes / SIZES[-1], 1)
    share_seconds = nbytes / GPUS_PER_NODE / nodes / NETWORK_BYTES_PER_SECOND
    return within + 2 * (nodes - 1) * (NETWORK_LATENCY + share_seconds)


def collective_seconds(options: Options, config: ModelConfig, links: Links, tokens: int) -> float:
    """For a decode step of `tokens` in each attention group, without drafts."""
    parallel = options.parallel
    nodes = max(options.nnodes, cdiv(parallel.tp_size, GPUS_PER_NODE))
    group_nodes = cdiv(nodes, parallel.attn_dp_size)
    hidden_bytes = tokens * config.hidden_size * 2
    num_layers = len(config.layers)

    def gather(nbytes: float, nodes: int) -> float:
        """An all-gather, a reduce-scatter or a broadcast moves half an all-reduce's bytes."""
        return _all_reduce_seconds(links.nccl, nbytes / 2, nodes)

    seconds = 0.0
    if parallel.attn_tp_size > 1:
        is_fused = group_nodes == 1 and options.tries_fused_all_reduce(config)
        timings = links.custom if is_fused else links.nccl
        num_sums = 2 * num_layers + 1  # the embedding has one too
        seconds += num_sums * _all_reduce_seconds(timings, hidden_bytes, group_nodes)
        seconds += gather(tokens * config.vocab_size * 4, group_nodes)  # the logits
        seconds += gather(tokens * 4, group_nodes)  # the samples
        if tokens >= MIN_SPLIT_INDEX_TOKENS:  # each indexer's choice
            for layer in config.layers:
                if (sparse := layer.attention.sparse) and sparse.has_indexer:
                    seconds += gather(tokens * sparse.top_k * 4, group_nodes)
    if parallel.attn_dp_size > 1:
        dp_nodes = min(nodes, parallel.attn_dp_size)
        seconds += 2 * num_layers * gather(parallel.attn_dp_size * hidden_bytes, dp_nodes)
    return seconds
