"""Several ranks on the tuned path. With eight GPUs, it checks every layout."""

import multiprocessing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from finback.config import Options
from finback.engine import startup
from finback.engine.graphs import Graphs
from finback.engine.messages import Logprob
from finback.models import parallel
from finback.models.parallel import Group, Groups
from finback.server.flags import parse_options
from tests.accuracy import ALLOWED, ARRIVALS, NEW, SMALL_V3, error_ratios, full_size, generate
from tests.checkpoints import random_prompt
from tests.servers import serve

pytestmark = pytest.mark.gpu

LAYOUTS = [
    "--tp 1", "--tp 2", "--tp 4", "--tp 8", "--tp 8 --enable-symm-mem", "--tp 8 --ep-size 8",
    "--tp 8 --ep-size 2", "--tp 8 --attn-dp-size 8", "--tp 8 --ep-size 8 --attn-dp-size 2",
    "--tp 4 --dp-size 2", "--tp 8 --speculative-algorithm NGRAM",
]  # fmt: skip


@pytest.fixture(scope="module")
def folder():
    with full_size("DeepSeek-V3", SMALL_V3 | {"vocab_size": 32000}) as found:
        yield found


def served_run(folder, flags):
    lengths = [length for together in ARRIVALS.values() for length in together]
    with serve("--model-path", folder, "--max-total-tokens", "32k", *flags.split()) as server:
        replies = server.call(
            "/generate",
            input_ids=[random_prompt(length, vocab=32000) for length in lengths],
            sampling_params={"max_new_tokens": NEW, "ignore_eos": True},
            return_logprob=True, logprob_start_len=0, top_logprobs_num=20,
        )  # fmt: skip

    def result(reply):
        tops = (
            reply["meta_info"]["input_top_logprobs"][1:] + reply["meta_info"]["output_top_logprobs"]
        )
        found = [Logprob(0, [each[1] for each in top], [each[0] for each in top]) for top in tops]
        return SimpleNamespace(tokens=reply["output_ids"], scores=[], logprobs=found)

    return dict(zip(lengths, map(result, replies), strict=True))


@pytest.mark.parametrize("flags", LAYOUTS)
def test_a_served_layout(folder, flags):
    if (
        needed := len(parse_options(["--model", "m", *flags.split()]).processes)
    ) > torch.cuda.device_count():
        pytest.skip(f"needs {needed} GPUs")
    assert (
        error_ratios(folder, "bfloat16", {flags: served_run(folder, flags)})[flags] <= ALLOWED
    ).all()


def share_one_card(folder, meeting, ep_size, rank):
    """Both ranks run the same scheduler on the same requests, so they need no messages."""
    parallel.BACKENDS["cuda"], startup.choose_device = "gloo", lambda *_: torch.device("cuda", 0)
    options = Options(
        str(folder),
        tp_size=2,
        ep_size=ep_size,
        max_total_tokens=16384,
        disable_cuda_graph=True,
        max_running_requests=8,
        chunked_prefill_size=512,
    )
    join = partial(Groups.join, options.split, rank, store=dist.FileStore(meeting, 2))
    return dict(generate(startup.start_rank(options, rank, join)))


@pytest.mark.parametrize("ep_size", [1, 2])
def test_two_ranks_that_share_a_card_over_gloo(folder, tmp_path, ep_size):
    rank = partial(share_one_card, folder, str(tmp_path / "meeting"), ep_size)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        results, _ = pool.map(rank, range(2))
    assert (error_ratios(folder, "bfloat16", {"two ranks": results})["two ranks"] <= ALLOWED).all()


def test_nccl_calls_can_be_captured():
    """A group of one moves nothing between GPUs, so this shows little more than that."""
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    group = Group(0, 1, dist.group.WORLD)
    graphs = Graphs()
    x, out = torch.zeros(2, 4, 64, device=device)

    def work():
        group.copy_from_first(x)
        out.copy_(group.gather_columns(group.sum(group.sum_rows(group.gather_rows(x)))))

    try:
        graphs.capture([("collectives", work)])
        x.normal_()
        graphs.captured.pop("collectives").replay()
        assert torch.equal(out, x)
    finally:
        dist.destroy_process_group()
