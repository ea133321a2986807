"""Inputs for the kernel tests: bfloat16 on a GPU, else float16 under Triton's interpreter."""

import numpy as np
import torch

from finback.config import PAGE
from finback.kernels.attention.batch import BatchShape, Sequences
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
        Weight.plain(v.value(torch.float32))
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
    sizes = -(-(starts + counts) // PAGE)
    free = np.random.default_rng(0).permutation(sizes.sum() + 3)
    tables = np.split(free, sizes.cumsum())[:-1]
    for table, start in zip(tables, starts, strict=True):
        common = min(shared, start // PAGE, starts[0] // PAGE)
        table[:common] = tables[0][:common]
    return Sequences(starts, counts, np.concatenate(tables))


def filled_cache(sequences, heads, width, dtype=DTYPE):
    """Random values in the slots that the sequences use, and NaN in every other."""
    cache = poison(int(sequences.page_counts.sum()) + 3, heads, PAGE, width)
    tables = np.split(sequences.pages, sequences.page_counts.cumsum())[:-1]
    for table, length in zip(tables, sequences.starts + sequences.counts, strict=True):
        tokens = np.arange(length)
        cache[table[tokens // PAGE], :, tokens % PAGE] = randn(length, heads, width)
    return cache.to(dtype)


def batch_of(sequences, tiling, padding=3):
    tokens = int(sequences.counts.sum())
    layout = BatchShape(tokens + padding, sequences.prefill_pages(tiling) + padding, tiling)
    buffer = np.full(layout.size(len(sequences.pages)), 2**30, np.int32)
    layout.write(buffer, np.zeros(tokens, int), sequences)
    return layout.view(torch.from_numpy(buffer).to(DEVICE))


def value_of(rounded):
    scales = rounded.scales.T.repeat_interleave(min(rounded.group, rounded.data.shape[1]), 1)
    return rounded.data.float() * scales[:, : rounded.data.shape[1]]
