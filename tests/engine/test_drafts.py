"""Drafts save steps when they are right, and cost none when they are wrong."""

import math
from array import array
from functools import partial

import pytest

from mmserve.engine import drafts
from mmserve.engine.drafter import Drafter
from mmserve.engine.drafts import MAX_DRAFTS
from mmserve.engine.sequence import Sequence
from mmserve.ipc.masks import Mask
from mmserve.request import Source
from tests.engine.device import VOCABULARY, FakeRunner, Fault, Oracle, undisturbed
from tests.engine.rig import Rig, request, text

GROUPS = [{}, {"state_slots": 20}, {"window": 5, "window_pages": 40}]


@pytest.fixture(autouse=True)
def right_guesses(monkeypatch):
    monkeypatch.setattr(drafts, "Lookup", partial(Oracle, 0))


def chunks_of(rig):
    return [chunk for plan in rig.runner.plans for chunk in plan.chunks]


def always_wrong(monkeypatch):
    """Returns a list that gains an entry for each lookup."""
    asked = []

    class Liar(Oracle):
        def guess(self, tokens, most):
            asked.append(len(tokens))
            guess = super().guess(tokens, most)
            guess.tokens[:] = array("i", [VOCABULARY] * len(guess.tokens))
            return guess

    monkeypatch.setattr(drafts, "Lookup", partial(Liar, 0))
    return asked


@pytest.mark.parametrize("groups", GROUPS, ids=["full", "state", "window"])
def test_right_drafts_are_verified_while_the_step_before_is_unread(groups):
    rig = Rig(draft_tokens=32, **groups)
    rig.serve(request(text(9), new=400))
    chunks = chunks_of(rig)
    assert len(chunks) < 400 / 8
    assert max(chunk.drafts for chunk in chunks) == MAX_DRAFTS
    assert sum(counts.accepted for counts in rig.drafted) == 400 - len(chunks)


def test_a_guess_that_slips_is_found_again(monkeypatch):
    monkeypatch.setattr(drafts, "Lookup", partial(Oracle, 0.1))
    rig = Rig(draft_tokens=32)
    rig.serve(request(text(9), new=400))
    assert len(chunks_of(rig)) < 400 / 3


@pytest.mark.parametrize("grammar", [False, True])
def test_wrong_guesses_never_reach_the_device_and_are_soon_rare(monkeypatch, grammar):
    asked, rig = always_wrong(monkeypatch), Rig(draft_tokens=256, rows=64, pages=1000)
    rig.serve(*(request(text(2), new=128, seed=seed, grammar=grammar) for seed in range(64)))
    drafted = {chunk.proposal.source for chunk in chunks_of(rig) if chunk.drafts}
    assert drafted <= ({Source.GRAMMAR} if grammar else set())
    assert len(asked) < 64 * 128 / 5


def test_lookups_are_done_while_masks_are_awaited(monkeypatch):
    """Once those have come, the device is about to wait for the next plan."""
    asked, rig, extend = always_wrong(monkeypatch), Rig(draft_tokens=256), Drafter.extend
    in_plans = []

    def counted(*arguments):
        before = len(asked)
        extend(*arguments)
        in_plans.extend(asked[before:])

    monkeypatch.setattr(Drafter, "extend", counted)
    rig.serve(*(request(text(2), new=128, seed=seed, grammar=True) for seed in range(16)))
    assert len(in_plans) < len(asked) / 10


def test_none_is_done_for_a_stream_that_can_have_no_drafts(monkeypatch):
    asked, rig = always_wrong(monkeypatch), Rig(draft_tokens=256)
    rig.submit(request(text(2), new=40, grammar=True, no_repeat_ngram_size=3))
    rig.finish()
    rig.scheduler.batch_cap.lower(2, math.inf)
    rig.serve(request(text(2), new=40, grammar=True))
    assert not asked


@pytest.mark.parametrize(("streams", "pays"), [(1, True), (4, True), (16, False)])
def test_a_busy_device_has_no_drafts(streams, pays):
    rig = Rig(draft_tokens=64, fixed_tokens=16)
    rig.serve(*(request(text(2), new=40, seed=seed) for seed in range(streams)))
    assert any(chunk.drafts for chunk in chunks_of(rig)) == pays


def test_drafts_preempt_nobody():
    preemptions = []
    for draft_tokens in 0, 64:
        rig = Rig(draft_tokens=draft_tokens, pages=12)
        rig.serve(*(request(text(8, 1000 * at), new=40) for at in range(1, 5)))
        preemptions.append(rig.scheduler.preemptions)
    assert preemptions == [0, 0]


@pytest.mark.parametrize("kind", ["raise", "oom", "nan"])
def test_a_fatal_draft_convicts_nobody(kind):
    """The fatal token would come after the stop."""
    endless = undisturbed(request(text(9), new=30))[0]
    asked = request(text(9), new=60, stop_token_ids=frozenset([endless[20]]))
    rig = Rig(FakeRunner([Fault(kind, "token", endless[20])]), draft_tokens=32)
    rig.serve(asked)
    assert rig.load.step_retries + rig.load.not_finite


@pytest.mark.parametrize("groups", GROUPS, ids=["full", "state", "window"])
def test_a_failed_step_loses_nothing_that_the_step_before_accepted(groups):
    for step in range(2, 14):
        rig = Rig(FakeRunner([Fault("raise", "step", step)]), draft_tokens=64, **groups)
        rig.serve(*(request(text(length), new=150) for length in (3, 9, 14)))
        assert rig.load.step_retries == 1


def test_no_step_leaves_it_open_whether_a_draw_may_stop():
    rig = Rig(draft_tokens=32)
    rig.serve(request(text(10), new=90, min_new_tokens=50))
    drafting = [chunk for chunk in chunks_of(rig) if chunk.drafts]
    assert {chunk.end < 60 for chunk in drafting} == {True, False}
    assert not any(chunk.end < 60 <= chunk.through + 1 for chunk in drafting)


def test_draws_are_free_until_a_mask_or_a_ban_could_bind():
    sequence = Sequence(1, request(text(10), new=90, grammar=True))
    assert sequence.free_until(10) == 10
    sequence.mask = Mask(1, 50, b"")
    assert sequence.free_until(10) == 60
    # After 1 2 3 1 2, three more tokens could make five that have been seen.
    assert Sequence(1, request([1, 2, 3, 1, 2], no_repeat_ngram_size=6)).free_until(5) == 8
