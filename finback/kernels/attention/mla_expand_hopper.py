"""MLA's up-projection on Hopper, for a 16-bit cache, in Gluon. `mla_expand` gives the shapes.

A latent has only 512 values, so a tile's mainloop is short, and its stores take a third as long
again. So two warpgroups take pages in turn, and each stores while the other multiplies. A warp of
its own loads the pages by TMA. A program's weight rows stay in shared memory throughout.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from finback import config
from finback.kernels import device
from finback.kernels.attention.plan import AttentionPlan
from finback.kernels.attention.tiling import HOPPER_EXPAND_RANK, HOPPER_EXPAND_ROWS, expand_grid
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gluon_compat import tma_load
from finback.kernels.gluon_layouts import SWIZZLED, store_layout, wgmma_layout

PAGE = gl.constexpr(config.PAGE)
BLOCK_N = gl.constexpr(HOPPER_EXPAND_ROWS)
BLOCK_K = gl.constexpr(64)
K_BLOCKS = gl.constexpr(HOPPER_EXPAND_RANK // BLOCK_K.value)
STAGES = gl.constexpr(8)

ACC = gl.constexpr(wgmma_layout(BLOCK_N.value))
STORE = gl.constexpr(store_layout(BLOCK_N.value))


class Pipeline(NamedTuple):
    w: gl.tensor
    w_full: gl.tensor
    latents: gl.tensor  # a ring of STAGES blocks, each with the next two barriers
    full: gl.tensor
    empty: gl.tensor
    turns: gl.tensor  # for each consumer: the other has issued its page's last product


@gluon.jit
def _produce(pipeline: gl.tensor, cache: gl.tensor, pages: gl.tensor, count: gl.tensor) -> None:
    iteration = 0
    for index in range(gl.program_id(2), count, gl.num_programs(2)):
        row = gl.load(pages + index) * PAGE
        for block in gl.static_range(K_BLOCKS):
            stage = iteration % STAGES
            full = pipeline.full.index(stage)
            mbarrier.wait(pipeline.empty.index(stage), phase=iteration // STAGES & 1 ^ 1)
            mbarrier.expect(full, cache.block_type.nbytes)
            tma_load(cache, [row, block * BLOCK_K], full, pipeline.latents.index(stage))
            iteration += 1


@gluon.jit
def _consume(pipeline: gl.tensor, out: gl.tensor, count: gl.tensor, N: gl.constexpr,
             ROLE: gl.constexpr) -> None:  # fmt: skip
    m = gl.arange(0, PAGE, gl.SliceLayout(1, STORE))[:, None]
    n = gl.arange(0, BLOCK_N, gl.SliceLayout(0, STORE))[None, :]
    mbarrier.wait(pipeline.w_full, phase=0)
    programs = gl.num_programs(2)
    for index in range(gl.program_id(2) + ROLE * programs, count, 2 * programs):
        turn = index // (2 * programs)
        first = (2 * turn + ROLE) * K_BLOCKS
        acc = gl.zeros([PAGE, BLOCK_N], gl.float32, ACC)
        mbarrier.wait(pipeline.turns.index(ROLE), phase=turn & 1 ^ (1 - ROLE))
        for block in range(K_BLOCKS):
            iteration = first + block
            stage = iteration % STAGES
            mbarrier.wait(pipeline.full.index(stage), phase=iteration // STAGES & 1)
            w = pipeline.w.index(block).permute((1, 0))
            acc = warpgroup_mma(pipeline.latents.index(stage), w, acc, is_async=True)
            acc = warpgroup_mma_wait(1, deps=[acc])  # for the iteration before this one
            mbarrier.arrive(pipeline.empty.index((iteration + STAGES - 1) % STAGES), pred=block > 0)
        mbarrier.arrive(pipeline.turns.index(1 - ROLE))
        acc = warpgroup_mma_wait(0, deps=[acc])
        mbarrier.arrive(pipeline.empty.index((first + K_BLOCKS - 1) % STAGES))
        result = gl.convert_layout(acc.to(out.dtype.element_ty), STORE)
        gl.store(out + (index * PAGE + m) * N + n, result)


@gluon.jit
def _expand_hopper(cache: gl.tensor, kv_b: gl.tensor, out: gl.tensor, pages: gl.tensor,
                   prefill_range: gl.tensor, out_head_stride: gl.tensor, N: gl.constexpr,
                   HOPPER: gl.constexpr) -> None:  # fmt: skip
    """Grid: blocks of columns, heads, then programs that take the pages in turn."""
    pipeline = Pipeline(
        gl.allocate_shared_memory(kv_b.dtype, [K_BLOCKS, BLOCK_N, BLOCK_K], kv_b.layout),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(kv_b.dtype, [STAGES, PAGE, BLOCK_K], kv_b.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
    )
    mbarrier.init(pipeline.w_full, count=1)
    for stage in gl.static_range(STAGES):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=1)
    for role in gl.static_range(2):
        mbarrier.init(pipeline.turns.index(role), count=1)
    fence_async_shared()
    column = gl.program_id(0) * BLOCK_N
    head = gl.program_id(1)
    mbarrier.expect(pipeline.w_full, K_BLOCKS * kv_b.block_type.nbytes)
    for block in gl.static_range(K_BLOCKS):
        corner = [head * N + column, block * BLOCK_K]
        tma_load(kv_b, corner, pipeline.w_full, pipeline.w.index(block))
    first_page = gl.load(prefill_range)
    count = gl.load(prefill_range + 1) - first_page
    out += head * out_head_stride + column
    pdl_launch_and_wait(HOPPER)
    gl.warp_specialize(
        [
            (_consume, (pipeline, out, count, N, gl.constexpr(0))),
            (_consume, (pipeline, out, count, N, gl.constexpr(1))),
            (_produce, (pipeline, cache, pages + first_page, count)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[168, 40],
    )


def expand_hopper(cache: Tensor, kv_b: Tensor, out: Tensor, plan: AttentionPlan) -> None:
    heads, width, _ = kv_b.shape
    grid = expand_grid(heads, width // BLOCK_N.value)
    latents = TensorDescriptor.from_tensor(
        cache.flatten(0, 2), [PAGE.value, BLOCK_K.value], SWIZZLED.value
    )
    w = TensorDescriptor.from_tensor(
        kv_b.flatten(0, 1), [BLOCK_N.value, BLOCK_K.value], SWIZZLED.value
    )
    device.launch(
        _expand_hopper, grid, latents, w, out, plan.pages, plan.prefill_range, out.stride(0),
        N=width, maxnreg=168,
    )  # fmt: skip
