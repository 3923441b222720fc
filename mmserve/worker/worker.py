"""The engine worker process. It stands by until it is activated, and then serves until it dies."""

import gc
import socket
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

from mmserve import container
from mmserve.engine.cache.indexer import Indexer
from mmserve.engine.engine import Engine
from mmserve.faults import Fault, parse_faults
from mmserve.ipc.channel import Channel, close_all
from mmserve.ipc.interning import Interned
from mmserve.ipc.messages import (
    Abort,
    Activate,
    Active,
    Boot,
    DropAdapter,
    FlushCaches,
    Handed,
    Loading,
    Masks,
    Message,
    Ready,
    Submit,
    ToWorker,
    Warm,
)
from mmserve.ipc.recorder import Recorder
from mmserve.runner.checksums import StoreChecksums
from mmserve.runner.device import select_device
from mmserve.runner.runner import ModelRunner
from mmserve.runner.store import Store
from mmserve.worker.boot import await_boot
from mmserve.worker.chores import Chores, Filled, HostAdapter, Mail, Upload
from mmserve.worker.fatal import report_fatal
from mmserve.worker.injector import FaultyRunner
from mmserve.worker.patience import Patience
from mmserve.worker.sizing import build_scheduler

_IDLE_BEAT_SECONDS = 0.1
_MAIL_SECONDS = 0.1  # between two steps, so that a flood of requests stops no stream
_POLL_SECONDS = 0.0002  # since a device that falls idle sends no mail
_CAPTURE_SHARE = 0.2  # of the time, while a replacement is already serving


def main(sock: socket.socket) -> None:
    channel = Channel(sock, ToWorker)
    with report_fatal(channel), torch.inference_mode():
        boot, descriptors = await_boot(channel)
        worker = Worker(channel, boot, Handed.of(boot, descriptors))
        close_all(descriptors)
        worker.run()


