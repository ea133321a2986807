"""Quantising a weight into each published layout, apart from any of finback's code.

A packer returns the tensors to store, by suffix, and the value that they stand for. Scales are
stretched at random, so that neighbours differ and a misplaced one shows.
"""

from functools import partial

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def stretched(scale):
    return scale * (1 + torch.rand(scale.shape))


def fp8_blocks(w, suffix="weight_scale_inv"):
    grid = torch.tensor([[b.abs().max() for b in row.split(128, 1)] for row in w.split(128)])
    grid = stretched(grid / 448)
    scale = torch.kron(grid, torch.ones(128, 128))[: len(w), : w.shape[1]]
    q = (w / scale).to(FP8)
    return {"weight": q, suffix: grid}, q.float() * scale


def fp8_tensor(w):
    scale = stretched(w.abs().max() / 448)
    q = (w / scale).to(FP8)
    return {"weight": q, "weight_scale": scale, "input_scale": torch.ones(())}, q.float() * scale


def fp8_rows(w, stretch=stretched):
    scale = stretch(w.abs().amax(1, keepdim=True) / 448)
    q = (w / scale).clamp(-448, 448).to(FP8)
    return {"weight": q, "weight_scale": scale}, q.float() * scale


def modelopt_rows(w):
    stored, value = fp8_rows(w)
    return stored | {"weight_scale": stored["weight_scale"][:, 0]}, value


