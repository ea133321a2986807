"""The token counts that a GPU is given: others are padded up to the next.

A graph serves one size. Outside graphs the sizes are few too, because cuBLAS picks a kernel by
shape and stalls the GPU to load it on first use, which start-up can then do for each size.
"""

from bisect import bisect_left

from finback.arrays import cdiv
from finback.engine.limits import STEP_MULTIPLE

# Decodes alone get small graphs without the prefill kernels. Past the largest graph, most
# models' steps keep the GPU busy for longer than Python takes to launch them.
DECODE_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, *range(80, 129, 16), *range(160, 257, 32)]
MIXED_SIZES = [32, *range(64, 1025, 64), *range(1152, 2049, 128)]
MAX_GRAPH_TOKENS = MIXED_SIZES[-1]
SIZES = sorted({*DECODE_SIZES, *MIXED_SIZES, *range(MAX_GRAPH_TOKENS, 16385, STEP_MULTIPLE)})


def padded(tokens: int) -> int:
    if tokens > SIZES[-1]:
        return cdiv(tokens, STEP_MULTIPLE) * STEP_MULTIPLE
    return SIZES[bisect_left(SIZES, tokens)]


def unpadded(tokens: int) -> int:
    """For the torch references, which have neither graphs nor kernels to load."""
    return tokens


def buffer_tokens(max_tokens: int) -> int:
    """How many tokens the runner's buffers hold: the largest padded step, or the largest graph."""
    return max(padded(max_tokens), MAX_GRAPH_TOKENS)


def covering(sizes: list[int], max_tokens: int) -> list[int]:
    """The sizes that counts up to `max_tokens` are padded to."""
    return sizes[: bisect_left(sizes, max_tokens) + 1]
