"""CUDA graphs by key."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch


class Job(NamedTuple):
    """Work that may become a graph. It reads and writes only buffers that outlive it."""

    key: Hashable
    run: Callable[[], object]


class Graphs:
    """All of a rank's graphs. They share one memory pool, so only one may run at a time."""

    def __init__(self) -> None:
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, job: Job) -> None:
        """Replay the job if it was captured, and else run it eagerly."""
        if graph := self.captured.get(job.key):
            graph.replay()
        else:
            job.run()

    def capture(self, jobs: Iterable[Job]) -> None:
        """The largest should come first, so that the others fit in its memory."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for job in jobs:
                if not self.captured:
                    job.run()  # cuBLAS sets up a stream on first use
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                job.run()
                graph.capture_end()
                self.captured[job.key] = graph
        torch.cuda.synchronize()
