"""Measuring a 16-bit run against transformers.

The error is the mean absolute difference from transformers in float32, over that run's top five
logprobs. The maximum would measure only routing flips.
"""

import gc
import json
import math
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import make_checkpoint
from finback.engine.messages import Sampling, Submit
from tests.checkpoints import CONFIGS, random_prompt
from tests.offline import pipeline_of, run

SMALL_V3 = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 256}
# Prompt lengths by the step they arrive at: they meet running decodes in graphs and outside
# them, and the last pair is more than one step's budget, which leaves a short chunk to be split.
ARRIVALS = {0: [1], 3: [9], 6: [64], 9: [65, 300], 12: [1100], 15: [1500, 7288]}
NEW, TOP, ALLOWED = 256, 64, 1.5


@contextmanager
def full_size(name, overrides):
    """Set FINBACK_TEST_CHECKPOINTS to a folder to keep the checkpoints between runs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        folder = Path(os.environ.get("FINBACK_TEST_CHECKPOINTS", scratch))
        folder /= "-".join([name, *map(str, overrides.values())])
        if not (folder / "model.safetensors.index.json").exists():
            make_checkpoint.main(CONFIGS / name, folder, json.dumps(overrides))
        yield folder


def generate(runner):
    """At this temperature the seed alone picks the tokens, so every run is fed the same."""

    def submit(length):
        sampling = Sampling(NEW, seed=length, temperature=1e30)
        return Submit(length, random_prompt(length, vocab=32000), sampling, TOP, score_from=1)

    arrivals = {step: list(map(submit, lengths)) for step, lengths in ARRIVALS.items()}
    return run(pipeline_of(runner, reuse=False), arrivals)


@torch.no_grad()
def transformers_logprobs(folder, dtype, sequences):
    free_gpu_memory()
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="cuda", experts_implementation="eager"
    )
    for tokens in sequences:
        ids = torch.tensor([tokens[:-1]], device="cuda")
        yield model(ids, use_cache=False).logits[0].log_softmax(-1, dtype=torch.float32)


def transformers_runs(folder, dtype, sequences):
    """For each sequence: the float32 run's top five ids, its logprobs, and the 16-bit run's."""
    best = [found.topk(5) for found in transformers_logprobs(folder, "float32", sequences)]
    for (values, ids), found in zip(
        best, transformers_logprobs(folder, dtype, sequences), strict=True
    ):
        yield ids.cpu().numpy(), values.cpu().numpy(), found.gather(1, ids).cpu().numpy()


def ours_at(result, ids, vocab):
    """A token that is not among our best is charged the logprob of a uniform guess."""
    found = result.scores + result.logprobs
    tokens = np.array([each.top_tokens for each in found])
    values = np.array([each.top_values for each in found])
    match = tokens[:, None, :] == ids[:, :, None]
    return np.where(match.any(2), (match * values[:, None, :]).sum(2), -math.log(vocab))


def mean_errors(found, exact):
    errors = [np.abs(a - b) for a, b in zip(found, exact, strict=True)]
    prefill = np.concatenate([each[: 1 - NEW] for each in errors])
    decode = np.concatenate([each[1 - NEW :] for each in errors])
    assert min(len(prefill), len(decode)) >= 2000
    return np.array([prefill.mean(), decode.mean()])


def free_gpu_memory():
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


def error_ratios(folder, dtype, runs):
    """Each run's error as a multiple of transformers', in [prefill, decode]."""
    vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
    outputs = {length: result.tokens for length, result in next(iter(runs.values())).items()}
    sequences = [random_prompt(n, vocab=32000) + tokens for n, tokens in outputs.items()]
    ids, exact, theirs = zip(*transformers_runs(folder, dtype, sequences), strict=True)
    baseline, ratios = mean_errors(theirs, exact), {}
    print(f"\n{folder.name}: transformers errs by {baseline.round(5)} in [prefill, decode]")
    for label, results in runs.items():
        assert {length: result.tokens for length, result in results.items()} == outputs
        found = [ours_at(results[n], top, vocab) for n, top in zip(outputs, ids, strict=True)]
        ratios[label] = mean_errors(found, exact) / baseline
        print(f"{folder.name}, {dtype}: {label}: {ratios[label].round(2)} times that")
    return ratios
