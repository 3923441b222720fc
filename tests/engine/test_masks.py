"""Draws that wait for masks while their forward pass runs."""

from functools import partial

import pytest
from msgspec.structs import replace

from mmserve.engine import drafts
from mmserve.engine.engine import Holdup
from mmserve.ipc.masks import Mask, Meanwhile
from mmserve.worker.patience import Patience
from tests.engine.device import Oracle, undisturbed
from tests.engine.rig import Rig, request, text

GROUPS = [{}, {"state_slots": 20}, {"window": 5, "window_pages": 40}]


def test_masks_that_come_during_the_forward_pass_cost_no_step():
    steps = []
    for grammar in False, True:
        rig = Rig()
        rig.serve(*(request(text(9), new=30, grammar=grammar, seed=seed) for seed in range(8)))
        steps.append(len(rig.runner.plans))
    assert steps == [30, 30]


@pytest.mark.parametrize("groups", GROUPS, ids=["full", "state", "window"])
def test_a_late_mask_delays_only_its_own_answer_and_no_token_is_computed_twice(groups):
    rig = Rig(**groups)
    late, timely = (rig.submit(request(text(9, at), new=20, grammar=True)) for at in (1000, 2000))
    for _ in range(21):
        rig.turn_and_ask()
        if timely_masks := [at for at, mask in enumerate(rig.masks) if mask.id == timely]:
            rig.send_mask(*timely_masks)
    assert (len(rig.answers[late]), len(rig.answers[timely])) == (0, 20)
    rig.finish()
    rig.assert_undisturbed(late, timely)
    assert rig.load.late_masks == 1
    chunks = [chunk for plan in rig.runner.plans for chunk in plan.chunks]
    assert sum(c.end - c.start for c in chunks if c.sequence.id == late) == 9 + 19


def test_draws_are_free_until_a_trigger_and_lose_no_step_to_that():
    rig, asked = Rig(), request(text(9), new=30)
    answer, _ = undisturbed(asked)
    id = rig.submit(replace(asked, awaits_masks=True))
    rig.engine.set_mask(Mask(id, 30, b"", Meanwhile(b"", frozenset({answer[20], *text(9)}))))
    while rig.engine.turn():
        pass
    assert rig.answers[id] == answer[: answer.index(answer[20]) + 1]
    assert len(rig.runner.plans) == len(rig.answers[id]) + 1


@pytest.mark.parametrize("groups", GROUPS, ids=["full", "state", "window"])
def test_forced_tokens_and_guesses_are_drafts_under_a_grammar(groups, monkeypatch):
    steps = []
    for errors, draft_tokens in (1, 0), (1, 32), (0, 32):
        monkeypatch.setattr(drafts, "Lookup", partial(Oracle, errors))
        rig = Rig(draft_tokens=draft_tokens, **groups)
        rig.serve(request(text(9), new=400, grammar=True))
        steps.append(len(rig.runner.plans))
    assert steps[0] == 400 and steps[1] < 350 and steps[2] < 100


def test_free_drafts_stop_at_a_trigger(monkeypatch):
    monkeypatch.setattr(drafts, "Lookup", lambda _: Oracle(0, asked))
    asked = request(text(9), new=90)
    answer, _ = undisturbed(asked)
    for trigger in answer[30:50]:
        rig = Rig(draft_tokens=32)
        id = rig.submit(replace(asked, awaits_masks=True))
        rig.engine.set_mask(Mask(id, 90, b"", Meanwhile(b"", frozenset({trigger}))))
        while rig.engine.turn():
            pass
        assert rig.answers[id] == answer[: answer.index(trigger) + 1]
    assert len(rig.runner.plans) < len(rig.answers[id]) / 2


def test_one_mask_is_awaited_hardly_longer_than_that_is_free():
    assert Patience(0).lasts(Holdup(1 / 64, 0.009, False), 0.006)
    assert not Patience(0).lasts(Holdup(1 / 64, 0.009, False), 0.007)
    patience = Patience(0)
    assert patience.lasts(Holdup(1 / 64, 0.009, True), 0.001)
    assert not patience.lasts(Holdup(1 / 64, 0.009, True), 0.0015)


def test_many_masks_are_awaited_a_moment_longer_than_the_device_works():
    patience = Patience(0)
    assert patience.lasts(Holdup(0.4, 0.009, False), 0.008)
    assert patience.lasts(Holdup(0.4, 0.009, True), 0.009)
    assert not patience.lasts(Holdup(0.4, 0.009, True), 0.0115)


def test_nobody_waits_for_masks_that_keep_coming_far_too_late():
    def run(turns, latency):
        """Counts the steps that held the other answer up."""
        holdups = age = 0
        for _ in range(turns):
            rig.turn_and_ask()
            age = age + 1 if rig.masks else 0
            if age > latency:
                rig.send_mask()
                age = 0
            holdups += bool(rig.engine.holdup())
        return holdups

    rig = Rig()
    guided, other = (rig.submit(request(text(9), new=200, grammar=g)) for g in (True, False))
    run(16, latency=3)
    assert run(60, latency=3) == 0
    assert len(rig.answers[guided]) >= 10
    run(12, latency=0)
    before = len(rig.answers[guided])
    run(20, latency=0)
    assert len(rig.answers[guided]) == before + 20
    rig.finish()
    rig.assert_undisturbed(guided, other)
