"""Where a rank's time goes."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch

NUM_LISTED = 15


class Profiler:
    """Torch's profiler, between two control calls."""

    def start(self) -> None:
        self._profile = torch.profiler.profile(acc_events=True)
        self._profile.start()

    def stop(self, trace: str | None = None) -> None:
        """Print the costliest kernels, and write a trace for Perfetto if a path is given."""
        self._profile.stop()
        if trace:
            self._profile.export_chrome_trace(trace)
        print("\n".join(_costliest(self._profile.events())), flush=True)
        del self._profile


def _microseconds(events: Any) -> list[tuple[str, Any]]:
    """Kernels start early and wait, so each is charged from the end of the one before it."""
    kernels = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    if not kernels:  # on a CPU, torch's operations
        return [(event.name, event.self_cpu_time_total) for event in events]
    times = []
    for before, kernel in pairwise(sorted(kernels, key=lambda event: event.time_range.end)):
        start = max(before.time_range.end, kernel.time_range.start)
        name = f"{kernel.name[:40]} after {before.name[:20]}"
        times.append((name, kernel.time_range.end - start))
    return times


def _costliest(events: Any) -> list[str]:
    spent: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for name, microseconds in _microseconds(events):
        spent[name] += microseconds
        calls[name] += 1
    return [
        f"{total / spent.total():6.1%} {calls[name]:6} x {total / calls[name]:9.1f} us  {name}"
        for name, total in spent.most_common(NUM_LISTED)
    ]
