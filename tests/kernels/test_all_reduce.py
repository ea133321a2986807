"""The fused all-reduce. Ranks take each stage in turn, so nothing waits, except on streams."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from triton.runtime import interpreter

from finback.kernels.all_reduce import fused
from finback.kernels.norm import rms_norm_reference, rms_norm_triton
from tests.kernels.inputs import GPU, assert_close, exact, randn
from tests.kernels.ranks import awkward_parts, connected, count_wrong, identity_residual

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy, on NaN
NEVER_SENT = "a rank never sent its part of an all-reduce"


def send_all(ranks, parts, shots):
    for mailboxes, x in zip(ranks, parts, strict=True):
        fused.push(mailboxes, x, shots)
    if shots == 2:
        for mailboxes, x in zip(ranks, parts, strict=True):
            fused.sum_share(mailboxes, x)


def received_sum(mailboxes, x, shots):
    residual = identity_residual(*x.shape)
    fused.receive_norm(mailboxes, x, shots, randn(x.shape[1]), 1e-6, residual)
    return residual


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
    send_all(ranks, parts, shots)
    for mailboxes, x in zip(ranks, parts, strict=True):
        assert count_wrong(received_sum(mailboxes, x, shots), wanted) == 0
        assert not mailboxes.gave_up()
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
    send_all(ranks, parts, shots)
    found = fused.receive_norm(ranks[1], parts[1], shots, *arguments, 128)
    assert_close(found.plain, rms_norm_reference(*wanted))
    assert_close(found.scales, unfused.scales)
    assert (found.data.float() != unfused.data.float()).float().mean() < 0.01  # ties, at most
    if has_residual:
        assert_close(arguments[2], wanted[3])


def test_a_rank_may_send_the_next_sum_before_the_others_have_read_this_one():
    """Sizes and forms change, so each sum's slots lie across those of the sums before it."""
    ranks, buffers = connected(2, 48)
    steps = [(5, 1), (1, 2), (2, 2), (6, 1), (1, 1), (4, 2), (3, 1)]
    parts = [awkward_parts(2, tokens, 48) for tokens, _ in steps]
    forms = [shots for _, shots in steps]
    for mailboxes in ranks:
        fused.push(mailboxes, parts[0][mailboxes.rank], forms[0])
    for step, shots in enumerate(forms):
        for mailboxes in ranks if shots == 2 else ():
            fused.sum_share(mailboxes, parts[step][mailboxes.rank])
        for mailboxes in ranks if step % 3 else reversed(ranks):
            found = received_sum(mailboxes, parts[step][mailboxes.rank], shots)
            assert count_wrong(found, fused.all_reduce_reference(list(parts[step]))) == 0
            if step + 1 < len(steps):
                fused.push(mailboxes, parts[step + 1][mailboxes.rank], forms[step + 1])
    assert (buffers == -1).all()


@pytest.mark.parametrize("shots", [1, 2])
def test_a_missing_rank_gives_nan_and_later_sums_do_not_wait(shots):
    (first, _), _ = connected(2, 48)
    x = randn(1, 48)
    for seconds in (1e-6, 3600):
        first.limit_waits(seconds, fatal=False)
        send_all([first], [x], shots)
        assert received_sum(first, x, shots).isnan().all()
        assert first.gave_up()


@pytest.mark.skipif(GPU, reason="the assertion would end this process's use of the GPU")
@pytest.mark.parametrize("shots", [1, 2])
def test_a_missing_rank_is_fatal_while_serving(shots, monkeypatch):
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, **fused.WITH_ASSERTIONS))
    (first, _), _ = connected(2, 48)
    first.limit_waits(1e-6, fatal=True)
    x = randn(1, 48)
    with pytest.raises(Exception, match=NEVER_SENT):
        send_all([first], [x], shots)
        received_sum(first, x, shots)


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_it_compiles_to_strong_vector_accesses_after_the_wait(card):
    done = run_module("compile_all_reduce", card)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    names = sorted(kernel["name"] for kernel in kernels)
    assert names == ["_push", "_push", "_receive_norm", "_receive_norm", "_sum_share"]
    for kernel in kernels:
        ptx = kernel["ptx"]
        receives = kernel["name"] != "_push"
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
