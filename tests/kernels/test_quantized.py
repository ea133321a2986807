"""Every format's kernels, in Hopper's form and in that of older cards."""

from functools import partial
from unittest import mock

import pytest
import torch

from finback.config import StartupError
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import activation, device, norm
from finback.kernels.gemm import linear
from finback.kernels.moe import experts, grouped_gemm, tiling
from finback.kernels.quant import fp8
from finback.kernels.quant.dequantize import dequantize_triton
from finback.kernels.quant.weight import FP8, RUN, Kind, Weight
from finback.weights import formats
from finback.weights.shards import Shard
from tests import packers
from tests.kernels.inputs import DEVICE, DTYPE, GPU, assert_close, exact, ints, randn, value_of

FORMATS = {
    "rows": (formats.Fp8Rows(), packers.fp8_rows),
    "blocks": (formats.Fp8Blocks(), packers.fp8_blocks),
    "awq": (formats.Awq(64), partial(packers.awq, group=64)),
    "nvfp4": (formats.Nvfp4(), packers.nvfp4),
}
# These are held as one of the formats above is, so they need only a few tests of their own.
CONVERTED = {
    "int4": (formats.CompressedInt4(32, symmetric=True), packers.compressed_int4),
    "gptq": (formats.Gptq(64, symmetric=False, version=1), packers.gptq),
    "mxfp4": (formats.Mxfp4(), packers.mxfp4),
}
TYPES = [torch.bfloat16, torch.float16] if GPU else [DTYPE]


def weight_of(name, heights, k):
    """As the loader would leave it."""
    if name == "plain":
        return Weight.plain(randn(sum(heights), k, scale=k**-0.5))
    stored, packer = (FORMATS | CONVERTED)[name]
    weight, first = stored.allocate(heights, k, partial(torch.empty, device=DEVICE)), 0
    for height in heights:
        part = Shard.whole("w.weight", height, k)
        tensors, value = packer(torch.randn(height, k) * k**-0.5)
        read = (tensors[each.name[2:]].to(DEVICE) for each in stored.stored(part))
        weight.slice(first, height).copy_from(stored.convert(part, *read))
        torch.testing.assert_close(
            weight.slice(first, height).dequantize(torch.float32).cpu(), value
        )
        first += height
    return weight


def test_a_4_bit_weight_with_an_odd_height_is_refused():
    with pytest.raises(StartupError, match="even number of rows"):
        weight_of("nvfp4", [3, 5], 128)


def as_multiplied(x, weight):
    """In float32. The rounding kernel has its own test."""
    return (
        value_of(fp8.quantize_triton(x, group))
        if (group := fp8.act_quant_group(weight))
        else x.float()
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "rows", "k"),
    [(1, 24, 1216), (2, 64, 2048), (7, 24, 1408), (20, 104, 320), (136, 128, 512)]
    + [(1, 1056, 7168), (1, 128, 18432), (1100, 1024, 512), (2300, 2048, 128)] * GPU
    + [(4, 1056, 7168), (8, 3584, 1024), (3, 768, 1536), (2100, 104, 320)] * GPU,
)
def test_linear(form, name, tokens, rows, k, dtype):
    x = randn(tokens, k + 64, dtype=dtype)[:, :k]
    weight = weight_of(name, [rows] * 2, k)
    bias, seen = randn(2 * rows, dtype=dtype), as_multiplied(x, weight) if tokens > 1 else x.float()
    wanted = linear.linear_reference(seen, weight, bias.float())
    assert_close(linear.linear_triton(x, weight, bias), wanted)
    assert_close(linear.gated_linear_triton(x, weight), linear.gated_linear_reference(seen, weight))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "inner", "count"),
    [(1, 64, 3), (2, 128, 3), (3, 192, 3), (8, 128, 3), (9, 192, 3), (40, 128, 3), (150, 128, 3)]
    + [(60, 256, 16), (100, 384, 16), (130, 384, 16), (400, 256, 16), (1100, 384, 16)] * GPU,
)
def test_experts(form, name, tokens, inner, count):
    check_experts(name, tokens, inner, count)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("tokens", "inner"), [(1, 2048), (2, 2176), (3, 1024), (12, 1024)])
def test_a_few_tokens_in_deep_experts(form, name, tokens, inner):
    check_experts(name, tokens, inner, 3, width=1024)


@pytest.mark.parametrize("tokens", [4] + [10] * GPU)
def test_fewer_pairs_than_experts_take_two_blocks_an_iteration(form, tokens):
    assert tiling.choose_expert_tile(2 * tokens, 20, weight_of("blocks", [128], 512), 1).unroll == 2
    check_experts("blocks", tokens, 128, 2 * tokens, width=512)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "inner", "width"), [(700, 192, 5120), (2001, 384, 336)])
