"""What some families add to the rope kernel. `test_glue` has its plain form."""

import pytest
import torch

from finback.config import PAGE
from finback.kernels.attention.rope_cache import (
    KVScales,
    QKNorm,
    rope_and_cache_reference,
    rope_and_cache_triton,
)
from finback.kernels.quant.weight import FP8
from tests.kernels.inputs import DEVICE, assert_close, exact, ints, poison, randn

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


def test_scales_bring_keys_and_values_into_fp8s_range(form):
    qkv = randn(5, 6, 64, scale=1000)
    qkv[:, 5] *= 1e-6
    where = (randn(100, 64, dtype=torch.float32), ints(POSITIONS), ints(SLOTS))
    wanted = exact(qkv, *where, *poison(2, 3, 1, PAGE, 64))
    rope_and_cache_reference(*wanted)
    scales = KVScales(*torch.tensor([[30.0], [1e-5]], device=DEVICE))
    qkv[:, :4] /= 30
    keys, values = poison(2, 3, 1, PAGE, 64).to(FP8)
    rope_and_cache_triton(qkv, *where, keys, values, None, scales)
    assert_close(qkv[LIVE, :4], wanted[0][LIVE, :4])
    half_a_step = {"rtol": 2**-4, "atol": 2**-10, "equal_nan": True}
    torch.testing.assert_close(keys.float(), wanted[4] / scales.keys, **half_a_step)
    torch.testing.assert_close(values.float(), wanted[5] / scales.values, **half_a_step)
