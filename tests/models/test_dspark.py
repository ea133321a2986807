"""DSpark's drafts against a plain reference, for DeepSeek-V4.1 and V4-Flash-0731."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from threading import Barrier
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from benchmarks import deepseek_v4
from finback.config import Options, StartupError
from finback.config.roofline import GIB
from finback.config.windows import WIDE_PAGE
from finback.distributed.groups import Group, Groups
from finback.engine.messages import Sampling, Submit
from finback.engine.runner import drafters
from finback.engine.runner.kv_cache import KVCache
from finback.engine.scheduler import scheduler
from finback.engine.startup.estimate import estimate_fit
from finback.engine.startup.start import start_rank
from finback.layers import hyper
from finback.models.decoder import Decoder
from finback.models.footprint import META
from finback.weights.arrivals import Arrivals
from finback.weights.store import WeightStore
from tests.checkpoints import CONFIGS, random_prompt, read_tensors, write_copy
from tests.models.dspark_reference import Reference
from tests.models.test_v4 import engine, write_published
from tests.models.v41 import checkpoint as v41
from tests.models.v41.test_v41 import ask, check
from tests.mtp import favour_two_tokens
from tests.offline import pipeline_of, run
from tests.servers import EXACT, serve

DSPARK = {"speculative_algorithm": "DSPARK"}
V4_SETTINGS = {
    "dspark_block_size": 5, "dspark_noise_token_id": 299, "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 32,
}  # fmt: skip


class Checkpoints(NamedTuple):
    published: object
    plain: object  # with the same values


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    """By model. The head favours two tokens, so that drafts are often right."""

    def new():
        return tmp_path_factory.mktemp("dspark")

    def v4():
        source = checkpoint("v4")
        config = json.loads((source / "config.json").read_text()) | V4_SETTINGS
        tensors = {n: t for n, t in read_tensors(source).items() if not n.startswith("mtp.")}
        tensors |= {name: v41.draw(name, shape)[1] for name, shape in deepseek_v4.dspark(config)}
        tensors["head.weight"] = tensors["head.weight"].roll(5, 0)  # so that neither always wins
        favour_two_tokens(tensors["head.weight"])
        favour_two_tokens(tensors["mtp.2.markov_head.markov_w2.weight"])
        return write_published(write_copy(source, new(), tensors, config), new(), new())

    def v4_1():
        return [v41.write_checkpoint(new(), q, drafty=True, dspark=True) for q in (True, False)]

    return cache(lambda model: Checkpoints(*{"v4": v4, "v4.1": v4_1}[model]()))


def all_drafts(table, rows, *costs):
    return 0 * rows + table.max_drafts


@pytest.fixture(autouse=True)
def verify_all_drafts(monkeypatch):
    monkeypatch.setattr(scheduler, "choose_num_drafts", all_drafts)


def layer_inputs(folder, tokens):
    """From a run in one step and without DSpark, which other tests hold to the oracles."""
    with mock.patch.object(hyper, "collapse_and_norm", wraps=hyper.collapse_and_norm) as norms:
        run(engine(folder), {0: [Submit(0, tokens, Sampling(0), 0, prompt_logprobs_from=1)]})
    return [call.args[0] for call in norms.call_args_list[::2]]  # the others are the MLPs'


class Drafts(NamedTuple):
    tokens: list  # the whole sequence, as it turned out
    known: int  # how many of them the drafts follow
    logits: torch.Tensor


def run_recording(loop, prompts, new, stagger=0, **sampling):
    """Each prompt's result, and the drafts that were made before each of its steps."""
    runner = loop._device
    vocabulary = runner.model.vocabulary
    table = loop.scheduler.table
    sample = runner.sample
    argmax = vocabulary.argmax_of_local
    made = [[] for _ in prompts]
    columns = []

    def noting_logits(logits):
        columns.append(vocabulary.group.all_gather_columns(logits.clone())[:, : vocabulary.size])
        return argmax(logits)

    def noting_requests(step):
        columns.clear()
        pending = sample(step)
        for place, row in enumerate(step.rows):
            logits = torch.stack([each[place] for each in columns])
            assert pending.result().drafts[place].tolist() == logits.argmax(1).tolist()
            made[table.ids[row]].append((table.num_confirmed[row], logits))
        return pending

    arrivals = {}
    for index, prompt in enumerate(prompts):
        submit = Submit(index, prompt, Sampling(new, **sampling))
        arrivals.setdefault(index * stagger, []).append(submit)
    with (
        mock.patch.object(runner, "sample", noting_requests),
        mock.patch.object(vocabulary, "argmax_of_local", noting_logits),
    ):
        results = run(loop, arrivals)
    drafts = []
    for index, prompt in enumerate(prompts):
        tokens = prompt + results[index].tokens
        # A step that was in flight at a retraction is run again, so the later one counts.
        by_step = dict(made[index]).values()
        for length, logits in zip(results[index].lengths, by_step, strict=True):
            drafts.append(Drafts(tokens, len(prompt) + length, logits))
    return [results[index] for index in range(len(prompts))], drafts