def test_a_short_fp8_down_projection_on_the_persistent_kernel(tokens, inner, width):
    choice = tiling.choose_experts(tokens, 2 * tokens, 5, banks_of("rows", 5, width, inner))
    assert (choice.down == "grouped_hopper") == device.card().hopper
    check_experts("rows", tokens, inner, 5, width)


@pytest.mark.parametrize("name", ["rows", "blocks"])
def test_experts_that_hold_their_rows_for_several_tiles(form, name, monkeypatch):
    def tile(*arguments):
        return tiling.choose_expert_tile(*arguments)._replace(n=64, repeat=2, stages=2)

    monkeypatch.setattr(grouped_gemm, "choose_expert_tile", tile)
    check_experts(name, 20, 192, 3, width=256)


def check_experts(name, tokens, inner, count, width=None):
    width = width or (7168 if GPU else 512 if tokens <= 3 else 256)
    gate_up, down = banks_of(name, count, width, inner)
    x, (weights, ids) = randn(tokens, width), torch.rand(tokens, count, device=DEVICE).topk(2)
    with (
        mock.patch.object(experts, "grouped_gemm", wraps=experts.grouped_gemm) as tiled,
        mock.patch.object(experts, "pair_gemv", wraps=experts.pair_gemv) as untiled,
    ):
        found = experts.experts_triton(x, (gate_up, down), ids.int(), weights).flatten(0, 1)
    # Each GEMM is checked alone, as the first one's last bit decides how its result is rounded.
    hidden, ids = (tiled.call_args_list or untiled.call_args_list)[0].args[2], ids.flatten()
    seen = as_multiplied if tiled.called else lambda x, _: x.float()
    turns = (count - 1 - ids) % 2 * count - ids  # the order of `expert_at`
    pairs = (turns * (tokens > tiling.MAX_UNSORTED_TOKENS)).argsort(stable=True)
    for expert in ids.unique().tolist():
        own, last = gate_up.slice(2 * inner * expert, 2 * inner), down.slice(width * expert, width)
        middle, pair = hidden[ids[pairs] == expert], pairs[ids[pairs] == expert]
        assert_close(middle, linear.gated_linear_reference(seen(x, own)[pair // 2], own))
        wanted = linear.linear_reference(seen(middle, last), last)
        assert_close(found[pair], wanted * weights.flatten()[pair, None])


@pytest.mark.parametrize("name", [*FORMATS, "plain"])
@pytest.mark.parametrize(("held", "ep_size"), [([], 8), ([4], 8), ([0, 3, 7], 8), ([1, 2, 6], 4)])
def test_one_token_with_its_shared_expert(form, name, held, ep_size):
    width, inner, shared_inner = (3584, 1152, 256) if GPU else (128, 128, 64)
    routed, shared = banks_of(name, 3, width, inner), banks_of(name, 1, width, shared_inner)
    ids = torch.full((1, 8), -1, dtype=torch.int32, device=DEVICE)
    ids[0, held] = ints([2, 0, 1][: len(held)])
    x, rest = randn(1, width), (routed, shared, ids, torch.rand(1, 8, device=DEVICE), ep_size)
    found = experts.token_experts_triton(x, *rest)
    assert_close(found, experts.token_experts_reference(x.float(), *rest))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", CONVERTED)
@pytest.mark.parametrize("tokens", [1, 20] + [1100] * GPU)
def test_converted_formats(name, tokens, dtype):
    x, weight = randn(tokens, 320, dtype=dtype), weight_of(name, [32, 16], 320)
    assert_close(linear.linear_triton(x, weight), linear.linear_reference(x.float(), weight))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["awq", "nvfp4", *CONVERTED])
def test_a_4_bit_weight_unpacked_for_cublas(name, dtype):
    weight = weight_of(name, [64, 8], 320)
    assert_close(dequantize_triton(weight, dtype), weight.dequantize(torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 12, 60, 400])
def test_experts_in_groups_of_32_as_kimis_are(tokens):
    check_experts("int4", tokens, 256, 3)


@pytest.mark.parametrize("dtype", TYPES)
def test_mxfp4_scales_far_below_a_rows_largest_stay_exact(dtype):
    exponents = torch.tensor([[130, 129, 118, 106], [100, 124, 101, 113]], dtype=torch.uint8)
    half_and_six = torch.full((2, 64), 0x71, dtype=torch.uint8)
    shard = Shard.whole("w.weight", 2, 128)
    weight = formats.Mxfp4().allocate([2], 128, partial(torch.empty, device=DEVICE))
    weight.copy_from(formats.Mxfp4().convert(shard, half_and_six, exponents))
    wanted = torch.tensor([0.5, 6]).repeat(64) * 2 ** (exponents - 127.0).repeat_interleave(32, 1)
    assert torch.equal(weight.dequantize(torch.float32).cpu(), wanted)
    every_input = torch.eye(128, dtype=dtype, device=DEVICE)
    assert torch.equal(
        linear.linear_triton(every_input, weight, dtype=torch.float32).cpu().T, wanted
    )


def banks_of(name, count, width, inner):
    return weight_of(name, [inner] * 2 * count, width), weight_of(name, [width] * count, inner)


def check_clamped_experts(banks, tokens, ep_size):
    """Returns the kernel that ran. The limit is low, so that many values meet it."""
    width = banks[0].k
    count = banks[1].rows // width
    biases = tuple(randn(bank.rows) for bank in banks)
    weights, ids = torch.rand(tokens, count * ep_size, device=DEVICE).topk(2)
    ids = ids.where(ids < count, -1).int()
    x, clamped = randn(tokens, width), ClampedSwiGLU(limit=1.5, alpha=1.702)
    rest = (banks, ids, weights, ep_size)
    found = experts.experts_triton(x, *rest, biases, clamped)
    wanted = experts.experts_reference(x.float(), *rest, exact(*biases), clamped)
    assert_close(found[ids >= 0], wanted[ids >= 0])
    return tiling.choose_experts(tokens, ids.numel() // ep_size, count, banks, ep_size).gated


@pytest.mark.parametrize("name", ["plain", "mxfp4"])
@pytest.mark.parametrize(
    ("tokens", "ep_size", "kernel"), [(1, 1, "gemv"), (5, 2, "grouped"), (40, 1, "grouped")]
)
def test_experts_with_biases_and_a_clamp(name, tokens, ep_size, kernel):
    assert check_clamped_experts(banks_of(name, 3, 160, 96), tokens, ep_size) == kernel


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "mxfp4"])
@pytest.mark.parametrize(("inner", "ep_size"), [(2880, 1), (1440, 2)])
def test_experts_of_gpt_oss_in_every_kernel_and_tile(name, inner, ep_size):
    banks = banks_of(name, 4, 2880, inner)
    loads = (1, 2, 4, 12, 30, 100, 300, 1000)
    kernels = {check_clamped_experts(banks, tokens * ep_size, ep_size) for tokens in loads}
    assert kernels >= {"gemv", "grouped"}
    assert ("grouped_hopper" in kernels) == (name == "plain" and device.card().hopper)


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
@pytest.mark.parametrize(("k", "width"), [(256, 320), (512, 576)])
def test_a_packed_block_that_overhangs_the_row_counts_each_input_once(name, k, width, monkeypatch):
    def tile(pairs, count, bank, ep_size):
        chosen = tiling.choose_expert_tile(pairs, count, bank, ep_size)
        return chosen._replace(k=k) if bank.k == width else chosen

    monkeypatch.setattr(grouped_gemm, "choose_expert_tile", tile)
    check_experts(name, 3, 64, 2, width)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("tokens", [1, 3])
def test_other_awq_groups(group, tokens, monkeypatch):
    monkeypatch.setitem(FORMATS, "awq", (formats.Awq(group), partial(packers.awq, group=group)))
    x, weight = randn(tokens, 512), weight_of("awq", [32], 512)
    assert_close(linear.linear_triton(x, weight), linear.linear_reference(x.float(), weight))


def assert_rounded(found, x):
    """A value may go either way only if it lies halfway between two, to float32's precision."""
    wanted = fp8.quantize_reference(x, found.group)
    torch.testing.assert_close(found.scales, wanted.scales)
    torch.testing.assert_close((value_of(found) - x).abs(), (value_of(wanted) - x).abs())


@pytest.mark.parametrize("group", [RUN, fp8.WHOLE_ROW])
@pytest.mark.parametrize("width", [192, 2368])
def test_rounding_alone_and_in_the_kernels_that_make_activations(group, width):
    x, gain = randn(3, 2 * width), randn(width)
    x[2] = 0
    half = x[:, :width]
    assert_rounded(fp8.quantize_triton(half, group), half.float())
    assert_rounded(activation.swiglu_triton(x, group), activation.swiglu_reference(x.float()))
    normed = norm.rms_norm_reference(half.float(), gain.float(), 1e-6)
    assert_rounded(norm.rms_norm_triton(half, gain, 1e-6, None, group), normed)


def test_every_fp8_value_survives_widening_and_rounding(form):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(FP8)
    values = codes.float().nan_to_num()
    weight = weight_of("rows", [256], 128)
    weight.data.copy_(values[:, None].expand(-1, 128))
    weight.channel_scales.fill_(1)
    assert weight.kind == Kind.FP8_ROWS
    found = linear.linear_triton(torch.eye(1, 128, dtype=DTYPE, device=DEVICE), weight)
    assert torch.equal(found[0].float(), values)
    halfway = (values[:126] + values[1:127]) / 2
    x = torch.cat([values, halfway, -halfway])[None].to(DTYPE)
    assert torch.equal(fp8.quantize_triton(x, fp8.WHOLE_ROW).data.float(), x.to(FP8).float())
