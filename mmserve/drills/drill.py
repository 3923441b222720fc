"""Runs one scenario after another against a server, as a client."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

import httpx
import psutil
from msgspec import Struct

from mmserve.drills.beside import live_beside
from mmserve.drills.neighbours import Info, Neighbour
from mmserve.drills.pauses import Pause, pause_after, pauses_around
from mmserve.drills.scenarios import IMAGES, KEEPER, REPLICAS, Scenario
from mmserve.drills.traffic import (
    CHAT,
    Bystander,
    Streams,
    bystanders_bodies,
    more_tokens,
    streaming,
)
from mmserve.errors import StartupError

_PATIENCE_SECONDS = 300
_TRIAL_SECONDS = 2


class Result(Struct, kw_only=True):
    fault: str
    culprit_status: int | None
    bystanders: int
    bystanders_lost: int
    longest_pause_seconds: float
    median_pause_seconds: float
    """Of the streams' longest pauses."""
    longest_wait_seconds: float | None = None
    """Of a small request for its whole answer, beside a neighbour."""
    worker_restarts: int
    problems: list[str]
    takeovers: list[Pause] = []
    warm_up_pause_seconds: float | None = None
    """The longest after the last takeover, while the next standby got ready."""


async def run_drill(
    url: str, scenarios: Sequence[Scenario | Neighbour], streams: Streams
) -> AsyncIterator[Result]:
    """Skips the scenarios that this server has no part for."""
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(
        base_url=url, timeout=_PATIENCE_SECONDS, limits=limits, trust_env=False
    ) as http:
        has_tower = (await http.get("/model_info")).json()["has_image_understanding"]
        bodies = await bystanders_bodies(http, streams, has_tower)
        for scenario in scenarios:
            info = await _wait_for(http, _is_idle)
            has = {IMAGES: has_tower, KEEPER: info["keeper_pids"], REPLICAS: info["dp_size"] > 1}
            if scenario.needs and not has[scenario.needs]:
                continue
            if scenario.restarts and info["keeper_pids"]:
                await _wait_for(http, lambda info: _all_have(info, "standby_pids"))
            bystanders = [Bystander(body) for body in bodies]
            if isinstance(scenario, Neighbour):
                yield await _host(http, scenario, bystanders, streams.answer_tokens, has_tower)
            else:
                lead = max(streams.answer_tokens, scenario.least_lead)
                yield await _play(http, scenario, bystanders, lead)


async def _host(
    http: httpx.AsyncClient,
    neighbour: Neighbour,
    bystanders: list[Bystander],
    lead: int,
    has_tower: bool,
) -> Result:
    before = await _wait_for(http, bool)
    sends = neighbour.sends(before)
    async with streaming(http, bystanders):
        came_at = await _settled(bystanders, lead)
        wait, problems = await live_beside(http, neighbour, sends, has_tower)
        if neighbour.restarts:
            await _outlast_the_trials(http)
        await more_tokens(bystanders)
    restarts = (await _wait_for(http, _is_idle))["engine_restarts"] - before["engine_restarts"]
    if restarts > neighbour.restarts:
        problems.append(f"{restarts} worker restart(s), not at most {neighbour.restarts}")
    return _result(neighbour.name, bystanders, came_at, restarts, problems, wait=round(wait, 3))


async def _outlast_the_trials(http: httpx.AsyncClient) -> None:
    """They go on after their client has left, each once there is a standby."""
    restarts = None
    while (now := (await _wait_for(http, _can_recover))["engine_restarts"]) != restarts:
        restarts = now
        await asyncio.sleep(_TRIAL_SECONDS)


def _can_recover(info: Info) -> bool:
    return _all_have(info, "standby_pids" if info["keeper_pids"] else "engine_pids")


async def _settled(bystanders: list[Bystander], lead: int) -> float:
    """Returns the time by which all had so many tokens."""
    await more_tokens(bystanders, lead)
    if losses := _losses(bystanders):
        raise StartupError(f"a stream failed before any fault: {losses[0]}")
    return time.monotonic()


