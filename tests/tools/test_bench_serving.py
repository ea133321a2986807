"""The load client's figures, against a server whose delays are known."""

import json
import subprocess
import sys

import pytest

from finback.tools import run
from finback.tools.serving.client import Trace
from finback.tools.serving.report import figures_of
from finback.tools.serving.workloads import Prompt

FIRST, GAP = 0.6, 0.15


@pytest.fixture
def bench(checkpoint, tmp_path):
    command = [sys.executable, "-m", "tests.paced", str(FIRST), str(GAP)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        port, results = server.stdout.readline().strip(), tmp_path / "results.jsonl"

        words = checkpoint("llama-3")

        def figures(flags, *more):
            fixed = f"--port {port} --model m --tokenizer {words} --output-file {results}"
            lengths = (
                "--dataset-name random --random-input 20 --random-output 5 --random-range-ratio 1"
            )
            run("bench_serving", [*f"{fixed} {lengths} --warmup-requests 0 {flags}".split(), *more])
            return list(map(json.loads, results.read_text().splitlines()))

        yield figures
        server.kill()


@pytest.mark.parametrize(("backend", "step"), [("vllm", 1), ("sglang", 2)])
def test_each_figure_is_what_the_delays_imply(bench, capsys, backend, step):
    """On /generate the tokens come in pairs, which share their gap."""
    flags = f"--backend {backend} --num-prompt 6 --max-concurrency 3"
    (found,) = bench(flags, "--extra-request-body", json.dumps({"step": step}))
    whole = FIRST + 4 * GAP
    counts = {"completed": 6, "total_input_tokens": 120, "total_output_tokens": 30, "failed": 0}
    counts |= {"total_output_tokens_retokenized": 30, "max_concurrent_requests": 6}
    assert {name: found[name] for name in counts} == counts
    timed = {"duration": 2 * whole, "concurrency": 3, "request_throughput": 3 / whole}
    timed |= {
        "input_throughput": 60 / whole,
        "output_throughput": 15 / whole,
        "total_throughput": 75 / whole,
    }
    for name, seconds in {"e2e_latency": whole, "ttft": FIRST, "tpot": GAP, "itl": GAP}.items():
        timed |= {f"{statistic}_{name}_ms": 1000 * seconds for statistic in ("mean", "median")}
    assert {name: found[name] for name in timed} == pytest.approx(timed, rel=0.1)
    assert "Successful requests:                     6 " in capsys.readouterr().out


def test_percentiles_and_peaks_of_exact_times():
    """Request i is sent at i / 10, and gets three tokens, the first after 1 + i / 100."""
    starts = [(i / 10, i / 10 + 1 + i / 100) for i in range(101)]
    traces = [
        Trace(Prompt("", 1, 3), sent, first + 0.04, [first, first + 0.01, first + 0.04])
        for sent, first in starts
    ]
    found = figures_of(traces, 10)
    wanted = {
        "p99_ttft_ms": 1990,
        "p90_e2e_latency_ms": 1940,
        "p99_e2e_latency_ms": 2030,
        "p99_tpot_ms": 20,
    }
    wanted |= {"p95_itl_ms": 30, "p99_itl_ms": 30, "max_itl_ms": 30, "mean_itl_ms": 20}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    two = [
        Trace(Prompt("", 1, 3), 0, 1.5, [0.5, 1.2, 1.5]),
        Trace(Prompt("", 1, 2), 1.1, 2.5, [1.9, 2.5]),
    ]
    assert [
        figures_of(two, 3)[name] for name in ("max_output_tokens_per_s", "max_concurrent_requests")
    ] == [3, 2]


def test_a_sweep_of_arrival_rates_is_drawn(bench, tmp_path):
    slow, fast = bench(f"--num-prompts 30 --request-rate 20 inf --plot {tmp_path / 'chart.svg'}")
    assert 0.9 < slow["duration"] - fast["duration"] < 2.2  # 29 gaps of 50 ms on average
    assert "Median TPOT" in (tmp_path / "chart.svg").read_text()


def test_failed_requests_are_counted_and_explained(bench, capsys):
    with pytest.raises(SystemExit, match="2 requests failed"):
        bench("--backend vllm --num-prompts 10", "--extra-request-body", '{"flaky": true}')
    report = capsys.readouterr().out
    assert (
        "Failed requests: 2 with status 503: full" in report
        and "requests:                     8 " in report
    )
