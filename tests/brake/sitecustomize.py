"""The worker's half of the brake. Python imports a module of this name as it starts."""

import os
import sys
from pathlib import Path

VARIABLE = "MMSERVE_TEST_BRAKE"
_WORKER = "mmserve.worker.worker"


def fit(command):
    if _WORKER not in command or VARIABLE not in os.environ:
        return
    from mmserve.engine.scheduler import Scheduler
    from mmserve.engine.sequence import Sequence

    groups, free_until = Scheduler._groups, Sequence.free_until
    Scheduler._groups = lambda self: map(_free_to_go, groups(self))
    # Or drafts would carry an answer past the brake.
    Sequence.free_until = lambda self, at: min(free_until(self, at), _stop(self, _orders()) + 1)


def _orders():
    try:
        return [*map(int, Path(os.environ[VARIABLE]).read_text().split())]
    except FileNotFoundError:
        return sys.maxsize, 0


def _stop(sequence, orders):
    after, asking = orders
    is_held = sequence.sampling.max_new_tokens >= asking
    return sequence.prompt_length + after if is_held else sys.maxsize


def _free_to_go(sequences):
    orders = _orders()
    return [each for each in sequences if each.known < _stop(each, orders)]


fit(sys.orig_argv)
