"""What only the tuned path has: drafts in graphs, streams, quantised models, the pool's margin."""

import asyncio
from unittest import mock

import aiohttp
import numpy as np
import pytest
import torch
import triton

from finback.engine.cluster.network import raise_file_limit
from finback.engine.messages import Sampling, Submit
from finback.kernels.gemm import linear
from finback.kernels.moe import experts
from finback.kernels.quant import fp8
from finback.layers import linear as layers
from finback.layers.embedding import Vocabulary
from tests.accuracy import ALLOWED, SEED_ALONE, free_gpu_memory, full_size
from tests.checkpoints import CONFIGS, oracle_logprobs, random_prompt, write_quantised
from tests.kernels.inputs import value_of
from tests.offline import pipeline_of, run, start_runner
from tests.packers import FORMATS
from tests.servers import serve

pytestmark = pytest.mark.gpu

SMALL = {"max_total_tokens": 16384, "max_running_requests": 16, "chunked_prefill_size": 128}


def run_without_compiling(runner, arrivals):
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", side_effect=AssertionError):
        return run(pipeline_of(runner, reuse=False), arrivals)


@pytest.mark.parametrize(
    ("algorithm", "heads", "frequency_penalty"),
    [("NEXTN", 16, 0.0), ("NGRAM", 8, 0.0), ("NGRAM", 8, 0.05)],
)
def test_drafts_inside_graphs(algorithm, heads, frequency_penalty):
    """Two tokens are so favoured that the seed picks between them, and drafts are often right."""
    logits, shape = (
        Vocabulary.local_logits,
        {"num_hidden_layers": 2, "num_nextn_predict_layers": 1},
    )
    overrides = shape | {"num_attention_heads": heads, "moe_intermediate_size": 128}

    def favouring(self, hidden):
        found = logits(self, hidden)
        found[:, 2:4] = 100
        return found

    def results(runner, top):
        def submit(length):
            sampling = Sampling(
                150, seed=length, temperature=1, frequency_penalty=frequency_penalty
            )
            return Submit(length, random_prompt(length), sampling, top)

        return run_without_compiling(runner, {0: [submit(60)], 9: [submit(700), submit(5)]})

    with mock.patch.object(Vocabulary, "local_logits", favouring):
        runner = start_runner(
            CONFIGS / "DeepSeek-V2-Lite", load_format="dummy", json_model_override_args=overrides,
            speculative_algorithm=algorithm, **SMALL,
        )  # fmt: skip
        graphed, scored = results(runner, None), results(runner, 5)
        with mock.patch(
            "finback.engine.scheduler.scheduler.choose_num_drafts", lambda _, rows, *rest: 0 * rows
        ):
            plain = results(runner, 5)
    for length, wanted in plain.items():
        assert graphed[length].tokens == scored[length].tokens == wanted.tokens
        assert len(scored[length].lengths) < 0.9 * len(wanted.lengths)
        found, expected = (
            np.array([e.top_values for e in r.logprobs]) for r in (scored[length], wanted)
        )
        assert np.abs(found - expected).mean() < 0.01


def test_penalties_inside_graphs(checkpoint):
    """A request for logprobs takes the same kernels with no graph, so no bit may change."""
    runner = start_runner(checkpoint("wide-qwen2"), **SMALL)

    def tokens(top, **penalties):
        submits = [
            Submit(n, random_prompt(n), Sampling(60, **penalties), top) for n in (5, 30, 300)
        ]
        results = run_without_compiling(runner, {0: submits})
        return [results[submit.id].tokens for submit in submits]

    penalties = {"repetition_penalty": 1.3, "presence_penalty": -0.5, "frequency_penalty": 0.2}
    assert tokens(None, **penalties) == tokens(0, **penalties) != tokens(None)
    assert all(len(set(each)) == 60 for each in tokens(None, presence_penalty=1e4))


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_step_that_drops_tokens_before_its_last_mlp(quantization):
    def logprobs():
        sampling = Sampling(9, seed=1, temperature=SEED_ALONE)
        submits = [Submit(n, random_prompt(n), sampling, 5) for n in (5, 5000, 2500)]
        results = run_without_compiling(runner, {0: submits[:1], 2: submits[1:]})
        return np.array([[e.top_values for e in results[each.id].logprobs] for each in submits])

    runner = start_runner(
        CONFIGS / "DeepSeek-V2-Lite", load_format="dummy", quantization=quantization,
        json_model_override_args={"num_hidden_layers": 2}, **SMALL | {"chunked_prefill_size": 4096},
    )  # fmt: skip
    with mock.patch.object(runner, "_forward_dropping", wraps=runner._forward_dropping) as dropping:
        found = logprobs()
    assert dropping.call_count == 2
    runner.model.can_drop_tokens = False
    assert np.abs(found - logprobs()).mean() < 0.01


