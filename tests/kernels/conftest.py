from dataclasses import replace
from functools import partial

import pytest
import torch

from finback.kernels import device
from tests.kernels.inputs import GPU


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fp8 cores", "widened"])
def form(request, monkeypatch):
    """Runs a test as Hopper would, and as the cards that have no FP8 instructions would."""
    if request.param == "widened" and GPU:
        monkeypatch.setattr(device, "card", partial(replace, device.card(), capability=80))
    elif request.param == "fp8 cores" and not GPU:
        monkeypatch.setattr(device.GpuInfo, "multiplies_fp8", True)
