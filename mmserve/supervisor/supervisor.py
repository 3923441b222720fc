"""Hands orders to whichever worker is active, and replays them from the journal when it dies."""

import asyncio
import logging
from collections.abc import Container, Coroutine, Iterable
from itertools import count
from typing import Any

from mmserve.errors import Convicted, RequestError, Unavailable
from mmserve.intake.draft import Order
from mmserve.intake.grammars import Grammars
from mmserve.intake.pictures import Pictures
from mmserve.intake.pool import BadInput
from mmserve.intake.quota import Origin
from mmserve.intake.tokenizer import Tokenizer
from mmserve.ipc.messages import (
    Abort,
    Activate,
    AddAdapter,
    DropAdapter,
    FlushCaches,
    Load,
    Mask,
    MemoryPlan,
    NeedPixels,
    Pixels,
    Progress,
    Retrying,
)
from mmserve.supervisor.blame import MAX_UNEXPLAINED_DEATHS, Verdict, close_case, judge
from mmserve.supervisor.handles import Death, Worker
from mmserve.supervisor.journal import Call, Finish, Generation
from mmserve.supervisor.metrics import Metrics
from mmserve.supervisor.quarantine import Quarantine
from mmserve_vision.layout import Size

_DECODE_TRIES = 2
_LOGGED_SUSPECTS = 8
_INQUEST_SECONDS = 3

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, tokenizer: Tokenizer, pictures: Pictures, quarantine: Quarantine, grammars: Grammars
    ) -> None:
        self._grammars = grammars
        self._tokenizer, self._pictures, self.quarantine = tokenizer, pictures, quarantine
        self.worker: Worker | None = None
        self.plan: MemoryPlan | None = None
        self.has_served = asyncio.Event()
        self.load = Load()
        self.steps = 0
        self.metrics = Metrics()
        self._live: dict[int, Generation] = {}
        self._users_of: dict[bytes, dict[Generation, None]] = {}  # by an image's digest
        self._sent_adapters: set[bytes] = set()
        self._ids = count(1)
        self._verdict, self._cause = Verdict(), ""
        self._errands: set[asyncio.Task[None]] = set()
        self._inquest: asyncio.TimerHandle | None = None

    @property
    def live(self) -> Iterable[Generation]:
        return self._live.values()

    def start(self, orders: list[Order], origin: Origin | None = None) -> Call:
        for order in orders:
            if order in self.quarantine:
                raise Convicted(
                    f"request {order.name} is the same as one that crashed the engine, "
                    "and is refused for now"
                )
        call = Call(origin or Origin())
        for index, order in enumerate(orders):
            generation = Generation(next(self._ids), index, order, call, self._tokenizer)
            call.generations.append(generation)
            self._live[generation.id] = generation
            for digest in order.pictures:
                self._users_of.setdefault(digest, {})[generation] = None
            if self.worker:
                self._submit(self.worker, generation)
        return call

    def drop_adapter(self, digest: bytes) -> None:
        if self.worker and digest in self._sent_adapters:
            self._sent_adapters.remove(digest)
            self.worker.channel.send(DropAdapter(digest))

    def fail(self, generations: Iterable[Generation], error: RequestError) -> None:
        for generation in list(generations):
            if generation.id in self._live:
                generation.end(Finish("abort", error=error))
                self._forget(generation, tell_worker=True)

    def fail_all(self, error: RequestError) -> None:
        self.fail(self._live.values(), error)

    def abort(self, names: Container[str]) -> None:
        """This is no failure: their clients get the answers so far."""
        for generation in [each for each in self._live.values() if each.order.name in names]:
            generation.end(Finish("abort"))
            self._forget(generation, tell_worker=True)

    def flush_caches(self) -> bool:
        """False while requests run. The worker reads this before any later request."""
        if self._live:
            return False
        if self.worker:  # the next one starts with nothing cached
            self.worker.channel.send(FlushCaches())
        return True

    def _submit(self, worker: Worker, generation: Generation) -> None:
        adapter = generation.order.adapter
        if adapter and adapter.packed.digest not in self._sent_adapters:
            try:
                worker.channel.send(AddAdapter(adapter.packed), [adapter.descriptor])
            except OSError as error:
                self._fail_and_log(generation, Unavailable(f"cannot pass on the adapter: {error}"))
                return
            self._sent_adapters.add(adapter.packed.digest)
        worker.channel.send(generation.submission())
        if generation.mask:
            worker.channel.send(generation.mask)

    def _forget(self, generation: Generation, tell_worker: bool) -> None:
        del self._live[generation.id]
        self.metrics.on_finish(generation)
        close_case(generation, self._live.values())
        for digest in generation.order.pictures:
            del self._users_of[digest][generation]
            if not self._users_of[digest]:
                del self._users_of[digest]
        if tell_worker and self.worker:
            self.worker.channel.send(Abort(generation.id))

    # What the crew reports

    def activation(self) -> Activate:
        verdict = self._verdict
        check_tower = bool(verdict.accused and verdict.accused.order.request.images)
        return Activate(verdict.batch_cap, verdict.batch_cap_seconds, check_tower)

    def on_active(self, worker: Worker, plan: MemoryPlan) -> None:
        if accused := self._verdict.accused:
            self._convict(accused)
        self.worker, self.plan, self._verdict = worker, plan, Verdict()
        self._sent_adapters.clear()
        self.metrics.on_active(len(self._live))
        for generation in list(self._live.values()):
            self._submit(worker, generation)
        self.has_served.set()

    def on_message(self, message: Any) -> None:
        match message:
            case Progress():
                self._record(message)
            case NeedPixels():
                for digest in message.digests:
                    self._in_background(self._deliver(digest))
            case Retrying() if not self._inquest:
                # An incident gets one entry, and the one that names a culprit says more.
                loop = asyncio.get_running_loop()
                self._inquest = loop.call_later(_INQUEST_SECONDS, self._close_inquest, message)

    def on_death(self, death: Death) -> None:
        self.worker, self.load = None, Load()
        self.metrics.on_death()
        self._verdict, self._cause = judge(death, self._live), death.cause
        if not self._verdict.accused:
            names = [suspect.order.name for suspect in self._verdict.suspects]
            log.error(
                "The engine worker died: %s. %d request(s) will be replayed; %d were running: %s",
                *(death.cause, len(self._live), len(names), names[:_LOGGED_SUSPECTS]),
            )
        for generation in self._verdict.exhausted:
            message = f"the engine died {MAX_UNEXPLAINED_DEATHS} times during this request"
            self._fail_and_log(generation, Unavailable(f"{message}: {death.cause}"))

    def _record(self, progress: Progress) -> None:
        self.load, self.steps = progress.load, self.steps + 1
        self.metrics.on_step(progress)
        for score in progress.scores:
            if generation := self._live.get(score.request):
                generation.scores[score.position] = score
        for id in progress.preempted:
            if generation := self._live.get(id):
                generation.preemptions += 1
        for token in progress.tokens:
            if generation := self._live.get(token.request):
                if not generation.first_token_at:
                    self.metrics.on_first_token(generation, token)
                generation.add(token)
                if generation.finish:
                    self._forget(generation, tell_worker=not token.finish)
                elif generation.mask:
                    self._in_background(self._send_next_mask(generation))
        for failure in progress.failures:
            if generation := self._live.get(failure.request):
                error: RequestError = Unavailable(failure.cause)
                if failure.convicted:
                    self._close_inquest()
                    self.metrics.convictions.inc()
                    error = Convicted(
                        f"this request fails even when it runs alone: {failure.cause}"
                    )
                self._fail_and_log(generation, error)

    def _close_inquest(self, unexplained: Retrying | None = None) -> None:
        if self._inquest:
            self._inquest.cancel()
            self._inquest = None
        if unexplained:
            log.warning(
                "A step of %d request(s) failed and was split, with no culprit so far: %s",
                *(unexplained.requests, unexplained.cause),
            )

    def _convict(self, culprit: Generation) -> None:
        error = Convicted(f"this request crashed the engine twice, once alone: {self._cause}")
        log.error("Request %r is quarantined: %s", culprit.order.name, _traced(error, culprit))
        self.metrics.convictions.inc()
        self.quarantine.add(culprit.order)
        fingerprint = culprit.order.fingerprint
        self.fail((g for g in self._live.values() if g.order.fingerprint == fingerprint), error)

    def _fail_and_log(self, generation: Generation, error: RequestError) -> None:
        cause = _traced(error, generation)
        log.error("Request %r failed with %d: %s", generation.order.name, error.status, cause)
        self.fail([generation], error)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        errand = asyncio.create_task(work)
        self._errands.add(errand)
        errand.add_done_callback(self._errands.discard)

    async def _send_next_mask(self, generation: Generation) -> None:
        match, tokens = generation.match, generation.tokens  # which grow only after this mask
        assert match
        try:
            # A call takes one matcher at a time, so that a costly grammar holds up no other.
            async with generation.call.matching:
                if generation.finish:
                    return
                bits = await self._grammars.allowed_tokens(match, tokens)
        except BadInput as error:
            self.fail([generation], Convicted(f"its grammar failed: {error}"))
        except Unavailable as error:
            self.fail([generation], error)
        else:
            generation.mask = Mask(generation.id, len(tokens), bits)
            if self.worker:
                self.worker.channel.send(generation.mask)

    async def _deliver(self, digest: bytes) -> None:
        def send(size: Size, descriptor: int) -> None:
            if self.worker and digest in self._users_of:
                self.worker.channel.send(Pixels(digest, size), [descriptor])

        for _ in range(_DECODE_TRIES):
            if digest not in self._users_of:
                return
            order = next(iter(self._users_of[digest])).order
            try:
                await self._pictures.lend(order.pictures[digest], order.name, send)
                return
            except (BadInput, Unavailable, OSError) as error:
                cause = error
        # The same bytes have been decoded before, so the fault is not theirs.
        failure = Unavailable(f"an image could not be decoded again: {cause}")
        self.fail(self._users_of.get(digest, ()), failure)


def _traced(error: RequestError, generation: Generation) -> str:
    id = generation.origin.request_id
    return f"{error} (x-request-id {id})" if id else str(error)
