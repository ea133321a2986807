"""How the experts' down projection runs beside the gated one. Both grouped GEMMs share this.

The two take the experts in the same order. The gated projection counts the outputs that it has
stored for each expert in `SortedPairs.written`, and a tile of the other waits for its own count.
"""

import triton
import triton.language as tl

from finback.kernels.device import pdl_launch_dependents, pdl_wait


@triton.jit
def expert_at(place: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Experts run from the last one down, first every second one and then the rest.

    The shared ones are last, and compute-bound. So each runs beside others' reading.
    """
    expert = EXPERTS - 1 - 2 * place
    return tl.where(expert < 0, expert + (EXPERTS - 1 | 1), expert)


@triton.jit
def pdl_begin(written: tl.tensor, GATED: tl.constexpr, HOPPER: tl.constexpr) -> None:
    """The down projection starts only once every gated program has waited.

    So it blocks none of them, and may read the routing at once.
    """
    if GATED:
        pdl_wait(HOPPER)
    pdl_launch_dependents(HOPPER)
    if not GATED and written is None:
        pdl_wait(HOPPER)


@triton.jit
def signal_written(written: tl.tensor, outputs: tl.tensor) -> None:
    tl.debug_barrier()  # one thread speaks for the stores of all
    tl.atomic_add(written, outputs, sem="release")


@triton.jit
def wait_written(written: tl.tensor, outputs: tl.tensor) -> None:
    while tl.atomic_add(written, 0, sem="acquire") < outputs:
        pass
