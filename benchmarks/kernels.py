"""Time the kernels on a GPU.

    python -m benchmarks.kernels [SECTION...]

Sections: mla, gqa, prefill, routing, experts, quantised, gpt-oss, int4, sparse and invariant.

Calls are replayed from a CUDA graph, over enough inputs that none stays in L2. Attention reads
shuffled pages, and its planning on the host is not timed.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from finback.arrays import cdiv
from finback.config import PAGE, Routing
from finback.config.mlp import ClampedSwiGLU
from finback.engine.step import ForwardStep
from finback.kernels import device
from finback.kernels.attention.batch import BatchShape
from finback.kernels.attention.decode import decode_attention
from finback.kernels.attention.index_plan import IndexRound
from finback.kernels.attention.index_scores import index_scores
from finback.kernels.attention.mla_expand import expand
from finback.kernels.attention.plan import AttentionPlan, prefill_pages
from finback.kernels.attention.prefill import prefill_attention
from finback.kernels.attention.tiling import Heads, Sparsity, choose_tiling
from finback.kernels.attention.top_k import choose_top_k
from finback.kernels.device import card
from finback.kernels.gemm.linear import linear
from finback.kernels.moe.combine import combine
from finback.kernels.moe.experts import NO_BIASES, experts
from finback.kernels.moe.routing import route_triton
from finback.kernels.quant.fp8 import act_quant_group, quantize_triton
from finback.kernels.quant.weight import FP8, Weight
from finback.weights.dummy import randomize
from finback.weights.formats import CompressedInt4, Format, Fp8Blocks, Mxfp4, Nvfp4

DECODES = [(1, 7288), (32, 4096), (128, 4096), (256, 512)]
PREFILLS = [(1, 0, 7288), (1, 0, 32768), (32, 0, 256), (1, 131_000, 1001)]  # prompts, cached, new
TOKENS = (1, 32, 256, 8192)
EXPERTS = {  # format, experts, hidden size, channels, experts a token
    "V2-Lite experts": (Format(), 64, 2048, 1408, 6),
    "V3 experts at TP 8, FP8": (Fp8Blocks(), 256, 7168, 256, 8),
    "V3 experts at TP 8, NVFP4": (Nvfp4(), 256, 7168, 256, 8),
    "Kimi-K2.5 experts at TP 8, INT4": (CompressedInt4(32, symmetric=True), 384, 7168, 256, 8),
    "gpt-oss-120b experts, MXFP4": (Mxfp4(), 128, 2880, 2880, 4),
    "gpt-oss-120b experts at TP 2, MXFP4": (Mxfp4(), 128, 2880, 1440, 4),
    "gpt-oss-20b experts, bf16": (Format(), 32, 2880, 2880, 4),
}
GPT_OSS_ACTIVATION = ClampedSwiGLU(limit=7.0, alpha=1.702)
V3_DENSE = [(2112, 7168), (24576, 1536), (7168, 16384), (36864, 7168), (7168, 18432)]
# Llama-3-8B's, then V2-Lite's.
PLAIN_DENSE = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (3648, 2048), (2048, 2048)]
COLD_BYTES = 200e6
TOP_K = 2048
INDEXED = [(1, 4096, 1), (1, 131_000, 1), (64, 32768, 1), (1, 30720, 2048)]  # as in PREFILLS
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
    graph = torch.cuda.CUDAGraph()
    times = []
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    for _ in range(9):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(calls))
    return sorted(times)[4]


def shuffled_plan(
    count: int, cached: int, new: int, heads: Heads, item_bytes: int = 2
) -> AttentionPlan:
    tiling = choose_tiling(heads, item_bytes=item_bytes)
    pages = np.random.default_rng(0).permutation(count * cdiv(cached + new, PAGE))
    step = ForwardStep(np.full(count, cached), np.full(count, new), pages, np.zeros(count * new))
    shape = BatchShape(count * new, prefill_pages(step, tiling), (tiling,))
    buffer = np.zeros(shape.pages_start + len(pages), np.int32)
    shape.write(buffer, step)
    return shape.view(torch.tensor(buffer)).plans[heads]


def cold_caches(plan: AttentionPlan | IndexRound, heads: int, width: int) -> torch.Tensor:
    shape = (len(plan.pages), heads, PAGE, width)
    return randn(1 + int(COLD_BYTES / (2 * np.prod(shape))), *shape)


def mla_case(heads: int, count: int, length: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    plan = shuffled_plan(count, length - 1, 1, Heads(heads, 1, 576, 256), dtype.itemsize)
    q, rope, out = (randn(count, heads, width) for width in (512, 64, 512))
    caches = cold_caches(plan, 1, 576).to(dtype)
    calls = [partial(decode_attention, q, rope, cache, None, out, plan, 0.1) for cache in caches]
    name = f"MLA decode, {heads} heads, {count} x {length}"
    tokens = count * length
    return Case(
        name + ", FP8" * (dtype == FP8), calls, tokens * 576 * dtype.itemsize, tokens * heads * 2176
    )


def gqa_case(count: int, length: int) -> Case:
    plan = shuffled_plan(count, length - 1, 1, Heads(32, 8, 128))
    q, out = randn(2, count, 32, 128)
    pairs = zip(cold_caches(plan, 8, 128), cold_caches(plan, 8, 128), strict=True)
    calls = [partial(decode_attention, q, None, k, v, out, plan, 0.1) for k, v in pairs]
    return Case(f"GQA decode, 32 over 8, {count} x {length}", calls, count * length * 4096)


def pairs_of(count: int, cached: int, new: int) -> float:
    return count * new * (cached + new / 2)


def gqa_prefill_case(count: int, cached: int, new: int) -> Case:
    plan = shuffled_plan(count, cached, new, Heads(32, 8, 128))
    q, out = randn(2, count * new, 32, 128)
    k, v = randn(2, len(plan.pages), 8, PAGE, 128)
    call = partial(prefill_attention, q, k, v, None, out, plan, 0.1)
    flops = pairs_of(count, cached, new) * 32 * 512
    return Case(f"GQA prefill, {count} x {cached}+{new}", [call], flops=flops)


def mla_prefill_cases(count: int, cached: int, new: int) -> Iterator[Case]:
    """For as many of 16 heads as one launch takes."""
    plan = shuffled_plan(count, cached, new, Heads(16, 1, 576, 256))
    heads = plan.shape.prefill_heads
    q = randn(count * new, heads, 192)
    out = randn(count * new, heads, 128)
    cache = randn(len(plan.pages), 1, PAGE, 576)
    expansion = partial(expand, cache, randn(heads, 256, 512) / 512**0.5, plan)
    attention = partial(prefill_attention, q, *expansion().chunk(2, 3), cache, out, plan, 0.1)
    size = f"{count} x {cached}+{new}"
    yield Case(
        f"MLA expansion, {size}", [expansion], flops=count * (cached + new) * heads * 512 * 512
    )
    yield Case(
        f"MLA prefill, {size}", [attention], flops=pairs_of(count, cached, new) * heads * 640
    )


def cudnn_case(heads: int, kv_heads: int, width: int, length: int) -> Case:
    q = randn(1, heads, length, width)
    k = randn(1, kv_heads, length, width)
    v = randn(1, kv_heads, length, 128)

    def call() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    flops = pairs_of(1, 0, length) * heads * 2 * (width + 128)
    return Case(f"cuDNN, {heads} over {kv_heads}, {length}", [call], flops=flops)


def prefill_cases() -> Iterator[Case]:
    for size in PREFILLS:
        yield gqa_prefill_case(*size)
        yield from mla_prefill_cases(*size)
    for heads in ((32, 8, 128), (16, 16, 192)):
        yield from (cudnn_case(*heads, length) for length in (7288, 32768))


def routing_case(tokens: int) -> Case:
    logits = torch.randn(tokens, 256)
    slots = torch.zeros(tokens, dtype=torch.int32)
    call = partial(route_triton, logits, 0.1 * torch.randn(256), slots, V3, range(256))
    return Case(f"V3 routing, {tokens}", [call])


def random_weight(stored: Format, rows: int, k: int) -> Weight:
    if stored == Format():
        return Weight.plain(randn(rows, k) * k**-0.5)
    weight = stored.allocate([rows], k, torch.empty)
    randomize(weight, k**-0.5, torch.Generator("cuda"))
    return weight


def experts_case(name: str, tokens: int, clamped: ClampedSwiGLU | None) -> Case:
    """With the quantisation of the input, and the sum over each token's experts.

    Clamped experts also have biases, as gpt-oss's do.
    """
    stored, count, hidden, intermediate, top = EXPERTS[name]
    x = randn(tokens, hidden)
    gate_up = random_weight(stored, count * 2 * intermediate, hidden)
    down = random_weight(stored, count * hidden, intermediate)
    biases = (randn(gate_up.rows), randn(down.rows)) if clamped else NO_BIASES
    run = partial(experts, x, (gate_up, down), biases=biases, clamped=clamped)
    picks = np.random.default_rng(0).random((10, tokens, count)).argsort()[..., :top]
    weights = torch.rand(tokens, top)
    used = np.mean([len(np.unique(ids)) for ids in picks])
    calls = [
        lambda ids=ids: combine(run(ids, weights), ids, None)
        for ids in (torch.tensor(each, dtype=torch.int32) for each in picks)
    ]
    size = used / count * sum(each.nbytes for each in gate_up.tensors + down.tensors)
    return Case(f"{name}, {tokens}", calls, size, 6 * tokens * top * hidden * intermediate)


def experts_cases(model: str, clamped: ClampedSwiGLU | None = None) -> Iterator[Case]:
    for name in EXPERTS:
        if name.startswith(model):
            yield from (experts_case(name, tokens, clamped) for tokens in TOKENS)


def dense_case(rows: int, k: int, tokens: int = 4096) -> Case:
    """The input is quantised beforehand, as the kernel that makes it does that."""
    weight = random_weight(Fp8Blocks(), rows, k)
    call = partial(linear, quantize_triton(randn(tokens, k), act_quant_group(weight)), weight)
    return Case(f"Block FP8, {tokens} x {rows} x {k}", [call], flops=2 * tokens * rows * k)


def quantised_cases() -> Iterator[Case]:
    yield from experts_cases("V3")
    yield from (dense_case(*shape) for shape in V3_DENSE)
    yield from (mla_case(heads, 128, 4096, FP8) for heads in (16, 128))


def sparse_heads(heads: int, length: int) -> Heads:
    return Heads(heads, 1, 576, 256, sparsity=Sparsity(TOP_K, 64, length))


def chosen_rows_case(heads: int, dtype: torch.dtype, count: int = 128, length: int = 32768) -> Case:
    """To be compared with dense decode over TOP_K tokens."""
    plan = shuffled_plan(count, length - 1, 1, sparse_heads(heads, length), dtype.itemsize)
    (indexed,) = plan.index_rounds
    cache = randn(len(indexed.pages), 1, PAGE, 576).to(dtype)
    q, rope, out = (randn(count, heads, width) for width in (512, 64, 512))
    calls = []
    for selected in torch.empty(4, count, TOP_K, dtype=torch.int32):
        choose_top_k(torch.randn(count, length), selected, indexed)
        calls.append(partial(decode_attention, q, rope, cache, None, out, plan.over(selected), 0.1))
    name = f"Sparse MLA, {heads} heads, {count} x {TOP_K}" + ", FP8" * (dtype == FP8)
    rows = count * TOP_K
    return Case(name, calls, rows * 576 * dtype.itemsize, rows * heads * 2176)


def indexer_cases(count: int, cached: int, new: int) -> Iterator[Case]:
    """V3.2's 64 heads. Only Hopper multiplies in FP8."""
    heads = sparse_heads(16, cached + new)
    (indexed,) = shuffled_plan(count, cached, new, heads).index_rounds
    rows = count * new
    size = f"{count} x {cached}+{new}"
    weights = torch.randn(rows, 64)
    scores = torch.randn(rows, heads.sparsity.score_columns)
    pairs = pairs_of(count, cached, new)
    for dtype in (torch.bfloat16, FP8):
        q = randn(rows, 64, 128).to(dtype if card().multiplies_fp8 else torch.bfloat16)
        caches = cold_caches(indexed, 1, 128).to(dtype)
        calls = [partial(index_scores, q, weights, keys, scores, indexed) for keys in caches]
        name = f"Index scores, {size}" + ", FP8" * (dtype == FP8)
        yield Case(name, calls, caches[0].nbytes, pairs * 64 * 256)
    selected = torch.empty(rows, TOP_K, dtype=torch.int32)
    yield Case(f"Top-k, {size}", [partial(choose_top_k, scores, selected, indexed)], 4 * pairs)


