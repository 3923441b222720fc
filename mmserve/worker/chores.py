"""What a worker does for requests outside any step: intake, uploads, and filling adapters' slots.

Each is on the recorder while it lasts. Uploads and fills run on threads of their own, beside the
steps. One that raises there is tried again alone, on the main thread and with no step in flight.
While anybody is on trial all run that way, so that a death has only one possible cause.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from mmserve.engine.bisector import describe_error
from mmserve.engine.cache.features import FeatureCache
from mmserve.engine.engine import Engine
from mmserve.faults import Fault, fail_at
from mmserve.ipc.channel import Channel
from mmserve.ipc.messages import AddAdapter, Message, Pixels, Submit
from mmserve.ipc.recorder import Chore, Recorder, Task, Thread
from mmserve.models.spec import PackedAdapter
from mmserve.runner.adapter_pool import AdapterPool, Mapped
from mmserve.runner.device import select_device
from mmserve.runner.encoders.staged_image import StagedImage
from mmserve.runner.runner import ModelRunner
from mmserve.runner.store import Store
from mmserve.worker.fatal import report_fatal
from mmserve.worker.uploader import Uploader

log = logging.getLogger(__name__)


@dataclass
class Upload:
    pixels: Pixels
    descriptor: int
    submission: Submit | None
    staged: StagedImage | None = None


@dataclass
class HostAdapter:
    packed: PackedAdapter
    descriptor: int

    @cached_property
    def mapped(self) -> Mapped:
        """Not on arrival, when there is no request to fail if memory is short."""
        return AdapterPool.map(self.packed, self.descriptor)


class Filled(NamedTuple):
    slot: int
    digest: bytes
    has_failed: bool


Mail = Message | Upload | HostAdapter | Filled


class Chores:
    def __init__(
        self,
        channel: Channel,
        recorder: Recorder,
        store: Store,
        runner: ModelRunner,
        engine: Engine,
        features: FeatureCache,
        faults: list[Fault],
    ) -> None:
        self._channel, self._recorder, self._faults = channel, recorder, faults
        self._runner, self._engine, self._features = runner, engine, features
        self._is_rank = bool(store.spec.shard)
        self._uploader = Uploader(store.device)
        self._filler = ThreadPoolExecutor(
            1, initializer=select_device, initargs=(str(store.device),)
        )
        self._adapters: dict[bytes, HostAdapter] = {}
        self._unfilled: dict[int, bytes] = {}  # slots that lack the adapter that they stand for
        self._suspects_received = self._suspects_taken = 0

    # On the listener's thread

    def receive(self) -> Mail:
        try:
            message, descriptors = self._channel.receive()
        except Exception:
            with self._recorder.doing(Thread.LISTENER, Chore(Task.UNKNOWN)):
                raise  # which is no fault of the step that happens to run
        match message:
            case AddAdapter():
                return HostAdapter(message.adapter, descriptors[0])
            case Pixels():
                return self._begin(Upload(message, descriptors[0], None))
            case Submit():
                self._suspects_received += bool(message.alone_until)
                if message.pixels:
                    return self._begin(Upload(message.pixels, descriptors[0], message))
        assert isinstance(message, Message)
        return message

    def _begin(self, upload: Upload) -> Upload:
        if self._suspects_received == self._suspects_taken and not self._engine.on_trial:
            with self._recorder.doing(Thread.LISTENER, Chore.on(Task.UPLOAD, upload.pixels.digest)):
                self._attempt(partial(self._upload, upload))
        return upload

    # On the main thread

    def submit(self, submission: Submit) -> None:
        if submission.alone_until:
            self._filler.submit(lambda: None).result()
        if submission.alone_until or self._engine.on_trial:
            self._engine.settle()
        with self._recorder.doing(Thread.MAIN, Chore(Task.SUBMIT, submission.id)):
            cause = self._attempt(partial(self._take_in, submission))
        self._suspects_taken += bool(submission.alone_until)
        if cause:
            self._engine.settle()
            self._engine.convict([submission.id], cause)
        for slot, digest in list(self._unfilled.items()):
            if digest == submission.request.adapter:
                self._fill_alone(slot, digest)

    def finish_upload(self, upload: Upload) -> None:
        digest = upload.pixels.digest
        if self._engine.on_trial:
            self._engine.settle()  # on every rank, whichever thread each uploads on
        if not upload.staged:
            self._do_alone(Task.UPLOAD, digest, partial(self._upload, upload))
            if not upload.staged:
                os.close(upload.descriptor)
        if upload.staged:
            give = self._features.offer if upload.submission else self._features.deliver
            give(digest, upload.staged)
        if upload.submission:
            self.submit(upload.submission)

    def add_adapter(self, adapter: HostAdapter) -> None:
        self._adapters[adapter.packed.digest] = adapter

    def drop_adapter(self, digest: bytes) -> None:
        self._filler.submit(os.close, self._adapters.pop(digest).descriptor)  # after its fills

    def begin_fill(self, slot: int, digest: bytes, report: Callable[[Filled], None]) -> None:
        self._unfilled.pop(slot, None)
        if self._engine.on_trial:
            self._fill_alone(slot, digest)
            self._engine.adapters.loaded(slot)
        else:
            self._filler.submit(self._fill_beside, slot, self._adapters[digest], report)

    def finish_fill(self, filled: Filled) -> None:
        if filled.has_failed:
            self._fill_alone(filled.slot, filled.digest)
        self._engine.adapters.loaded(filled.slot)

    def _fill_alone(self, slot: int, digest: bytes) -> None:
        self._unfilled[slot] = digest
        self._engine.settle()
        adapter = self._adapters.get(digest)
        if adapter and self._do_alone(Task.FILL, digest, partial(self._fill, slot, adapter)):
            del self._unfilled[slot]

    def _do_alone(self, task: Task, digest: bytes, work: Callable[[], None]) -> bool:
        """If it raises, the requests that need it fail. Ranks only ever settle together."""
        if not self._is_rank:
            self._engine.settle()
        with self._recorder.doing(Thread.MAIN, Chore.on(task, digest)):
            if cause := self._attempt(work):
                self._runner.recover()
                self._engine.convict(self._engine.awaiting(digest), cause)
        return not cause

    # On any thread

    def _attempt(self, work: Callable[[], None]) -> str | None:
        """Returns why it failed. A rank dies instead, as the others may have succeeded."""
        try:
            work()
        except Exception as error:
            if self._is_rank:
                raise
            log.debug("a chore failed", exc_info=True)
            return describe_error(error)
        return None

    def _take_in(self, submission: Submit) -> None:
        fail_at(self._faults, "submit", memoryview(submission.request.prompt).cast("i"))
        self._engine.submit(submission)

    def _upload(self, upload: Upload) -> None:
        fail_at(self._faults, "upload", upload.pixels.size[:1])
        upload.staged = self._uploader.upload(upload.descriptor, upload.pixels.size)
        os.close(upload.descriptor)

    def _fill(self, slot: int, adapter: HostAdapter) -> None:
        fail_at(self._faults, "adapter", {block.rank for block in adapter.packed.blocks})
        assert self._runner.adapters
        self._runner.adapters.fill(slot, adapter.mapped)

    def _fill_beside(
        self, slot: int, adapter: HostAdapter, report: Callable[[Filled], None]
    ) -> None:
        digest = adapter.packed.digest
        with report_fatal(self._channel):
            with self._recorder.doing(Thread.FILLER, Chore.on(Task.FILL, digest)):
                cause = self._attempt(partial(self._fill, slot, adapter))
            report(Filled(slot, digest, has_failed=bool(cause)))
