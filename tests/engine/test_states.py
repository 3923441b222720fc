"""Recurrent states: where snapshots are taken, and that no token is absorbed twice."""

from math import nan

import pytest

from mmserve.callers import Share
from mmserve.engine.cache import state
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.sequence import Sequence
from tests.engine.device import FakeRunner, Fault, HollowRunner, undisturbed
from tests.engine.rig import Rig, picture, request, text

POISON = 999
SYSTEM = text(70)
IMAGE = picture("a", tokens=100)


def recurrent(runner=None, **sizes):
    return Rig(runner, **{"rows": 8, "state_slots": 10, "pages": 500} | sizes)


def computed(rig):
    return sum(chunk.end - chunk.start for plan in rig.runner.plans for chunk in plan.chunks)


def again(sequence):
    return Sequence(0, sequence.request, sequence.tokens[sequence.prompt_length :].tolist())


def floor(position):
    return position - position % PAGE_SIZE


def test_questions_on_one_image_go_on_from_its_end():
    rig = recurrent()
    cached = [rig.serve(request(SYSTEM, IMAGE, text(40, 2000 + n)))[0] for n in range(30)]
    assert cached == [0] + [floor(170)] * 29


@pytest.mark.parametrize("window_pages", [0, 30])
def test_a_conversation_goes_on_from_the_end_of_its_last_prompt(window_pages):
    rig, parts, last = recurrent(window=64, window_pages=window_pages), [SYSTEM], 1
    for turn in range(12):
        parts += [picture(str(turn), tokens=100), text(30, 2000)]
        asked = request(*parts, new=20)
        assert rig.serve(asked) == [floor(last - 1)]
        parts.append(undisturbed(asked)[0])
        last = asked.prompt_length


@pytest.mark.parametrize("thought", [2, 4])
def test_a_conversation_goes_on_though_its_past_turns_lose_their_thoughts(thought):
    for length in range(200, 200 + PAGE_SIZE):
        rig, asked = recurrent(), request(text(length), text(thought, 2000))
        rig.serve(asked)
        (cached,) = rig.serve(request(text(length), text(20, 3000)))
        assert cached > length - PAGE_SIZE - thought
        assert rig.serve(asked) == [floor(asked.prompt_length - 1)]


def test_a_shared_system_prompt_is_reused_once_it_is_seen_to_be_shared():
    rig = recurrent()
    cached = [rig.serve(request(SYSTEM, text(40, 2000 + n)))[0] for n in range(4)]
    assert cached == [0, 0, 64, 64]


def test_snapshots_cut_no_chunk_and_are_taken_once():
    rig = recurrent(step_tokens=1000)
    prompt = request(SYSTEM, IMAGE, text(44, 2000), new=1)
    ids = [rig.submit(prompt, Share(call=call)) for call in range(3)]
    rig.finish()
    rig.assert_undisturbed(*ids)
    (plan,) = rig.runner.plans
    assert [[at for at, _ in c.state.snapshots] for c in plan.chunks] == [[160, 208], [], []]


def test_choices_go_on_from_what_the_first_computes_when_every_row_is_taken():
    rig = recurrent()
    cached = rig.serve(*(request(text(600), seed=seed) for seed in range(8)))
    assert cached == [0] + [592] * 7


def test_a_long_answer_leaves_snapshots_behind(monkeypatch):
    monkeypatch.setattr(state, "SNAPSHOT_INTERVAL", 64)
    rig, asked = recurrent(), request(text(10), new=150)
    rig.serve(asked)
    assert rig.serve(request(text(10), undisturbed(asked)[0])) == [128]


@pytest.mark.parametrize(("answers", "last"), [(1, 512), (16, 768), (64, 896)])
def test_the_more_answers_run_the_more_often_each_leaves_a_snapshot(answers, last):
    rig = Rig(HollowRunner(), rows=64, state_slots=200, pages=9000)
    ids = [rig.submit(request([2000 + n], new=1000)) for n in range(answers)]
    while len(rig.answers[ids[0]]) < 940:
        rig.turn()
    assert {rig.scheduler.caches.longest_prefix(again(s)) for s in rig.scheduler.running} == {
        last // PAGE_SIZE
    }


def test_snapshots_that_fill_the_pool_keep_no_row_waiting():
    rig = recurrent()
    prompts = [request(text(20, 2000 + n), new=3) for n in range(8)]
    for prompt in prompts:
        rig.serve(prompt)
    steps = len(rig.runner.plans)
    assert all(rig.serve(*prompts))
    assert len(rig.runner.plans) == steps + 3
    assert not all(rig.serve(*prompts))  # some snapshots became live states, and so are gone


def test_no_snapshot_is_taken_when_prefixes_are_not_reused():
    rig = recurrent(reuse_prefixes=False)
    assert rig.serve(request(SYSTEM)) == rig.serve(request(SYSTEM)) == [0]
    assert not any(chunk.state.snapshots for plan in rig.runner.plans for chunk in plan.chunks)


def test_a_flush_empties_every_group():
    rig = recurrent(window=64, window_pages=30)
    rig.serve(request(SYSTEM))
    rig.scheduler.caches.flush()
    assert not any(group.pool._idle for group in rig.scheduler.caches.all)
    assert rig.serve(request(SYSTEM)) == [0]


def test_a_corrupt_snapshot_is_dropped_and_its_reader_is_not_blamed():
    rig = recurrent()
    rig.serve(request(SYSTEM))
    (layers,) = rig.runner.layers
    layers.is_corrupt = True
    layers.states.update(dict.fromkeys(layers.states, nan))
    assert [rig.serve(request(SYSTEM)) for _ in range(3)] == [[0], [0], [64]]
    assert rig.load.not_finite == 1


@pytest.mark.parametrize("kind", ["raise", "oom", "nan"])
def test_bystanders_of_a_failed_step_keep_their_tokens_and_go_on_from_snapshots(kind):
    rig = recurrent(FakeRunner([Fault(kind, "token", POISON)]), state_slots=30)
    streams = [rig.submit(request(text(200, 2000 + n), new=60)) for n in range(7)]
    for _ in range(40):
        rig.turn()
    guilty = rig.submit(request([POISON]))
    rig.finish()
    rig.assert_undisturbed(*streams)
    assert rig.failures[guilty].convicted
    assert computed(rig) < 7 * (260 + 100)
    assert not any(rig.last_tokens[id].cached_tokens for id in streams)
