"""The fused all-reduce. Ranks take each stage in turn, so nothing waits, except on streams."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from triton.runtime import interpreter

from finback.kernels.all_reduce import fused, mailbox
from finback.kernels.norm import rms_norm_reference, rms_norm_triton
from tests.kernels.inputs import GPU, assert_close, exact, randn
from tests.kernels.ranks import awkward_parts, connected, count_wrong, identity_residual

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy, on NaN
NEVER_SENT = "a rank never sent its part of an all-reduce"


@pytest.fixture(autouse=True)
def a_launch_for_each_stage(monkeypatch):
    monkeypatch.setattr(fused, "max_tokens_in_one_launch", lambda: 0)


def begin(mailboxes, x, shots):
    """A sum's launches, and the residual that they turn into the sum."""
    residual = identity_residual(*x.shape)
    calls, _ = fused.launches(mailboxes, x, shots, randn(x.shape[1]), 1e-6, residual)
    return calls, residual


def run_in_turn(sums):
    """Returns each rank's result."""
    all_calls, results = zip(*sums, strict=True)
    for stage in zip(*all_calls, strict=True):
        for call in stage:
            call()
    return results


def run_module(name, *arguments):
    return subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{name}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize(("size", "width"), [(2, 48), (3, 576), (4, 2048), (8, 7168)])
def test_every_rank_has_the_references_sum_bit_for_bit(size, width, shots):
    ranks, buffers = connected(size, width)
    parts = awkward_parts(size, 2, width)
    wanted = fused.all_reduce_reference(list(parts))
    assert wanted[0, :4].signbit().tolist() == [True, True, False, False]
    for found in run_in_turn(begin(each, parts[each.rank], shots) for each in ranks):
        assert count_wrong(found, wanted) == 0
    assert not any(mailboxes.gave_up() for mailboxes in ranks)
    assert (buffers == -1).all()


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize("has_residual", [True, False])
def test_the_sum_is_added_normalised_and_quantised(shots, has_residual):
    ranks, _ = connected(2, 384)
    parts = randn(2, 3, 384)
    total = fused.all_reduce_reference(list(parts))
    arguments = (randn(384), 1e-5, randn(3, 384) if has_residual else None)
    wanted = exact(total, *arguments)
    unfused = rms_norm_triton(total, *arguments[:2], exact(arguments[2])[0], 128)
    last = fused.launches(ranks[1], parts[1], shots, *arguments, 128)
    _, found = run_in_turn([begin(ranks[0], parts[0], shots), last])
    assert_close(found.plain, rms_norm_reference(*wanted))
    assert_close(found.scales, unfused.scales)
    assert (found.data.float() != unfused.data.float()).float().mean() < 0.01  # ties, at most
    if has_residual:
        assert_close(arguments[2], wanted[3])


def test_a_rank_may_send_the_next_sum_before_the_others_have_read_this_one():
    """Sizes and forms change, so each sum's slots lie across those of the sums before it."""
    ranks, buffers = connected(3, 48)
    steps = [(5, 1), (1, 2), (2, 2), (6, 1), (1, 1), (34, 2), (3, 1), (33, 2), (32, 1)]
    parts = [awkward_parts(3, tokens, 48) for tokens, _ in steps]
    sums = [
        [begin(mailboxes, x[mailboxes.rank], shots) for mailboxes in ranks]
        for x, (_, shots) in zip(parts, steps, strict=True)
    ]
    for (send, *_), _ in sums[0]:
        send()
    for step, current in enumerate(sums):
        run_in_turn((calls[1:-1], None) for calls, _ in current)
        for rank in range(3) if step % 3 else reversed(range(3)):
            calls, found = current[rank]
            calls[-1]()
            assert count_wrong(found, fused.all_reduce_reference(list(parts[step]))) == 0
            if step + 1 < len(steps):
                (send, *_), _ = sums[step + 1][rank]
                send()
    assert (buffers == -1).all()


@pytest.mark.parametrize("shots", [1, 2])
def test_a_missing_rank_gives_nan_and_later_sums_do_not_wait(shots):
    (first, _), _ = connected(2, 48)
    x = randn(1, 48)
    first.limit_waits(1e-5, fatal=False)
    for _ in range(2):
        (found,) = run_in_turn([begin(first, x, shots)])
        assert found.isnan().all()
        assert first.gave_up()
        assert first.state[mailbox.MAX_POLLS.value] == 0


@pytest.mark.skipif(GPU, reason="the assertion would end this process's use of the GPU")
@pytest.mark.parametrize("shots", [1, 2])
def test_a_missing_rank_is_fatal_while_serving(shots, monkeypatch):
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, **fused.WITH_ASSERTIONS))
    (first, _), _ = connected(2, 48)
    first.limit_waits(1e-6, fatal=True)
    x = randn(1, 48)
    with pytest.raises(Exception, match=NEVER_SENT):
        run_in_turn([begin(first, x, shots)])


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_it_compiles_to_strong_vector_accesses_after_the_wait(card):
    done = run_module("compile_all_reduce", card)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    names = sorted(kernel["name"] for kernel in kernels)
    assert names == ["_push", "_receive_norm", *["_two_shots"] * 4]  # whole, and in three parts
    receivers = [each for each in kernels if any("volatile" in line for line in each["ptx"])]
    assert sorted(each["name"] for each in receivers) == ["_receive_norm", *["_two_shots"] * 3]
    for kernel in kernels:
        ptx = kernel["ptx"]
        receives = kernel in receivers
        strong = {each for each in ptx if "volatile" in each or ".wt" in each}
        assert strong == {"st.global.wt.v4.b32", *["ld.volatile.global.v4.b32"] * receives}
        assert ("__assertfail" in ptx) == receives
        assert kernel["stack"] <= 128, "registers spill"
        if card == "H100":
            early = ptx[: ptx.index("griddepcontrol.wait")]
            assert not any(each in strong or each.startswith("st.") for each in early)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "max_tokens", "sums_per_graph"), [(7168, 4, 1), (1024, 8, 2)])
def test_eight_streams_replay_with_no_wrong_bit(width, max_tokens, sums_per_graph):
    done = run_module("streamed_ranks", width, max_tokens, sums_per_graph, 100_000)
    assert done.stdout == "0 wrong, 0 left over\n", done.stderr[-2000:]


@pytest.mark.gpu
def test_a_missing_stream_ends_in_an_error():
    done = run_module("streamed_ranks", 1024, 1, 1, 1, 5)
    assert done.returncode != 0
    assert NEVER_SENT in done.stdout + done.stderr
