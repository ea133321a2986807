"""What only the tuned path has: drafts inside graphs, quantised models, and the pool's margin."""

import asyncio
import resource
from unittest import mock

import aiohttp
import numpy as np
import pytest
import torch
import triton

from finback.engine.messages import Sampling, Submit
from finback.models.layers import Vocabulary
from tests.accuracy import free_gpu_memory, full_size
from tests.checkpoints import CONFIGS, oracle_logprobs, random_prompt, write_quantised
from tests.offline import pipeline_of, run, start_runner
from tests.packers import FORMATS
from tests.servers import serve

pytestmark = pytest.mark.gpu

SMALL = {"max_total_tokens": 16384, "max_running_requests": 16, "chunked_prefill_size": 128}


def run_without_compiling(runner, arrivals):
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", side_effect=AssertionError):
        return run(pipeline_of(runner, reuse=False), arrivals)


@pytest.mark.parametrize(("algorithm", "heads"), [("NEXTN", 16), ("NGRAM", 8)])
def test_drafts_inside_graphs(algorithm, heads):
    """Two tokens are so favoured that the seed picks between them, and drafts are often right."""
    logits, shape = Vocabulary.logits, {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    overrides = shape | {"num_attention_heads": heads, "moe_intermediate_size": 128}

    def favouring(self, hidden):
        found = logits(self, hidden)
        found[:, 2:4] = 100
        return found

    def results(runner, top):
        def submit(length):
            return Submit(
                length, random_prompt(length), Sampling(150, seed=length, temperature=1), top
            )

        return run_without_compiling(runner, {0: [submit(60)], 9: [submit(700), submit(5)]})

    with mock.patch.object(Vocabulary, "logits", favouring):
        runner = start_runner(
            CONFIGS / "DeepSeek-V2-Lite", load_format="dummy", json_model_override_args=overrides,
            speculative_algorithm=algorithm, **SMALL,
        )  # fmt: skip
        graphed, scored = results(runner, None), results(runner, 5)
        with mock.patch("finback.engine.scheduler.choose_depths", lambda _, rows, *rest: 0 * rows):
            plain = results(runner, 5)
    for length, wanted in plain.items():
        assert graphed[length].tokens == scored[length].tokens == wanted.tokens
        assert len(scored[length].lengths) < 0.9 * len(wanted.lengths)
        found, expected = (
            np.array([e.top_values for e in r.logprobs]) for r in (scored[length], wanted)
        )
        assert np.abs(found - expected).mean() < 0.01


@pytest.mark.parametrize(
    ("model", "name", "dtype"),
    [("wide-qwen2", "awq", "float16"), ("ragged-v3", "nvfp4", "bfloat16"), ("wide-v3", "blocks", "bfloat16")],
)  # fmt: skip
def test_a_quantised_checkpoint(checkpoint, tmp_path, model, name, dtype):
    """These small models amplify rounding, most of all W8A8's. A misplaced scale gives more."""
    folder, plain = write_quantised(checkpoint(model), tmp_path, *FORMATS[name])
    prompt, runner = random_prompt(200), start_runner(folder, dtype=dtype, **SMALL)
    result = run_without_compiling(runner, {0: [Submit(0, prompt, Sampling(60), 0, score_from=1)]})[
        0
    ]
    tokens = prompt + result.tokens
    wanted = oracle_logprobs(plain, tokens)[range(len(tokens) - 1), tokens[1:]]
    error = (torch.tensor([each.value for each in result.scores + result.logprobs]) - wanted).abs()
    print(f"\n{name}: median error {error.median():.4f}")
    assert error.median() < (0.25 if name == "blocks" else 0.05)


async def all_at_once(server, bodies):
    async def one(body):
        async with http.post("/v1/completions", json=body | {"ignore_eos": True}) as reply:
            return (await reply.json())["usage"]["completion_tokens"]

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(str(server.base_url), connector=connector) as http:
        return await asyncio.gather(*map(one, bodies))


@pytest.mark.parametrize("name", ["Meta-Llama-3-8B", "DeepSeek-V2-Lite"])
def test_the_worst_load_fits_the_default_pools_margin(name):
    free_gpu_memory()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with full_size(name, {}) as folder, serve("--model-path", folder) as server:
        longest = random_prompt(server.get("/server_info").json()["max_req_input_len"], vocab=32000)
        bodies = [{"prompt": longest, "max_tokens": 1, "echo": True, "logprobs": 1}]
        for seed in range(4095):
            prompt = random_prompt(16, seed, vocab=32000)
            bodies.append(
                {"prompt": prompt, "max_tokens": 12, "logprobs": 20, "presence_penalty": 0.1}
            )
        assert asyncio.run(all_at_once(server, bodies)) == [1] + [12] * 4095