def test_a_shared_expert_gives_the_same_on_its_own_stream():
    def logprobs():
        submits = [Submit(n, random_prompt(n), Sampling(n % 40), 5) for n in (5, 30, 300)]
        results = run_without_compiling(runner, {0: submits})
        return [[each.top_values for each in results[submit.id].logprobs] for submit in submits]

    with mock.patch("finback.layers.moe._can_fuse_shared", return_value=False):
        runner = start_runner(
            CONFIGS / "DeepSeek-V2-Lite", load_format="dummy", **SMALL,
            json_model_override_args={"num_hidden_layers": 4, "moe_intermediate_size": 128},
        )  # fmt: skip
    found = logprobs()
    runner.graphs.captured.clear()
    with mock.patch("finback.kernels.moe.experts.on_two_streams", lambda _, a, b: (a(), b())):
        assert logprobs() == found


@pytest.mark.parametrize(
    ("model", "name", "dtype"),
    [("wide-qwen2", "awq", "float16"), ("ragged-v3", "nvfp4", "bfloat16"),
     ("wide-v3", "blocks", "bfloat16"), ("ragged-v3", "gptq", "float16"),
     ("ragged-v3", "int4", "bfloat16"), ("ragged-v3", "mxfp4", "bfloat16"),
     ("wide-qwen2", "fbgemm", "bfloat16"), ("wide-qwen2", "modelopt-rows", "bfloat16"),
     ("wide-qwen2", "modelopt-w4a16", "bfloat16")],
)  # fmt: skip
def test_a_quantised_checkpoint(checkpoint, tmp_path, model, name, dtype):
    """It errs no more than the references do on the CPU, in the same type and rounding."""
    folder, plain = write_quantised(checkpoint(model), tmp_path, *FORMATS[name])
    prompt, value = random_prompt(600), linear.linear_reference
    wanted = oracle_logprobs(plain, prompt)[range(599), prompt[1:]]

    def error(**options):
        runner = start_runner(folder, dtype=dtype, **SMALL, **options)
        found = run_without_compiling(runner, {0: [Submit(0, prompt, Sampling(0), 0, 1)]})[
            0
        ].prompt_logprobs
        return (torch.tensor([each.value for each in found]) - wanted).abs().median()

    def as_quantized(x, weight):
        return (
            value_of(fp8.quantize_reference(x, group)).to(x.dtype)
            if (group := fp8.act_quant_group(weight))
            else x
        )

    def quantizing_linear(x, weight, *rest):
        return value(as_quantized(x, weight), weight, *rest)

    on_gpu = error()
    with (
        mock.patch.object(linear, "linear_reference", quantizing_linear),
        mock.patch.object(experts, "linear_reference", quantizing_linear),
        mock.patch.object(layers, "linear", quantizing_linear),
    ):
        on_cpu = error(device="cpu")
    print(f"\n{name}: median error {on_gpu:.4f}, and {on_cpu:.4f} on the CPU")
    assert on_gpu < ALLOWED * on_cpu


async def all_at_once(server, bodies):
    async def one(body):
        async with http.post("/v1/completions", json=body | {"ignore_eos": True}) as reply:
            return (await reply.json())["usage"]["completion_tokens"]

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(str(server.base_url), connector=connector) as http:
        return await asyncio.gather(*map(one, bodies))


@pytest.mark.parametrize("name", ["Meta-Llama-3-8B", "DeepSeek-V2-Lite"])
@pytest.mark.parametrize("flags", [(), ("--enable-deterministic-inference",)], ids=" ".join)
def test_the_worst_load_fits_the_default_pools_margin(name, flags):
    free_gpu_memory()
    raise_file_limit()
    with full_size(name, {}) as folder, serve("--model-path", folder, *flags) as server:
        longest = random_prompt(server.get("/server_info").json()["max_req_input_len"], vocab=32000)
        bodies = [{"prompt": longest, "max_tokens": 1, "echo": True, "logprobs": 1}]
        for seed in range(4095):
            prompt = random_prompt(16, seed, vocab=32000)
            bodies.append(
                {"prompt": prompt, "max_tokens": 12, "logprobs": 20, "presence_penalty": 0.1}
            )
        assert asyncio.run(all_at_once(server, bodies)) == [1] + [12] * 4095