def assert_as_the_reference(folder, drafts):
    reference = Reference(folder)
    inputs_of = cache(lambda tokens: layer_inputs(folder, list(tokens)))
    for tokens, known, logits in drafts:
        before = [each[: known - 1] for each in inputs_of(tuple(tokens))]
        wanted = reference.draft_logits(before, tokens[known - 1], len(logits))
        torch.testing.assert_close(logits, wanted, atol=5e-4, rtol=0)


@pytest.mark.parametrize(("model", "steps"), [("v4", None), ("v4.1", None), ("v4.1", 7)])
def test_drafts_after_chunks_and_rejections(folders, model, steps):
    """The answers cross the end of a page, and the last one's drafts the end of the context."""
    folder = folders(model).plain
    prompts = [random_prompt(length) for length in (1, 55, 185)]
    options = {"chunked_prefill_size": 50, "context_length": 200}
    loop = engine(folder, **DSPARK, speculative_num_steps=steps, **options)
    results, drafts = run_recording(loop, prompts, new=15, stagger=2)
    assert_as_the_reference(folder, drafts)
    assert {len(each.logits) for each in drafts} == {steps or 5}
    assert 3 * 15 / 6 + 3 < len(drafts) < 3 * 15
    without = run(engine(folder), {0: [Submit(i, p, Sampling(15)) for i, p in enumerate(prompts)]})
    assert [each.tokens for each in results] == [without[i].tokens for i in range(3)]


def test_answers_are_the_oracles(folders):
    results = check(engine(folders("v4.1").plain, **DSPARK), *v41.DRAFTY_PROMPTS)
    assert all(30 / 6 < len(result.lengths) < 30 for result in results)


def test_drafts_after_a_retraction(folders):
    folder = folders("v4.1").plain
    loop = engine(folder, pages=9, **DSPARK)
    _, drafts = run_recording(loop, [random_prompt(180, seed) for seed in range(2)], new=14)
    assert loop.scheduler.report().load.retractions
    assert_as_the_reference(folder, drafts)


def test_drafts_after_a_hit_in_the_host_tier(folders):
    """The pool holds one prompt at a time, and the drafts' window is nearly all restored."""
    folder = folders("v4.1").plain
    tier = {"enable_hierarchical_cache": True, "hicache_ratio": 4}
    loop = engine(folder, pages=12, **DSPARK, **tier, chunked_prefill_size=200)
    prompts = [random_prompt(WIDE_PAGE + 3), random_prompt(WIDE_PAGE + 100)]
    for prompt in prompts:
        run_recording(loop, [prompt], new=1)
    (result,), drafts = run_recording(loop, prompts[:1], new=4)
    assert result.cached == WIDE_PAGE and loop.scheduler.report().load.restored_tokens
    assert_as_the_reference(folder, drafts)


@dataclass(frozen=True)
class ThreadGroup(Group):
    """Its ranks are threads, so that the test can see their drafts."""

    barrier: Barrier = None
    given: dict = None

    def _from_all(self, x):
        self.given[self.rank] = x.clone()
        self.barrier.wait()
        parts = [self.given[rank] for rank in range(self.size)]
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        return x.copy_(sum(self._from_all(x)))

    def all_gather(self, x):
        return torch.cat(self._from_all(x))


@pytest.mark.parametrize("model", ["v4", "v4.1"])
def test_drafts_on_two_ranks_as_published(folders, model):
    """Each rank has a scheduler of its own, and both plan alike."""
    published, plain = folders(model)
    options = Options(str(published), device="cpu", tp_size=2, **DSPARK)
    options = replace(options, max_total_tokens=20 * WIDE_PAGE, max_running_requests=8)
    first = ThreadGroup(size=2, barrier=Barrier(2, timeout=120), given={})
    prompts = [random_prompt(length) for length in (9, 140)]

    def drafts_of(rank):
        group = replace(first, rank=rank)
        groups = Groups.unconnected(options.parallel, rank)._replace(tp=group, attn_tp=group)
        loop = pipeline_of(start_rank(options, rank, lambda _: groups))
        return run_recording(loop, prompts, new=4)[1]

    with ThreadPoolExecutor(2) as pool:
        drafts, others = pool.map(drafts_of, range(2))
    assert_as_the_reference(plain, drafts + others)


