"""Start-up takes the fused all-reduce only where it is right and faster, on all ranks or none."""

import json
import subprocess

import pytest
import torch

from finback.config import Options
from finback.distributed.groups import Groups
from finback.engine.cluster.launcher import python_child
from finback.engine.startup.all_reduce import choose_sizes, with_fused_all_reduce
from finback.engine.startup.all_reduce_trial import Form

pytestmark = pytest.mark.xdist_group("fused start-up")
RANKS = 4


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each rank's, by the trouble that the last rank had."""
    folder = tmp_path_factory.mktemp("ranks")
    on_cpus = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    try:
        for rank in range(RANKS):
            command, environment = python_child(
                "tests.engine.fused_ranks", "start", str(rank), str(RANKS), str(folder)
            )
            processes.append(subprocess.Popen(command, env=environment | on_cpus))
        assert [process.wait(300) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"outcomes{rank}").read_text()) for rank in range(RANKS)]


def test_steps_take_one_shot_then_two_and_then_the_ordinary_sum(outcomes):
    assert [each["none"] for each in outcomes] == [{"shots": [1, 2, 0], "warnings": []}] * RANKS


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("no memory", "on rank 3 allocating symmetric memory failed: no P2P"),
        ("no mapping", "on rank 3 mapping the other GPUs failed: no P2P"),
        ("wrong values", "on rank 2 the fused sum differed from NCCL's (one shot, a step of 1)"),
        ("lost stores", "on rank 2 another GPU's values never arrived"),
        ("slow link", "it is faster here (for one token: NCCL 9.0 us, one shot 10.0 us, two shots"),
    ],
)
def test_one_ranks_trouble_sends_all_back_with_one_line(outcomes, trouble, cause):
    assert [each[trouble]["shots"] for each in outcomes] == [[0, 0, 0]] * RANKS
    (line,) = (line for each in outcomes for line in each[trouble]["warnings"])
    assert f"Using the ordinary all-reduce, as {cause}" in line


@pytest.mark.parametrize(
    ("options", "width", "dtype", "cause"),
    [
        ({"tp_size": 2}, 64, torch.float32, "needs a 16-bit --dtype"),
        ({"tp_size": 16, "nnodes": 2}, 128, torch.bfloat16, "spans nodes"),
        ({"tp_size": 8}, 96, torch.bfloat16, "96 is no multiple of 64"),
    ],
)
def test_a_layout_that_it_cannot_serve_is_named(caplog, options, width, dtype, cause):
    options = Options("", **options)
    groups = Groups.unconnected(options.parallel)
    assert with_fused_all_reduce(groups, options, width, dtype, torch.device("cuda")) is groups
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("fastest", "sizes"),
    [("1122N", (2, 8)), ("22222", (0, 16)), ("121N2", (1, 4)), ("N1111", (0, 0))],
)
def test_a_form_is_used_up_to_where_it_first_loses(fastest, sizes):
    forms = dict(zip("N12", Form, strict=True))
    timings = {
        2**power: dict.fromkeys(Form, 2.0) | {forms[letter]: 1.0}
        for power, letter in enumerate(fastest)
    }
    assert choose_sizes(timings) == sizes
