"""What a worker's death says about the requests that it was working for.

A first death convicts nobody: those present become suspects, and are replayed alone through the
fatal work. Only a death in such a trial convicts. A death counts against all the calls that were
present until one takes the blame, so that every chain of deaths ends.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mmserve.ipc.recorder import Chore, Member, Task
from mmserve.supervisor.cases import Case
from mmserve.supervisor.journal import Call, Generation
from mmserve.supervisor.reports import Death

MAX_DEATHS = 4
# One death seldom comes from a batch's size, and everyone pays for the cap while it lasts.
_FIRST_CAP_SECONDS, _REPEAT_CAP_SECONDS = 5, 60


@dataclass
class Verdict:
    present: list[Generation] = field(default_factory=list)
    was_trial: bool = False
    accused: Generation | None = None
    """To be convicted, once the next worker's canary has passed."""
    batch_cap: int | None = None
    batch_cap_seconds: float = 0


def judge(death: Death, replica: int, known: dict[int, Generation]) -> Verdict:
    """`known` has all that the worker may have been working for, also those that have ended."""
    jobs = [[member] for step in death.steps for member in step]
    jobs += [list(_served_by(chore, known.values())) for chore in death.chores]
    members = [member for job in jobs for member in job]
    ids = {member.request for member in members} or {
        id for id, generation in known.items() if not generation.finish
    }
    verdict = Verdict([generation for id, generation in known.items() if id in ids])
    is_repeat = any(_charged(each.call, each.cases) for each in verdict.present)
    if ids <= known.keys():  # or else the culprit may be one that drew its last token just before
        _open_case(Case(replica), verdict.present, is_repeat or not death.from_outside)

    members = [member for member in members if member.request in known]
    tried = [known[m.request] for m in members if m.start < known[m.request].alone_until]
    verdict.was_trial = len(jobs) == 1 and bool(tried)
    if verdict.was_trial and not death.from_outside:
        verdict.accused = tried[0]
    # After a single kill from outside, everybody goes on at full speed.
    if is_repeat or not death.from_outside:
        _set_where_trials_begin(members, known)
        for member in members:
            suspect = known[member.request]
            suspect.alone_until = max(suspect.alone_until, member.through)
        # In case the size itself is the cause. The cap dies with the worker that finds a culprit.
        verdict.batch_cap = max(map(len, death.steps), default=0) // 2 or None
        verdict.batch_cap_seconds = _REPEAT_CAP_SECONDS if is_repeat else _FIRST_CAP_SECONDS
    return verdict


def take_blame(generation: Generation) -> None:
    """A suspect that ends uncleared, convicted or not, takes the blame for its deaths along."""
    for case in generation.cases:
        case.culprits.add(generation.origin.number)


def is_explained_by(culprit: Generation, suspect: Generation) -> bool:
    """Whether another call's answer needs no trial any more. None is spared a second time."""
    is_bystander = suspect.call is not culprit.call and suspect.tokens and not suspect.finish
    # The culprit's last death was its trial, which explains only the one that led to it.
    return bool(is_bystander and suspect.cases) and suspect.cases == culprit.cases[-2:-1]


def has_cost_too_much(call: Call) -> bool:
    """For a call that is known to kill workers."""
    return len(_charged(call, call.cases)) >= MAX_DEATHS


def exhausted(present: list[Generation], suspects: Iterable[Generation]) -> list[Call]:
    """The calls that have seen too many deaths which no trial of another call can still explain."""
    here = set(present)
    awaited: dict[Case, set[Call]] = {}
    for suspect in suspects:
        for case in suspect.cases if suspect not in here else ():
            awaited.setdefault(case, set()).add(suspect.call)

    def are_too_many(call: Call, cases: list[Case]) -> bool:
        own = {call}
        return sum(awaited.get(case, own) == own for case in _charged(call, cases)) >= MAX_DEATHS

    calls = (
        each.call
        for each in present
        if are_too_many(each.call, each.cases) or are_too_many(each.call, each.call.cases)
    )
    return list(dict.fromkeys(calls))


def confinement(call: Call) -> int | None:
    """The one replica that a call may use after two deaths, so that no more can come at once."""
    cases = _charged(call, call.cases)
    return cases[0].replica if len(cases) > 1 else None


def _set_where_trials_begin(members: list[Member], known: dict[int, Generation]) -> None:
    """Streams catch up together, to the token that they died at. Not if that has been fatal too."""
    doubted = {m.request for m in members if m.start < _newest_position(known[m.request])}
    for suspect in (known[member.request] for member in members):
        was_decoding = suspect.tokens and not suspect.alone_until and suspect.id not in doubted
        suspect.alone_from = _newest_position(suspect) if was_decoding else 0


def _newest_position(generation: Generation) -> int:
    return len(generation.prompt) + len(generation.tokens) - 1


def _charged(call: Call, cases: list[Case]) -> list[Case]:
    return [case for case in cases if not case.culprits or call.origin.number in case.culprits]


def _open_case(case: Case, present: list[Generation], is_the_calls: bool) -> None:
    """Kills that come again may be the kernel's, for memory that a call has taken."""
    for generation in present:
        generation.cases.append(case)
        if is_the_calls and case not in generation.call.cases:
            generation.call.cases.append(case)


def _served_by(chore: Chore, generations: Iterable[Generation]) -> Iterator[Member]:
    for generation in generations:
        request = generation.prepared.request
        if chore == Chore(Task.SUBMIT, generation.id) or (
            request.adapter and chore == Chore.on(Task.FILL, request.adapter)
        ):
            yield Member(generation.id, 0, 1)
        for image in request.images:
            if chore == Chore.on(Task.UPLOAD, image.digest):
                yield Member(generation.id, 0, image.end)
