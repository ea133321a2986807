"""A model of a tensor core, for the interpreter. NumPy's product has no fixed order of sums."""

import numpy as np
import torch
from triton.runtime import interpreter

from finback.kernels.quant.weight import FP8


def exact_values(operand):
    if operand.data.itemsize == 1:
        return torch.from_numpy(operand.data.copy()).view(FP8).double().numpy()
    return operand.data.astype(float)


def product(builder, a, b, acc, *_):
    """Adds 16 products exactly, and rounds to float32 before the next 16."""
    a, b, total = exact_values(a), exact_values(b), acc.data
    with np.errstate(invalid="ignore"):  # padding's rows hold anything
        for k in range(0, a.shape[-1], 16):
            total = (total + a[..., k : k + 16] @ b[..., k : k + 16, :]).astype(np.float32)
    return interpreter.TensorHandle(total, acc.dtype.scalar)


def model_tensor_cores(monkeypatch):
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", product)
