"""CUDA graphs by key. Their work reads and writes only buffers that outlive it."""

from collections.abc import Callable, Hashable, Iterable

import torch

Work = Callable[[], object]


class Graphs:
    def __init__(self) -> None:
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """Replay the work if it was captured, and else do it."""
        (self.captured[key].replay if key in self.captured else work)()

    def capture(self, jobs: Iterable[tuple[Hashable, Work]]) -> None:
        """The largest should come first, so that the others fit in its memory."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for key, work in jobs:
                if not self.captured:
                    work()  # cuBLAS sets up a stream on first use
                graph = self.captured[key] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                work()
                graph.capture_end()
        torch.cuda.synchronize()
