"""Measuring a 16-bit run against transformers.

The error is the mean absolute difference from transformers in float32, over that run's top five
logprobs. The maximum would measure only routing flips.

transformers lacks DeepSeek-V4.1, so there finback's own torch references take its place.
"""

import gc
import json
import math
import os
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import make_checkpoint
from finback.arrays import cdiv
from finback.config import PAGE, read_config
from finback.engine.messages import Sampling, Submit
from finback.engine.step import ForwardStep
from finback.kernels import device
from tests.checkpoints import CONFIGS, from_pretrained
from tests.offline import pipeline_of, run, start_runner

SMALL_V3 = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 256}
# Prompt lengths by the step they arrive at: they meet running decodes in graphs and outside
# them, and the last pair is more than one step's budget, which leaves a short chunk to be split.
ARRIVALS = {0: [1], 3: [9], 6: [64], 9: [65, 300], 12: [1100], 15: [1500, 7288]}
LENGTHS = [length for together in ARRIVALS.values() for length in together]
NEW, TOP, ALLOWED = 256, 64, 1.5
# At this temperature the seed alone picks the tokens, so every run is fed the same.
SEED_ALONE = 1e30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Oracle(NamedTuple):
    ids: list
    exact: list
    theirs: list


@contextmanager
def full_size(name, overrides):
    """Set FINBACK_TEST_CHECKPOINTS to a folder to keep the checkpoints between runs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        folder = Path(os.environ.get("FINBACK_TEST_CHECKPOINTS", scratch))
        folder /= "-".join([name, *map(str, overrides.values())])
        if not (folder / "model.safetensors.index.json").exists():
            make_checkpoint.main(CONFIGS / name, folder, json.dumps(overrides))
        yield folder


def generate(runner, prompts, temperature):
    """`prompts` has one for each of `LENGTHS`, and so has the list of results."""
    by_length = {len(prompt): prompt for prompt in prompts}

    def submit(length):
        sampling = Sampling(NEW, seed=length, temperature=temperature)
        return Submit(length, by_length[length], sampling, TOP, prompt_logprobs_from=1)

    arrivals = {step: list(map(submit, lengths)) for step, lengths in ARRIVALS.items()}
    results = run(pipeline_of(runner, reuse=False), arrivals)
    return [results[len(prompt)] for prompt in prompts]


@torch.no_grad()
def transformers_logprobs(folder, dtype, sequences):
    free_gpu_memory()
    model = from_pretrained(folder, dtype=dtype, device_map=DEVICE, experts_implementation="eager")
    for module in model.modules():
        # transformers 5.17 keeps V4's in float32, and then gives their output to 16-bit weights.
        if type(module).__name__.endswith("RMSNorm"):
            module.to(getattr(torch, dtype))
    for tokens in sequences:
        ids = torch.tensor([tokens[:-1]], device=DEVICE)
        yield model(ids, use_cache=False).logits[0].log_softmax(-1, dtype=torch.float32)


def reference_logprobs(folder, dtype, sequences):
    """Each sequence is one step, with no Triton kernel and a cache that is not rounded."""
    free_gpu_memory()
    longest = max(map(len, sequences))
    table_size = cdiv(longest, PAGE)
    with mock.patch.object(device, "is_gpu", lambda _: False):
        runner = start_runner(
            folder,
            dtype=dtype,
            kv_cache_dtype="bfloat16",
            chunked_prefill_size=longest,
            max_total_tokens=2 * table_size * read_config(folder).page_tokens,
        )
        for tokens in sequences:
            count = len(tokens) - 1
            full_table = np.arange(cdiv(count, PAGE))
            pages = np.concatenate([full_table, table_size + full_table])
            runner.forward(
                ForwardStep(np.array([0]), np.array([count]), pages, np.array(tokens[:-1]))
            )
            yield runner.model.vocabulary.logits(runner.hidden[:count]).log_softmax(-1)


@cache
def transformers_runs(folder, dtype, sequences):
    """The float32 run's top five ids, its logprobs, and the 16-bit run's: each by sequence."""
    is_v41 = read_config(folder).model_type == "deepseek_v41"
    logprobs = reference_logprobs if is_v41 else transformers_logprobs
    best = [found.topk(5) for found in logprobs(folder, "float32", sequences)]
    rounded = logprobs(folder, dtype, sequences)
    theirs = [found.gather(1, top.indices) for top, found in zip(best, rounded, strict=True)]
    return Oracle(
        ids=[top.indices.cpu().numpy() for top in best],
        exact=[top.values.cpu().numpy() for top in best],
        theirs=[each.cpu().numpy() for each in theirs],
    )


def oracle_for(folder, dtype, prompts, results):
    """Runs that made the same tokens share one run of transformers."""
    pairs = zip(prompts, results, strict=True)
    sequences = tuple((*prompt, *result.tokens) for prompt, result in pairs)
    return transformers_runs(folder, dtype, sequences)


def ours_at(result, ids, vocab):
    """A token that is not among our best is charged the logprob of a uniform guess."""
    found = result.prompt_logprobs + result.logprobs
    tokens = np.array([each.top_tokens for each in found])
    values = np.array([each.top_values for each in found])
    match = tokens[:, None, :] == ids[:, :, None]
    return np.where(match.any(2), (match * values[:, None, :]).sum(2), -math.log(vocab))


def mean_errors(found, exact, prompts):
    errors = [np.abs(a - b) for a, b in zip(found, exact, strict=True)]
    pairs = list(zip(errors, map(len, prompts), strict=True))
    prefill = np.concatenate([each[:length] for each, length in pairs])
    decode = np.concatenate([each[length:] for each, length in pairs])
    assert min(len(prefill), len(decode)) >= 2000
    return np.array([prefill.mean(), decode.mean()])


def free_gpu_memory():
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


def error_ratio(label, folder, dtype, prompts, results):
    """A run's error as a multiple of transformers', in [prefill, decode]."""
    vocab = read_config(folder).vocab_size
    oracle = oracle_for(folder, dtype, prompts, results)
    ours = [ours_at(result, ids, vocab) for result, ids in zip(results, oracle.ids, strict=True)]
    baseline = mean_errors(oracle.theirs, oracle.exact, prompts)
    ratio = mean_errors(ours, oracle.exact, prompts) / baseline
    print(f"\n{label}: {ratio.round(2)} times transformers' {baseline.round(5)} [prefill, decode]")
    return ratio
