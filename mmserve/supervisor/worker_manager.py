"""Keeps one replica serving: the keeper, the standby, the watchdog and the takeover.

The fence: a worker is activated only after the one before it has been killed and reaped.

Behind the standby waits a spare, which has done its imports but holds none of the device. It
becomes the next standby in a fraction of the time that a new process would need.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

from msgspec.structs import astuple, replace

from mmserve.errors import StartupError
from mmserve.ipc.messages import Activate, Active, Boot, MemoryPlan, Preload
from mmserve.models.sharding import split_model
from mmserve.models.spec import ModelSpec
from mmserve.settings import Settings
from mmserve.supervisor.handles import Died, Keeper, OnLoading, Worker
from mmserve.supervisor.reports import Death, Listener, Outage, Takeover

_MAX_FAILED_STARTS = 3
_PATROL_SECONDS = 0.1
_REMEMBERED_TAKEOVERS = 4
_REPLAY_SECONDS = 0.5
_MAX_RESPITE_SECONDS = 60
_KEEPER_DIED = "the keeper died, so everything is reloaded"

log = logging.getLogger(__name__)


class WorkerManager:
    def __init__(self, settings: Settings, rank: int, queried: asyncio.Barrier) -> None:
        self.rank, self._queried = rank, queried
        self._first_budget: int | None = None
        self._settings = settings.without_secrets  # the children get these
        self.keeper: Keeper | None = None
        self.worker: Worker | None = None
        self.standby: Worker | None = None
        self.spare: Worker | None = None
        self.restarts = 0
        self.takeovers: deque[Takeover] = deque(maxlen=_REMEMBERED_TAKEOVERS)
        self._lost_at = self._fenced_at = 0.0
        self.failed_starts = 0
        self.has_served = False
        self._standby_watch: asyncio.Task[None] | None = None

    @property
    def _shares(self) -> bool:
        return not self._settings.no_standby

    def spawn(self) -> None:
        """Starts whoever is missing. They import PyTorch while they wait for their orders."""
        if self._shares:
            self.keeper = self.keeper or Keeper(self._settings.tp_size)
        self.worker = self.worker or self._new_worker()
        if self._shares and not self.has_served:
            self.standby = self.standby or self._new_worker()

    async def run(
        self, spec: ModelSpec, listener: Listener, on_loading: OnLoading | None
    ) -> NoReturn:
        """Raises StartupError when no worker can start."""
        allow_trials, delay = partial(listener.allow_trials, self.rank), 0.0
        while True:
            began = time.monotonic()
            worker = await self._recruit(spec, listener, on_loading)
            # With no standby to wait for, bystanders run for as long as they have just waited.
            respite = _MAX_RESPITE_SECONDS if self._shares else time.monotonic() - began
            loop = asyncio.get_running_loop()
            timer = loop.call_later(min(respite, _MAX_RESPITE_SECONDS), allow_trials)
            if self._shares:
                self._standby_watch = asyncio.create_task(self._keep_a_standby(allow_trials, delay))
            try:
                with self._watching(worker):
                    while True:
                        listener.on_message(self.rank, (await worker.receive())[0])
            except Died as died:
                self.restarts += 1
                self._lost_at, self._fenced_at = worker.lost_at, time.monotonic()
                listener.on_death(self.rank, self._examine(worker, died))
                # Opening the GPU competes with the replay. But a culprit will strike again soon.
                delay = _REPLAY_SECONDS if died.from_outside else 0
            finally:
                timer.cancel()
            await worker.dismiss()
            await self._stop_watching_standby()
            self.worker, self.standby = self.standby, None

    async def dismiss(self) -> None:
        await self._stop_watching_standby()
        # Workers first: they map the keeper's memory.
        await asyncio.gather(*(w.dismiss() for w in (self.worker, self.standby, self.spare) if w))
        if self.keeper:
            await self.keeper.end()
        self.keeper = self.worker = self.standby = self.spare = None

    def _examine(self, worker: Worker, died: Died) -> Death:
        steps, chores = worker.unreported_steps(), worker.unfinished_chores()
        if self.keeper and not self.keeper.is_whole:
            return Death(_KEEPER_DIED, True, steps, chores)
        return Death(str(died), died.from_outside, steps, chores, leaves_caches=self._shares)

    async def _recruit(
        self, spec: ModelSpec, listener: Listener, on_loading: OnLoading | None
    ) -> Worker:
        while True:
            if self.keeper and self.keeper.is_loaded and not self.keeper.is_whole:
                await self.dismiss()
            from_scratch = not (self.keeper and self.keeper.is_loaded)
            if not (self.worker and self.worker.plan and self.worker.is_whole):
                outage = Outage.FAILING if self.failed_starts else Outage.STARTING
                listener.on_outage(self.rank, outage)
            try:
                worker, plan = await self._prepare(spec, on_loading)
                await self._activate(worker, listener.activation(self.rank))
            except Died as died:
                await self.dismiss()
                await self._note_failed_start(died, from_scratch)
                continue
            self.failed_starts, self.has_served = 0, True
            listener.on_active(self.rank, worker, plan)
            return worker

    async def _prepare(
        self, spec: ModelSpec, on_loading: OnLoading | None
    ) -> tuple[Worker, MemoryPlan]:
        if self.worker and not self.worker.is_whole:
            await self.worker.dismiss()
            self.worker = None
        self.worker = self.worker or await self._take_spare()
        self.spawn()
        assert self.worker
        if not self.keeper:
            self.worker.boot(await self._orders_to_load(self.worker, spec))
        elif not self.keeper.is_loaded:
            await self.keeper.load(await self._orders_to_load(self.keeper, spec), on_loading)
        for worker in filter(None, (self.worker, self.standby)):
            self._boot(worker)
        # At first everything is warmed. Later, streams are waiting, and graphs can come after.
        if self.has_served and self.keeper:
            return self.worker, await self._await_attached(self.worker)
        plan = await self.worker.become_ready(on_loading, warm=not self.has_served)
        if self.standby:
            await self.standby.become_ready(None, warm=True)
        return self.worker, plan

    async def _await_attached(self, worker: Worker) -> MemoryPlan:
        """It has nothing to load or compile. If a hung worker holds it up, that one dies first."""
        with self._watching(worker, timeouts=2):
            return await worker.become_ready(None, warm=False)

    async def _orders_to_load(self, loader: Keeper | Worker, spec: ModelSpec) -> list[Boot]:
        """Those who share a device split what is free before any of them has taken its part."""
        settings, parts = self._settings, split_model(spec, self._settings.tp_size)
        if settings.seats == 1:
            return [Boot(settings, spec)]
        reports = await loader.query_memory(settings, first_seat=self.rank * settings.tp_size)
        if self._first_budget is None:
            self._first_budget = min(
                min(r.allowed_bytes, r.free_bytes) // r.sharers for r in reports
            )
            await self._queried.wait()
        # One budget for all ranks, whose caches must have the same pages.
        budget = min(self._first_budget, *(report.free_bytes for report in reports))
        on_nccl = len({report.device for report in reports}) > 1
        return [
            Boot(replace(settings, device=report.device), part, None, budget, on_nccl)
            for report, part in zip(reports, parts, strict=True)
        ]

    async def _activate(self, worker: Worker, order: Activate) -> None:
        worker.send(order)
        ready_at = time.monotonic()
        with self._watching(worker):
            active, _ = await worker.expect(Active, None)
        if self.has_served:
            noticed_at = time.time() - (time.monotonic() - self._lost_at)
            waits = self._fenced_at - self._lost_at, ready_at - self._fenced_at
            self.takeovers.append(Takeover(noticed_at, *waits, *astuple(active)))

    async def _note_failed_start(self, died: Died, from_scratch: bool) -> None:
        if died.remedy == "stop sharing" and self._shares:
            log.warning("There will be no standby. %s.", died)
            self._settings = replace(self._settings, no_standby=True)
            return
        if died.remedy == "reconfigure" and not self.has_served:
            raise StartupError(str(died))
        self.failed_starts += from_scratch
        if self.failed_starts >= _MAX_FAILED_STARTS:
            raise StartupError(
                f"no engine worker could start in {self.failed_starts} tries: {died}"
            )
        log.error("A worker could not start: %s. Reloading everything.", died)
        await asyncio.sleep(self.failed_starts)

    @contextmanager
    def _watching(self, worker: Worker, timeouts: int = 1) -> Iterator[None]:
        watchdog = asyncio.create_task(self._watch(worker, timeouts))
        try:
            yield
        finally:
            watchdog.cancel()

    async def _watch(self, worker: Worker, timeouts: int) -> None:
        # Patrols are counted, not seconds: a worker is not to blame for a pause of the machine.
        timeout = timeouts * self._settings.watchdog_timeout
        patrols: dict[tuple[int, float], int] = {}  # that have seen each pulse
        was_stopped = False
        while True:
            if self.keeper and not self.keeper.is_whole:
                worker.kill_because(_KEEPER_DIED)
            patrols = {pulse: patrols.get(pulse, -1) + 1 for pulse in worker.pulses()}
            silence = max(patrols.values())
            was_stopped = silence > 0 and (was_stopped or worker.is_stopped)
            if silence * _PATROL_SECONDS >= timeout:
                break
            await asyncio.sleep(_PATROL_SECONDS)
        cause = f"no progress for {timeout:g} s (--watchdog-timeout)"
        worker.kill_because(f"{cause}, as it was stopped" if was_stopped else cause, was_stopped)

    async def _keep_a_standby(self, on_ready: Callable[[], None], delay: float) -> None:
        await asyncio.sleep(0 if self.standby else delay)
        pause = 0
        while True:
            try:
                self.standby = self.standby or await self._take_spare() or self._new_worker()
                self._boot(self.standby)
                plan = await self._await_attached(self.standby)
                on_ready()
                self._keep_a_spare(plan)
                await self.standby.become_ready(None, warm=True)
                pause = 0
                while True:
                    await self.standby.receive()
            except Died as died:
                log.warning("The standby died: %s. It is replaced.", died)
            if self.standby:
                await self.standby.dismiss()
                self.standby = None
            await asyncio.sleep(pause)
            pause = min(2 * pause + 1, 60)

    def _keep_a_spare(self, plan: MemoryPlan) -> None:
        """Not before the standby is ready, whose start its imports would slow."""
        if not self.spare:
            with suppress(Died):  # a new process will do instead
                self.spare = self._new_worker()
                if plan.device != "cpu":
                    self.spare.send(Preload())

    async def _take_spare(self) -> Worker | None:
        if self.spare and not self.spare.is_whole:
            await self.spare.dismiss()
            self.spare = None
        spare, self.spare = self.spare, None
        return spare

    async def _stop_watching_standby(self) -> None:
        if self._standby_watch:
            self._standby_watch.cancel()
            await asyncio.gather(self._standby_watch, return_exceptions=True)
            self._standby_watch = None

    def _new_worker(self) -> Worker:
        return Worker(self._settings.max_running_requests, self._settings.tp_size)

    def _boot(self, worker: Worker) -> None:
        if self.keeper:
            worker.boot(self.keeper.orders_to_attach, self.keeper.descriptors)
