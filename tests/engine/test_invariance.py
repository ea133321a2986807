"""--enable-deterministic-inference, with tiny models on the kernels under the interpreter.

Its matrix product is replaced by a model of a tensor core. So these tests show that the rules keep
one order of sums. That a card's instructions agree with the model is for `test_gpu_invariance`.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from finback.config import Options, ParallelConfig, StartupError
from finback.config.roofline import GIB
from finback.distributed.groups import Groups
from finback.engine.runner.runner import Runner
from finback.engine.startup import start, warmup
from finback.engine.startup.defaults import choose_limits
from finback.engine.startup.estimate import estimate_fit
from finback.engine.startup.invariance import check_invariance
from finback.kernels import device
from finback.kernels.all_reduce.fused import all_reduce_reference
from finback.kernels.attention import rope_cache, tiling
from finback.kernels.gemm import tiling as gemm_tiling
from finback.kernels.moe.routing import route_reference
from finback.kernels.norm import rms_norm_reference
from finback.kernels.sampling.sample import sample_reference
from finback.models.decoder import Decoder
from finback.models.footprint import META
from finback.weights.store import WeightStore
from tests import invariance
from tests.checkpoints import CONFIGS, random_prompt
from tests.engine.fused_ranks import leave
from tests.kernels.tensor_cores import model_tensor_cores
from tests.offline import start_runner

# The two share a page. Late in each answer a page begins, and so a piece, and one is retracted.
PROMPTS = [random_prompt(70) + random_prompt(50), random_prompt(70)[:64] + random_prompt(56)]
SUBMITS = invariance.submits_of(PROMPTS, new_tokens=11)
MODELS = {
    "qwen3": {"num_key_value_heads": 1},  # its second layer's KV shows how the first attended
    "v2-lite": {
        "num_hidden_layers": 1, "num_attention_heads": 2, "first_k_dense_replace": 0,
        "n_routed_experts": 2, "num_experts_per_tok": 1, "n_shared_experts": 1,
    },
}  # fmt: skip
# These kernels have a program for each token and no rules, and would take most of the time.
PER_TOKEN = {
    "layers.norm.rms_norm": rms_norm_reference,
    "layers.gqa.rope_and_cache": rope_cache.rope_and_cache_reference,
    "layers.moe.route": route_reference,
    "engine.runner.sampler.sample": sample_reference,
}


@pytest.fixture
def interpreted(monkeypatch, checkpoint):
    """Starts a runner, with none of the steps that start-up would run."""
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    model_tensor_cores(monkeypatch)
    for name, reference in PER_TOKEN.items():
        monkeypatch.setattr(f"finback.{name}", reference)
    monkeypatch.setattr(device, "is_gpu", lambda _: True)
    monkeypatch.setattr(device, "batch_invariant", False)  # start-up sets it for the process
    monkeypatch.setattr(tiling, "_choose_piece", lambda *_: 64)
    monkeypatch.setattr(start, "choose_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(start, "check_invariance", lambda _: None)
    monkeypatch.setattr(start, "_make_ready", lambda _, runner, __: runner.allocate_cache(8))
    monkeypatch.setattr(warmup, "compile_kernels", lambda _: [])
    monkeypatch.setattr(warmup, "load_kernels", lambda *_: None)

    def start_it(model, **options):
        defaults = {"enable_deterministic_inference": True, "chunked_prefill_size": 256}
        return start_runner(
            checkpoint(model), load_format="dummy", json_model_override_args=MODELS[model],
            context_length=256, max_running_requests=4, **defaults | options,
        )  # fmt: skip

    return start_it


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding's rows hold anything
@pytest.mark.parametrize("model", MODELS)
def test_a_hit_small_chunks_drafts_and_a_retraction_change_no_bit(interpreted, model):
    wanted = invariance.alone(interpreted(model), SUBMITS)
    runner = interpreted(model, speculative_algorithm="NGRAM", chunked_prefill_size=100)
    assert invariance.retracted(runner, SUBMITS) == wanted


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_default_rules_give_nearly_those_logprobs_but_not_the_same_bits(interpreted):
    submits = invariance.submits_of(PROMPTS, new_tokens=2)
    wanted = invariance.alone(interpreted("qwen3"), submits)
    runner = interpreted("qwen3", enable_deterministic_inference=False)
    found = invariance.alone(runner, submits)
    assert invariance.together(runner, submits) != found
    for index, (_, logprobs) in found.items():
        values = [each.value for each in wanted[index][1]]
        assert [each.value for each in logprobs] == pytest.approx(values, abs=5e-3)


def test_start_up_refuses_kernels_whose_order_depends_on_the_step(interpreted, monkeypatch):
    runner = interpreted("qwen3")
    runner.inputs.max_tokens = 4
    check_invariance(runner)

    def with_a_split_at_four(tokens, weight):
        return gemm_tiling.Tile(16, 64, 16, warps=4, stages=2, splits=2 if tokens == 4 else 1)

    monkeypatch.setattr(gemm_tiling, "_invariant_tile", with_a_split_at_four)
    with pytest.raises(StartupError, match="in a step of 4 differ from its bits alone"):
        check_invariance(runner)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("DeepSeek-V3.2", {}, "does not cover sparse or compressed attention"),
        ("DeepSeek-V4-Flash", {}, "does not cover sparse or compressed attention"),
        ("Mistral-7B-v0.1", {}, "does not cover sliding windows, which this mistral"),
        ("Qwen2-72B-Instruct-AWQ", {}, "does not cover awq weights"),
        ("DeepSeek-V3", {"attention_backend": "flashinfer"}, "needs --attention-backend triton"),
        ("DeepSeek-V3", {"device": "cpu"}, "needs a GPU and a 16-bit --dtype"),
    ],
)
def test_the_rest_is_refused_by_name(model, options, cause):
    options = Options(str(CONFIGS / model), enable_deterministic_inference=True, **options)
    with pytest.raises(StartupError, match=f"--enable-deterministic-inference {cause}"):
        start.start_rank(options)


@pytest.mark.parametrize("model", ["Meta-Llama-3-8B", "DeepSeek-V2-Lite"])
def test_the_estimate_leaves_room_for_the_kept_partials(model, monkeypatch):
    monkeypatch.setattr(device, "batch_invariant", True)
    plain = Options(str(CONFIGS / model))
    options = replace(plain, enable_deterministic_inference=True)
    config = options.model_config()
    memory = 79.2 * GIB
    decoder = Decoder(config, WeightStore(META, torch.bfloat16, config.quantization))
    runner = Runner(decoder, choose_limits(options, config, memory))
    (chosen,) = runner.inputs.shape(1, 0).tilings
    count = chosen.decode.cuts.max_pieces(runner.inputs.max_tokens)
    kept_bytes = count * chosen.heads.query * chosen.heads.width * torch.bfloat16.itemsize
    without, with_flag = (estimate_fit(each, config, memory).reserve for each in (plain, options))
    assert with_flag - without >= kept_bytes > GIB / 4


def sum_on_a_rank(rank, ranks, path):
    parallel = ParallelConfig(ranks, 1, 1)
    store = dist.FileStore(path, ranks)
    groups = Groups.connect(parallel, rank, torch.device("cpu"), store)
    group = groups.summing_in_order().attn_tp
    generator = torch.Generator().manual_seed(0)
    random = partial(torch.randn, ranks, 3 * 50, 7, generator=generator)
    parts = (random() * (10 * random()).exp()).bfloat16()
    wanted = all_reduce_reference(list(parts))
    for tokens in (1, 2, 150):
        assert torch.equal(group.all_reduce(parts[rank, :tokens]), wanted[:tokens])
    assert torch.equal(group.reduce_scatter(parts[rank]), wanted.chunk(ranks)[rank])
    leave(groups)


def test_ranks_are_added_in_order_at_any_size(tmp_path):
    torch.multiprocessing.spawn(sum_on_a_rank, (3, str(tmp_path / "store")), nprocs=3)
