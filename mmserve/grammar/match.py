"""What the front knows of an answer's way through its grammar, and of what that costs."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mmserve.grammar.kinds import Grammar
from mmserve.grammar.matcher_process import Job
from mmserve.ipc.lanes import Cost
from mmserve.ipc.pool import Owner

_RECENT_JOBS = 8  # so that one slow token among quick ones leaves an answer where it is


@dataclass
class GrammarCost:
    """Shared by a call's answers, so that it is found out only once."""

    new: Cost = field(default_factory=Cost)
    running: Cost = field(default_factory=Cost)
    average: float = 0
    """The seconds of its answers' recent jobs."""
    isolated_until: float = 0
    """By the monotonic clock: so long it shares no process with others."""
    turns: asyncio.Semaphore | None = None
    """No more of its jobs queue than can run, so that the rest go by what those have shown."""
    spent: defaultdict[Grammar, float] = field(default_factory=lambda: defaultdict(float))
    """Seconds, in slow jobs. Bounded, since an answer that waits keeps its place in the engine."""

    def note(self, seconds: float) -> None:
        self.average += (seconds - self.average) / _RECENT_JOBS
        self.running.seconds = self.average

    def isolate(self, until: float) -> None:
        self.isolated_until = max(self.isolated_until, until)


@dataclass(eq=False, slots=True)
class Seat:
    """An answer's state in one shared matcher."""

    number: int
    matcher: int
    leave: Callable[["Seat"], None]
    seen: int = 0


class Match:
    """A process is sent only what it has not seen."""

    def __init__(
        self, grammar: Grammar, owner: Owner, cost: GrammarCost, answer: int | None = None
    ) -> None:
        self.grammar, self.answer = grammar, answer
        self.owner, self.cost = owner, cost
        self.seat: Seat | None = None
        self.seen: dict[int, int] = {}
        """How many tokens each isolated matcher has been sent, by its process id."""
        self.needs_check = False
        """Known once the grammar is compiled: whether it allows more than its schemas do."""

    def compose(self, tokens: Sequence[int], pid: int) -> tuple[Job, bytes | None]:
        text = None if pid in self.seen else self.grammar.text
        start, self.seen[pid] = self.seen.get(pid, 0), len(tokens)
        return Job(self.grammar.kind, self.answer, start, list(tokens[start:])), text

    def leave_seat(self) -> None:
        if seat := self.seat:
            self.seat = None
            seat.leave(seat)

    def reset(self) -> None:
        """The answer has ended, or its grammar starts afresh."""
        self.leave_seat()
        self.seen.clear()
