"""An engine on a fake runner, with as much of the front as it talks to."""

import os
from array import array
from collections import defaultdict
from itertools import count

from msgspec.structs import replace

from mmserve.callers import Share
from mmserve.engine.cache.features import FeatureCache
from mmserve.engine.cache.pages import PagePool
from mmserve.engine.capacity import Capacity
from mmserve.engine.engine import Engine
from mmserve.engine.scheduler import Scheduler
from mmserve.ipc.masks import Mask
from mmserve.ipc.messages import NeedPixels, Progress, Submit
from mmserve.ipc.recorder import Recorder
from mmserve.request import IMAGE_SLOT, Image, Request, Sampling
from mmserve_vision.layout import Clip, Layout, View, Work
from tests.engine.device import FakeRunner, mask_after, path_after, pixels_of, undisturbed
from tests.engine.layers import RecurrentLayers, WindowLayers

TILE_BYTES = 100
ADAPTER_SLOTS = 2
SEPARATOR = 500  # the text between an image's spans


def picture(name, tiles=1, tokens=20, runs=1):
    """A digest and a layout of `runs` spans with `tokens` rows each."""
    view = View((), ((0, 0),) * tiles)
    return name.encode(), Layout((1, 1), (view,), (tokens,) * runs)


def video(name, tiles):
    digest, layout = picture(name, tiles)
    return digest, replace(layout, clip=Clip(tuple(range(tiles)), (1, 1), 0))


def text(length, first=1000):
    """Ids that the model never draws."""
    return list(range(first, first + length))


def request(*parts, new=8, score_from=None, adapter=b"", grammar=False, **sampling):
    """Each part is a list of ids or a picture."""
    prompt, images = array("i"), []
    for part in parts:
        if isinstance(part, list):
            prompt.extend(part)
            continue
        (digest, layout), spans = part, []
        for length in layout.pieces:
            prompt.extend([SEPARATOR] if spans else [])
            spans.append((len(prompt), length))
            prompt.extend([IMAGE_SLOT] * length)
        images.append(Image(digest, layout, tuple(spans)))
    return Request(
        prompt=prompt.tobytes(),
        sampling=Sampling(max_new_tokens=new, **sampling),
        images=tuple(images),
        adapter=adapter,
        score_from=score_from,
        awaits_masks=grammar,
    )


