"""Who pays for a step that fails."""

import pytest

from tests.engine.device import FakeRunner, Fault, undisturbed
from tests.engine.rig import Rig, picture, request, text

POISON = 999
SYSTEM = text(48)
every_kind = pytest.mark.parametrize("kind", ["raise", "oom", "nan"])


def streams(count, new=30):
    return [request(text(3, 2000 + index), new=new) for index in range(count)]


@every_kind
@pytest.mark.parametrize("culprit", [[POISON], picture("poison")], ids=["token", "tower"])
def test_a_poison_request_does_not_hurt_those_who_share_its_system_prompt(kind, culprit):
    rig = Rig(FakeRunner([Fault(kind, "token", POISON), Fault(kind, "tower", b"poison")]))
    guilty = rig.submit(request(SYSTEM, culprit))
    rig.serve(request(SYSTEM, [1]), request(SYSTEM, picture("fine")))
    assert rig.failures[guilty].convicted
    assert rig.scheduler.budget.limit == rig.capacity.step_tokens
    assert rig.scheduler.batch_cap.limit == rig.capacity.rows


@every_kind
def test_a_fault_of_large_batches_shrinks_the_batch_for_a_while_and_convicts_nobody(kind, clock):
    rig = Rig(FakeRunner([Fault(kind, "batch", 3)]))
    rig.serve(*streams(16))
    assert rig.scheduler.batch_cap.limit in (2, 3)
    assert sum(len(plan.chunks) > 3 for plan in rig.runner.plans) < 20
    rig.runner.faults.clear()
    for _ in range(10):
        clock.now += 10
        rig.serve(*streams(1))
    assert rig.scheduler.batch_cap.limit == rig.capacity.rows


def test_a_prompt_that_runs_out_of_memory_is_run_in_smaller_steps():
    rig = Rig(FakeRunner([Fault("oom", "cost", 40)]))
    rig.serve(request(text(300)))
    assert rig.scheduler.budget.limit == 32
    assert rig.load.out_of_memory_retries == 3


@every_kind
def test_two_accidents_to_one_request_do_not_convict_it(kind):
    rig = Rig(FakeRunner([Fault(kind, "step", 3), Fault(kind, "step", 20)]))
    rig.serve(*streams(1))


@pytest.mark.parametrize("kind", ["raise", "oom"])
def test_the_search_for_a_culprit_leaves_the_others_half_their_batch(kind):
    rig = Rig(FakeRunner([Fault(kind, "token", POISON)]), rows=32, pages=200)
    for stream in streams(31):
        rig.submit(stream)
    guilty = rig.submit(request([POISON]))
    while guilty in rig.live:
        assert rig.scheduler.batch_cap.limit >= 16
        assert rig.scheduler.budget.limit >= 16
        rig.turn()


@every_kind
def test_a_fault_in_the_extra_step_after_a_stop_token_costs_nobody_anything(kind):
    stop = undisturbed(request(SYSTEM))[0][3]
    rig = Rig(FakeRunner([Fault(kind, "token", stop)]))
    rig.serve(request(SYSTEM, stop_token_ids=frozenset([stop])), *streams(2, new=8))
    assert rig.scheduler.batch_cap.limit == rig.capacity.rows


@every_kind
def test_nobody_is_convicted_when_the_canary_fails_too(kind):
    rig = Rig(FakeRunner([Fault(kind, "batch", 0)]))
    rig.runner.is_broken = True
    with pytest.raises(RuntimeError, match="canary"):
        rig.serve(*streams(2))
    assert not rig.failures


def test_many_short_trials_run_for_each_step_of_the_others_but_those_keep_going():
    rig = Rig(rows=32, pages=200)
    for stream in streams(32, new=60):
        rig.submit(stream)
    for _ in range(10):
        rig.turn()
    before = len(rig.answers[1])
    rig.replace_worker(FakeRunner())
    while rig.engine.on_trial:
        rig.turn()
    assert 32 < len(rig.runner.plans) < 40  # they catch up together, and then take a step each
    assert len(rig.answers[1]) - before >= 32 // 8


def test_a_replayed_suspect_decodes_alone_at_the_position_where_the_worker_died():
    rig = Rig()
    ids = [rig.submit(stream) for stream in streams(2)]
    for _ in range(10):
        rig.turn()
    fatal = {(c.sequence.id, c.start, c.end) for c in rig.runner.plans[-1].chunks}
    rig.replace_worker(FakeRunner())
    rig.finish()
    rig.assert_undisturbed(*ids)
    alone = [plan.chunks[0] for plan in rig.runner.plans if len(plan.chunks) == 1]
    assert fatal <= {(chunk.sequence.id, chunk.start, chunk.end) for chunk in alone}
