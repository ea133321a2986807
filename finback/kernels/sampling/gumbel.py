"""Gumbel noise as a hash of a token's id and a sample's key, which is two int32 words.

There is no generator with a state, so a seeded request gets the same noise in any batch, and a
kernel can work a token's noise out again in place of storing it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

KEY_WORDS = tl.constexpr(2)
LOW_32 = 0xFFFFFFFF


def _hash_reference(h: Tensor) -> Tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D & LOW_32
    h = (h ^ (h >> 15)) * 0x2C1B3C6D & LOW_32
    return h ^ (h >> 16)


def gumbel_noise_reference(keys: Tensor, vocab: int) -> Tensor:
    """Float32 [samples, vocab], from keys of [samples, 2]."""
    first, second = (keys.long() & LOW_32).split(1, dim=1)
    tokens = torch.arange(vocab, device=keys.device)
    bits = _hash_reference(_hash_reference(tokens ^ first) ^ second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    exponential = -(-uniform).log1p()
    return -exponential.log()


@triton.jit
def _hash(h: tl.tensor) -> tl.tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x2C1B3C6D
    return h ^ (h >> 16)


@triton.jit
def gumbel_noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The noise of a block of tokens. `key` points to one sample's."""
    first = tl.load(key).to(tl.uint32)
    second = tl.load(key + 1).to(tl.uint32)
    bits = _hash(_hash(token.to(tl.uint32) ^ first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from the smallest u, where 1 - u has lost its digits, so -log(1 - u) is taken
    # from its series there.
    exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
    return -tl.log(exponential)
