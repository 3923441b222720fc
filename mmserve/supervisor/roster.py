"""The live requests: which replica has each, and the ways that one leaves it."""

import logging
from collections.abc import Iterable

from mmserve.errors import RequestError, Unavailable
from mmserve.intake.media.cache import MediaCache
from mmserve.supervisor.blame import confinement, take_blame
from mmserve.supervisor.journal import Finish, Generation
from mmserve.supervisor.metrics import Metrics
from mmserve.supervisor.replica import Replica
from mmserve.supervisor.reports import Outage
from mmserve.supervisor.router import Router

log = logging.getLogger(__name__)


class Roster:
    """No worker is sent a request before `dispatch`, which should follow every change."""

    def __init__(self, replicas: int, media: MediaCache, metrics: Metrics) -> None:
        self.replicas = [Replica(rank) for rank in range(replicas)]
        self.router = Router(self.replicas)
        self._media, self._metrics = media, metrics

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.worker]

    def everyone(self) -> list[Generation]:
        """With the suspects whose clients have left, which have a `finish`."""
        return [each for replica in self.replicas for each in replica.live.values()]

    def __contains__(self, generation: Generation) -> bool:
        return generation.id in self.replicas[generation.replica].live

    def place(self, generations: Iterable[Generation], rank: int | None = None) -> None:
        replica, previous = self.replicas[0], None
        for generation in generations:
            # One prompt's choices stay together: they share its pages, and any fault in it.
            if len(self.replicas) > 1 and not _is_same_prompt(generation, previous):
                replica, previous = self._choose(generation, rank), generation
            replica.add(generation)

    def move(self, generations: list[Generation]) -> None:
        for generation in generations:
            self.replicas[generation.replica].remove(generation, tell_worker=True)
        self.place(generations)

    def dispatch(self) -> None:
        for replica in self.replicas:
            while due := replica.take_due():
                for generation in due:
                    try:
                        replica.submit(generation, self._media)
                    except OSError as error:
                        failure = Unavailable(f"cannot pass it to the engine: {error}")
                        self.fail_and_log(generation, failure)

    def end(self, generation: Generation, finish: Finish) -> None:
        """Ends its answer, but not its trial, or leaving would be a way to escape conviction."""
        if not generation.finish:
            generation.end(finish)
            self.on_finish(generation, tell_worker=True)

    def on_finish(self, generation: Generation, tell_worker: bool) -> None:
        self._metrics.on_finish(generation)
        replica = self.replicas[generation.replica]
        if generation.alone_until and tell_worker:
            replica.send_masks([generation])
        else:
            replica.remove(generation, tell_worker)

    def expel(self, generations: Iterable[Generation], error: RequestError) -> None:
        """Ends them, and any trial too."""
        for generation in list(generations):
            self.end(generation, Finish("abort", error=error))
            if generation in self:
                take_blame(generation)
                self.replicas[generation.replica].remove(generation, tell_worker=True)

    def fail_and_log(self, generation: Generation, error: RequestError) -> None:
        cause = traced(error, generation)
        log.error("Request %r failed with %d: %s", generation.prepared.name, error.status, cause)
        self.expel([generation], error)

    def _choose(self, generation: Generation, rank: int | None) -> Replica:
        sound = [replica for replica in self.replicas if replica.outage != Outage.FAILING]
        serving, only = self.serving, confinement(generation.call)
        candidates = (
            [replica for replica in sound if replica.rank == only]
            or [replica for replica in sound if replica.docket.covers(generation.prepared)]
            or [replica for replica in serving if replica.rank == rank]
            or serving
            or sound
            or self.replicas
        )
        return self.router.choose(generation.prepared.request, candidates)


def traced(error: RequestError, generation: Generation) -> str:
    id = generation.origin.request_id
    return f"{error} (x-request-id {id})" if id else str(error)


def _is_same_prompt(one: Generation, other: Generation | None) -> bool:
    if not other or one.call is not other.call:
        return False
    ours, theirs = one.prepared.request, other.prepared.request
    return (ours.prompt, ours.images) == (theirs.prompt, theirs.images)
