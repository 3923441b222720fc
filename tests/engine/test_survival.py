"""What a new worker takes over from a dead one's caches, and what it must not."""

from itertools import count

import numpy as np
import pytest

from mmserve.engine.cache import state
from mmserve.engine.cache.indexer import BATCH_STEPS
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.ipc.messages import Convict
from tests.engine.device import FakeRunner, Fault
from tests.engine.rig import picture, request, text
from tests.engine.survival import SurvivingRig

POISON = 999
SYSTEM = text(70)
IMAGE = picture("a" * 32, tiles=3, tokens=30)
ROLLING_INTERVAL = min(state.ROLLING_INTERVALS)
LAG = BATCH_STEPS + 3
GROUPS = {
    "full": {},
    "window": {"window": 40, "window_pages": 80},
    "state": {"state_slots": 24},
    "all": {"window": 40, "window_pages": 80, "state_slots": 24},
}
every_group = pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)


@pytest.fixture(autouse=True)
def snapshots_as_in_a_crowd(monkeypatch):
    monkeypatch.setattr(state, "ROLLING_INTERVALS", (ROLLING_INTERVAL, ROLLING_INTERVAL))


def surviving(runner=None, **sizes):
    return SurvivingRig(runner, **{"rows": 8, "pages": 200} | sizes)


def run(rig, turns):
    for _ in range(turns):
        rig.turn()


def prefilled(rig):
    chunks = (chunk for plan in rig.runner.plans for chunk in plan.chunks)
    return sum(chunk.end - chunk.start for chunk in chunks if chunk.end > chunk.start + 1)


@every_group
@pytest.mark.parametrize("turns", range(150, 214, 9))
def test_a_replay_computes_only_an_answers_last_few_tokens_and_needs_no_pixels(sizes, turns):
    rig = surviving(**sizes)
    ids = [rig.submit(request(text(100, 2000 + n), IMAGE, new=230)) for n in range(4)]
    run(rig, turns)
    rig.replace_worker(FakeRunner())
    rig.finish()
    rig.assert_undisturbed(*ids)
    interval = ROLLING_INTERVAL if "state_slots" in sizes else PAGE_SIZE
    assert prefilled(rig) <= len(ids) * (interval + LAG)
    assert not any(plan.encodes for plan in rig.runner.plans)
    assert rig.damaged == 0


@every_group
def test_what_ended_requests_left_outlives_several_workers(sizes):
    rig = surviving(**sizes)
    rig.serve(request(SYSTEM, IMAGE))
    for _ in range(3):
        rig.replace_worker(FakeRunner())
    assert rig.serve(request(SYSTEM, IMAGE), request(text(5, 3000), IMAGE)) == [96, 0]
    assert not any(plan.encodes for plan in rig.runner.plans)


@pytest.mark.parametrize("pool", ["full", "window", "state", "features"])
def test_damage_in_a_step_that_is_never_reported_is_never_sealed(pool):
    """The scribble also hits slots that are published but have no checksum yet."""
    for turns in range(1, 2 * ROLLING_INTERVAL):
        rig = surviving(**GROUPS["all"])
        ids = [rig.submit(request(text(n + 1, 2000 + n), IMAGE, new=130)) for n in range(2)]
        run(rig, turns)
        launch = rig.runner.launch

        def fatal(plan, rig=rig, launch=launch):
            launched = launch(plan)
            rig.scribble(pool, list(rig.pools[pool]))
            return launched

        rig.runner.launch = fatal
        rig.turn()
        rig.replace_worker(FakeRunner())
        assert rig.kept[pool] == 0
        if turns % 16 == 0:
            rig.finish()
            rig.assert_undisturbed(*ids)


def test_a_page_that_is_reused_before_its_checksum_is_sealed_keeps_no_old_key():
    rig, firsts = surviving(pages=4), count(2000, 100)
    for _ in range(40):  # each takes the pages of the one before, and the engine never rests
        rig.submit(request(text(50, next(firsts)), new=3))
    for _ in range(100):
        rig.turn()
        published = rig.scheduler.caches.full.pool._key_of
        slots, keys, _ = rig.indexer._indexes["full"].entries()
        assert keys == [published[slot] for slot in slots]


