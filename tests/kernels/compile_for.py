"""Compile what a server would, for a card that need not be present, and print a line a kernel.

python -m tests.kernels.compile_for CARD MODEL...
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.config import read_shape
from finback.engine import runner, sampler, warmup
from finback.engine.scheduler import Limits
from finback.kernels import device, routing, sampling
from finback.models import build_model, deepseek
from finback.models.weights import Weights

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"
CARDS = {
    "A100": device.Card(80, 108, 166_912),
    "A40": device.Card(86, 84, 101_376),
    "H100": device.Card(90, 132, 232_448),
}


def pretend(card):
    """Send tensors without storage down the Triton path, and compile for `card`."""
    target = GPUTarget("cuda", card.capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    device.card = lambda: card
    device.runs_triton = runner.runs_triton = lambda *_: True
    deepseek.route, sampler.sample = routing.route_triton, sampling.sample_triton
    sampler.Sampler.__call__ = sampler.Sampler._sample  # there is nothing to copy back


def kernels_of(model):
    few_layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "quantization_config": None}
    shape = read_shape(CONFIGS / model, few_layers)
    decoder = build_model(shape, Weights(torch.device("meta"), torch.bfloat16))
    started = runner.Runner(decoder, Limits(shape.vocab, shape.context, 2048, 8192))
    kernels = warmup.compile_kernels(started)
    with device.compile_only() as later:
        for tokens in (1, 3, 17, 33, 67, 255, 530, 2049, 5001):
            step = warmup.demanding_step(started, tokens)
            step.logprob_samples = step.logprob_samples[:0]
            started.launch(step)
        started.launch(step, warmup.largest_layout(started))
    assert set(later) <= set(kernels), "a step would compile after start-up"
    return kernels


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        words = subprocess.check_output(command, text=True).split()
    usage = dict(word.split(":") for word in words if word.startswith(("REG:", "STACK:")))
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "wgmma": "wgmma.mma_async" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    pretend(CARDS[sys.argv[1]])
    for model in sys.argv[2:]:
        for kernel in sorted(kernels_of(model), key=lambda kernel: kernel.name):
            print(json.dumps({"model": model} | describe(kernel)))
