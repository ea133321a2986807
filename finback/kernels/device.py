"""The card that kernels are tiled for, and the one way to launch them."""

import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

P = ParamSpec("P")
R = TypeVar("R")

# Kernels count on fused multiply-adds, which Triton 3.10 makes optional.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


@dataclass(frozen=True)
class GpuInfo:
    """What the rules that choose kernels know of a card."""

    capability: int  # 90 for sm_90
    sms: int
    shared_bytes: int

    @property
    def hopper(self) -> bool:
        return self.capability == 90

    @property
    def multiplies_fp8(self) -> bool:
        return self.hopper


# Without a GPU, kernels run only under Triton's interpreter, where few programs are quicker.
INTERPRETER = GpuInfo(capability=0, sms=4, shared_bytes=101_376)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # it runs no assembly

# Start-up sets this for the process. The rules then keep to the kernels and tiles that add in one
# order at every size of step, so that a token's bits do not depend on its batch.
batch_invariant = False


@cache
def card() -> GpuInfo:
    if not torch.cuda.is_available():
        return INTERPRETER
    found: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    capability = 10 * found.major + found.minor
    return GpuInfo(capability, found.multi_processor_count, found.shared_memory_per_block_optin)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def runs_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Tiles are sized for 16-bit operands, so float32 takes the references on a GPU too."""
    return is_gpu(device) and dtype != torch.float32


def dispatch(
    fast: Callable[P, R], reference: Callable[P, R], float32: bool = False
) -> Callable[P, R]:
    """The operation that models call. It picks a side by its first tensor.

    `float32` marks a kernel that takes no 16-bit input.
    """

    def operation(*args: P.args, **kwargs: P.kwargs) -> R:
        x: Any = args[0]
        on_triton = is_gpu(x.device) if float32 else runs_triton(x.device, x.dtype)
        return (fast if on_triton else reference)(*args, **kwargs)

    return operation


_compiled: list[Any] | None = None


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch a kernel, and give it the constant `HOPPER`.

    On Hopper it starts while the kernel before it still runs (programmatic dependent launch, or
    PDL), so it must call `pdl_launch_and_wait` before it reads that kernel's results.
    """
    hopper = card().hopper
    options["HOPPER"] = hopper
    options["launch_pdl"] = hopper
    if _compiled is None:
        kernel[grid](*args, **options)
    else:
        _compiled.append(kernel.warmup(*args, grid=grid, **options))


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Launches in this block compile, side by side, and run nothing. Yields the kernels."""
    global _compiled
    kernels: list[Any] = []
    _compiled = kernels
    collecting = gc.isenabled()
    gc.disable()  # in Python 3.11, a collection can switch threads inside ast.parse and break it
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _compiled = None
        if collecting:
            gc.enable()
    kernels[:] = {k.result() if hasattr(k, "result") else k for k in kernels}


def load(kernels: list[Any]) -> None:
    """Load compiled kernels onto the GPU, and launch none.

    Triton 3.6 builds a launcher for each signature with the C compiler, which is slow. It imports
    them all under one module name, so a thread may be handed another's. So threads only fill the
    cache on disk, and the launchers that they make are dropped.
    """
    make_launcher = triton.runtime.driver.active.launcher_cls
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: make_launcher(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        kernel[1, 1, 1]


@triton.jit
def pdl_launch_dependents(HOPPER: tl.constexpr) -> None:
    if HOPPER:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(HOPPER: tl.constexpr) -> None:
    if HOPPER:
        gdc_wait()


@triton.jit
def pdl_launch_and_wait(HOPPER: tl.constexpr) -> None:
    """Let the next kernel start, then wait until all earlier ones have finished.

    Before this a program may only read weights and the step's plan, or what the kernel before it
    waited for before it let this one start. At least one program of each launch must call it, as
    the next kernel waits only for this one.
    """
    pdl_launch_dependents(HOPPER)
    pdl_wait(HOPPER)


@triton.jit
def prefetch(start: tl.tensor, BYTES: tl.constexpr, HOPPER: tl.constexpr) -> None:
    """Bring memory as far as L2, which a program may do before it waits."""
    if HOPPER:
        tl.inline_asm_elementwise(
            """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=r,l,r", [start, tl.full((), BYTES, tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def prefetch_lines(places: tl.tensor, wanted: tl.tensor) -> None:
    """Bring the 128 bytes around each place as far as L2."""
    tl.inline_asm_elementwise(
        """{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; mov.u32 $0, 0;
        @wanted prefetch.global.L2 [$1]; }""",
        "=r,l,r", [places, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
