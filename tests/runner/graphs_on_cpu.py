"""Pads steps and replays stages on the CPU, with all that a CUDA graph would freeze kept frozen."""

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

from mmserve.runner import runner
from mmserve.runner.buckets import Buckets
from mmserve_kernels import fallback, rope
from mmserve_kernels.attention import twin as attention
from mmserve_kernels.attention.shapes import free_queries
from tests.parity.comparing import DEVICE

_WAITS_FOR_THE_DEVICE = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select"}
_COPIES_FROM_THE_HOST = {"lift_fresh"}


class Graph(TorchDispatchMode):
    """Keeps each operation with the very tensors and numbers that it was captured with."""

    def __init__(self):
        super().__init__()
        self._operations = []

    def capture_begin(self, *_, **__):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in _WAITS_FOR_THE_DEVICE | _COPIES_FROM_THE_HOST
        if name in ("index", "index_put_"):
            assert all(each is None or each.dtype != torch.bool for each in args[1])
        return self.record(operation, *args, **kwargs or {})

    def record(self, operation, /, *args, **kwargs):
        with _disable_current_modes():
            result = operation(*args, **kwargs)
        self._operations.append((partial(operation, *args, **kwargs), _tensors(result)))
        return result

    def replay(self):
        for for_one_step in attention._divide, rope._look_up:
            for_one_step.cache_clear()
        for operation, targets in self._operations:
            for target, result in zip(targets, _tensors(operation()), strict=True):
                if result.data_ptr() != target.data_ptr():
                    target.copy_(result)


def _tensors(result):
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]


def _twin_as_one_operation(kernel, twin, operand):
    graph = _get_current_dispatch_mode()
    return partial(graph.record, twin) if graph else twin


def is_capturing():
    if DEVICE == "cuda":
        return torch.cuda.is_current_stream_capturing()
    return _get_current_dispatch_mode() is not None


def use_graphs(monkeypatch):
    """For the runners that are made from now on. A GPU needs none of this."""
    if DEVICE == "cuda":
        return
    real_warm_up, real_choice = runner.ModelRunner.warm_up, fallback.kernel_or_twin

    def warm_up(self, with_graphs):
        groups = (each.heads // each.kv_heads for each in self._decoder.spec.attention)
        self._inputs._gatherer.decode_queries = free_queries(max(groups))
        with monkeypatch.context() as patch:
            patch.setattr(self, "_device", SimpleNamespace(type="cuda"))
            patch.setattr(self, "_encoder", None)
            patch.setattr(runner, "trial", nullcontext)
            patch.setattr(torch.cuda, "synchronize", lambda: None)
            real_warm_up(self, with_graphs)

    def padded(rows, tokens, tiles, _, *rest):
        return Buckets(rows, tokens, tiles, True, *rest)

    monkeypatch.setattr(runner.ModelRunner, "warm_up", warm_up)
    monkeypatch.setattr(runner, "Buckets", padded)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    for name, module in list(sys.modules.items()):
        if name.startswith("mmserve") and vars(module).get("kernel_or_twin") is real_choice:
            monkeypatch.setattr(module, "kernel_or_twin", _twin_as_one_operation)
