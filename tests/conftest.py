import os
from functools import cache

import pytest

# Tests and their servers run side by side, where spinning thread pools slow all of them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small checkpoint, by its name in `checkpoints.ARCHITECTURES`."""
    from tests.checkpoints import write_checkpoint  # transformers imports Triton

    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(autouse=True)
def boolean_masks(monkeypatch):
    """The interpreter turns a scalar comparison into integers, which 3.9 refuses as a mask."""
    from triton.runtime import interpreter  # only now that TRITON_INTERPRET is set

    builder = interpreter.InterpreterBuilder
    splat = builder.create_splat

    def keeping_booleans(self, kind, value):
        result = splat(self, kind, value)
        if value.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    monkeypatch.setattr(builder, "create_splat", keeping_booleans)
