"""CUDA graphs, captured one at a time. Work that has no graph yet is launched from Python."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Stage = Callable[[Any], None]

# cuDNN is the fastest, but takes most of a second to plan a new shape: it runs only in graphs.
_EAGER_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_GRAPH_ATTENTION = [SDPBackend.CUDNN_ATTENTION, *_EAGER_ATTENTION]


class Graphs:
    """A stage is a function of a size. It keeps its inputs and results in fixed buffers."""

    def __init__(self) -> None:
        self.pending: deque[tuple[Stage, Hashable]] = deque()
        self._captured: dict[tuple[Stage, Hashable], torch.cuda.CUDAGraph] = {}
        self._pool: Any = None

    def has(self, stage: Stage, size: Hashable) -> bool:
        return (stage, size) in self._captured

    def run(self, stage: Stage, size: Hashable) -> None:
        if graph := self._captured.get((stage, size)):
            graph.replay()
        else:
            with sdpa_kernel(_EAGER_ATTENTION):
                stage(size)

    def capture_next(self) -> None:
        """The buffers must hold padding, since the stage really runs once."""
        stage, size = self.pending.popleft()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with sdpa_kernel(_GRAPH_ATTENTION, set_priority=True):
            stage(size)  # libraries load and plan on first use, which a capture forbids
            # Another thread uploads pixels meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                stage(size)
            finally:
                graph.capture_end()
        self._captured[stage, size] = graph
