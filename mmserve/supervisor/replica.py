"""The supervisor's view of one replica: its worker, and the requests that it is in charge of.

The worker gets only so many of a call's requests at a time. So however large a call is, placing,
replaying or aborting it takes neither process long.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from mmserve.intake.media.cache import MediaCache
from mmserve.ipc.interning import Interned
from mmserve.ipc.masks import Mask
from mmserve.ipc.messages import (
    Abort,
    AddAdapter,
    DropAdapter,
    FlushCaches,
    Load,
    Masks,
    MemoryPlan,
    Message,
    Pixels,
)
from mmserve.supervisor.blame import Verdict
from mmserve.supervisor.docket import Docket
from mmserve.supervisor.handles import Worker
from mmserve.supervisor.inquest import Inquest
from mmserve.supervisor.journal import Call, Generation
from mmserve.supervisor.reports import Outage

_SPARE_REQUESTS = 256  # of a call, beyond the worker's rows, so that no row waits for the front
_FEW_CALLS = 4


@dataclass
class _Part:
    """Of one call."""

    live: int = 0
    has_sent_an_image: bool = False


class Replica:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.worker: Worker | None = None
        self.plan: MemoryPlan | None = None
        self.outage = Outage.NONE
        self.reported_load = Load()
        self.cache_epoch = 0
        """The last that its worker has been told of."""
        self.live: dict[int, Generation] = {}
        """With the suspects whose clients have left."""
        self.sent: dict[int, Generation] = {}
        self.aborting: dict[int, Generation] = {}
        """No longer live here, but they may yet kill the worker, until it says otherwise."""
        self.users_of: dict[bytes, dict[Generation, None]] = {}  # by an image's digest
        self.verdict, self.cause_of_death, self.died_at = Verdict(), "", 0.0
        self.docket, self.inquest = Docket(), Inquest()
        self._parts: dict[Call, _Part] = {}
        self._backlogs: dict[Call, OrderedDict[Generation, None]] = {}
        self._next: dict[Generation, None] = {}  # out of the backlogs, but not sent
        self._sent_adapters: set[bytes] = set()
        self._sent_masks = Interned()

    @property
    def load(self) -> Load:
        load, unsent = self.reported_load, len(self.live) - len(self.sent)
        return replace(load, waiting=load.waiting + unsent) if self.worker else load

    def add(self, generation: Generation) -> None:
        self.live[generation.id], generation.replica = generation, self.rank
        self._parts.setdefault(generation.call, _Part()).live += 1
        for digest in generation.prepared.media:
            self.users_of.setdefault(digest, {})[generation] = None
        self._enqueue(generation)

    def remove(self, generation: Generation, tell_worker: bool) -> None:
        del self.live[generation.id]
        call = generation.call
        self._parts[call].live -= 1
        if not self._parts[call].live:
            del self._parts[call]
        for digest in generation.prepared.media:
            del self.users_of[digest][generation]
            if not self.users_of[digest]:
                del self.users_of[digest]
        self.docket.discard(generation)
        self._next.pop(generation, None)
        if (backlog := self._backlogs.get(call)) and generation in backlog:
            del backlog[generation]
            if not backlog:
                del self._backlogs[call]
        if self.sent.pop(generation.id, None) and tell_worker:
            self.aborting[generation.id] = generation
            self.send(Abort(generation.id))

    def send(self, message: Message) -> None:
        if self.worker:
            self.worker.send(message)

    def flush_up_to(self, epoch: int) -> None:
        if self.worker and epoch > self.cache_epoch:
            self.cache_epoch = epoch
            self.worker.send(FlushCaches(epoch))

    def take_due(self) -> list[Generation]:
        """Those to submit now, in this order."""
        if not (self.worker and self.plan):
            return []
        for call, backlog in list(self._backlogs.items()):
            room = self.plan.rows + _SPARE_REQUESTS - (self._parts[call].live - len(backlog))
            for _ in range(min(room, len(backlog))):
                self._next[backlog.popitem(last=False)[0]] = None
            if not backlog:
                del self._backlogs[call]
        due = [g for g in self._next if not (self.docket.holds_back(g) or g.id in self.aborting)]
        for generation in due:
            del self._next[generation]
        return sorted(due, key=self.docket.turn_of)

    def submit(self, generation: Generation, media: MediaCache) -> None:
        """Raises OSError if its adapter or its pixels cannot be passed on."""
        worker, adapter = self.worker, generation.prepared.adapter
        assert worker
        if adapter and adapter.memory.closed:
            raise OSError("its adapter has been unloaded")
        if adapter and adapter.packed.digest not in self._sent_adapters:
            worker.send(AddAdapter(adapter.packed), [adapter.memory.fileno()])
            self._sent_adapters.add(adapter.packed.digest)
        submission, first = generation.submission(), self._image_to_send_along(generation)
        if first and (lent := media.lend_if_new(generation.prepared.media[first])):
            submission.pixels = Pixels(first, lent[0])
            worker.send(submission, [lent[1]])
        else:
            worker.send(submission)
        self.sent[generation.id] = generation
        self.send_masks([generation])

    def send_masks(self, generations: Iterable[Generation]) -> None:
        masks = [_free(each) if each.finish else each.mask for each in generations if each.mask]
        if masks and self.worker:
            self.worker.send(Masks.of(masks, self._sent_masks))

    def drop_adapter(self, digest: bytes) -> None:
        if digest in self._sent_adapters:
            self._sent_adapters.remove(digest)
            self.send(DropAdapter(digest))

    def lose_worker(self, verdict: Verdict) -> None:
        self.worker, self.reported_load, self.verdict = None, Load(), verdict
        self.docket.fatal_trials += verdict.was_trial
        self._sent_masks = Interned()
        for each in self.sent, self.aborting, self._backlogs, self._next, self._sent_adapters:
            each.clear()
        for generation in self.live.values():
            self._enqueue(generation)

    def _enqueue(self, generation: Generation) -> None:
        if generation.alone_until:  # never in a backlog, where those ahead would wait for it
            self.docket.add(generation)
            self._next[generation] = None
        else:
            self._backlogs.setdefault(generation.call, OrderedDict())[generation] = None

    def _image_to_send_along(self, generation: Generation) -> bytes | None:
        """Among few calls, each one's first starts at once. In a crowd the worker asks, in time."""
        images, part = generation.prepared.request.images, self._parts[generation.call]
        if not images or part.has_sent_an_image or generation.alone_until:
            return None
        part.has_sent_an_image = True
        return images[0].digest if len(self._parts) <= _FEW_CALLS else None


def _free(generation: Generation) -> Mask:
    """For a suspect whose answer has ended, so that nobody follows its grammar any more."""
    return Mask(generation.id, generation.prepared.request.sampling.max_new_tokens, b"")
