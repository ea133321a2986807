import pytest
import torch

from finback.config import PAGE
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import activation, norm
from finback.kernels.attention import mla_inputs
from finback.kernels.attention import rope_cache as rope
from finback.kernels.gemm import linear
from finback.kernels.gemm import per_head as head_linear
from finback.kernels.moe import combine
from finback.kernels.quant.weight import FP8, Weight
from tests.kernels.inputs import assert_close, exact, ints, poison, randn

POSITIONS, SLOTS = [0, 99, 7, 0, 63], [130, 5, 64, -1, 191]

CLAMPED = ClampedSwiGLU(limit=0.5, alpha=1.0, up_offset=0)


@pytest.mark.parametrize("shape", [(3, 576), (5, 8, 2048), (2, 7168), (2, 48)])
def test_norm_with_residual(shape):
    arguments = (randn(*shape), randn(shape[-1]), 1e-5, randn(shape[0], shape[-1]))
    wanted = exact(*arguments)
    assert_close(norm.rms_norm_triton(*arguments), norm.rms_norm_reference(*wanted))
    assert_close(arguments[3], wanted[3])


def test_norm_of_a_slice():
    arguments = (randn(4, 2112, scale=1e-3)[:, :1536], randn(1536), 1e-6)
    assert_close(norm.rms_norm_triton(*arguments), norm.rms_norm_reference(*exact(*arguments)))


def test_activation():
    x = randn(3, 2 * 2736)
    assert_close(activation.swiglu_triton(x), activation.swiglu_reference(x.float()))
    wanted = activation.swiglu_reference(x.float(), CLAMPED)
    assert_close(activation.swiglu_triton(x, clamped=CLAMPED), wanted)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(32, 8, 128), (9, 3, 64)])
def test_rope_and_cache(heads, kv_heads, width):
    qkv, angles = randn(5, heads + 2 * kv_heads, width), randn(100, width, dtype=torch.float32)
    keys, values = poison(2, 3, kv_heads, PAGE, width)
    arguments = (qkv, angles, ints(POSITIONS), ints(SLOTS), keys, values)
    wanted = exact(*arguments)
    rope.rope_and_cache_reference(*wanted)
    rope.rope_and_cache_triton(*arguments)
    assert_close(qkv[[0, 1, 2, 4], :heads], wanted[0][[0, 1, 2, 4], :heads])
    assert_close(keys, wanted[4])
    assert_close(values, wanted[5])
    assert (~keys.isnan()).sum() == 4 * kv_heads * width


@pytest.mark.parametrize("padding", [0, 15], ids=["one launch", "two"])
@pytest.mark.parametrize(("heads", "width"), [(16, 128), (3, 128), (3, 192)])
def test_mla_inputs(heads, width, padding):
    """Three of the tokens are decodes, and only theirs are absorbed."""
    tokens = len(SLOTS) + padding
    q, kv = randn(tokens, heads, width + 64), randn(tokens, 1536 + 576)[:, 1536:]
    angles, cache = randn(100, 64, dtype=torch.float32), poison(3, 1, PAGE, 576)
    where = (angles, ints(POSITIONS + [0] * padding), ints(SLOTS + [-1] * padding))
    w_uk = randn(heads, width + 128, 512, scale=0.05)[:, :width]
    arguments = (q, kv, randn(512), 1e-6, *where, cache, w_uk, ints([3]))
    wanted = exact(*arguments)
    absorbed = mla_inputs.mla_inputs_reference(*wanted)
    assert_close(mla_inputs.mla_inputs_triton(*arguments)[:3], absorbed[:3])
    assert torch.equal(q[..., :width].float(), wanted[0][..., :width])
    assert_close(q[..., width:], wanted[0][..., width:])
    assert_close(cache, wanted[7])
    assert (~cache.isnan()).sum() == 4 * 576


def test_rope_rounds_what_it_writes_to_an_fp8_cache(form):
    where = (randn(100, 64, dtype=torch.float32), ints(POSITIONS), ints(SLOTS))
    qkv, q, kv, gain = randn(5, 4, 64, scale=300), randn(5, 3, 192), randn(5, 576), randn(512)
    absorbing = (randn(3, 128, 512), ints([0]))

    def caches(dtype):
        keys, values, latent = (poison(3, 1, PAGE, width).to(dtype) for width in (64, 64, 576))
        rope.rope_and_cache_triton(qkv.clone(), *where, keys, values)
        mla_inputs.mla_inputs_triton(q.clone(), kv, gain, 1e-6, *where, latent, *absorbing)
        return torch.cat([keys.float(), values.float(), latent.float()], -1)

    half_a_step = {"rtol": 2**-4 + torch.finfo(qkv.dtype).eps, "atol": 2**-10, "equal_nan": True}
    torch.testing.assert_close(caches(FP8), caches(qkv.dtype).clamp(-448, 448), **half_a_step)


@pytest.mark.parametrize("shared", [True, False])
def test_combine_skips_the_pairs_of_other_ranks(shared):
    pairs, ids = randn(3, 2, 1100), ints([[0, -1], [4, 2], [-1, -1]])
    pairs[ids < 0] = torch.nan
    arguments = (pairs, ids, randn(3, 1100) if shared else None)
    assert_close(combine.combine_triton(*arguments), combine.combine_reference(*exact(*arguments)))


@pytest.mark.parametrize("tokens", [1, 2, 8, 13, 30, 70])
@pytest.mark.parametrize(("rows", "depth"), [(200, 576), (1056, 512), (40, 2048)])
def test_linear(tokens, rows, depth):
    x, weight = randn(tokens, depth + 64)[:, :depth], randn(rows, depth, scale=depth**-0.5)
    bias, weight = randn(rows), Weight.plain(weight)
    wanted = linear.linear_reference(*exact(x, weight, bias))
    assert_close(linear.linear_triton(x, weight, bias), wanted)
    wanted = linear.gated_linear_reference(*exact(x, weight))
    assert_close(linear.gated_linear_triton(x, weight), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [48, 64, 80, 128])
def test_a_gated_linear_of_one_wave(tokens):
    x, weight = randn(tokens, 4096), Weight.plain(randn(28672, 4096, scale=4096**-0.5))
    wanted = linear.gated_linear_reference(*exact(x, weight))
    assert_close(linear.gated_linear_triton(x, weight), wanted)


@pytest.mark.parametrize("tokens", [1, 5, 13])
def test_a_clamped_gated_linear(tokens):
    x = randn(tokens, 512)
    weight = Weight.plain(randn(200, 512, scale=512**-0.5))
    wanted = linear.gated_linear_reference(*exact(x, weight), clamped=CLAMPED)
    assert_close(linear.gated_linear_triton(x, weight, clamped=CLAMPED), wanted)


def test_linear_into_float32_is_not_rounded():
    x, weight = randn(3, 512), randn(64, 512)
    found = linear.linear_triton(x, Weight.plain(weight), dtype=torch.float32)
    torch.testing.assert_close(found, x.float() @ weight.float().T, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (24, 19), (200, 130), (200, 0)])
def test_head_linear(tokens, count):
    up = randn(3, 256, 512, scale=0.05)
    for x, weight in [
        (randn(tokens, 3, 192)[..., :128], up[:, :128].mT),
        (randn(tokens, 3, 512), up[:, 128:]),
    ]:
        arguments = (x, weight, poison(tokens, 3, weight.shape[1]), ints([count]))
        wanted = exact(*arguments)
        head_linear.head_linear_reference(*wanted)
        head_linear.head_linear_triton(*arguments)
        assert_close(arguments[2], wanted[2])
