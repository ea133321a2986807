"""Time the kernels on a GPU.

    python -m benchmarks.kernels [mla gqa prefill routing experts quantised]

Calls are replayed from a CUDA graph, over enough inputs that none stays in L2. Attention reads
shuffled pages, and its planning on the host is not timed.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from finback.config import PAGE, Routing
from finback.kernels.attention.batch import Batch, BatchShape, Sequences
from finback.kernels.attention.decode import decode_attention
from finback.kernels.attention.mla_expand import expand
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.tiling import Heads, attention_tiling
from finback.kernels.gemm.linear import linear
from finback.kernels.moe.combine import combine
from finback.kernels.moe.experts import experts
from finback.kernels.moe.routing import route_triton
from finback.kernels.quant.fp8 import act_quant_group, round_triton
from finback.kernels.quant.weight import FP8, Weight
from finback.weights.dummy import randomise
from finback.weights.formats import Format, Fp8Blocks, Nvfp4

DECODES = [(1, 7288), (32, 4096), (128, 4096), (256, 512)]
TOKENS = (1, 32, 256, 8192)
EXPERTS = {  # format, experts, hidden size, channels, experts a token
    "V2-Lite experts": (Format(), 64, 2048, 1408, 6),
    "V3 experts at TP 8, FP8": (Fp8Blocks(), 256, 7168, 256, 8),
    "V3 experts at TP 8, NVFP4": (Nvfp4(), 256, 7168, 256, 8),
}
V3_DENSE = [(2112, 7168), (24576, 1536), (7168, 16384), (36864, 7168), (7168, 18432)]
COLD_BYTES = 200e6
V3 = Routing(
    256,
    8,
    0,
    num_groups=8,
    topk_groups=4,
    scoring="sigmoid",
    has_bias=True,
    group_score="top2_sum",
    renormalize=True,
    scaling_factor=2.5,
)
randn = partial(torch.randn, dtype=torch.bfloat16)


class Case(NamedTuple):
    name: str
    calls: list[Callable[[], object]]
    bytes: float = 0
    flops: float = 0


def microseconds(calls: list[Callable[[], object]]) -> float:
    """The median of nine replays."""
    calls[0]()
    calls = calls * max(1, 20 // len(calls))
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(calls))
    return sorted(times)[4]


def shuffled_batch(count: int, cached: int, new: int, heads: Heads, item_bytes: int = 2) -> Batch:
    tiling = attention_tiling(heads, item_bytes=item_bytes)
    pages = np.random.default_rng(0).permutation(count * -(-(cached + new) // PAGE))
    sequences = Sequences(np.full(count, cached), np.full(count, new), pages)
    layout = BatchShape(count * new, sequences.prefill_pages(tiling), tiling)
    buffer = np.zeros(layout.size(len(pages)), np.int32)
    layout.write(buffer, np.zeros(count * new), sequences)
    return layout.view(torch.tensor(buffer))


def cold_caches(batch: Batch, heads: int, width: int) -> torch.Tensor:
    shape = (len(batch.pages), heads, PAGE, width)
    return randn(1 + int(COLD_BYTES / (2 * np.prod(shape))), *shape)


def mla_case(heads: int, count: int, length: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    batch = shuffled_batch(count, length - 1, 1, Heads(heads, 1, 576, 256), dtype.itemsize)
    q, rope, out = (randn(count, heads, width) for width in (512, 64, 512))
    caches = cold_caches(batch, 1, 576).to(dtype)
    calls = [partial(decode_attention, q, rope, cache, None, out, batch, 0.1) for cache in caches]
    name, tokens = f"MLA decode, {heads} heads, {count} x {length}", count * length
    return Case(
        name + ", FP8" * (dtype == FP8), calls, tokens * 576 * dtype.itemsize, tokens * heads * 2176
    )


def gqa_case(count: int, length: int) -> Case:
    batch = shuffled_batch(count, length - 1, 1, Heads(32, 8, 128))
    q, out = randn(2, count, 32, 128)
    pairs = zip(cold_caches(batch, 8, 128), cold_caches(batch, 8, 128), strict=True)
    calls = [partial(decode_attention, q, None, k, v, out, batch, 0.1) for k, v in pairs]
    return Case(f"GQA decode, 32 over 8, {count} x {length}", calls, count * length * 4096)


def gqa_prefill_case(count: int, length: int) -> Case:
    batch = shuffled_batch(count, 0, length, Heads(32, 8, 128))
    (q, out), (k, v) = randn(2, count * length, 32, 128), randn(2, len(batch.pages), 8, PAGE, 128)
    call = partial(prefill_attention, q, k, v, None, out, batch, 0.1)
    return Case(f"GQA prefill, {count} x {length}", [call], flops=count * length**2 * 32 * 256)


def mla_prefill_case(count: int, length: int) -> Case:
    batch = shuffled_batch(count, 0, length, Heads(16, 1, 576, 256))
    q, out = randn(count * length, 16, 192), randn(count * length, 16, 128)
    cache, weight = randn(len(batch.pages), 1, PAGE, 576), randn(16, 256, 512) / 512**0.5

    def call() -> None:
        prefill_attention(q, *expand(cache, weight, batch).chunk(2, 3), cache, out, batch, 0.1)

    flops = count * length * 16 * (length * 320 + 2 * 256 * 512)
    return Case(f"MLA expansion and prefill, {count} x {length}", [call], flops=flops)


def routing_case(tokens: int) -> Case:
    logits, slots = torch.randn(tokens, 256), torch.zeros(tokens, dtype=torch.int32)
    call = partial(route_triton, logits, 0.1 * torch.randn(256), slots, V3, range(256))
    return Case(f"V3 routing, {tokens}", [call])


def random_matrix(stored: Format, rows: int, depth: int) -> Weight:
    if stored == Format():
        return Weight.plain(randn(rows, depth) * depth**-0.5)
    matrix = stored.allocate([rows], depth, torch.empty)
    randomise(matrix, depth**-0.5, torch.Generator("cuda"))
    return matrix


def experts_case(name: str, tokens: int) -> Case:
    """With the rounding of the input, and the sum over each token's experts."""
    stored, count, hidden, inner, top = EXPERTS[name]
    x, gate_up = randn(tokens, hidden), random_matrix(stored, count * 2 * inner, hidden)
    down = random_matrix(stored, count * hidden, inner)
    picks = np.random.default_rng(0).random((10, tokens, count)).argsort()[..., :top]
    weights, used = torch.rand(tokens, top), np.mean([len(np.unique(ids)) for ids in picks])
    calls = [
        lambda ids=ids: combine(experts(x, gate_up, down, ids, weights), ids, None)
        for ids in (torch.tensor(each, dtype=torch.int32) for each in picks)
    ]
    size = used / count * sum(each.nbytes for each in gate_up.tensors + down.tensors)
    return Case(f"{name}, {tokens}", calls, size, 6 * tokens * top * hidden * inner)


