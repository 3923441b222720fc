"""What a worker manager tells the supervisor."""

from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from mmserve.ipc.messages import Activate, MemoryPlan
from mmserve.ipc.recorder import Chore, Member
from mmserve.supervisor.handles import Worker


class Death(NamedTuple):
    cause: str
    from_outside: bool
    """A stop, a signal from an operator or the kernel, or the keeper's death. It never convicts."""
    steps: list[list[Member]]
    """The steps that the worker had begun and not reported."""
    chores: set[Chore]
    leaves_caches: bool = False


class Takeover(NamedTuple):
    """Where the time went between a worker's death and the next one's first step."""

    noticed_at: float
    """In Unix time."""
    fence_seconds: float
    standby_seconds: float
    canary_seconds: float
    cache_seconds: float
    kept: dict[str, int]
    damaged: int


class Outage(Enum):
    """Why a replica will have no worker for a while. A standby's takeover is too short to count."""

    NONE = auto()
    STARTING = auto()
    FAILING = auto()


class Listener(Protocol):
    def activation(self, rank: int) -> Activate: ...

    def on_active(self, rank: int, worker: Worker, plan: MemoryPlan) -> None: ...

    def on_message(self, rank: int, message: Any) -> None: ...

    def on_death(self, rank: int, death: Death) -> None: ...

    def allow_trials(self, rank: int) -> None: ...

    def on_outage(self, rank: int, outage: Outage) -> None: ...
