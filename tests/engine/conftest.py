from types import SimpleNamespace

import pytest

from mmserve.engine import throttle


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The engine's time, which passes only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(throttle, "time", clock)
    return clock
