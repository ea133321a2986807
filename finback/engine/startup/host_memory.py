"""The memory that ranks on a CPU may use: the machine's, or less if a cgroup limits it."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from finback.config.roofline import GIB

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
PROCESS_BYTES = GIB // 3  # of a rank with no weights: 0.3 GiB is its own, measured with torch 2.14


def _limit_files() -> Iterator[Path]:
    """Of this process's cgroup and all above it. A container sees its own as the root."""
    lines = MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            root = CGROUPS
            name = "memory.max"
        elif "memory" in controllers.split(","):
            root = CGROUPS / "memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            yield root / level / name


def host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        try:
            limits.append(int(file.read_text()))
        except (OSError, ValueError):  # that level is not mounted here, or its limit is "max"
            continue
    return min(limits)
