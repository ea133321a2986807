"""Full-size models on the tuned path err no more than transformers does in the same precision."""

import os
from functools import partial
from itertools import count, islice
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from tokenizers import Tokenizer

from finback.arrays import starts_of
from finback.config import model_folder, read_config
from finback.engine.messages import Sampling, Submit
from finback.engine.step import PageCopy
from finback.kernels import device
from finback.kernels.attention.batch import BatchShape
from finback.kernels.attention.plan import page_counts
from finback.layers import moe
from tests.accuracy import (
    ALLOWED,
    LENGTHS,
    NEW,
    SEED_ALONE,
    SMALL_V3,
    TOP,
    error_ratio,
    free_gpu_memory,
    full_size,
    generate,
    oracle_for,
    ours_at,
)
from tests.checkpoints import random_prompt
from tests.offline import pipeline_of, start_runner
from tests.offline import run as run_steps
from tests.servers import SMOLLM

# Half of its heads, as the oracle may hold all of their scores at once. The norms are GLM-4.6's.
SMALL_GLM = {
    "num_hidden_layers": 3, "num_attention_heads": 48, "num_key_value_heads": 4,
    "use_qk_norm": True,
}  # fmt: skip
SMALL_GPT_OSS = {"num_hidden_layers": 4, "num_local_experts": 16, "num_attention_heads": 32,
                 "num_key_value_heads": 4}  # fmt: skip
# The fourth of GLM-5.2's layers reuses the third's choice. The oracle holds all index scores too.
SMALL_SPARSE = SMALL_V3 | {"num_hidden_layers": 4, "n_routed_experts": 32}
# One layer of each kind, and a second indexer. Only the first routes by token id.
SMALL_V4 = {
    "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1,
    "n_routed_experts": 32, "num_attention_heads": 32, "o_groups": 4,
}  # fmt: skip
# One layer of each kind. Candidates bite from 2,048 tokens on, and Engram's tables are small.
SMALL_V41 = {
    "num_hidden_layers": 6, "compress_ratios": [0, 2, 2, 1, 1, 1], "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4], "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 256, "engram_layer_ids": [1, 4], "engram_vocab_size": 10_000,
    "engram_num_embeddings": [250_000] * 2, "n_routed_experts": 16, "num_attention_heads": 32,
    "o_groups": 4,
}  # fmt: skip
CASES = {
    "smollm2-bf16": ("SmolLM2-135M-Instruct", {}, "bfloat16"),
    "smollm2-fp16": ("SmolLM2-135M-Instruct", {}, "float16"),
    "v3": ("DeepSeek-V3", SMALL_V3, "bfloat16"),
    "v3.2": ("DeepSeek-V3.2", SMALL_SPARSE, "bfloat16"),
    "v4": ("DeepSeek-V4-Flash", SMALL_V4, "bfloat16"),
    "v4.1": ("DeepSeek-V4.1-Flash", SMALL_V41, "bfloat16"),
    "llama-3-8b": ("Meta-Llama-3-8B", {}, "bfloat16"),
    "mistral": ("Mistral-7B-v0.1", {"num_hidden_layers": 4}, "bfloat16"),
    "qwen3": ("Qwen3-32B", {"num_hidden_layers": 4}, "bfloat16"),
    "qwen3-moe": ("Qwen3-30B-A3B", {"num_hidden_layers": 4}, "bfloat16"),
    "glm-4.5": ("GLM-4.5-Air", SMALL_GLM, "bfloat16"),
    "glm-4.7-flash": ("GLM-4.7-Flash", {"num_hidden_layers": 4}, "bfloat16"),
    "glm-5.2": ("GLM-5.2-FP8", SMALL_SPARSE, "bfloat16"),
    "gpt-oss": ("gpt-oss-120b", SMALL_GPT_OSS, "bfloat16"),
    "kimi-k2": ("Kimi-K2-Instruct", SMALL_V3, "bfloat16"),
    "v2-lite": ("DeepSeek-V2-Lite", {}, "bfloat16"),
}


def with_a_dropped_page(runner, run):
    """Each sequence reads zeros in place of its second page."""
    write = BatchShape.write
    span = runner.limits.page_span
    spare = runner.cache.num_pages - 1
    for tensor in runner.cache.tensors:
        tensor[spare] = 0

    def faulty(shape, buffer, step):
        write(shape, buffer, step)
        counts = page_counts(step)
        for place in range(span):
            entries = starts_of(counts)[counts > 2 * span] + span + place
            buffer[shape.pages_start + entries] = spare * span + place

    with mock.patch.object(BatchShape, "write", faulty):
        return run()


