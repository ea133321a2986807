"""What Gluon calls differently in Triton 3.6 than in later releases."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
# Both start a copy to shared memory: from a tensor of pointers, or from a box of a matrix.
load_rows, load_box = (
    getattr(module, "async_load", None) or module.async_copy_global_to_shared
    for module in (async_copy, tma)
)
