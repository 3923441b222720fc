"""The real supervisor and real engines in one process, on the fake device of the engine's tests."""

import os
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

from mmserve.engine.cache.features import FeatureCache
from mmserve.engine.cache.pages import PagePool
from mmserve.engine.capacity import Capacity
from mmserve.engine.engine import Engine
from mmserve.engine.scheduler import Scheduler
from mmserve.errors import Unavailable
from mmserve.intake.prepared_request import PreparedRequest
from mmserve.ipc.messages import Progress, Submit
from mmserve.ipc.recorder import Chore, Recorder, Task, Thread
from mmserve.supervisor.quarantine import Quarantine
from mmserve.supervisor.reports import Death, Outage
from mmserve.supervisor.supervisor import Supervisor
from mmserve.text.output import TextRules
from tests.engine.device import FakeRunner

ROWS, PAGES = 8, 24
ON_ARRIVAL = -2
"""As a fatal position: the worker dies as it takes the request in."""


class Crash(BaseException):
    """No handler in the engine stops it."""


class MortalRunner(FakeRunner):
    """Like a GPU, it may run a step while the next is launched, and only then show its fault."""

    def __init__(self, is_fatal, overlaps):
        super().__init__(finishes_early=lambda: not overlaps)
        self._is_fatal = is_fatal

    def launch(self, plan):
        launched = super().launch(plan)
        if self._is_fatal([chunk for chunk, _ in self._placed]):
            launched.wait = _crash
        return launched


class SimulatedManager:
    def __init__(self, rank, simulation):
        self._rank, self._simulation, self._supervisor = rank, simulation, simulation.supervisor
        self.turns_out = self.deaths = 0
        self._start_worker()

    def turn(self):
        """False if it has nothing to do."""
        if self.turns_out:
            self.turns_out -= 1
            if not self.turns_out:
                self._start_worker()
            return True
        awaits_standby = self.turns_to_standby > 0
        self.turns_to_standby -= 1
        if not self.turns_to_standby:
            self._supervisor.allow_trials(self._rank)
        while self.to_worker:
            message = self.to_worker.popleft()
            if isinstance(message, Submit):
                self._take_in(message)
            else:
                self._engine.abort(message.id)
        return self._engine.turn() or awaits_standby

    def hear(self):
        while self._to_front:
            message = self._to_front.popleft()
            if isinstance(message, Progress):
                self._acknowledged = message.step
            self._supervisor.on_message(self._rank, message)

    def die(self, from_outside):
        """Returns the ids of the requests that were present."""
        self.hear()
        self.deaths += 1
        steps, chores = self.recorder.steps_after(self._acknowledged), self.recorder.chores()
        self.recorder.close()
        present = {member.request for step in steps for member in step}
        present |= {chore.subject for chore in chores}
        present = present or set(self._supervisor.replicas[self._rank].live)
        self._supervisor.on_death(self._rank, Death("a fault", from_outside, steps, chores))
        self.turns_out = self._simulation.reload_turns
        if self.turns_out:
            self._supervisor.on_outage(self._rank, Outage.STARTING)
        else:
            self._start_worker()
        return present

    def _take_in(self, message):
        if message.alone_until or self._engine.on_trial:
            self._engine.settle()
        with self.recorder.doing(Thread.MAIN, Chore(Task.SUBMIT, message.id)):
            if self._simulation.fatal_positions.get(message.request.prompt) == ON_ARRIVAL:
                _crash()
            self._engine.submit(message)

    def _start_worker(self):
        descriptor = Recorder.allocate(ROWS)
        self.recorder, self._acknowledged = Recorder(descriptor), 0
        os.close(descriptor)
        self.to_worker, self._to_front = deque(), deque()
        self.turns_to_standby = self._simulation.standby_turns
        capacity = Capacity(ROWS, **self._simulation.sizes)
        scheduler = Scheduler(capacity, PagePool(PAGES), FeatureCache(1, 1, None))
        if batch_cap := self._supervisor.activation(self._rank).batch_cap:
            scheduler.batch_cap.lower(batch_cap, 3600)
        runner = self._simulation.new_runner()
        self._engine = Engine(scheduler, runner, self.recorder, self._to_front.append)
        plan = SimpleNamespace(rows=ROWS, pages=PAGES, feature_tiles=1)
        self._supervisor.on_active(self._rank, SimpleNamespace(send=self.to_worker.append), plan)


class Simulation:
    def __init__(
        self,
        overlaps=False,
        fatal_rows=ROWS + 1,
        replicas=1,
        reload_turns=0,
        standby_turns=1,
        **sizes,
    ):
        self._fatal_rows, self.sizes = fatal_rows, {"step_tokens": 24} | sizes
        self.reload_turns, self.standby_turns = reload_turns, standby_turns
        letters = SimpleNamespace(special_ids=(), token_bytes=lambda id: chr(id).encode())
        self.supervisor = Supervisor(letters, None, Quarantine(3600), Mock(), replicas)
        self.fatal_positions = {}
        """By a prompt: the position at which it kills the worker."""
        self.fatal_drafts = set()
        """The prompts whose answers kill the worker with any draft."""
        self.deaths = 0
        self.deaths_attended = Counter()
        self.new_runner = partial(MortalRunner, self._is_fatal, overlaps)
        self.managers = [SimulatedManager(rank, self) for rank in range(replicas)]

    def submit(self, request, fatal_position=None, origin=None):
        return self.call([(request, fatal_position)], origin)[0]

    def call(self, rows, origin=None):
        """Takes requests, each with its fatal position or None."""
        self.fatal_positions |= {request.prompt: at for request, at in rows if at is not None}
        prepared = [
            PreparedRequest(f"row {index}", request, TextRules(), {}, None)
            for index, (request, _) in enumerate(rows)
        ]
        return self.supervisor.start(prepared, origin).generations

    def leave(self, *generations):
        self.supervisor.fail(generations, Unavailable("the client left"))

    def turn(self):
        """One turn of each worker, which the front has yet to hear of. False if all is quiet."""
        busy = False
        for rank, manager in enumerate(self.managers):
            try:
                busy |= manager.turn()
            except Crash:
                self.die(from_outside=False, rank=rank)
                busy = True
        return busy

    def hear(self):
        for manager in self.managers:
            manager.hear()

    def run(self, turns):
        """False if it came to rest sooner."""
        for _ in range(turns):
            busy = self.turn()
            self.hear()
            if not busy and not any(manager.to_worker for manager in self.managers):
                return False
        return True

    def finish(self):
        assert not self.run(50_000), "it never rests"
        for replica in self.supervisor.replicas:
            assert not replica.live, "it rests while requests wait"
            assert not (replica.sent or replica.aborting or replica.docket.suspects)
        assert self.supervisor.load.pages_in_use == self.supervisor.load.running == 0

    def die(self, from_outside, rank=0):
        if not self.managers[rank].turns_out:
            self.deaths += 1
            self.deaths_attended.update(self.managers[rank].die(from_outside))

    def _is_fatal(self, chunks):
        def kills(chunk, prompt):
            has_fatal_draft = chunk.drafts and prompt in self.fatal_drafts
            return (
                has_fatal_draft or chunk.start <= self.fatal_positions.get(prompt, -1) < chunk.end
            )

        is_too_large = len(chunks) >= self._fatal_rows
        return is_too_large or any(kills(each, each.sequence.request.prompt) for each in chunks)


def _crash():
    raise Crash