def awq(w, group=128):
    def pack(codes):
        words = torch.zeros(len(codes), codes.shape[1] // 8, dtype=torch.int32)
        for j, nibble in enumerate([0, 4, 1, 5, 2, 6, 3, 7]):
            words |= codes[:, j::8].int() << 4 * nibble
        return words

    groups = w.T.reshape(-1, group, len(w))
    scales = stretched(groups.abs().amax(1, keepdim=True) / 12).half()
    zeros = torch.randint(5, 11, scales.shape)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    stored = {"qweight": pack(codes.flatten(0, 1)), "qzeros": pack(zeros[:, 0])}
    return stored | {"scales": scales[:, 0]}, ((codes - zeros) * scales).flatten(0, 1).T


def int4_groups(w, group, symmetric, dtype):
    """Codes of [outputs, inputs], zero points and scales of [outputs, groups], and the value."""
    groups = w.reshape(len(w), -1, group)
    scales = stretched(groups.abs().amax(2, keepdim=True) / 12).to(dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(5, 11, scales.shape)
    if not symmetric:
        zeros[::7, 0] = 0  # which GPTQ's first version stores as -1
    codes = (groups / scales + zeros).round().clamp(0, 15)
    value = (codes - zeros) * scales
    return codes.flatten(1), zeros[..., 0], scales[..., 0], value.flatten(1)


def words_of(codes):
    """Eight neighbours in a row make an int32, the first in its lowest bits."""
    return sum(codes[:, j::8].long() * 16**j for j in range(8)).int()


def gptq(w, group=64, version=1, symmetric=False):
    codes, zeros, scales, value = int4_groups(w, group, symmetric, torch.float16)
    qzeros = words_of(zeros.T) - (0x11111111 if version == 1 else 0)
    stored = {"qweight": words_of(codes).T, "qzeros": qzeros, "scales": scales.T}
    stored["g_idx"] = torch.arange(w.shape[1] // group).repeat_interleave(group).int()
    return stored, value


def compressed_int4(w, group=32, symmetric=True):
    codes, zeros, scales, value = int4_groups(w, group, symmetric, torch.bfloat16)
    stored = {"weight_packed": words_of(codes), "weight_scale": scales}
    if not symmetric:
        stored["weight_zero_point"] = words_of(zeros.T).T
    return stored | {"weight_shape": torch.tensor(w.shape)}, value


def e2m1(groups, step):
    """Two codes to a byte, and their value."""
    level = ((groups / step).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (level + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (E2M1[level] * groups.sign() * step).flatten(1)


def mxfp4(w):
    groups = w.reshape(len(w), -1, 32)
    exponents = stretched(groups.abs().amax(2, keepdim=True) / 6).log2().round()
    codes, value = e2m1(groups, 2**exponents)
    scales = (exponents[..., 0] + 127).to(torch.uint8)
    return {"weight_packed": codes, "weight_scale": scales}, value


def v4_blocks(w):
    """DeepSeek-V4's FP8, whose scales are powers of two."""
    grid = fp8_blocks(w)[0]["weight_scale_inv"].log2().ceil().exp2()
    scale = torch.kron(grid, torch.ones(128, 128))[: len(w), : w.shape[1]]
    q = (w / scale).to(FP8)
    return {"weight": q, "scale": grid.to(E8M0)}, q.float() * scale


def small_blocks(w, rows=32):
    """DeepSeek-V4.1's FP8. In Engram's tables a block is one row high."""
    blocks = w.unflatten(1, (-1, 32)).unflatten(0, (-1, rows))
    grid = (blocks.abs().amax((1, 3), keepdim=True).double() / 448).log2().ceil().exp2().float()
    q = (blocks / grid).to(FP8)
    stored = {"weight": q.view(w.shape), "scale": grid[:, 0, :, 0].to(E8M0)}
    return stored, (q.float() * grid).view(w.shape)


def v4_mxfp4(w):
    stored, value = mxfp4(w)
    codes = stored["weight_packed"].view(torch.int8)
    return {"weight": codes, "scale": stored["weight_scale"].view(E8M0)}, value


def mxfp4_stack(name, stack):
    """gpt-oss's tensors for all experts. `stack` takes the values that transformers reads."""
    packed = [mxfp4(expert.T)[0] for expert in stack]
    blocks = torch.stack([each["weight_packed"] for each in packed]).unflatten(2, (-1, 16))
    scales = torch.stack([each["weight_scale"] for each in packed])
    stack.copy_(convert_moe_packed_tensors(blocks, scales))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def nvfp4(w):
    groups, overall = w.reshape(len(w), -1, 16), stretched(w.abs().max() / (6 * 224))
    scales = stretched(groups.abs().amax(2, keepdim=True) / (6 * overall)).to(FP8)
    codes, value = e2m1(groups, scales.float() * overall)
    stored = {"weight": codes, "weight_scale": scales[..., 0]}
    return stored | {"weight_scale_2": overall, "input_scale": torch.ones(())}, value


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
NVFP4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# The packer, its settings, and modules that stay plain: some of them beside quantised ones.
FORMATS = {
    "blocks": (fp8_blocks, BLOCKS),
    "tensor": (fp8_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "rows": (fp8_rows, compressed(strategy="channel"), ["shared_experts"]),
    "awq-64": (partial(awq, group=64), AWQ | {"group_size": 64}, ["kv_a_proj"]),
    "nvfp4": (nvfp4, NVFP4, ["q_b_proj"]),
    "int4": (compressed_int4, compressed(**INT4), ["self_attn", "shared_experts", "layers.0."]),
    "int4-zeros": (
        partial(compressed_int4, group=64, symmetric=False),
        compressed(**INT4 | {"group_size": 64, "symmetric": False}),
    ),
    "gptq": (gptq, GPTQ),
    "mxfp4": (mxfp4, compressed(num_bits=4, strategy="group", group_size=32)),
    "awq": (awq, AWQ | {"group_size": 128}),
    "modelopt-fp8": (fp8_tensor, {"quant_algo": "FP8"}),
    "compressed-blocks": (
        partial(fp8_blocks, suffix="weight_scale"),
        compressed(strategy="block", block_structure=[128, 128]),
    ),
    # Its inputs were sorted only while it was calibrated.
    "gptq-v2": (
        partial(gptq, version=2),
        GPTQ | {"checkpoint_format": "gptq_v2", "desc_act": True, "static_groups": True},
    ),
    "gptq-mislabelled": (partial(gptq, version=2, symmetric=True), GPTQ | {"sym": True}),
    "modelopt-rows": (modelopt_rows, {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
    "modelopt-w4a16": (nvfp4, NVFP4 | {"quant_algo": "W4A16_NVFP4"}),
    "fbgemm": (fp8_rows, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, ["attn"]),
}
