"""The table of rotary angles (RoPE): plain, linear, Llama 3's and YaRN."""

import math

import torch
from torch import Tensor

from finback.config import PAGE, Rope


def yarn_mscale(rope: Rope, mscale: float) -> float:
    """The factor by which YaRN sharpens attention in a stretched context."""
    if rope.rope_type != "yarn" or rope.factor <= 1:
        return 1.0
    return 1 + 0.1 * mscale * math.log(rope.factor)


def _yarn_ramp(rope: Rope, pairs: int) -> Tensor:
    def pair_that_turns(turns: float) -> float:
        """In the context that the model was trained on."""
        wavelengths = rope.original_max_position_embeddings / (2 * math.pi * turns)
        return pairs * math.log(wavelengths) / math.log(rope.rope_theta)

    low = pair_that_turns(rope.beta_fast)
    high = pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    return ((torch.arange(pairs) - low) / max(high - low, 1e-3)).clamp(0, 1)


def _interpolated_share(rope: Rope, frequencies: Tensor) -> Tensor | float:
    """How far each frequency is slowed: 0 leaves it, 1 divides it by the whole factor."""
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((rope.high_freq_factor - turns) / band).clamp(0, 1)
    if rope.rope_type == "yarn":
        return _yarn_ramp(rope, len(frequencies))
    return 1.0 if rope.rope_type == "linear" else 0.0


def rotary_angles(rope: Rope, rotary_dim: int, context_length: int, device: torch.device) -> Tensor:
    """[positions, rotary_dim] in float32: cosines, then sines."""
    if device.type == "meta":  # arithmetic there would import torch's compiler, which takes seconds
        return torch.empty(context_length + PAGE, rotary_dim, device=device)
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    share = _interpolated_share(rope, frequencies)
    frequencies = frequencies * (1 - share) + frequencies / rope.factor * share
    positions = torch.arange(context_length + PAGE, device=device)  # drafts run past the end
    angles = positions[:, None] * frequencies.to(device)
    mscale = yarn_mscale(rope, rope.mscale) / yarn_mscale(rope, rope.mscale_all_dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * (rope.attention_factor or mscale)
