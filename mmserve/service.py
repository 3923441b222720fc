"""The whole server without HTTP: the validator, the supervisor and the processes behind them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Literal, NamedTuple

from mmserve.call_record import Span
from mmserve.callers import Key, Origin
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.errors import Forbidden, InvalidRequest, RequestError, StartupError, Unavailable
from mmserve.grammar.matchers import Grammars
from mmserve.intake.adapters import Adapters
from mmserve.intake.checkpoint import Checkpoint
from mmserve.intake.media.cache import MediaCache
from mmserve.intake.media.decoders import DecoderPool
from mmserve.intake.quota import Lease, Quota
from mmserve.intake.raw_request import RawRequest
from mmserve.intake.validator import Validator
from mmserve.observability.tracer import Tracer
from mmserve.settings import Settings
from mmserve.supervisor.fleet import Fleet
from mmserve.supervisor.handles import OnLoading
from mmserve.supervisor.journal import Call, Generation
from mmserve.supervisor.quarantine import Quarantine
from mmserve.supervisor.supervisor import Supervisor
from mmserve_vision.layout import Layout

State = Literal["starting", "serving", "recovering", "failing", "draining"]

_NOT_NOW = {
    "starting": "the server is still starting",
    "failing": "no engine worker can start",
    "draining": "the server is shutting down",
}


class _Kin(NamedTuple):
    """What gives a live request further ids."""

    batch: str | None
    choices: int


class Service:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, fleet: Fleet) -> None:
        self.settings, self.checkpoint, self.fleet = settings, checkpoint, fleet
        self.decoders, self.quota = DecoderPool(settings), Quota(settings)
        media = MediaCache(self.decoders)
        self.adapters = Adapters(settings, checkpoint.spec)
        self.grammars = Grammars(
            settings, checkpoint.tokenizer, checkpoint.spec.decoder.vocab_size, checkpoint.eos_ids
        )
        self._validator = Validator(settings, checkpoint, media, self.adapters, self.grammars)
        quarantine = Quarantine(settings.quarantine_seconds)
        self.supervisor = Supervisor(
            checkpoint.tokenizer, media, quarantine, self.grammars, settings.dp_size
        )
        faults = self.supervisor.metrics.faults
        self.decoders.on_fault = lambda kind: faults.labels(f"decoder_{kind}").inc()
        endpoint = settings.otlp_traces_endpoint
        self.tracer = Tracer(endpoint, settings.model_name) if endpoint else None
        # Each key has names of its own, so it can neither take nor discover another's.
        self._names: defaultdict[str, dict[str, _Kin]] = defaultdict(dict)
        self._aborted: set[tuple[str, str]] = set()
        self._draining = False
        self._ended: RequestError | None = None

    @property
    def state(self) -> State:
        if self.fleet.is_failing:
            return "failing"
        if not self.supervisor.plan:
            return "starting"
        if self._draining:
            return "draining"
        return "serving" if self.supervisor.serving else "recovering"

    @property
    def max_model_len(self) -> int:
        """The most tokens of one request: the context, or less once the KV cache proves smaller."""
        context, plan = self.checkpoint.spec.context_length, self.supervisor.plan
        return min(context, plan.pages * PAGE_SIZE) if plan else context

    async def run(self, on_loading: OnLoading) -> None:
        """Serves until it is cancelled. Raises StartupError when no worker can start."""
        reason = _NOT_NOW["draining"]
        if self.tracer:
            self.tracer.start()
        try:
            if self.checkpoint.spec.vision:
                self.decoders.start()
            if self.checkpoint.spec.task == "generate":
                await self.grammars.start()
            await self.fleet.run(await self.adapters.start(), self.supervisor, on_loading)
        except StartupError as error:
            reason = str(error)
            raise
        finally:
            self._ended = Unavailable(reason)
            self.supervisor.fail_all(self._ended)
            self.adapters.close()
            await self.decoders.close()
            await self.grammars.close()
            if self.tracer:
                await self.tracer.close()

    async def drain(self) -> None:
        """Refuses new calls, and waits a while for those that are running."""
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout):
                while self.quota.requests:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    def lease(self, origin: Origin | None = None) -> Lease:
        """Opens a call. Leaving the lease aborts whatever of it still runs."""
        if reason := _NOT_NOW.get(self.state):
            raise Unavailable(reason)
        return Lease(self.quota, origin)

    async def submit(
        self, raws: list[RawRequest], lease: Lease, replica: int | None = None
    ) -> Call:
        key = lease.origin.key.name
        for raw in raws:
            if raw.name in self._names[key]:
                raise InvalidRequest("rid", f"{raw.name!r} belongs to another live request")
            self._names[key][raw.name] = _Kin(raw.batch, raw.choices)
            lease.callback(self._release_name, key, raw.name)
        assert self.supervisor.plan
        cache_tokens = self.supervisor.plan.pages * PAGE_SIZE
        with _preparing(lease.origin):
            requests = await self._validator.admit(raws, lease, cache_tokens)
        if self._ended:
            raise Unavailable(str(self._ended))
        call = self.supervisor.start(requests, lease.origin, replica)
        call.reserve = lambda size: lease.take(size=size)
        lease.callback(self.supervisor.leave, call)
        if self._aborted:  # perhaps while it was being validated
            self._end_aborted(call.generations)
        return call

    async def tokenize(self, raw: RawRequest, lease: Lease) -> tuple[list[int], list[Layout]]:
        with _preparing(lease.origin):
            return await self._validator.tokenize(raw, lease)

    def abort(self, key: Key, name: str | None) -> None:
        """Ends the key's request of this name, or else that batch or that choice's.

        None ends those of every key, which only an admin may do.
        """
        if name is not None:
            meant = [(key.name, each) for each in _meant_by(name, self._names[key.name])]
        elif key.is_admin:
            meant = [(owner, each) for owner, names in self._names.items() for each in names]
        else:
            raise Forbidden("abort_all needs an admin's API key (see --api-keys)")
        if meant:
            self._aborted.update(meant)
            self._end_aborted(self.supervisor.live)

    def _end_aborted(self, generations: Iterable[Generation]) -> None:
        self.supervisor.abort(
            g for g in generations if (g.origin.key.name, g.prepared.name) in self._aborted
        )

    def _release_name(self, key: str, name: str) -> None:
        del self._names[key][name]
        self._aborted.discard((key, name))


def _preparing(origin: Origin) -> AbstractContextManager[None]:
    origin.record.add(Span("receive", origin.arrived_at, time.monotonic()))
    return origin.record.timed("prepare")


def _meant_by(name: str, names: dict[str, _Kin]) -> list[str]:
    if name in names:
        return [name]
    if rows := [row for row, kin in names.items() if kin.batch == name]:
        return rows
    request, _, choice = name.rpartition("_")
    kin = names.get(request)
    return [request] if kin and kin.choices > 1 and choice.isdecimal() else []
