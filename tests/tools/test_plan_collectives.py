"""`finback plan` estimates the time in collectives, and compares layouts."""

import re

import pytest

from finback.config import Options
from finback.config.collectives import AMPERE, HOPPER, collective_seconds
from finback.tools import run
from tests.checkpoints import CONFIGS

NCCL = {"disable_custom_all_reduce": True}


def microseconds(links=HOPPER, **flags):
    """For one token of Llama-3-8B, which is 8 KiB and so has a published timing."""
    options = Options(str(CONFIGS / "Meta-Llama-3-8B"), **flags)
    return 1e6 * collective_seconds(options, options.model_config(), links, tokens=1)


def plan(capsys, model, flags):
    run("plan", ["--model-path", str(CONFIGS / model), *flags.split()])
    return capsys.readouterr().out


def test_a_step_has_two_sums_a_layer_and_one_for_the_embedding():
    logits_and_samples = 19.2 + 16.0
    assert microseconds(tp_size=8, **NCCL) == pytest.approx(65 * 16.0 + logits_and_samples, abs=0.1)
    assert microseconds(AMPERE, tp_size=8, **NCCL) > 65 * 21.3
    saved = microseconds(tp_size=8, **NCCL) - microseconds(tp_size=8)
    assert saved == pytest.approx(65 * (16.0 - 3.6))
    assert microseconds(dp_size=8) == 0


def test_dp_attention_gathers_and_scatters_in_every_layer():
    found = microseconds(tp_size=4, dp_size=4, enable_dp_attention=True)
    assert found == pytest.approx(64 * 19.0)


def test_a_sum_between_nodes_is_slower_and_never_fused():
    across = microseconds(tp_size=16)
    assert across == microseconds(tp_size=16, **NCCL) > microseconds(tp_size=8, **NCCL)


def test_plan_marks_the_estimate_and_leaves_it_out_for_one_gpu(capsys):
    report = plan(capsys, "Meta-Llama-3-8B", "--tp 8")
    floor, total = re.search(
        r"(\S+) ms.*\n  with collectives \(an estimate\): +(\S+)", report
    ).groups()
    assert float(total) - float(floor) == pytest.approx(microseconds(tp_size=8) / 1000, abs=0.01)
    assert "Conversations" not in report
    assert "collectives" not in plan(capsys, "Meta-Llama-3-8B", "--tp 1")


def test_dp_attention_holds_most_of_a_latent_cache_and_plain_tp_is_fastest(capsys):
    report = plan(capsys, "DeepSeek-V2", "--tp 8 --context-length 32768")
    pool = int(re.search(r"KV pool: +([\d,]+)", report)[1].replace(",", ""))
    assert re.search(rf"\n  --tp 8 +{pool // 32768} ", report)
    assert "--tp 4" not in report  # its replicas would not fit
    assert "Most conversations: --tp 8 --enable-dp-attention" in report
    assert report.endswith("Fastest for one: --tp 8\n")


def test_replicas_are_compared_and_a_length_that_never_fits_is_said_so(capsys):
    flags = "--dp-size 2 --context-length 8192 --max-total-tokens"
    report = plan(capsys, "Meta-Llama-3-8B", f"{flags} 16384")
    assert re.search(r"\n  --tp 2 +2 .*\n  --tp 1 --dp-size 2 +4 ", report, re.S)
    assert "No layout of these GPUs holds" in plan(capsys, "Meta-Llama-3-8B", f"{flags} 4096")


def test_a_sliding_window_holds_more_conversations(capsys):
    mistral = '--json-model-override-args {"model_type":"mistral","sliding_window":1024}'
    flags = f"--context-length 8192 --max-total-tokens 16384 {mistral}"
    pages_each = 1024 // 64 + 2
    assert re.search(rf"--tp 1 +{256 // pages_each} ", plan(capsys, "Meta-Llama-3-8B", flags))
