"""Acts on a worker's death: who is tried, who is convicted, and who goes on elsewhere.

A request that may have killed a worker stays with that replica until it is cleared or convicted,
and so do its copies: it costs the other replicas nothing. All others move on if the wait is long.
"""

import logging
import time

from mmserve.errors import Convicted, RequestError, Unavailable
from mmserve.ipc.messages import Convict
from mmserve.supervisor import blame
from mmserve.supervisor.journal import Call, Generation
from mmserve.supervisor.metrics import Metrics
from mmserve.supervisor.offenders import Offenders
from mmserve.supervisor.quarantine import Quarantine
from mmserve.supervisor.replica import Replica
from mmserve.supervisor.reports import Death, Outage
from mmserve.supervisor.roster import Roster, traced

_LOGGED_SUSPECTS = 8

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, roster: Roster, quarantine: Quarantine, metrics: Metrics) -> None:
        self._roster, self._quarantine, self._metrics = roster, quarantine, metrics
        self.offenders = Offenders(quarantine.seconds)
        self.moved_requests = 0

    def on_death(self, replica: Replica, death: Death) -> None:
        verdict = blame.judge(death, replica.rank, replica.sent | replica.aborting)
        for generation in replica.sent.values():
            generation.timing.interrupt("worker_death")
        replica.lose_worker(verdict)
        replica.cause_of_death, replica.died_at = death.cause, time.monotonic()
        if not death.leaves_caches:
            self._roster.router.forget(replica)
        self._metrics.faults.labels("worker_death").inc()
        if not verdict.accused:
            names = [each.prepared.name for each in verdict.present]
            log.error(
                "The engine worker%s died: %s. %d request(s) will be replayed; %d were running: %s",
                f" of replica {replica.rank}" if len(self._roster.replicas) > 1 else "",
                *(death.cause, len(replica.live), len(names), names[:_LOGGED_SUSPECTS]),
            )
        for generation in verdict.present:
            if generation.alone_until and generation.id not in replica.live:
                self._recall(generation)
        self._limit_calls(verdict, death.cause)

    def convict_in(self, verdict: blame.Verdict) -> Convict:
        if not (accused := verdict.accused):
            return Convict()
        ids = {accused.id, *(copy.id for copy in self._copies_of(accused))}
        return Convict(sorted(ids), [image.digest for image in accused.prepared.request.images])

    def on_takeover(self, replica: Replica) -> None:
        """The new worker's canary has passed."""
        if accused := replica.verdict.accused:
            self._convict(accused, replica.cause_of_death)
        replica.verdict, replica.outage = blame.Verdict(), Outage.NONE
        if replica.died_at:
            self._metrics.recovery.observe(time.monotonic() - replica.died_at)
            self._metrics.replays.inc(len(replica.live))
        self.evacuate()

    def evacuate(self) -> None:
        """Moves requests from the replicas that are out to those that serve."""
        if not self._roster.serving:
            return
        for replica in self._roster.replicas:
            if replica.outage == Outage.NONE:
                continue
            is_lost = replica.outage == Outage.FAILING
            if is_lost and (accused := replica.verdict.accused):
                # No canary can decide its case, and it may be what broke the device.
                cause = f"its replica died as it ran alone: {replica.cause_of_death}"
                self._roster.expel(self._copies_of(accused), Unavailable(cause))
            self._move([g for g in replica.live.values() if is_lost or not _must_stay(g, replica)])

    def _move(self, generations: list[Generation]) -> None:
        self.moved_requests += len(generations)
        self._metrics.replays.inc(len(generations))
        self._roster.move(generations)

    def _recall(self, suspect: Generation) -> None:
        """It was taken from the worker too late: its client had just left, or it had moved on."""
        if suspect in self._roster:
            self._roster.move([suspect])  # so that it is submitted anew, as a suspect
        elif suspect.call.is_cut_off or suspect.prepared in self._quarantine:
            blame.take_blame(suspect)
        else:
            self._roster.replicas[suspect.replica].add(suspect)

    def _limit_calls(self, verdict: blame.Verdict, cause: str) -> None:
        accused, roster = verdict.accused, self._roster
        suspects = [each for replica in roster.replicas for each in replica.docket.suspects]
        exhausted = blame.exhausted(verdict.present, suspects)
        # These wait for the canary, whatever becomes of their call.
        spared = set(self._copies_of(accused)) if accused else set()
        for call in dict.fromkeys(each.call for each in verdict.present):
            rest = [g for g in call.generations if g in roster and g not in spared]
            is_accused = bool(accused and accused.call is call)
            if (is_accused or call.is_convicted) and blame.has_cost_too_much(call):
                what = f"this call's requests crashed the engine {blame.MAX_DEATHS} times"
                self._cut_off(call, rest, Convicted(f"{what}, so the rest are not run: {cause}"))
            elif call in exhausted and not is_accused:
                what = f"the engine died {blame.MAX_DEATHS} times during this call"
                self._cut_off(call, rest, Unavailable(f"{what}: {cause}"))
            elif (only := blame.confinement(call)) is not None:
                self._move([each for each in rest if each.replica != only])

    def _cut_off(self, call: Call, rest: list[Generation], error: RequestError) -> None:
        call.is_cut_off = True
        if rest:
            self._roster.fail_and_log(rest[0], error)  # one entry stands for all
            self._roster.expel(rest, error)

    def _convict(self, culprit: Generation, cause: str) -> None:
        error = Convicted(f"this request crashed the engine twice, once alone: {cause}")
        log.error("Request %r is quarantined: %s", culprit.prepared.name, traced(error, culprit))
        self._metrics.convictions.inc()
        self._quarantine.add(culprit.prepared)
        self.offenders.add(culprit.origin)
        culprit.call.is_convicted = True
        self._roster.expel(self._copies_of(culprit), error)
        for replica in self._roster.replicas:
            for suspect in list(replica.docket.suspects):
                if refusal := self.offenders.refusal(suspect.origin):
                    self._roster.expel([suspect], refusal)
                elif blame.is_explained_by(culprit, suspect):
                    suspect.alone_until = 0
                    replica.docket.discard(suspect)

    def _copies_of(self, generation: Generation) -> list[Generation]:
        ours = generation.prepared
        return [
            each
            for each in self._roster.everyone()
            if each.prepared.request.prompt == ours.request.prompt  # which spares most hashes
            and each.prepared.fingerprint == ours.fingerprint
        ]


def _must_stay(generation: Generation, replica: Replica) -> bool:
    is_confined = blame.confinement(generation.call) == replica.rank
    return is_confined or replica.docket.covers(generation.prepared)
