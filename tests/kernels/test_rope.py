"""What some families add to the rope kernel. `test_glue` has its plain form."""

import pytest
import torch

from finback.config import PAGE
from finback.kernels.attention.rope_cache import (
    QKNorm,
    rope_and_cache_reference,
    rope_and_cache_triton,
)
from tests.kernels.inputs import assert_close, exact, ints, poison, randn

POSITIONS = [0, 99, 7, 0, 64]
SLOTS = [130, 5, 64, -1, 63]
LIVE = [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rotary_dim", "has_norms"),
    [
        (32, 4, 128, 128, True),
        (24, 2, 128, 64, True),
        (24, 2, 128, 64, False),
        (9, 3, 64, 24, True),
    ],
)
def test_norms_and_rope_on_part_of_a_head(heads, kv_heads, width, rotary_dim, has_norms):
    qkv = randn(5, heads + 2 * kv_heads, width, scale=0.1)
    angles = randn(100, rotary_dim, dtype=torch.float32)
    keys, values = poison(2, 3, kv_heads, PAGE, width)
    norm = QKNorm(randn(2 * width), eps=0.01) if has_norms else None
    arguments = (qkv, angles, ints(POSITIONS), ints(SLOTS), keys, values, norm)
    wanted = exact(*arguments)
    rope_and_cache_reference(*wanted)
    rope_and_cache_triton(*arguments)
    assert_close(qkv[LIVE, :heads], wanted[0][LIVE, :heads])
    assert_close(keys, wanted[4])
    assert_close(values, wanted[5])