async def _play(
    http: httpx.AsyncClient, scenario: Scenario, bystanders: list[Bystander], lead: int
) -> Result:
    async with streaming(http, bystanders):
        struck_at, struck_on_the_clock = await _settled(bystanders, lead), time.time()
        before = await _wait_for(http, bool)
        status = await _strike(http, scenario, before)
        await more_tokens(bystanders)
        after = await _wait_for(http, _can_recover)
        await more_tokens(bystanders, 1)

    restarts, problems = after["engine_restarts"] - before["engine_restarts"], []
    if status != scenario.status:
        problems.append(f"the culprit got {status}, not {scenario.status}")
    if restarts < scenario.restarts or (
        restarts > scenario.restarts and not scenario.may_restart_more
    ):
        problems.append(f"{restarts} worker restart(s), not {scenario.restarts}")
    if status == 200 and not restarts and after["step_retries"] == before["step_retries"]:
        problems.append("the fault was never set off")
    if scenario.needs == REPLICAS and after["moved_requests"] == before["moved_requests"]:
        problems.append("no request went on in another replica")
    result = _result(scenario.name, bystanders, struck_at, restarts, problems, status)
    takeovers = [each for each in after["takeovers"] if each["noticed_at"] > struck_on_the_clock]
    result.takeovers = list(pauses_around(takeovers, bystanders))
    must_find_damage = scenario.name == "scribble" and not after["disable_radix_cache"]
    if must_find_damage and not any(each.damaged for each in result.takeovers):
        result.problems.append("no damage was found in the caches")
    if takeovers and after["keeper_pids"]:
        result.warm_up_pause_seconds = pause_after(takeovers, bystanders)
    return result


def _result(
    name: str,
    bystanders: list[Bystander],
    since: float,
    restarts: int,
    problems: list[str],
    status: int | None = None,
    wait: float | None = None,
) -> Result:
    pauses, losses = [each.longest_pause(since) for each in bystanders], _losses(bystanders)
    return Result(
        fault=name,
        culprit_status=status,
        bystanders=len(bystanders),
        bystanders_lost=len(losses),
        longest_pause_seconds=round(max(pauses), 3),
        median_pause_seconds=round(statistics.median(pauses), 3),
        worker_restarts=restarts,
        longest_wait_seconds=wait,
        problems=[*(f"a bystander got {loss}" for loss in dict.fromkeys(losses)), *problems],
    )


async def _strike(http: httpx.AsyncClient, scenario: Scenario, before: Info) -> int | None:
    """Returns once the server has dealt with the fault, with the culprit's status if any."""
    target = max(before["internal_states"], key=lambda replica: replica["running_requests"])
    if scenario.request:
        # The router would send it to the idlest replica, where it might meet no stream.
        beside_streams = scenario.request | {"data_parallel_rank": target["dp_rank"]}
        return (await http.post(CHAT, json=beside_streams)).status_code
    for role in scenario.victims:
        for pid in target[role][-1:]:  # of several ranks, one is enough
            await asyncio.to_thread(_kill, pid)
    gone: list[list[int]] = [[], target["engine_pids"]]
    await _wait_for(
        http, lambda info: info["internal_states"][target["dp_rank"]]["engine_pids"] not in gone
    )
    return None


def _kill(pid: int) -> None:
    """Waits for its end, since a keeper that outlasts its worker costs a second restart."""
    with suppress(psutil.NoSuchProcess):  # the server ends the others once a keeper dies
        process = psutil.Process(pid)
        process.kill()
        process.wait(_PATIENCE_SECONDS)


async def _wait_for(http: httpx.AsyncClient, condition: Callable[[Info], object]) -> Info:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not condition(info := (await http.get("/server_info")).json()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return info


def _is_idle(info: Info) -> bool:
    return _all_have(info, "engine_pids") and not info["live_requests"] + info["running_requests"]


def _all_have(info: Info, role: str) -> bool:
    return all(replica[role] for replica in info["internal_states"])


def _losses(bystanders: list[Bystander]) -> list[str]:
    return [bystander.loss for bystander in bystanders if bystander.loss]
