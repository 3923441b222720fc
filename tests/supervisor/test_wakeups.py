"""Writing to a step's streams leaves the event loop free for the masks of the next."""

import asyncio
import math
import socket

import uvloop

from mmserve.callers import Origin
from mmserve.supervisor import wakeups
from mmserve.supervisor.journal import Call

STREAMS = 64


class Unfinished:
    finish = None


async def written_before_a_reply_is_read():
    """A reply, such as a matcher's, arrives just as the first stream is written to."""
    line, written, loop = wakeups.Wakeups(), [], asyncio.get_running_loop()
    calls = [Call(Origin(), None, line) for _ in range(STREAMS)]
    ours, theirs = socket.socketpair()
    heard = loop.create_future()

    async def follow(call):
        call.generations.append(Unfinished())
        await anext(call.updates())
        written.append(call)
        theirs.send(b".")

    with ours, theirs:
        loop.add_reader(ours, lambda: heard.done() or heard.set_result(len(written)))
        streams = asyncio.gather(*map(follow, calls))
        await asyncio.sleep(0)
        for call in calls:
            call.notify(call.generations[0])
        await streams
        assert written == calls
        count = await heard
        loop.remove_reader(ours)
        return count


def test_a_reply_waits_for_only_a_few_streams(monkeypatch):
    monkeypatch.setattr(wakeups, "_MOST_SECONDS", math.inf)
    assert uvloop.run(written_before_a_reply_is_read()) <= 8


def test_streams_that_have_waited_long_all_go_at_once(monkeypatch):
    async def count_unwoken():
        line, sleepers = wakeups.Wakeups(), [asyncio.Future() for _ in range(STREAMS)]
        for sleeper in sleepers:
            line.add(sleeper)
        sleepers[10].cancel()
        await asyncio.sleep(0)
        return sum(not sleeper.done() for sleeper in sleepers)

    monkeypatch.setattr(wakeups, "_MOST_SECONDS", -math.inf)
    assert uvloop.run(count_unwoken()) == 0