class Rig:
    def __init__(
        self, runner=None, *, pages=64, tiles=16, staging_bytes=10**6, tile_cost=10, **capacity
    ):
        defaults = {"rows": 16, "step_tokens": 256}
        self.tile_cost = tile_cost
        self.capacity = Capacity(**defaults | capacity)
        self._sizes = pages, tiles, staging_bytes
        self._ids = count(1)
        self.requests, self.live, self.shares = {}, {}, {}
        self.answers, self.scores = defaultdict(list), defaultdict(dict)
        self.last_tokens, self.failures, self.drafted = {}, {}, []
        self._start_worker(runner or FakeRunner())

    def submit(self, request, share=None):
        id = next(self._ids)
        self.shares[id] = share or Share()
        self.requests[id] = self.live[id] = request
        self.engine.submit(Submit(id, request, share=self.shares[id]))
        self._note_mask(id)
        return id

    def abort(self, id):
        del self.live[id]
        self.engine.abort(id)

    def deliver(self, index=0):
        digest = self.wanted.pop(index)
        self.scheduler.features.deliver(digest, pixels_of(digest))

    def send_mask(self, index=0):
        self.engine.set_mask(self.masks.pop(index))

    def finish_filling(self):
        slot, digest = self.filling.pop(0)
        self.runner.adapters[slot] = pixels_of(digest)
        self.engine.adapters.loaded(slot)

    def turn_and_ask(self):
        """One turn, as the worker takes it."""
        busy = self.engine.turn()
        for slot, digest in self.engine.adapters.take_loads():
            self.runner.start_filling(slot)
            self.filling.append((slot, digest))
        return busy or bool(self.wanted or self.filling or self.masks)

    def turn(self):
        """One turn, after which all that it asked for arrives. False if all is quiet."""
        busy = self.turn_and_ask()
        while self.filling:
            self.finish_filling()
        while self.wanted:
            self.deliver()
        while self.masks:
            self.send_mask()
        return busy

    def finish(self, most_turns=20_000):
        assert not all(self.turn() for _ in range(most_turns)), "the engine never rests"
        assert not self.live, "the engine rests while requests wait"
        self.assert_everything_came_back()

    def serve(self, *requests):
        """Runs them together, checks their answers, and returns their cached token counts."""
        ids = [self.submit(request) for request in requests]
        self.finish()
        self.assert_undisturbed(*ids)
        return [self.last_tokens[id].cached_tokens for id in ids]

    def replace_worker(self, runner):
        """As after a death: replays every live request, and those of unfinished steps alone."""
        steps = self._recorder.steps_after(self._acknowledged)
        alone_until = {member.request: member.through for step in steps for member in step}
        self._start_worker(runner)
        for id, request in self.live.items():
            answer, share = self.answers[id], self.shares[id]
            start = request.prompt_length + len(answer) - 1 if answer else 0
            until = alone_until.get(id, 0)
            self.engine.submit(Submit(id, request, answer, until, share=share, alone_from=start))
            self._note_mask(id)

    def assert_undisturbed(self, *ids):
        for id in ids:
            assert id not in self.failures
            assert (self.answers[id], self.scores[id]) == undisturbed(self.requests[id])

    def assert_everything_came_back(self):
        scheduler, (_, tiles, _) = self.scheduler, self._sizes
        assert not (scheduler.running or scheduler.waiting or scheduler.suspects)
        assert not self.runner.unread
        assert self.load is None or not (self.load.running or self.load.pages_in_use)
        assert sorted(scheduler._free_rows) == list(range(1, self.capacity.rows + 1))
        for group in scheduler.caches.all:
            pool = group.pool
            assert sorted([*pool._blank, *pool._idle]) == [*range(1, pool.size + 1)]
            assert not any(pool._users)
            assert not any(kept for kept in vars(group).values() if isinstance(kept, dict | set))
        cache = scheduler.features
        idle = [slot for features in cache._idle for slot in features.slots]
        assert sorted(cache._free + idle) == list(range(1, tiles + 1))
        assert cache._staged_bytes == cache.tiles_in_use == 0
        assert all(features.pixels is None for features in cache._by_digest.values())

    def _start_worker(self, runner):
        pages, tiles, staging_bytes = self._sizes
        features = FeatureCache(tiles, staging_bytes, self._work_of)
        descriptor = Recorder.allocate(self.capacity.rows)
        self.runner, self._recorder = runner, Recorder(descriptor)
        os.close(descriptor)
        capacity, runner.layers = self.capacity, []
        if capacity.window_pages:
            runner.layers.append(WindowLayers(capacity.window, capacity.window_pages))
        if capacity.state_slots:
            runner.layers.append(RecurrentLayers(capacity.state_slots))
        self.scheduler = Scheduler(self.capacity, PagePool(pages), features)
        self.engine = Engine(self.scheduler, runner, self._recorder, self._receive, ADAPTER_SLOTS)
        self.filling, self.masks, self._last_masks = [], [], {}
        self.wanted, self.load, self._acknowledged = [], None, 0

    def _note_mask(self, id, guess=()):
        if not self.requests[id].awaits_masks:
            return
        last, answer = self._last_masks.get(id), self.answers[id]
        if not (last and last.at(len(answer), answer)):
            mask = Mask(id, len(answer), mask_after(answer), None, path_after(answer, list(guess)))
            self._last_masks[id] = mask
            self.masks.append(mask)

    def _work_of(self, layout):
        return Work(layout.tiles, (self.tile_cost,) * layout.tiles, 3 + layout.tiles * TILE_BYTES)

    def _receive(self, message):
        if isinstance(message, NeedPixels):
            self.wanted += message.digests
        if not isinstance(message, Progress):
            return
        assert message.step >= self._acknowledged
        self._acknowledged, self.load = message.step, message.load
        for score in message.scores:
            self.scores[score.request][score.position] = score.logprob
        for token in message.tokens:
            assert token.request in self.live
            if token.id is not None:
                self.answers[token.request].append(token.id)
            if token.drafts:
                self.drafted.append(token.drafts)
            if token.finish:
                self.last_tokens[token.request] = token
                del self.live[token.request]
        for id in dict.fromkeys(token.request for token in message.tokens):
            if id in self.live:
                self._note_mask(id, message.guesses.get(id, ()))
        for failure in message.failures:
            self.failures[failure.request] = failure
            del self.live[failure.request]