def dense_case(rows: int, depth: int, tokens: int = 4096) -> Case:
    """The input is rounded beforehand, as the kernel that makes it does that."""
    weight = random_matrix(Fp8Blocks(), rows, depth)
    call = partial(linear, round_triton(randn(tokens, depth), act_quant_group(weight)), weight)
    return Case(f"Block FP8, {tokens} x {rows} x {depth}", [call], flops=2 * tokens * rows * depth)


def quantised_cases() -> Iterator[Case]:
    for name in list(EXPERTS)[1:]:
        yield from (experts_case(name, tokens) for tokens in TOKENS)
    yield from (dense_case(*shape) for shape in V3_DENSE)
    yield from (mla_case(heads, 128, 4096, FP8) for heads in (16, 128))


SECTIONS: dict[str, Callable[[], Iterator[Case]]] = {
    "mla": lambda: (mla_case(heads, *size) for heads in (16, 128) for size in DECODES),
    "gqa": lambda: (gqa_case(*size) for size in DECODES),
    "prefill": lambda: (
        case(*size)
        for case in (gqa_prefill_case, mla_prefill_case)
        for size in ((1, 7288), (32, 256))
    ),
    "routing": lambda: map(routing_case, (1, 256, 8192)),
    "experts": lambda: (experts_case("V2-Lite experts", tokens) for tokens in TOKENS),
    "quantised": quantised_cases,
}

if __name__ == "__main__":
    torch.set_default_device("cuda")
    for section in sys.argv[1:] or SECTIONS:
        for case in SECTIONS[section]():
            us = microseconds(case.calls)
            rates = f"{case.bytes / us / 1e3:6.0f} GB/s {case.flops / us / 1e6:5.0f} TFLOP/s"
            print(f"{case.name:40} {us:8.1f} us {rates}", flush=True)
