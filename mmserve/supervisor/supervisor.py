"""Hands requests to the replicas' workers, and writes what those report into the journal."""

import asyncio
from collections.abc import Iterable
from itertools import count
from typing import Any

from msgspec.structs import astuple

from mmserve.callers import Origin
from mmserve.errors import Convicted, RequestError, Unavailable
from mmserve.grammar.matchers import Grammars
from mmserve.intake.media.cache import MediaCache
from mmserve.intake.prepared_request import PreparedRequest
from mmserve.ipc.messages import (
    Activate,
    Failure,
    Load,
    MemoryPlan,
    NeedPixels,
    Progress,
    Retrying,
    Token,
)
from mmserve.supervisor.feeder import Feeder, by_urgency
from mmserve.supervisor.handles import Worker
from mmserve.supervisor.held_media import HeldMedia
from mmserve.supervisor.journal import Call, Finish, Generation
from mmserve.supervisor.metrics import Metrics
from mmserve.supervisor.quarantine import Quarantine
from mmserve.supervisor.recovery import Recovery
from mmserve.supervisor.replica import Replica
from mmserve.supervisor.reports import Death, Outage
from mmserve.supervisor.roster import Roster
from mmserve.supervisor.timing import account_for, note_step
from mmserve.supervisor.wakeups import Wakeups
from mmserve.text.tokenizer import Tokenizer


