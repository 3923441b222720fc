"""Each fault of the drill: how the server is rigged for it, what sets it off, what must follow."""

from typing import Any, NamedTuple

from mmserve.drills.traffic import photo, question
from mmserve.engine.cache.indexer import BATCH_STEPS

NAMES = (
    *("raise", "oom", "nan", "tower", "decoder", "batch"),
    *("kill", "assert", "exit", "scribble", "hang", "keeper", "replica"),
)
IMAGES, KEEPER, REPLICAS = "a model that takes images", "a standby", "--dp-size"
_FIRST_POISON = 204  # in common vocabularies, the ids from here are bytes that no template holds
LAST_POISON = _FIRST_POISON + 7
_TOWER_WIDTH, _DECODER_WIDTH = 333, 334
_CROWD, _MOST_CHOICES = 8, 128
_TOKENS_TO_SEAL = 3 * BATCH_STEPS  # a page fills, waits for its checksum, and then for its seal


class Scenario(NamedTuple):
    name: str
    injection: str | None = None
    """A value for `--inject-fault`."""
    request: dict[str, Any] | None = None
    status: int | None = None
    """What the request must get."""
    victims: tuple[str, ...] = ()
    """The fields of /server_info that name the processes to kill, in the busiest replica."""
    restarts: int = 0
    may_restart_more: bool = False
    needs: str | None = None
    """What a server may lack: IMAGES, KEEPER or REPLICAS."""
    least_lead: int = 0
    """How far into their answers the streams must be for the fault to show."""


def scenarios(streams: int, replicas: int, ranks: int) -> list[Scenario]:
    """Those that need no standby come first, and those that end the standby last."""
    # One row more than the streams is spared, which the other faults' culprits take.
    batch = f"raise:batch:{streams + 1}"
    crowd = min(_CROWD + streams - streams // replicas, _MOST_CHOICES)
    crowded = question(n=crowd, max_tokens=8)
    scribble = _poison_token("scribble", _FIRST_POISON + 6, restarts=2)
    everyone = ("keeper_pids", "standby_pids", "engine_pids")
    deaths = 2 if ranks > 1 else 0  # an exception in a rank ends its group
    return [
        _poison_token("raise", _FIRST_POISON, deaths),
        _poison_token("oom", _FIRST_POISON + 1, deaths),
        _poison_token("nan", _FIRST_POISON + 2),
        _poison_image("tower", "raise", _TOWER_WIDTH, status=422)._replace(restarts=deaths),
        _poison_image("decoder", "exit", _DECODER_WIDTH, status=400),
        Scenario("batch", batch, crowded, 200, restarts=deaths // 2, may_restart_more=ranks > 1),
        Scenario("kill", victims=("engine_pids",), restarts=1),
        _poison_token("assert", _FIRST_POISON + 3, restarts=2),
        _poison_token("exit", _FIRST_POISON + 4, restarts=2),
        scribble._replace(needs=KEEPER, least_lead=_TOKENS_TO_SEAL),
        _poison_token("hang", _FIRST_POISON + 5, restarts=2),
        Scenario("keeper", victims=("keeper_pids",), restarts=1, needs=KEEPER),
        Scenario("replica", victims=everyone, restarts=1, needs=REPLICAS),
    ]


def _poison_token(kind: str, token: int, restarts: int = 0) -> Scenario:
    request = question(token, max_tokens=8)
    return Scenario(kind, f"{kind}:{token}", request, status=422, restarts=restarts)


def _poison_image(place: str, kind: str, width: int, status: int) -> Scenario:
    request = question(image=photo((width, width), seed=width), max_tokens=8)
    return Scenario(place, f"{kind}:{place}:{width}", request, status, needs=IMAGES)
