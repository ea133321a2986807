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
