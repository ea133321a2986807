"""The host memory that ranks may use: the machine's, or less if a cgroup limits it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from finback.config.roofline import GIB

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
PROCESS_BYTES = GIB // 3  # of a rank with no weights: 0.3 GiB is its own, measured with torch 2.14


class _Files(NamedTuple):
    """What one version of cgroups calls things."""

    limit: str
    usage: str
    cache_keys: tuple[str, str]  # in memory.stat: the page cache, which the kernel can take back


VERSION_1 = _Files(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
VERSION_2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file"))


def _cgroups() -> Iterator[tuple[Path, _Files]]:
    """This process's and all above it. A container sees its own as the root."""
    lines = MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root = CGROUPS
            files = VERSION_2
        elif "memory" in controllers.split(","):
            root = CGROUPS / "memory"
            files = VERSION_1
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            yield root / level, files


def _limited_cgroups() -> Iterator[tuple[int, Path, _Files]]:
    for folder, files in _cgroups():
        # That level may not be mounted here, or its limit may be "max".
        with suppress(OSError, ValueError):
            yield int((folder / files.limit).read_text()), folder, files


def host_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _, _ in _limited_cgroups())])


def free_host_memory() -> int:
    free = psutil.virtual_memory().available
    for limit, folder, files in _limited_cgroups():
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        page_cache = sum(int(stats.get(key, 0)) for key in files.cache_keys)
        free = min(free, limit - int((folder / files.usage).read_text()) + page_cache)
    return max(free, 0)
