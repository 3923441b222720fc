"""Deaths of a worker whose streams have drafts. No processes."""

from collections import Counter
from functools import partial
from random import Random

import pytest

from mmserve.engine import drafts
from mmserve.supervisor.blame import MAX_DEATHS
from tests.engine.device import Oracle
from tests.supervisor.simulation import Simulation
from tests.supervisor.test_blame import outcome, play, question, random_simulation


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setattr(drafts, "Lookup", partial(Oracle, 0))
    return Simulation(overlaps=True, step_tokens=128, draft_tokens=128)


def streams_at_full_speed(simulation, count):
    streams = [simulation.submit(question(number, new=80)) for number in range(count)]
    while min(len(each.tokens) for each in streams) < 20:
        simulation.run(1)
    return streams


def longest_pause(simulation, streams):
    """In turns, until all have ended."""
    lengths, pauses, longest = {}, Counter(), 0
    while simulation.run(1):
        for each in streams:
            has_stood = lengths.get(each) == len(each.tokens) and not each.finish
            lengths[each], pauses[each] = len(each.tokens), has_stood * (pauses[each] + 1)
        longest = max(longest, *pauses.values())
    return longest


def test_streams_whose_last_drafts_held_still_catch_up_together(simulation):
    streams = streams_at_full_speed(simulation, 4)
    simulation.die(from_outside=False)
    assert all(each.alone_from for each in streams)


def test_no_stream_stands_still_while_others_are_tried_on_all_their_drafts(simulation):
    streams = streams_at_full_speed(simulation, 4)
    simulation.die(from_outside=False)
    assert all(each.alone_until > len(each.prompt) + len(each.tokens) + 10 for each in streams)
    assert longest_pause(simulation, streams) < 5 * len(streams)
    assert set(map(outcome, streams)) == {200}


@pytest.mark.parametrize("position", range(30, 60, 7))
def test_a_fatal_token_that_comes_as_a_draft_costs_two_deaths(simulation, position):
    bystanders = [simulation.submit(question(number)) for number in (1, 2, 3)]
    culprit = simulation.submit(question(0), position)
    simulation.finish()
    assert list(map(outcome, [culprit, *bystanders])) == [422, 200, 200, 200]
    assert simulation.deaths == 2


def test_requests_whose_drafts_are_fatal_wear_nobody_down(simulation):
    """Each passes its trial, which has no drafts, so none of them is ever convicted."""
    bystander = simulation.submit(question(0, new=300))
    for number in range(1, 2 * MAX_DEATHS):
        asked = question(number, new=20)
        simulation.fatal_drafts.add(asked.prompt)
        culprit = simulation.submit(asked)
        while not culprit.finish:
            simulation.run(1)
    simulation.finish()
    assert (outcome(bystander), simulation.deaths) == (200, 1)


@pytest.mark.parametrize("seed", range(40))
def test_among_drafts_too_only_poison_requests_fail(seed, monkeypatch):
    monkeypatch.setattr(drafts, "Lookup", partial(Oracle, 0.1))
    dice = Random(seed)
    simulation = random_simulation(dice, step_tokens=64, draft_tokens=64)
    history = play(simulation, dice, kill_rate=0)
    for generation, is_poison in history:
        assert outcome(generation) in ("left", 422 if is_poison else 200)
    assert simulation.deaths <= 2 * sum(is_poison for _, is_poison in history)
