import threading
from types import SimpleNamespace

import triton

from finback.kernels import device


def test_kernels_keep_only_launchers_that_were_imported_alone(monkeypatch):
    """Triton 3.6 may hand a thread the launcher that another thread is importing."""
    events = []

    class Kernel(SimpleNamespace):
        def __getitem__(self, grid):
            events.append(("loaded", self.src, threading.get_ident()))

    def build(src, metadata):
        events.append(("built", src, None))

    driver = SimpleNamespace(active=SimpleNamespace(launcher_cls=build))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    device.load([Kernel(src=number, metadata=None) for number in range(20)])
    assert sorted(events[:20]) == [("built", number, None) for number in range(20)]
    assert events[20:] == [("loaded", number, threading.get_ident()) for number in range(20)]