class Worker:
    def __init__(self, channel: Channel, boot: Boot, handed: Handed) -> None:
        rank = boot.spec.shard.rank if boot.spec.shard else 0
        self._channel, self._recorder = channel, Recorder(handed.recorder, rank)
        device = select_device(boot.store.plan.device if boot.store else boot.settings.device)
        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        else:
            threads = min(torch.get_num_threads(), container.cores())
            torch.set_num_threads(max(1, threads // boot.settings.seats))
        if boot.store:
            self._store = Store.attach(boot.spec, boot.store, handed.store)
            self._check_weights()  # also so that a takeover finds the check's kernel loaded
        else:
            self._store = Store.load(boot, channel)
        faults = parse_faults(boot.settings.inject_fault)
        self._runner = self._build_runner(faults)
        self._runner.warm_up(with_graphs=not boot.settings.disable_cuda_graph)
        self._graphs = self._runner.graphs_to_capture
        self._next_capture = 0.0
        if device.type == "cpu":
            # A step can take minutes there. It is slow, not hung, as long as layers finish.
            for layer in self._store.model.layers():
                layer.register_forward_hook(lambda *_: self._recorder.beat())

        self._scheduler = build_scheduler(self._store, not boot.settings.disable_radix_cache)
        self._engine = Engine(
            self._scheduler, self._runner, self._recorder, self._report, boot.spec.adapter_slots
        )
        caches, features = self._scheduler.caches, self._scheduler.features
        self._indexer: Indexer | None = None
        if index := self._store.index:
            self._indexer = Indexer(index, StoreChecksums(self._store), caches, features)
        self._chores = Chores(
            channel, self._recorder, self._store, self._runner, self._engine, features, faults
        )
        self._inbox: SimpleQueue[Mail] = SimpleQueue()
        self._filled = self._inbox
        self._masks = Interned()

    def run(self) -> None:
        gc.freeze()  # or a full collection would walk all of PyTorch between two steps
        sys.setswitchinterval(0.0005)
        threading.Thread(target=self._listen, daemon=True).start()
        self._report(Ready(self._store.plan))
        if not self._graphs:
            self._report(Warm())
        self._serve()

    def _build_runner(self, faults: list[Fault]) -> ModelRunner:
        return FaultyRunner(self._store, faults) if faults else ModelRunner(self._store)

    def _report(self, message: Message) -> None:
        self._channel.send(message)

    def _serve(self) -> None:
        while True:
            self._recorder.beat()
            busy = self._turn()
            self._await_masks()
            if self._may_capture():
                self._capture_graph()
            elif not busy:
                with suppress(Empty):
                    self._handle(self._inbox.get(timeout=_IDLE_BEAT_SECONDS))
            deadline = time.monotonic() + _MAIL_SECONDS
            while not self._inbox.empty() and time.monotonic() < deadline:
                self._handle(self._inbox.get())

    def _await_masks(self) -> None:
        patience = Patience(time.monotonic())
        while (holdup := self._engine.holdup()) and patience.lasts(holdup, time.monotonic()):
            with suppress(Empty):
                self._handle(self._inbox.get(timeout=_POLL_SECONDS))

    def _turn(self) -> bool:
        busy = self._engine.turn()
        if self._indexer:
            self._indexer.after_turn(self._engine.reported, not (busy or self._scheduler.running))
        loads = self._engine.adapters.take_loads()
        for slot, digest in loads:
            self._chores.begin_fill(slot, digest, self._filled.put)
        return busy or bool(loads)

    def _listen(self) -> None:
        with report_fatal(self._channel):
            select_device(self._store.plan.device)  # each thread has its own current device
            while True:
                self._inbox.put(self._chores.receive())

    def _handle(self, message: Mail) -> None:
        match message:
            case Submit():
                self._chores.submit(message)
            case Abort():
                self._engine.abort(message.id)
            case FlushCaches():
                self._scheduler.caches.flush()
                self._scheduler.features.flush()
                if self._indexer:
                    self._indexer.begin_epoch(message.epoch)
            case Masks():
                for mask in message.unpack(self._masks):
                    self._engine.set_mask(mask)
            case Activate():
                self._take_over(message)
            case Upload():
                self._chores.finish_upload(message)
            case HostAdapter():
                self._chores.add_adapter(message)
            case DropAdapter():
                self._chores.drop_adapter(message.digest)
            case Filled():
                self._chores.finish_fill(message)

    def _take_over(self, message: Activate) -> None:
        began = time.monotonic()
        self._check_weights()
        self._runner.take_over()
        self._runner.run_canary(with_image=bool(message.convict.images))
        checked = time.monotonic()
        kept: dict[str, int] = {}
        damaged = 0
        if self._indexer:
            kept, damaged = self._indexer.take_over(message.cache_epoch, message.convict)
        if message.batch_cap:
            self._scheduler.batch_cap.lower(message.batch_cap, message.batch_cap_seconds)
        self._report(Active(checked - began, time.monotonic() - checked, kept, damaged))
        self._next_capture = time.monotonic() + 1  # the replay comes first

    def _check_weights(self) -> None:
        if not self._store.weights_are_intact():
            raise RuntimeError("the weights' checksum is wrong")

    def _may_capture(self) -> bool:
        """Never during a trial, whose suspect would be blamed if the capture killed the worker."""
        is_due = self._runner.graphs_to_capture and time.monotonic() >= self._next_capture
        return bool(is_due) and not (self._scheduler.suspects or self._engine.on_trial)

    def _capture_graph(self) -> None:
        self._engine.settle()  # a deferred draw needs the buffers that a capture overwrites
        started = time.monotonic()
        self._runner.capture_graph()
        if self._scheduler.running:
            self._next_capture = started + (time.monotonic() - started) / _CAPTURE_SHARE
        left = self._runner.graphs_to_capture
        self._report(Loading("Capturing CUDA graphs", self._graphs - left, self._graphs))
        if not left:
            self._report(Warm())
