"""A rig whose fake device, and an index of it, outlive each worker."""

import numpy as np

from mmserve.engine.cache.index import ROW_WORDS
from mmserve.engine.cache.indexer import Indexer
from mmserve.ipc.messages import Convict
from tests.engine.layers import RecurrentLayers, WindowLayers
from tests.engine.rig import Rig

JUNK = 7.0


class SurvivingRig(Rig):
    def __init__(self, *arguments, **sizes):
        self.runner, self.convict, self.epoch = None, Convict(), 0
        super().__init__(*arguments, **sizes)

    def turn_and_ask(self):
        busy = super().turn_and_ask()
        self.indexer.after_turn(self.engine.reported, is_idle=not (busy or self.scheduler.running))
        return busy

    def scribble(self, pool, slots):
        for slot in slots:
            is_a_page = pool in ("full", "window")
            self.pools[pool][slot] = [JUNK] * len(self.pools[pool][slot]) if is_a_page else JUNK

    def scribble_at_random(self, random):
        for name, rows in self.memory.items():
            some = [slot for slot in range(len(rows)) if random.random() < 0.1]
            if name in self.pools:
                self.scribble(name, some)
            for _ in some:
                words = random.choice([slice(None), slice(4), random.randrange(ROW_WORDS)])
                rows[random.randrange(len(rows)), words] = random.choice(rows)[words]

    def start(self, pool, slots):
        """As on a device, they see all the steps that have been launched."""
        sums = [hash(repr(self.pools[pool][slot])) for slot in slots.tolist()]
        return lambda: np.array(sums, np.int64)

    def all_alike(self, numbers):
        return np.ones(len(numbers), bool)

    def _start_worker(self, runner):
        old = self.runner
        super()._start_worker(runner)
        if old:
            runner.kv, runner.features, runner.layers = old.kv, old.features, old.layers
        else:
            (pages, tiles, _), capacity = self._sizes, self.capacity
            sizes = {"full": pages, "window": capacity.window_pages, "features": tiles}
            sizes["state"] = capacity.state_slots
            self.memory = {n: np.zeros((s + 1, ROW_WORDS), np.uint64) for n, s in sizes.items()}
        self.pools = {"full": runner.kv, "features": runner.features}
        for layers in runner.layers:
            match layers:
                case WindowLayers():
                    self.pools["window"] = layers.kv
                case RecurrentLayers():
                    self.pools["state"] = layers.states
        self.indexer = Indexer(self.memory, self, self.scheduler.caches, self.scheduler.features)
        self.kept, self.damaged = self.indexer.take_over(self.epoch, self.convict)