def sparse_cases() -> Iterator[Case]:
    for heads, dtype in product((16, 128), (torch.bfloat16, FP8)):
        yield mla_case(heads, 128, TOP_K, dtype)
        yield chosen_rows_case(heads, dtype)
    for size in INDEXED:
        yield from indexer_cases(*size)


def invariant_cases() -> Iterator[Case]:
    """What batch invariance costs a dense GEMM, and where the default form has its bits anyway.

    Both run with cuBLAS's default settings.
    """
    for (rows, k), tokens in product(PLAIN_DENSE, (1, 32, 128, 512, 2048, 8192)):
        x = randn(tokens, k)
        weights = [Weight.plain(randn(rows, k)) for _ in range(int(COLD_BYTES / 2 / rows / k) + 1)]
        calls = [partial(linear, x, weight) for weight in weights[:20]]
        work = (2 * rows * k, 2 * tokens * rows * k)
        default = calls[0]()
        yield Case(f"{tokens} x {rows} x {k}", calls, *work)
        with mock.patch.object(device, "batch_invariant", True):
            bits = "the same" if calls[0]().equal(default) else "other"
            yield Case(f"    invariant, with {bits} bits", calls, *work)


SECTIONS: dict[str, Callable[[], Iterator[Case]]] = {
    "mla": lambda: (mla_case(heads, *size) for heads in (16, 128) for size in DECODES),
    "gqa": lambda: (gqa_case(*size) for size in DECODES),
    "prefill": prefill_cases,
    "routing": lambda: map(routing_case, (1, 256, 8192)),
    "experts": lambda: experts_cases("V2-Lite"),
    "quantised": quantised_cases,
    "gpt-oss": lambda: experts_cases("gpt-oss", GPT_OSS_ACTIVATION),
    "int4": lambda: experts_cases("Kimi-K2.5"),
    "sparse": sparse_cases,
    "invariant": invariant_cases,
}

if __name__ == "__main__":
    torch.set_default_device("cuda")
    for section in sys.argv[1:] or SECTIONS:
        for case in SECTIONS[section]():
            us = microseconds(case.calls)
            rates = f"{case.bytes / us / 1e3:6.0f} GB/s {case.flops / us / 1e6:5.0f} TFLOP/s"
            print(f"{case.name:44} {us:8.1f} us {rates}", flush=True)
