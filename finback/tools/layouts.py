"""`plan`'s comparison of the ways to divide the same GPUs, for conversations of one length."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from finback.config import ModelConfig, Options, ParallelConfig
from finback.config.collectives import GPUS_PER_NODE, LINKS, collective_seconds
from finback.config.roofline import GPUS
from finback.engine.limits import Limits
from finback.engine.startup.defaults import choose_limits
from finback.engine.startup.estimate import estimate_fit, with_parallel


class Layout(NamedTuple):
    flags: str
    conversations: int  # that can run at once, on all the GPUs
    seconds: float  # for a token of one that runs alone: the floor, and the collectives


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _candidates(options: Options, config: ModelConfig) -> Iterator[Options]:
    """The simplest first. The estimates barely depend on --ep-size, so each has only one."""
    gpus = options.tp_size * options.replicas
    on_one_node = gpus <= GPUS_PER_NODE and options.nnodes == 1
    for replicas in _divisors(gpus) if on_one_node else [1]:
        tp_size = gpus // replicas
        for attn_dp_size in _divisors(tp_size) if replicas == 1 else [1]:
            ep_sizes = (options.ep_size, *_divisors(tp_size))
            choices = (ParallelConfig(tp_size, ep_size, attn_dp_size) for ep_size in ep_sizes)
            if parallel := next((each for each in choices if not each.fault(config)), None):
                candidate = with_parallel(options, parallel)
                yield replace(candidate, dp_size=replicas * attn_dp_size)


def _conversations(limits: Limits, pool_pages: int, length: int) -> int:
    """By the scheduler's own count of pages, in which a sliding window holds fewer."""
    decoding = replace(limits, chunk_tokens=1)

    def too_many(count: int) -> bool:
        return decoding.fitted_to(pool_pages // count).max_length < length

    return bisect_left(range(1, limits.running + 1), True, key=too_many)


def _assess(options: Options, config: ModelConfig, gpu_name: str, length: int) -> Layout:
    gpu = GPUS[gpu_name]
    costs, _, pool_tokens = estimate_fit(options, config, gpu.memory)
    limits = choose_limits(options, config, gpu.memory)
    each_pool = _conversations(limits, pool_tokens // limits.page_tokens, length)
    # Other attention groups run padding, which reaches no expert.
    seconds = costs.decode_seconds(gpu, 1, length, config.active_fraction)
    seconds += collective_seconds(options, config, LINKS[gpu_name], tokens=1)
    replicas = f" --dp-size {options.replicas}" if options.replicas > 1 else ""
    return Layout(options.parallel.flags() + replicas, options.dp_size * each_pool, seconds)


def compare_layouts(options: Options, config: ModelConfig, gpu_name: str, length: int) -> None:
    assessed = (_assess(each, config, gpu_name, length) for each in _candidates(options, config))
    layouts = [layout for layout in assessed if layout.conversations]
    if not layouts:
        print(f"No layout of these GPUs holds a conversation of {length:,} tokens.")
        return
    print(f"\nConversations of {length:,} tokens, and ms a token for one alone (estimates):")
    width = max(len(layout.flags) for layout in layouts)
    for flags, conversations, seconds in layouts:
        print(f"  {flags:{width}} {conversations:7,} {1000 * seconds:7.2f}")
    most = max(layouts, key=lambda layout: (layout.conversations, -layout.seconds))
    fastest = min(layouts, key=lambda layout: layout.seconds)
    print(f"Most conversations: {most.flags}")
    print(f"Fastest for one: {fastest.flags}")
