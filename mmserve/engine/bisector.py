"""Finds whose fault a failed step was, in the failures that a process survives.

A step that raises is run again in halves, and a request whose logits are not finite is run again
without the caches. A request is convicted only if it fails again, alone, while the canary passes.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.plan import Chunk, Plan
from mmserve.engine.scheduler import Scheduler
from mmserve.engine.sequence import Sequence
from mmserve.ipc.messages import Message, Retrying

_THROTTLE_SECONDS = 10

T = TypeVar("T")

log = logging.getLogger(__name__)


class StepError(NamedTuple):
    cause: str
    out_of_memory: bool


class Bisector:
    def __init__(
        self,
        scheduler: Scheduler,
        send: Callable[[Message], None],
        convict: Callable[[list[int], str, bool], None],
    ) -> None:
        self._scheduler, self._send, self._convict_ids = scheduler, send, convict
        self.retries = self.memory_retries = self.not_finite = 0

    def on_error(self, plan: Plan, error: StepError) -> None:
        """Once the step has been undone, and the one before it has been read."""
        scheduler = self._scheduler
        self.retries += 1
        self.memory_retries += error.out_of_memory
        if any(chunk.is_void for chunk in plan.chunks):
            return  # it may have been the fault of one that has ended since, so all get a new try
        size = min(plan.cost, scheduler.budget.limit)
        can_shrink = error.out_of_memory and size > PAGE_SIZE
        is_new, is_lone = not plan.chunks[0].sequence.trial, _is_lone_trial(plan)
        if is_lone and not can_shrink:
            self._convict(plan.chunks[0].sequence, error.cause)
            return
        # The limits bind everyone, so they do not fall with each halving of the suspects.
        if can_shrink and (is_new or is_lone):
            scheduler.budget.lower(size // 2, _THROTTLE_SECONDS)
        if is_new:
            self._send(Retrying(error.cause, len(plan.chunks)))
            self._halve_batch(plan)
        members = [(chunk.sequence, chunk.through) for chunk in plan.chunks]
        scheduler.put_on_trial(members[: len(members) // 2])
        scheduler.put_on_trial(members[len(members) // 2 :])

    def on_not_finite(self, chunk: Chunk, plan: Plan) -> None:
        """The NaN may have come from a cache or a neighbour, so the request gets a try without."""
        sequence, is_repeat = chunk.sequence, chunk.sequence.was_not_finite
        self.not_finite += 1
        self._scheduler.distrust(sequence)
        if is_repeat and _is_lone_trial(plan):
            self._convict(sequence, "the model's logits for it are not finite")
            return
        if is_repeat:
            self._halve_batch(plan)
        self._scheduler.put_on_trial([(sequence, chunk.through)])

    def _halve_batch(self, plan: Plan) -> None:
        """In case the size itself is the cause. A conviction lifts the cap."""
        if len(plan.chunks) > 1:
            self._scheduler.batch_cap.lower(len(plan.chunks) // 2, _THROTTLE_SECONDS)

    def _convict(self, sequence: Sequence, cause: str) -> None:
        self._convict_ids([sequence.id], cause, bool(sequence.request.images))
        self._scheduler.batch_cap.restore()
        self._scheduler.budget.restore()


def attempt(launch: Callable[[], T]) -> T | StepError:
    """Keeps no traceback, which would keep the step's tensors alive."""
    try:
        return launch()
    except Exception as error:
        log.debug("a step failed", exc_info=True)
        return StepError(describe_error(error), isinstance(error, MemoryError))


def describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _is_lone_trial(plan: Plan) -> bool:
    return len(plan.chunks) == 1 and bool(plan.chunks[0].sequence.trial)
