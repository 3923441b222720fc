"""The matchers that quick answers share, without a server."""

import asyncio
import signal
from itertools import count

import pytest

from mmserve.callers import Share
from mmserve.grammar import shared_matchers
from mmserve.grammar.kinds import Grammar
from mmserve.grammar.match import GrammarCost, Match
from mmserve.grammar.matchers import Grammars
from mmserve.ipc.pool import Owner
from mmserve.settings import Settings
from mmserve.text.tokenizer import Tokenizer
from tests.servers import signal_all

WORD = Grammar("regex", b"abcdefgh")


class Rig:
    def __init__(self, folder):
        tokenizer = Tokenizer(folder, None)
        self.grammars = Grammars(Settings(), tokenizer, len(tokenizer.ids), frozenset())
        self.shared, self.ids = self.grammars.shared, tokenizer.encode("abcdefgh", False)
        self._heard, self._answers = asyncio.Queue(), count()
        self.shared.on_masks = lambda answers: [*map(self._heard.put_nowait, answers)]

    def match(self, grammar=WORD, user=""):
        return Match(grammar, Owner("", Share(user=user)), GrammarCost(), next(self._answers))

    async def ask(self, matches, length):
        """In the order of their replies."""
        self.shared.ask([(match, self.ids[:length], []) for match in matches])
        return dict([(await self._heard.get())[:2] for _ in matches])

    async def seat(self, matches):
        """Asks until all are served, which takes a start and a compilation."""
        while not all((await self.ask(matches, 1)).values()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def allows_next(self, mask, length):
        return int.from_bytes(mask, "little") == 1 << self.ids[length]


@pytest.fixture(scope="module")
def run(checkpoint):
    with asyncio.Runner() as runner:
        rig = Rig(checkpoint("llava"))
        runner.run(rig.grammars.start())
        yield lambda scenario: runner.run(asyncio.wait_for(scenario(rig), 120))
        runner.run(rig.grammars.close())


def test_a_thousand_answers_keep_their_seats_until_they_end(run, monkeypatch):
    async def scenario(rig):
        await rig.seat(matches := [rig.match() for _ in range(1000)])
        seats = [match.seat for match in matches]
        for length in 2, 3, 6:
            masks = await rig.ask(matches, length)
            assert all(rig.allows_next(mask, length) for mask in masks.values())
        assert seats == [match.seat for match in matches]
        for match in matches:
            match.reset()
        assert not any(matcher.seats for matcher in rig.shared._matchers.values())

    monkeypatch.setattr(shared_matchers._Matcher, "_give_up", lambda self: None)  # however busy
    run(scenario)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["hang", "crash"])
def test_a_failed_matcher_hands_its_answers_back_and_is_replaced(run, number):
    async def scenario(rig):
        await rig.seat(matches := [rig.match() for _ in range(8)])
        pid = matches[0].seat.matcher
        victims = [match for match in matches if match.seat.matcher == pid]
        signal_all([pid], number)
        assert not any((await rig.ask(victims, 1)).values())
        await rig.seat(matches)
        assert pid not in {match.seat.matcher for match in matches}
        assert all(rig.allows_next(mask, 2) for mask in (await rig.ask(matches, 2)).values())
        while pid in rig.shared.pids or len(rig.shared.pids) < rig.grammars.size:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    run(scenario)


def test_slow_calls_large_grammars_and_users_who_stalled_one_are_left_to_isolation(run):
    async def scenario(rig):
        quick, slow, staller = rig.match(), rig.match(), rig.match(user="a")
        await rig.seat([quick, slow, staller])
        for _ in range(8):
            rig.shared.note(slow, 0.01)
        rig.shared.note(staller, 0.1)
        others = [rig.match(user="a"), rig.match(Grammar("regex", b"a" * 140_000))]
        masks = await rig.ask([quick, slow, staller, *others], 2)
        assert [match for match, mask in masks.items() if mask] == [quick]
        assert not any(match.seat for match in (slow, staller, *others))

    run(scenario)


def test_a_grammar_that_fails_is_handed_back_and_harms_no_neighbour(run):
    async def scenario(rig):
        await rig.seat(matches := [rig.match(), rig.match(Grammar("regex", b"az"))])
        masks, pids = await rig.ask(matches, 2), rig.shared.pids
        assert rig.allows_next(masks[matches[0]], 2) and masks[matches[1]] is None
        assert matches[1].cost.isolated_until and pids == rig.shared.pids

    run(scenario)


def test_a_reply_that_comes_too_late_still_tells_whose_job_stalled(run, monkeypatch):
    """An isolated matcher could not tell, if the slow mask was only on a path."""

    async def scenario(rig):
        await rig.seat([match := rig.match(user="b")])
        signal_all([pid := match.seat.matcher], signal.SIGSTOP)
        assert await rig.ask([match], 2) == {match: None}
        monkeypatch.setattr(shared_matchers, "_STALL_SECONDS", 0)
        signal_all([pid], signal.SIGCONT)
        while not rig.shared._matchers[pid].is_ready:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert not any((await rig.ask([other := rig.match(user="b")], 1)).values())
        assert not other.seat

    monkeypatch.setattr(shared_matchers, "_HANG_SECONDS", 120)
    run(scenario)
