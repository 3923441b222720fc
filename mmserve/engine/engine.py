"""The worker's loop: plan a step, launch it, and report the one before.

A step whose draws need masks is launched in two parts, so that the masks are worked out while its
forward pass runs. Whoever's mask comes too late is parked, and draws in a later step.

A step that raises is undone here, and the bisector decides how its requests go on.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from mmserve.engine.acceptor import Acceptor
from mmserve.engine.adapters import AdapterSlots
from mmserve.engine.bisector import Bisector, StepError, attempt
from mmserve.engine.plan import NOT_FINITE, Launched, Plan, Runner
from mmserve.engine.prompt_work import prompt_work
from mmserve.engine.scheduler import Scheduler
from mmserve.engine.sequence import Sequence
from mmserve.ipc.masks import Mask
from mmserve.ipc.messages import Failure, Load, Message, NeedPixels, Progress, Submit
from mmserve.ipc.recorder import Recorder


class _InFlight(NamedTuple):
    number: int
    plan: Plan
    launched: Launched
    launched_at: float


class Holdup(NamedTuple):
    """The step in flight lacks some masks."""

    share: float
    """Of its chunks."""
    step_seconds: float
    """What the last step of its kind took."""
    is_device_idle: bool


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        recorder: Recorder,
        send: Callable[[Message], None],
        adapter_slots: int = 0,
    ) -> None:
        self._scheduler, self._runner, self._recorder = scheduler, runner, recorder
        self._send, self._bisector = send, Bisector(scheduler, send, self.convict)
        self.adapters = AdapterSlots(adapter_slots)
        """Start its loads only between turns: by then no step reads what a slot held before."""
        self._sequences: dict[int, Sequence] = {}
        self.on_trial: set[int] = set()
        """The ids of those that are suspected of a worker's death."""
        self._in_flight: _InFlight | None = None
        self._unmasked: set[Sequence] = set()  # in the step in flight, until it draws
        self._launched = 0
        self._settled_at = 0.0
        self._step_seconds = [0.0, 0.0]  # of the last step without prompts, and the last with
        self._late_masks = 0
        self._progress = Progress(0, Load(), [], [], [])

    @property
    def reported(self) -> int:
        """The last step that the front has been told of."""
        return self._progress.step

    def submit(self, message: Submit) -> None:
        sequence = Sequence(message.id, message.request, message.output, message.share)
        if not self._scheduler.caches.can_hold(sequence):
            cause = "the KV cache became too small for this request when the model was reloaded"
            self._progress.failures.append(Failure(sequence.id, False, cause))
            return
        self._sequences[sequence.id] = sequence
        if message.alone_until:
            sequence.trial_from, sequence.trial_until = message.alone_from, message.alone_until
            self.on_trial.add(sequence.id)
        if sequence.request.adapter:
            self.adapters.add(sequence)
        else:
            self._schedule(sequence)

    def abort(self, id: int) -> None:
        self._remove(id)
        self._progress.aborted.append(id)

    def awaiting(self, digest: bytes) -> list[int]:
        """The ids of those that cannot go on without this image or this adapter."""
        return [
            id
            for id, sequence in self._sequences.items()
            if sequence.request.adapter == digest
            or any(f.digest == digest and not f.complete for f in sequence.features.values())
        ]

    def convict(self, ids: list[int], cause: str, with_image: bool = False) -> None:
        """Call it with no step in flight."""
        # If this raises, the engine is at fault: the worker dies and is replaced.
        self._runner.run_canary(with_image=with_image)
        for id in ids:
            self._remove(id)
            self._progress.failures.append(Failure(id, True, cause))

    def _remove(self, id: int) -> None:
        self.on_trial.discard(id)
        if (sequence := self._sequences.pop(id, None)) and not self.adapters.remove(sequence):
            self._scheduler.remove(sequence)
            self._unmasked.discard(sequence)

    def set_mask(self, mask: Mask) -> None:
        if sequence := self._sequences.get(mask.id):
            sequence.mask = mask
            if sequence in self._unmasked and sequence.can_draw(sequence.computed):
                self._unmasked.remove(sequence)

    def holdup(self) -> Holdup | None:
        """None unless the next turn would park somebody. Ranks may differ in its details."""
        if not (self._unmasked and (step := self._in_flight)):
            return None
        share = len(self._unmasked) / len(step.plan.chunks)
        seconds = self._step_seconds[bool(step.plan.prompt_costs)]
        return Holdup(share, seconds, step.launched.is_idle())

    def turn(self) -> bool:
        """Does one step's work. False if there is none until a message arrives."""
        if self._draw():
            self._settle_unless_overlapping()
        for sequence in self.adapters.admit():
            self._schedule(sequence)
        if self.adapters.to_withdraw(self._scheduler.running):
            self._free_an_adapter_slot()
        if self._scheduler.suspects and self._in_flight:
            self.settle()  # a trial proves nothing if another step overlaps it
            return True  # since that may have freed an adapter's slot
        plan = self._scheduler.plan()
        if wanted := self._scheduler.features.take_wanted():
            self._send(NeedPixels(wanted))
        if plan:
            self._launch(plan)
        elif self._in_flight:
            self.settle()
        else:
            progress = self._progress
            if progress.failures or progress.aborted or progress.load != self._load():
                self._report(self._launched)
            return False
        return True

    def _free_an_adapter_slot(self) -> None:
        self.settle()  # which may end some of them, and after which no step reads the slot
        if not (leavers := self.adapters.to_withdraw(self._scheduler.running)):
            return
        for sequence in leavers:
            self._scheduler.withdraw(sequence)
        self.adapters.put_back(leavers)
        for sequence in self.adapters.admit():
            self._schedule(sequence)

    def _schedule(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)
        if sequence.trial_until:
            self._scheduler.put_on_trial([(sequence, sequence.trial_until)], sequence.trial_from)

    def _launch(self, plan: Plan) -> None:
        self._launched += 1
        # Without its slack, a stream whose last drafts held would seem to have been catching up.
        members = [(c.sequence.id, c.start + c.slack, c.through) for c in plan.chunks]
        self._recorder.record(self._launched, members)
        launched_at = time.monotonic()
        launched = attempt(lambda: self._runner.launch(plan))
        if isinstance(launched, StepError):
            self._retry(plan, launched)
            return
        self.settle()
        self._scheduler.catch_up(plan)
        self._in_flight = _InFlight(self._launched, plan, launched, launched_at)
        if not plan.defers_draws:
            self._settle_unless_overlapping()
            return
        drawing = [chunk for chunk in plan.chunks if chunk.draws and not chunk.is_void]
        self._unmasked = {c.sequence for c in drawing if not c.sequence.can_draw(c.end)}
        masked = [chunk for chunk in drawing if chunk.sequence not in self._unmasked]
        attempt(lambda: self._runner.prepare_draws(masked))  # what fails is left to `draw`
        if self._unmasked:  # the host has time now, and none between their masks and the next plan
            self._scheduler.guess_ahead(plan)

    def _draw(self) -> bool:
        """Launches the draws that the step in flight has deferred, and says if there were any."""
        if not (self._in_flight and (plan := self._in_flight.plan).defers_draws):
            return False
        late, self._unmasked, plan.defers_draws = self._unmasked, set(), False
        if late:
            self._late_masks += len(late)
            park = self._scheduler.park
            plan.chunks = [park(each) if each.sequence in late else each for each in plan.chunks]
        if error := attempt(lambda: self._runner.draw(plan, late)):
            self._in_flight = None
            self._unstage(plan)
            plan.encodes.clear()  # those went well, and others may have their results by now
            self._retry(plan, error)
        return True

    def _retry(self, plan: Plan, error: StepError) -> None:
        self._runner.recover()
        spoilt = self._scheduler.undo(plan)
        self.settle()
        self._bisector.on_error(plan, error)
        # Any sooner, they would lose the tokens of the step before, and escape their trial.
        self._scheduler.restart(spoilt)
        self._report(self._launched)

    def _settle_unless_overlapping(self) -> None:
        if (step := self._in_flight) and (step.launched.is_done() or step.plan.is_slow):
            self.settle()

    def _unstage(self, plan: Plan) -> None:
        for encode in plan.encodes:
            if encode.end == len(encode.features.stages):
                self._scheduler.features.unstage(encode.features)

    def settle(self) -> None:
        """Waits for the step in flight. This is the only wait on the device."""
        self._draw()
        if not self._in_flight:
            return
        (number, plan, launched, launched_at), self._in_flight = self._in_flight, None
        outcome = launched.wait()
        began, self._settled_at = max(launched_at, self._settled_at), time.monotonic()
        self._step_seconds[bool(plan.prompt_costs)] = self._settled_at - began
        if plan.prompt_costs:
            self._progress.prompt_work = prompt_work(plan, outcome, began, self._settled_at)
        self._unstage(plan)
        acceptor, end = Acceptor(self._scheduler, outcome, self._progress), 0
        for chunk in (chunk for chunk in plan.chunks if chunk.width):
            draw, end = end, end + 1 + chunk.drafts
            if chunk.is_void:
                continue
            if NOT_FINITE in outcome.tokens[draw:end]:
                self._bisector.on_not_finite(chunk, plan)
                continue
            sequence, has_finished = chunk.sequence, acceptor.accept(chunk, draw)
            if sequence.id in self.on_trial and not sequence.trial:
                self.on_trial.remove(sequence.id)
                self._progress.cleared.append(sequence.id)
            if has_finished:
                self._remove(sequence.id)
        self._report(number)

    def _report(self, step: int) -> None:
        self._progress.step, self._progress.load = step, self._load()
        self._progress.preempted, self._scheduler.preempted = self._scheduler.preempted, []
        self._send(self._progress)
        self._progress = Progress(step, self._progress.load, [], [], [])

    def _load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self.adapters.waiting,
            pages_in_use=scheduler.caches.pages_in_use,
            feature_tiles_in_use=scheduler.features.tiles_in_use,
            preemptions=scheduler.preemptions,
            late_masks=self._late_masks,
            step_retries=self._bisector.retries,
            out_of_memory_retries=self._bisector.memory_retries,
            not_finite=self._bisector.not_finite,
            feature_hits=scheduler.features.hits,
            feature_misses=scheduler.features.misses,
        )