class Supervisor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        media: MediaCache,
        quarantine: Quarantine,
        grammars: Grammars,
        replicas: int = 1,
    ) -> None:
        self._tokenizer, self._grammars, self.quarantine = tokenizer, grammars, quarantine
        self.metrics = Metrics()
        self._roster = Roster(replicas, media, self.metrics)
        self.replicas = self._roster.replicas
        self._held_media = HeldMedia(media, self.replicas)
        self._recovery = Recovery(self._roster, quarantine, self.metrics)
        self._feeder = Feeder(media, grammars, self.replicas, self._expel)
        self.plan: MemoryPlan | None = None
        """The smallest replica's, once all have served: a request must fit wherever it goes."""
        self.has_served = asyncio.Event()
        self.steps = 0
        self._ids, self._wakeups = count(1), Wakeups()
        self._cache_epoch = 0

    @property
    def live(self) -> list[Generation]:
        return [each for each in self._roster.everyone() if not each.finish]

    @property
    def load(self) -> Load:
        return Load(*map(sum, zip(*(astuple(each.load) for each in self.replicas), strict=True)))

    @property
    def serving(self) -> list[Replica]:
        return self._roster.serving

    @property
    def moved_requests(self) -> int:
        return self._recovery.moved_requests

    def start(
        self, requests: list[PreparedRequest], origin: Origin | None = None, rank: int | None = None
    ) -> Call:
        """`rank` names the replica that the client wants, which it gets if that one serves."""
        call = Call(origin or Origin(), self._grammars, self._wakeups)
        if refusal := self._recovery.offenders.refusal(call.origin):
            raise refusal
        # A prompt's choices have one name and one fingerprint, which takes a hash of the prompt.
        for prepared in {each.name: each for each in requests}.values():
            if prepared in self.quarantine:
                raise Convicted(
                    f"request {prepared.name} is the same as one that crashed the engine, "
                    "and is refused for now"
                )
        for index, prepared in enumerate(requests):
            generation = Generation(next(self._ids), index, prepared, call, self._tokenizer)
            call.generations.append(generation)
        self._held_media.hold(call)
        self._roster.place(call.generations, rank)
        self._roster.dispatch()
        return call

    def leave(self, call: Call) -> None:
        """Its client has all its answers, or is gone."""
        if error := next(
            (g.finish.error for g in call.generations if g.finish and g.finish.error), None
        ):
            call.origin.record.refuse(error)  # perhaps of a row that failed alone
        self.fail(call.generations, Unavailable("the client left"))
        account_for(call)
        self._held_media.let_go(call)

    def fail(self, generations: Iterable[Generation], error: RequestError) -> None:
        if isinstance(error, Convicted):
            self._expel(generations, error)
        else:
            self._end(generations, Finish("abort", error=error))

    def fail_all(self, error: RequestError) -> None:
        self._expel(self._roster.everyone(), error)

    def abort(self, generations: Iterable[Generation]) -> None:
        """This is no failure: their clients get the answers so far."""
        self._end(generations, Finish("abort"))

    def drop_adapter(self, digest: bytes) -> None:
        # Only suspects whose clients have left can still name it.
        users = (g for g in self._roster.everyone() if g.prepared.request.adapter == digest)
        self._expel(users, Unavailable("its adapter has been unloaded"))
        for replica in self.replicas:
            replica.drop_adapter(digest)

    def flush_caches(self) -> bool:
        """False while requests run. The worker reads this before any later request."""
        if any(replica.live for replica in self.replicas):
            return False
        self._cache_epoch += 1
        for replica in self.replicas:
            replica.flush_up_to(self._cache_epoch)
            self._roster.router.forget(replica)
        return True

    def _end(self, generations: Iterable[Generation], finish: Finish) -> None:
        for generation in list(generations):
            self._roster.end(generation, finish)
        self._roster.dispatch()

    def _expel(self, generations: Iterable[Generation], error: RequestError) -> None:
        self._roster.expel(generations, error)
        self._roster.dispatch()

    # What the worker managers report

    def activation(self, rank: int) -> Activate:
        replica = self.replicas[rank]
        verdict, replica.cache_epoch = replica.verdict, self._cache_epoch
        convict = self._recovery.convict_in(verdict)
        return Activate(verdict.batch_cap, verdict.batch_cap_seconds, convict, self._cache_epoch)

    def on_active(self, rank: int, worker: Worker, plan: MemoryPlan) -> None:
        replica = self.replicas[rank]
        replica.worker, replica.plan = worker, plan
        replica.flush_up_to(self._cache_epoch)  # in case one came during the takeover
        self._recovery.on_takeover(replica)
        self._roster.dispatch()
        self._held_media.sweep()
        plans = [each.plan for each in self.replicas if each.plan]
        if len(plans) == len(self.replicas):
            self.plan = min(plans, key=lambda plan: plan.pages)
            self.has_served.set()

    def on_message(self, rank: int, message: Any) -> None:
        replica = self.replicas[rank]
        match message:
            case Progress():
                self._record(replica, message)
                self._roster.dispatch()
            case NeedPixels():
                for digest in message.digests:
                    self._feeder.send_pixels(replica, digest)
            case Retrying():
                replica.inquest.open(message)
        self._held_media.sweep()

    def on_death(self, rank: int, death: Death) -> None:
        self._recovery.on_death(self.replicas[rank], death)
        self._roster.dispatch()

    def allow_trials(self, rank: int) -> None:
        if self.replicas[rank].worker:  # or else that standby is about to be used up
            self.replicas[rank].docket.fatal_trials = 0
            self._roster.dispatch()

    def on_outage(self, rank: int, outage: Outage) -> None:
        self.replicas[rank].outage = outage
        self._recovery.evacuate()
        self._roster.dispatch()

    def _record(self, replica: Replica, progress: Progress) -> None:
        self.metrics.on_step(progress, replica.reported_load)
        replica.reported_load, self.steps = progress.load, self.steps + 1
        sent = replica.sent
        if progress.prompt_work:
            note_step(sent, progress.prompt_work)
        for id in progress.aborted:
            del replica.aborting[id]
        for id in progress.cleared:
            if generation := sent.get(id):
                generation.alone_until = 0
                replica.docket.discard(generation)
                if generation.finish:
                    replica.remove(generation, tell_worker=True)
        for score in progress.scores:
            if generation := sent.get(score.request):
                generation.scores[score.position] = score
        for id, pooled in progress.pooled.items():
            if generation := sent.get(id):
                generation.pooled = pooled
        for id in progress.preempted:
            if generation := sent.get(id):
                generation.preemptions += 1
                generation.timing.interrupt("preemption")
        for tokens in by_urgency(progress.tokens, sent):
            self._add_tokens(replica, tokens, progress.guesses)
        for failure in progress.failures:
            if generation := sent.get(failure.request):
                self._fail_as_reported(replica, generation, failure)

    def _add_tokens(
        self, replica: Replica, tokens: list[Token], guesses: dict[int, list[int]]
    ) -> None:
        guided: dict[Generation, None] = {}
        for token in tokens:
            if generation := replica.sent.get(token.request):
                self._add_token(replica, generation, token)
                if generation.mask:
                    guided[generation] = None
        if guided:
            self._feeder.send_next_masks([each for each in guided if not each.finish], guesses)

    def _add_token(self, replica: Replica, generation: Generation, token: Token) -> None:
        if generation.finish:  # only its trial goes on
            if token.finish:
                replica.remove(generation, tell_worker=False)
            return
        if not generation.first_token_at:
            self.metrics.on_first_token(generation, token)
        generation.add(token)
        if generation.finish:
            self._roster.on_finish(generation, tell_worker=not token.finish)

    def _fail_as_reported(self, replica: Replica, generation: Generation, failure: Failure) -> None:
        error: RequestError = Unavailable(failure.cause)
        if failure.convicted:
            replica.inquest.close()
            self.metrics.convictions.inc()
            error = Convicted(f"this request fails even when it runs alone: {failure.cause}")
        self._roster.fail_and_log(generation, error)
