"""The table of rotary angles: plain, linear, Llama 3's and YaRN."""

import math

import torch
from torch import Tensor

from finback.config import PAGE, Rope


def yarn_gain(rope: Rope, mscale: float) -> float:
    if rope.rope_type != "yarn" or rope.factor <= 1:
        return 1.0
    return 1 + 0.1 * mscale * math.log(rope.factor)


def _stretched_share(rope: Rope, frequencies: Tensor) -> Tensor | float:
    """How far each frequency is slowed: 0 leaves it, 1 divides it by the whole factor."""
    trained = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((rope.high_freq_factor - turns) / band).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        low, high = (
            pairs * math.log(trained / (2 * math.pi * beta)) / math.log(rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return ((torch.arange(pairs) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return float(rope.rope_type == "linear")


def rotary_angles(rope: Rope, rotary_dim: int, context_length: int, device: torch.device) -> Tensor:
    """[positions, rotary width] in float32: cosines, then sines."""
    if device.type == "meta":  # arithmetic there would import torch's compiler, which takes seconds
        return torch.empty(context_length + PAGE, rotary_dim, device=device)
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    share = _stretched_share(rope, frequencies)
    frequencies = frequencies * (1 - share) + frequencies / rope.factor * share
    positions = torch.arange(context_length + PAGE, device=device)  # drafts run past the end
    angles = positions[:, None] * frequencies.to(device)
    gain = yarn_gain(rope, rope.mscale) / yarn_gain(rope, rope.mscale_all_dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * (rope.attention_factor or gain)
