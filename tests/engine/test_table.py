"""The scheduler's table of running requests."""

from pathlib import Path

from finback.engine.limits import Limits
from finback.engine.messages import Sampling, Submit
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.table import RequestTable


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_short_requests_take_little_memory_under_a_long_context_limit():
    """In huge pages these rows would take 512 MiB, where the kernel grants them."""
    table = RequestTable(Limits(1000, 2**20, 256, 8192))
    before = resident_bytes()
    rows = [table.add(Request(Submit(i, [i, 7], Sampling(5)), i, None), 0) for i in range(256)]
    assert resident_bytes() - before < 32 * 2**20
    assert table.tokens[rows, :3].tolist() == [[i, 7, 0] for i in range(256)]
