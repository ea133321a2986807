"""How far FP8 weights and an FP8 cache each move a model's predictions, as mean KL divergence.

    python -m benchmarks.divergence CHECKPOINT [server flags]

Random tokens run as prompt chunks, and the 256 that are scored run through the decode kernel.
"""

import gc
import sys
from dataclasses import replace

import numpy as np
import torch

from finback.arrays import cdiv
from finback.config import PAGE, Options
from finback.engine.startup.start import start_rank
from finback.engine.step import ForwardStep
from finback.server.flags import parse_options

CONTEXTS = (256, 32768)
SCORED = 256
TOGETHER = 16
CHUNK = 2048
TOKENS = np.random.default_rng(0).integers(10, 32_000, CONTEXTS[-1] + SCORED)


def logprobs(options: Options) -> list[torch.Tensor]:
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
    runner = start_rank(options)
    done = 0
    found = []

    def run(count: int) -> torch.Tensor:
        nonlocal done
        pages = np.arange(cdiv(done + count, PAGE))
        runner.forward(
            ForwardStep(np.array([done]), np.array([count]), pages, TOKENS[done:][:count])
        )
        done += count
        return runner.hidden[:count].clone()

    for context in CONTEXTS:
        while done < context:
            run(min(CHUNK, context - done))
        hidden = torch.cat([run(TOGETHER) for _ in range(SCORED // TOGETHER)])
        found.append(runner.model.vocabulary.logits(hidden).log_softmax(-1))
    return found


if __name__ == "__main__":
    sizes = ["--max-total-tokens=40k", f"--chunked-prefill-size={CHUNK}", "--disable-cuda-graph"]
    options = parse_options(["--model-path", *sys.argv[1:], *sizes, "--max-running-requests=8"])
    exact = logprobs(options)
    for change in ({"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}):
        for context, p, q in zip(
            CONTEXTS, exact, logprobs(replace(options, **change)), strict=True
        ):
            print(f"{change}, after {context} tokens: {(p.exp() * (p - q)).sum(-1).mean():.5f}")
