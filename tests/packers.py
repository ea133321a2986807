"""Quantising a weight into each published layout, apart from any of finback's code.

A packer returns the tensors to store, by suffix, and the value that they stand for. Scales are
stretched at random, so that neighbours differ and a misplaced one shows.
"""

from functools import partial

import torch

FP8 = torch.float8_e4m3fn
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


def nvfp4(w):
    groups, overall = w.reshape(len(w), -1, 16), stretched(w.abs().max() / (6 * 224))
    scales = stretched(groups.abs().amax(2, keepdim=True) / (6 * overall)).to(FP8)
    step = scales.float() * overall
    level = ((groups / step).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (level + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    stored = {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales[..., 0]}
    stored |= {"weight_scale_2": overall, "input_scale": torch.ones(())}
    return stored, (E2M1[level] * groups.sign() * step).flatten(1)


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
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
    "awq": (awq, AWQ | {"group_size": 128}),
    "modelopt-fp8": (fp8_tensor, {"quant_algo": "FP8"}),
    "compressed-blocks": (
        partial(fp8_blocks, suffix="weight_scale"),
        compressed(strategy="block", block_structure=[128, 128]),
    ),
}
