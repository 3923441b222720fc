"""What a worker's death says about the requests that were running."""

from dataclasses import dataclass, field

from mmserve.supervisor.handles import Death
from mmserve.supervisor.journal import Generation

MAX_UNEXPLAINED_DEATHS = 4


@dataclass
class Verdict:
    suspects: list[Generation] = field(default_factory=list)
    accused: Generation | None = None
    """To be convicted, once the next worker's canary has passed."""
    exhausted: list[Generation] = field(default_factory=list)
    batch_cap: int | None = None


def judge(death: Death, live: dict[int, Generation]) -> Verdict:
    """Marks the suspects, so that their replay runs them alone through the fatal step."""
    if death.kind == "blameless":
        return Verdict()
    members = [member for step in death.steps for member in step]
    present = {member.request for member in members} or live.keys()
    verdict = Verdict([generation for id, generation in live.items() if id in present])
    is_repeat = any(suspect.deaths for suspect in verdict.suspects)
    for suspect in verdict.suspects:
        suspect.deaths.add(death.number)

    if death.kind == "fault" and len(members) == 1 and verdict.suspects:
        (suspect,), (member,) = verdict.suspects, members
        if member.start < suspect.alone_until:
            verdict.accused = suspect
            return verdict

    # No request's code sends SIGKILL, so after a single one everybody goes on at full speed.
    if death.kind == "fault" or is_repeat:
        for member in members:
            if generation := live.get(member.request):
                generation.alone_until = max(generation.alone_until, member.through)
        # In case the size itself is the cause. The cap dies with the worker that finds a culprit.
        verdict.batch_cap = max(map(len, death.steps), default=0) // 2 or None
    verdict.exhausted = [s for s in verdict.suspects if len(s.deaths) >= MAX_UNEXPLAINED_DEATHS]
    return verdict