@pytest.mark.parametrize("word", range(7))
def test_an_entry_with_any_word_changed_is_dropped(word):
    rig = surviving()
    rig.serve(request(SYSTEM))
    rig.memory["full"][3, word] ^= np.uint64(1 << 63)
    rig.replace_worker(FakeRunner())
    assert (rig.kept["full"], rig.damaged) == (3, 1)
    assert rig.serve(request(SYSTEM)) == [2 * PAGE_SIZE]


@pytest.mark.parametrize("slot", [1, 2, 3])
def test_an_image_with_one_damaged_tile_is_encoded_again(slot):
    rig = surviving()
    rig.serve(request(IMAGE))
    rig.scribble("features", [slot])
    rig.replace_worker(FakeRunner())
    assert rig.kept["features"] == 0
    rig.serve(request(SYSTEM, IMAGE))


def test_a_slot_that_another_rank_could_not_verify_is_dropped():
    rig = surviving()
    rig.serve(request(SYSTEM))
    rig.all_alike = lambda numbers: np.arange(len(numbers)) != 2
    rig.replace_worker(FakeRunner())
    assert rig.serve(request(SYSTEM)) == [PAGE_SIZE]


@every_group
def test_a_convicts_own_pages_and_its_images_are_dropped_but_not_what_it_only_read(sizes):
    rig, guilty = surviving(**sizes), request(SYSTEM, text(60, 2000), IMAGE)
    rig.serve(request(SYSTEM))
    rig.serve(guilty)
    rig.convict = Convict([max(rig.requests)], [IMAGE[0]])
    rig.replace_worker(FakeRunner())
    assert rig.kept["features"] == 0
    assert rig.serve(guilty) == [64]


@every_group
def test_a_flush_that_the_worker_never_read_holds_for_the_next(sizes):
    rig = surviving(**sizes)
    rig.serve(request(SYSTEM, IMAGE))
    rig.epoch += 1
    rig.replace_worker(FakeRunner())
    assert not any(rig.kept.values())


def test_what_a_nan_has_discredited_does_not_come_back():
    rig = surviving(FakeRunner([Fault("nan", "token", POISON)]))
    rig.serve(request(SYSTEM, IMAGE, [1]))
    rig.submit(request(SYSTEM, IMAGE, [POISON]))
    rig.finish()
    rig.replace_worker(FakeRunner())
    assert not any(rig.kept.values())


def test_a_replay_does_not_score_its_prompt_again():
    rig = surviving()
    id = rig.submit(request(text(200), new=60, score_from=1))
    run(rig, 40)
    rig.replace_worker(FakeRunner())
    rig.finish()
    rig.assert_undisturbed(id)
    assert prefilled(rig) <= PAGE_SIZE + LAG


def test_answers_that_filled_the_cache_all_go_on_at_once():
    """The dead worker had learnt that answers are short, and the new one believes every claim."""
    rig = surviving(rows=32, pages=400)
    for _ in range(2):
        rig.abort(_begun(rig, request(text(5), new=1000)))
    ids = [rig.submit(request(text(100, 2000 + n), new=1000)) for n in range(32)]
    run(rig, 40)
    assert len(rig.scheduler.running) == len(ids)
    rig.replace_worker(FakeRunner())
    rig.turn()
    assert len(rig.scheduler.running) == len(ids)


def _begun(rig, asked):
    id = rig.submit(asked)
    run(rig, 3)
    return id


def test_long_answers_push_out_no_prompts_snapshot():
    rig = surviving(state_slots=16)
    rig.serve(request(SYSTEM))
    rig.serve(*(request(text(3, 2000 + n), new=600) for n in range(4)))
    assert rig.serve(request(SYSTEM)) == [64]
