"""Runs a plan together with the other ranks, each of which has the very same one."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from mmserve.engine.plan import Plan
from mmserve.errors import StartupError
from mmserve.models.sharded_decoder import ShardedDecoder
from mmserve.runner.parallel import group
from mmserve.runner.parallel.spread import SpreadTowers
from mmserve.runner.runner import ModelRunner
from mmserve.runner.store import Store


class GroupRunner(ModelRunner):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        assert store.spec.shard and isinstance(self._decoder, ShardedDecoder)
        self._sums = group.Sums()
        self._decoder.connect(self._sums)
        self._leads = store.spec.shard.rank == 0
        self._towers = SpreadTowers(store, self._encoder) if self._encoder else None
        self._failure: BaseException | None = None
        sizes = msgspec.structs.replace(store.plan, device="", device_name="")
        if not group.all_agree(zlib.crc32(msgspec.msgpack.encode(sizes)), self._device):
            raise StartupError("--tp-size needs GPUs that are alike, but their memory plans differ")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            with super()._failures():
                yield
        except Exception as error:
            self._failure = error
            raise

    def recover(self) -> None:
        """The others are waiting in a sum that this rank will never join, so the group must end."""
        raise self._failure or RuntimeError(
            f"a CUDA graph could not be captured (try --disable-cuda-graph): {sys.exception()}"
        )

    def warm_up(self, with_graphs: bool) -> None:
        with self._sums.rehearsing():
            super().warm_up(with_graphs and group.is_on_nccl())
        if not group.all_agree(self.graphs_to_capture, self._device):
            self._graphs.pending.clear()  # one has fallen back on a twin

    def capture_graph(self) -> None:
        with self._sums.rehearsing():
            super().capture_graph()

    def _encode(self, plan: Plan) -> None:
        if self._towers:
            self._towers.encode(plan.encodes)

    def _agree_on(self, drawn: torch.Tensor) -> None:
        """The leader's draws hold for all. As this is a sum, no step ends before every rank's."""
        drawn, last_tokens = drawn.view(-1), self._sampler.last_tokens
        both = torch.cat([drawn, last_tokens])
        group.all_reduce(both if self._leads else both.zero_())
        drawn.copy_(both[: len(drawn)])
        last_tokens.copy_(both[len(drawn) :])
        # Or the ranks' schedulers would learn of it at different times.
        self._outcome.tells_when_done = False
