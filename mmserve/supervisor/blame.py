"""What a worker's death says about the requests that were running.

A first death convicts nobody: those present become suspects, and are replayed alone through the
fatal step. Only a death in such a trial convicts. Deaths that no request explains are counted
against those present, so that every chain of them ends.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mmserve.supervisor.journal import Generation
from mmserve.supervisor.reports import Death

MAX_UNEXPLAINED_DEATHS = 4
# One death seldom comes from a batch's size, and everyone pays for the cap while it lasts.
_FIRST_CAP_SECONDS, _REPEAT_CAP_SECONDS = 5, 60


@dataclass
class Verdict:
    suspects: list[Generation] = field(default_factory=list)
    accused: Generation | None = None
    """To be convicted, once the next worker's canary has passed."""
    exhausted: list[Generation] = field(default_factory=list)
    batch_cap: int | None = None
    batch_cap_seconds: float = 0


def judge(death: Death, live: dict[int, Generation]) -> Verdict:
    members = [member for step in death.steps for member in step]
    present = {member.request for member in members} or set(live)
    verdict = Verdict([generation for id, generation in live.items() if id in present])
    is_repeat = any(suspect.deaths for suspect in verdict.suspects)
    if present <= live.keys():  # or else the culprit may be one whose client has left
        for suspect in verdict.suspects:
            suspect.deaths.add(death.number)

    if not death.from_outside and len(members) == 1 and verdict.suspects:
        (suspect,), (member,) = verdict.suspects, members
        if member.start < suspect.alone_until:
            verdict.accused = suspect
            return verdict

    # After a single kill from outside, everybody goes on at full speed.
    if is_repeat or not death.from_outside:
        for member in members:
            if generation := live.get(member.request):
                generation.alone_until = max(generation.alone_until, member.through)
        # In case the size itself is the cause. The cap dies with the worker that finds a culprit.
        verdict.batch_cap = max(map(len, death.steps), default=0) // 2 or None
        verdict.batch_cap_seconds = _REPEAT_CAP_SECONDS if is_repeat else _FIRST_CAP_SECONDS

    awaiting_trial = (g for id, g in live.items() if g.alone_until and id not in present)
    open_cases = {number for generation in awaiting_trial for number in generation.deaths}
    verdict.exhausted = [
        suspect
        for suspect in verdict.suspects
        if len(suspect.deaths - open_cases) >= MAX_UNEXPLAINED_DEATHS
    ]
    return verdict


def close_case(leaver: Generation, others: Iterable[Generation]) -> None:
    """A suspect that ends uncleared, convicted or not, takes the blame for its deaths along."""
    if leaver.alone_until:
        for generation in others:
            generation.deaths -= leaver.deaths