def with_restored_pages(runner, run):
    """Before each step its cached pages go to the host, are wiped, and come back."""
    forward = runner.forward
    numbers = count(1)

    def after_a_round_trip(step):
        first, *others = np.split(step.pages, len(runner.limits.windows))
        pages = np.unique([first // runner.limits.page_span, *others]).tolist()
        host_pages = list(reversed(range(len(pages))))
        saved = PageCopy(next(numbers), pages, host_pages, to_host=True)
        runner.copy(saved)
        runner.host_cache.await_copy(saved.number)
        for bank in runner.banks:
            bank.words[pages] = -1
        step.after_copy = next(numbers)
        runner.copy(PageCopy(step.after_copy, pages, host_pages, to_host=False))
        forward(step)

    with mock.patch.object(runner, "forward", after_a_round_trip):
        return run()


def without_graphs(runner, run):
    with mock.patch.dict(runner.graphs.captured, clear=True):
        return run()


def with_a_wrong_expert(runner, run):
    """Each token's best expert is replaced by the first that it did not choose."""
    route = moe.route

    def faulty(*arguments):
        ids, weights = route(*arguments)
        # One more than it chose, as a token's experts must differ.
        chosen = ids[:, :, None] == torch.arange(ids.shape[1] + 1, device=ids.device)
        ids[:, 0] = chosen.any(1).int().argmin(1)
        return ids, weights

    with mock.patch.object(moe, "route", faulty):
        return without_graphs(runner, run)


def refuse_to_compile(**details):
    pytest.fail(f"compiling after start-up: {details['repr']}")


def start(folder, dtype, **options):
    """With a cache that is not rounded, as transformers' is not."""
    free_gpu_memory()
    pool_tokens = 256 * read_config(folder).page_tokens
    return start_runner(
        folder, dtype=dtype, kv_cache_dtype="bfloat16", max_total_tokens=pool_tokens, **options
    )


def finback_runs(folder, dtype, prompts, temperature):
    runner = start(folder, dtype)
    assert runner.graphs.captured
    run = partial(generate, runner, prompts, temperature)
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", refuse_to_compile):
        runs = {"finback": run(), "dropped page": with_a_dropped_page(runner, run)}
    if isinstance(runner.model.layers[-1].mlp, moe.MoE):
        runs["finback without graphs"] = without_graphs(runner, run)
        runs["wrong expert"] = with_a_wrong_expert(runner, run)
    return runs


def assert_only_faults_err(case, folder, dtype, prompts, runs):
    ratios = {
        label: error_ratio(f"{case}, {label}", folder, dtype, prompts, results)
        for label, results in runs.items()
    }
    for label, ratio in ratios.items():
        assert (ratio <= ALLOWED).all() == label.startswith("finback"), label


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_logprobs_agree_with_transformers(case):
    name, overrides, dtype = CASES[case]
    prompts = [random_prompt(length, vocab=32000) for length in LENGTHS]
    with full_size(name, overrides) as folder:
        runs = finback_runs(folder, dtype, prompts, SEED_ALONE)
        for label, results in runs.items():
            for result, first in zip(results, runs["finback"], strict=True):
                assert (result.finish, result.tokens) == ("length", first.tokens), label
        assert_only_faults_err(case, folder, dtype, prompts, runs)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["smollm2-bf16", "v3", "v3.2", "v4", "v4.1"])
def test_pages_from_the_host_tier(case):
    name, overrides, dtype = CASES[case]
    prompts = [random_prompt(length, vocab=32000) for length in LENGTHS]
    with full_size(name, overrides) as folder:
        runner = start(folder, dtype)
        results = with_restored_pages(runner, partial(generate, runner, prompts, SEED_ALONE))
        assert_only_faults_err(case, folder, dtype, prompts, {"finback, restored": results})


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama-3-8b", "v2-lite", "v3", "qwen3-moe"])
def test_deterministic_inference(case, monkeypatch):
    monkeypatch.setattr(device, "batch_invariant", False)  # start-up sets it for the process
    name, overrides, dtype = CASES[case]
    prompts = [random_prompt(length, vocab=32000) for length in LENGTHS]
    with full_size(name, overrides) as folder:
        results = generate(
            start(folder, dtype, enable_deterministic_inference=True), prompts, SEED_ALONE
        )
        assert_only_faults_err(case, folder, dtype, prompts, {"finback, deterministic": results})


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["v4.1"])
def test_skipping_the_upper_layers_adds_no_error(case):
    """The other tests ask for prompt logprobs, so they skip nothing."""
    name, overrides, dtype = CASES[case]
    one_engram = {"engram_layer_ids": [1], "engram_num_embeddings": [250_000]}
    prompt = random_prompt(LENGTHS[-1], vocab=32000)
    with full_size(name, overrides | one_engram) as folder:
        runner = start(folder, dtype)
        runner.model.run_shallow = shallow = mock.Mock(wraps=runner.model.run_shallow)

        def answer(first_scored):
            submit = Submit(0, prompt, Sampling(NEW, temperature=SEED_ALONE), TOP, first_scored)
            with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", refuse_to_compile):
                return run_steps(pipeline_of(runner, reuse=False), {0: [submit]})[0]

        def error(result):
            oracle = oracle_for(folder, dtype, [prompt], [result])
            result.prompt_logprobs = []
            found = ours_at(result, oracle.ids[0][-NEW:], runner.limits.vocab)
            return np.abs(found - oracle.exact[0][-NEW:]).mean()

        skipping = answer(None)
        shallow.assert_called_once()
        assert error(skipping) <= ALLOWED * error(answer(1))


def english_prompts(folder):
    """Consecutive passages of the language reference, which Python holds for `help()`."""
    text = "\n".join(topics[name] for name in sorted(topics))
    # Its lines are wrapped and indented, and that would be a large share of the tokens.
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = iter(tokenizer.encode("\n\n".join(dict.fromkeys(paragraphs))).ids)
    return [list(islice(tokens, length)) for length in LENGTHS]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_trained_weights_on_english(dtype):
    """Without a network, set FINBACK_TEST_SMOLLM to the model's folder, or use the hub's cache.

    Trained weights have the outlying activations and the attention sinks that random ones lack.
    The model continues each passage itself, so that its decodes read English too.
    """
    folder = model_folder(os.environ.get("FINBACK_TEST_SMOLLM", SMOLLM), weights=True)
    prompts = english_prompts(folder)
    runs = finback_runs(folder, dtype, prompts, temperature=0.8)
    assert_only_faults_err(f"trained SmolLM2 in {dtype}", folder, dtype, prompts, runs)
