"""Where the time went in the pause around each takeover."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from mmserve.drills.traffic import Bystander

_SERVERS_STAGES = "fence", "standby", "canary", "cache"


class Pause(Struct):
    """Of the stream that stood still for longest."""

    seconds: dict[str, float]
    """By stage. `notice` lasts until the front knows of the death, and `replay` includes trials."""
    kept: dict[str, int]
    damaged: int


def pauses_around(takeovers: list[dict[str, Any]], bystanders: list[Bystander]) -> Iterator[Pause]:
    """`takeovers` are from /server_info, on this machine."""
    for takeover in takeovers:
        noticed_at, stages, active_at = _timeline(takeover)
        gaps = [(a, b) for each in bystanders for a, b in each.gaps() if a < active_at <= b]
        last, following = max(
            gaps, key=lambda gap: gap[1] - gap[0], default=(noticed_at, active_at)
        )
        stages = {"notice": max(0, noticed_at - last), **stages, "replay": following - active_at}
        seconds = {name: round(value, 3) for name, value in stages.items()}
        yield Pause(seconds, takeover["kept"], takeover["damaged"])


def pause_after(takeovers: list[dict[str, Any]], bystanders: list[Bystander]) -> float:
    """The longest in the middle of an answer, once its stream has gone on after the last one."""
    since = max(active_at for *_, active_at in map(_timeline, takeovers))
    gaps = (gap for each in bystanders for gap in each.gaps() if gap[1] not in each.beginnings)
    return round(max((b - a for a, b in gaps if a >= since), default=0), 3)


def _timeline(takeover: dict[str, Any]) -> tuple[float, dict[str, float], float]:
    """Its start and its end, on the streams' clock, and the stages between."""
    stages = {name: takeover[f"{name}_seconds"] for name in _SERVERS_STAGES}
    noticed_at = takeover["noticed_at"] - time.time() + time.monotonic()
    return noticed_at, stages, noticed_at + sum(stages.values())
