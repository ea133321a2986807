"""Start-up's check that a token gets the same bits in a step of any size.

The kernels' rules count on a card's matrix instructions all adding in one order. NVIDIA does not
promise that, so each server tries it.
"""

import numpy as np
import torch
from torch import Tensor

from finback.config import StartupError
from finback.engine.runner.runner import Runner
from finback.engine.runner.sizes import SIZES, covering
from finback.engine.startup.warmup import only_distinct_layers
from finback.engine.step import ForwardStep


def _run_copies(runner: Runner, size: int) -> tuple[Tensor, Tensor]:
    """The hidden states and logits of sequences that all decode the same first token.

    They all go to the same experts, so the tallest tiles are tried too.
    """
    count = min(size, runner.limits.running)
    zeros = np.zeros(count, int)
    tokens = np.full(count, runner.limits.vocab // 2)  # the first ids are often untrained
    step = ForwardStep(zeros, zeros + 1, zeros, tokens, num_decoding=count)
    runner.forward(step, runner.inputs.shape(size, prefill_pages=0))
    hidden = runner.hidden[: runner.inputs.pad(count)]
    return hidden[:count].clone(), runner.model.vocabulary.local_logits(hidden)[:count]


def _all_equal_in_bits(rows: Tensor, row: Tensor) -> bool:
    return bool((rows.view(torch.int16) == row.view(torch.int16)).all())


@torch.inference_mode()
def check_invariance(runner: Runner) -> None:
    with only_distinct_layers(runner):
        alone = _run_copies(runner, 1)
        for size in covering(SIZES, runner.inputs.max_tokens):
            if not all(map(_all_equal_in_bits, _run_copies(runner, size), alone)):
                raise StartupError(
                    f"--enable-deterministic-inference fails on this {runner.device_name}: "
                    f"a token's bits in a step of {size} differ from its bits alone"
                )
