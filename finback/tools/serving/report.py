"""The figures of a load test, under the names and in the order that SGLang gives them."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from finback.arrays import Array
from finback.config import StartupError
from finback.tools.records import read_records
from finback.tools.serving.client import Trace

Figures = dict[str, Any]
TOTALS = {
    "Backend": "backend",
    "Traffic request rate": "request_rate",
    "Max request concurrency": "max_concurrency",
    "Successful requests": "completed",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total input text tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "Request throughput (req/s)": "request_throughput",
    "Input token throughput (tok/s)": "input_throughput",
    "Output token throughput (tok/s)": "output_throughput",
    "Peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "Peak concurrent requests": "max_concurrent_requests",
    "Total token throughput (tok/s)": "total_throughput",
    "Concurrency": "concurrency",
    "Accept length": "accept_length",
}
PERCENTILES = {"Median": 50, "P90": 90, "P95": 95, "P99": 99, "Max": 100}
LATENCIES = {
    "End-to-End Latency": ("E2E Latency", "Mean Median P90 P99"),
    "Time to First Token": ("TTFT", "Mean Median P99"),
    "Time per Output Token (excl. 1st token)": ("TPOT", "Mean Median P99"),
    "Inter-Token Latency": ("ITL", "Mean Median P95 P99 Max"),
}


def _key(statistic: str, name: str) -> str:
    return f"{statistic} {name} ms".lower().replace(" ", "_")


def _gaps(trace: Trace) -> Array:
    """Where the server counts the tokens of a chunk, they share its gap."""
    tokens = np.diff(trace.counts) if trace.counts else np.ones(len(trace.times[1:]), int)
    return (np.diff(trace.times) / tokens).repeat(tokens)


def _peaks(traces: list[Trace], gaps: list[Array]) -> Figures:
    start = min(trace.sent for trace in traces)
    arrivals = [
        np.append(t.times[:1], t.times[:1] + g.cumsum()) for t, g in zip(traces, gaps, strict=True)
    ]
    tokens = np.bincount((np.concatenate(arrivals) - start).astype(int), minlength=1)
    open_in = Counter(
        s for t in traces for s in range(int(t.sent - start), int(t.ended - start) + 1)
    )
    return {
        "max_output_tokens_per_s": float(tokens.max()),
        "max_concurrent_requests": max(open_in.values()),
    }


def figures_of(traces: list[Trace], duration: float) -> Figures:
    """`traces` are the successful requests, of which there must be one."""
    outputs = [trace.tokens or trace.prompt.output for trace in traces]
    read = sum(t.prompt.length for t in traces)
    written = sum(outputs)
    gaps = list(map(_gaps, traces))
    firsts = [trace.times[0] if trace.times else trace.ended for trace in traces]
    each = list(zip(traces, firsts, outputs, strict=True))
    seconds = {
        "E2E Latency": np.array([trace.ended - trace.sent for trace in traces]),
        "TTFT": np.array([first - trace.sent for trace, first, _ in each]),
        "TPOT": np.array([(trace.ended - first) / (n - 1) for trace, first, n in each if n > 1]),
        "ITL": np.concatenate(gaps),
    }
    rates = {"request": len(traces), "input": read, "output": written, "total": read + written}
    figures: Figures = {"duration": duration, "completed": len(traces), **_peaks(traces, gaps)}
    figures |= {"total_input_tokens": read, "total_output_tokens": written}
    figures |= {f"{name}_throughput": count / duration for name, count in rates.items()}
    for name, values in seconds.items():
        ms = 1000 * values if len(values) else np.zeros(1)
        figures |= {_key("Mean", name): float(ms.mean()), _key("Std", name): float(ms.std())}
        figures |= {
            _key(label, name): float(np.percentile(ms, q)) for label, q in PERCENTILES.items()
        }
    return figures | {"concurrency": float(seconds["E2E Latency"].sum() / duration)}


def print_report(figures: Figures) -> None:
    def line(label: str, value: Any) -> None:
        shown = f"{value:.2f}" if isinstance(value, float) else value
        print(f"{label + ':':<40} {shown:<10}")

    print(f"\n{' Serving Benchmark Result ':=^50}")
    shown = figures | {"request_rate": str(figures["request_rate"] or "inf")}
    shown["max_concurrency"] = figures["max_concurrency"] or "not set"
    for label, key in TOTALS.items():
        if shown[key] is not None:
            line(label, shown[key])
    for heading, (name, statistics) in LATENCIES.items():
        print(f"{heading:-^50}")
        for statistic in statistics.split():
            line(f"{statistic} {name} (ms)", figures[_key(statistic, name)])
    print("=" * 50)


def draw_chart(results: list[Path], chart: Path) -> None:
    """A line for each result file, whether ours or SGLang's."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise StartupError("a chart needs matplotlib: install finback[bench]") from None
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("TPOT", "TTFT"), strict=True):
        for path in results:
            keys = ("output_throughput", _key("Median", name))
            points = sorted(
                [run.get(key, (int, float)) for key in keys] for run in read_records(path)
            )
            axes.plot(*zip(*points, strict=True), marker="o", label=path.stem)
        axes.set(xlabel="Output tokens a second", ylabel=f"Median {name} (ms)", xlim=0, ylim=0)
        axes.legend()
    try:
        figure.savefig(chart)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot write {chart}: {error}") from error
    print(f"Drew {chart}")
