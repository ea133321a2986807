"""Where a rank's time goes."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch

LISTED = 15


_running: list[Any] = []


def start_profiler() -> None:
    _running.append(torch.profiler.profile(acc_events=True))
    _running[0].start()


def stop_profiler(trace: str | None = None) -> None:
    """Print the costliest kernels, and write a trace for Perfetto if a path is given."""
    profiler = _running.pop()
    profiler.stop()
    if trace:
        profiler.export_chrome_trace(trace)
    print("\n".join(_costliest_kernels(profiler)), flush=True)


def _costliest_kernels(profiler: Any) -> list[str]:
    """Kernels start early and wait, so each is charged from the end of the one before it."""
    events, spent, calls = profiler.events(), Counter[str](), Counter[str]()
    kernels = [e for e in events if e.device_type == torch.autograd.DeviceType.CUDA]
    for before, kernel in pairwise(sorted(kernels, key=lambda e: e.time_range.end)):
        name = f"{kernel.name[:40]} after {before.name[:20]}"
        spent[name] += kernel.time_range.end - max(before.time_range.end, kernel.time_range.start)
        calls[name] += 1
    for event in () if kernels else events:  # on a CPU, torch's operations
        spent[event.name] += event.self_cpu_time_total
        calls[event.name] += 1
    return [
        f"{total / spent.total():6.1%} {calls[name]:6} x {total / calls[name]:9.1f} us  {name}"
        for name, total in spent.most_common(LISTED)
    ]
