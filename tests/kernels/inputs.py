"""Inputs for the kernel tests: bfloat16 on a GPU, else float16 under Triton's interpreter."""

import numpy as np
import torch

from finback.arrays import cdiv
from finback.config import PAGE
from finback.engine.step import ForwardStep
from finback.kernels.attention.batch import BatchShape
from finback.kernels.attention.plan import page_counts, prefill_pages
from finback.kernels.quant.weight import Weight

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPE = torch.bfloat16 if GPU else torch.float16  # the interpreter multiplies bfloat16 wrongly


def randn(*shape, scale=1.0, dtype=DTYPE):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype)


def poison(*shape):
    return torch.full(shape, torch.nan, dtype=DTYPE, device=DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def exact(*values):
    """Float32 copies for a reference, so that only the kernel's rounding is measured."""
    return [
        Weight.plain(v.dequantize(torch.float32))
        if isinstance(v, Weight)
        else v.float().clone()
        if torch.is_tensor(v) and v.is_floating_point()
        else v
        for v in values
    ]


def assert_close(found, wanted):
    """Each row is within two roundings to the kernel's type, or unwritten as it should be."""
    found, wanted = found.float(), wanted.float()
    assert torch.equal(found.isnan(), wanted.isnan())
    error = (found - wanted).nan_to_num().norm(dim=-1)
    assert (error <= 2 * torch.finfo(DTYPE).eps * wanted.nan_to_num().norm(dim=-1)).all()


def paged(chunks, shared=0):
    """Shuffled pages for (cached, new) tokens. All begin with up to `shared` common pages."""
    starts, counts = np.array(chunks).T
    sizes = cdiv(starts + counts, PAGE)
    free = np.random.default_rng(0).permutation(sizes.sum() + 3)
    tables = np.split(free, sizes.cumsum())[:-1]
    for table, start in zip(tables, starts, strict=True):
        common = min(shared, start // PAGE, starts[0] // PAGE)
        table[:common] = tables[0][:common]
    return ForwardStep(starts, counts, np.concatenate(tables), np.zeros(counts.sum(), int))


def filled_cache(step, heads, width, dtype=DTYPE):
    """Random values in the slots that the sequences use, and NaN in every other."""
    cache = poison(int(page_counts(step).sum()) + 3, heads, PAGE, width)
    tables = np.split(step.pages, page_counts(step).cumsum())[:-1]
    for table, length in zip(tables, step.starts + step.counts, strict=True):
        tokens = np.arange(length)
        cache[table[tokens // PAGE], :, tokens % PAGE] = randn(length, heads, width)
    return cache.to(dtype)


def batch_of(step, *tilings, padding=3):
    pages = max(prefill_pages(step, tiling) for tiling in tilings)
    shape = BatchShape(len(step.tokens) + padding, pages + padding, tilings)
    buffer = np.full(shape.pages_start + len(step.pages), 2**30, np.int32)
    shape.write(buffer, step)
    return shape.view(torch.from_numpy(buffer).to(DEVICE))


def plan_of(step, tiling, padding=3):
    return batch_of(step, tiling, padding=padding).plans[tiling.heads]


def value_of(quantized):
    scales = quantized.scales.T.repeat_interleave(min(quantized.group, quantized.data.shape[1]), 1)
    return quantized.data.float() * scales[:, : quantized.data.shape[1]]
