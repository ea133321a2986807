"""The layouts that several Gluon kernels use."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Of a tensor core's 16-bit operand, in shared memory.
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
# Of a vector in shared memory.
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def wgmma_layout(
    columns: int, k: int = 16, row_groups: int = 1, column_groups: int = 1
) -> gl.NVMMADistributedLayout:
    """Of an accumulator whose rows and columns are split among so many warpgroups.

    An instruction takes `k` inputs: 32 in FP8.
    """
    warps = [4 * row_groups, column_groups]
    return gl.NVMMADistributedLayout([3, 0], warps, [16, columns // column_groups, k])


@gluon.constexpr_function
def store_layout(columns: int) -> gl.BlockedLayout:
    """A warp stores the rows that it has summed, so the change of layout needs no barrier."""
    return gl.BlockedLayout([columns // 16, 8], [256 // columns, columns // 8], [4, 1], [1, 0])
