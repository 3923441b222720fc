"""Lets the caches outlive their worker: seals what is published, and takes over what verifies.

A checksum must not vouch for damage that a dying worker has done. So it is queued behind the step
in flight, and sealed only once a later step has been reported. Whatever the fatal steps wrote
therefore came after every sealed checksum.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import numpy as np
from msgspec import Struct

from mmserve.engine.cache.features import FeatureCache
from mmserve.engine.cache.groups import CacheGroups
from mmserve.engine.cache.index import Index, Labels
from mmserve.engine.cache.pages import PagePool
from mmserve.ipc.messages import Convict

# Checksums are taken in batches, since a launch takes the host a few hundredths of a small step.
BATCH_STEPS, _BATCH_PAGES = 16, 128
_STEPS_TO_SEAL = 2  # the one in flight, and one after it


class Checksums(Protocol):
    def start(self, pool: str, slots: np.ndarray) -> Callable[[], np.ndarray]:
        """Queues them behind the steps so far, and returns what waits for them."""

    def all_alike(self, numbers: np.ndarray) -> np.ndarray:
        """Which of them every rank has."""


class _Batch(Struct):
    due: int
    index: Index
    labels: Labels
    checksums: Callable[[], np.ndarray]


class Indexer:
    def __init__(
        self,
        memory: dict[str, np.ndarray],
        checksums: Checksums,
        caches: CacheGroups,
        features: FeatureCache,
    ) -> None:
        """`memory` has each pool's rows. Another worker may be using them until `take_over`."""
        self._checksums, self._features = checksums, features
        groups = {"full": caches.full, "window": caches.window, "state": caches.state}
        self._pools: dict[str, PagePool | FeatureCache] = {
            **{name: group.pool for name, group in groups.items() if group},
            "features": features,
        }
        self._indexes = {name: Index(memory[name], epoch=0) for name in self._pools}
        self._batches: deque[_Batch] = deque()
        self._next_batch = 0

    def take_over(self, epoch: int, convict: Convict) -> tuple[dict[str, int], int]:
        """Call it while the caches are empty. Returns the slots kept by pool, and those damaged."""
        self.begin_epoch(epoch)
        for index in self._indexes.values():
            index.drop_authors(convict.requests)
        waits = {name: self._checksums.start(name, i.sealed()) for name, i in self._indexes.items()}
        damaged = 0
        for name, index in self._indexes.items():
            damaged += index.verify(waits[name](), self._checksums.all_alike)
            self._pools[name].inherit(index)
        for digest in convict.images:
            self._features.forget(digest)
        return {name: len(index.sealed()) for name, index in self._indexes.items()}, damaged

    def begin_epoch(self, epoch: int) -> None:
        for index in self._indexes.values():
            index.epoch = epoch

    def after_turn(self, reported: int, is_idle: bool) -> None:
        """At most one step after `reported` is in flight. None follows, if the engine idles."""
        fresh_pages = len(self._indexes["full"].fresh)
        if is_idle or reported >= self._next_batch or fresh_pages >= _BATCH_PAGES:
            self._next_batch = reported + BATCH_STEPS
            self._start_batch(reported + _STEPS_TO_SEAL)
        while self._batches and (is_idle or self._batches[0].due <= reported):
            batch = self._batches.popleft()
            batch.index.seal(batch.labels, batch.checksums())

    def _start_batch(self, due: int) -> None:
        for name, index in self._indexes.items():
            if index.fresh:
                labels = index.take_fresh()
                checksums = self._checksums.start(name, np.fromiter(labels, np.int64))
                self._batches.append(_Batch(due, index, labels, checksums))