def test_dp_attention_and_expert_parallelism(folders):
    """The group with the short request is left with only padding to draft for."""
    flags = ("--tp", 2, "--ep-size", 2, "--dp", 2, "--enable-dp-attention")
    drafts = ("--speculative-algorithm", "DSPARK", "--chunked-prefill-size", 150)
    with serve("--model-path", folders("v4.1").published, *EXACT, *flags, *drafts) as server:
        ask(server, "50 before drafts", "237 before drafts")
        assert server.metric("spec_accept_length") > 1


def test_a_crowded_step_makes_no_drafts(folders, monkeypatch):
    monkeypatch.setattr(drafters, "MAX_DSPARK_SEQUENCES", 2)
    loop = engine(folders("v4.1").plain, **DSPARK)
    with mock.patch.object(drafters, "block_batch", wraps=drafters.block_batch) as batches:
        check(loop, *v41.DRAFTY_PROMPTS, stagger=2)
    assert {len(call.args[0]) for call in batches.call_args_list} == {1, 2}


@pytest.fixture(scope="module")
def three_drafts(folders):
    @cache
    def of(model):
        folder = folders(model).plain
        loop = engine(folder, **DSPARK, speculative_num_steps=3)
        _, drafts = run_recording(loop, [random_prompt(140)], new=1)
        assert_as_the_reference(folder, drafts)
        return layer_inputs(folder, random_prompt(140)), drafts[0]

    return of


@pytest.mark.parametrize("model", ["v4", "v4.1"])
@pytest.mark.parametrize(
    "fault",
    [
        "the other side of the layers", "one stream", "no main_norm", "no noise token",
        "a block one place early", "a causal block", "a block of only the drafts",
        "a narrower window", "another rope", "the model's final norm", "no Markov head",
        "no chain of guesses",
    ],
)  # fmt: skip
def test_each_mechanism_shows(folders, three_drafts, model, fault):
    inputs, (tokens, _, logits) = three_drafts(model)
    wrong = Reference(folders(model).plain, [fault]).draft_logits(inputs, tokens[-1], 3)
    assert (logits - wrong).abs().max() > 2 * 5e-4


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("DeepSeek-V4-Flash", {}, "no DSpark"),
        ("DeepSeek-V3", {}, "no DSpark"),
        ("DeepSeek-V4.1-Flash", {"dspark_target_layer_ids": [40]}, "among its 40 layers"),
        ("DeepSeek-V4.1-Flash", {"dspark_noise_token_id": 129280}, "outside the vocabulary"),
        ("DeepSeek-V4.1-Flash", {"dspark_n_routed_experts": 4}, "does not divide the 4 experts"),
    ],
)
def test_what_cannot_draft_is_refused(name, overrides, message):
    options = Options(str(CONFIGS / name), tp_size=8, ep_size=8, **DSPARK)
    with pytest.raises(StartupError, match=message):
        replace(options, json_model_override_args=overrides).model_config()


def test_a_trainer_may_leave_the_stages_out(folders):
    folder = folders("v4").plain
    tasks = engine(folder, **DSPARK)._device.model.load_tasks
    arrivals = Arrivals(tasks, Options(str(folder), **DSPARK).model_config(), expert_parallel=False)
    for name, tensor in read_tensors(folder).items():
        if not name.startswith("mtp."):
            arrivals.add(name, tensor)
    assert arrivals.lacking() is None


def test_a_checkpoint_without_its_stages_is_refused(checkpoint):
    with pytest.raises(StartupError, match=r"lacks mtp\.1\."):
        engine(checkpoint("v4"), **DSPARK, json_model_override_args=V4_SETTINGS)


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash-0731", "DeepSeek-V4.1-Flash"])
def test_the_estimate_is_of_what_is_allocated(name):
    few = {"n_routed_experts": 8, "dspark_n_routed_experts": 8}
    options = Options(str(CONFIGS / name), tp_size=8, json_model_override_args=few, **DSPARK)
    config = options.model_config()
    weights = WeightStore(META, torch.bfloat16, config.quantization)
    model = Decoder(config, weights, Groups.unconnected(options.parallel))
    page = KVCache(model.cache_specs(torch.float8_e4m3fn), 1, META)
    costs = estimate_fit(options, config, 79.2 * GIB).costs
    assert len(page.layers) == len(config.layers) + 3
    assert (costs.weight_bytes, WIDE_PAGE * costs.kv_bytes) == (weights.nbytes, page.bytes_per_page)
