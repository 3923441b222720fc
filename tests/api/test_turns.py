"""Large bodies wait for each other, but never for long."""

import asyncio

from mmserve.api.turns import Turn

LARGE = 2 << 20


async def read(line, log, name, parts, size=LARGE, pause=0):
    async with Turn(line, size) as turn:
        for _ in range(parts):
            await asyncio.sleep(pause)
            turn.renew()
            log.append(name)


def run(*bodies):
    async def together():
        line, log = asyncio.Lock(), []
        await asyncio.gather(*(read(line, log, **body) for body in bodies))
        assert not line.locked()
        return "".join(log)

    return asyncio.run(together())


def test_large_bodies_go_in_order_and_small_ones_pass_them(monkeypatch):
    monkeypatch.setattr("mmserve.api.turns._STALL_SECONDS", 60)
    monkeypatch.setattr("mmserve.api.turns._MOST_WAIT_SECONDS", 60)
    small = {"name": "s", "parts": 1, "size": 100}
    assert run({"name": "a", "parts": 3}, {"name": "b", "parts": 3}, small) == "asaabbb"


def test_a_client_that_stalls_loses_its_place(monkeypatch):
    monkeypatch.setattr("mmserve.api.turns._MOST_WAIT_SECONDS", 60)
    assert run({"name": "a", "parts": 1, "pause": 0.5}, {"name": "b", "parts": 2}) == "bba"


def test_a_client_that_trickles_holds_the_line_only_for_a_while(monkeypatch):
    monkeypatch.setattr("mmserve.api.turns._STALL_SECONDS", 60)
    assert run({"name": "a", "parts": 80, "pause": 0.01}, {"name": "b", "parts": 1}).endswith("a")
