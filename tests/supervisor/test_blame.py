"""Who is blamed for a worker's death, in chosen histories and in random ones. No processes."""

import random

import pytest

from mmserve.errors import Convicted
from mmserve.ipc.recorder import Chore, Task, Thread
from mmserve.supervisor.blame import MAX_DEATHS, judge
from mmserve.supervisor.reports import Death, Outage
from tests.engine.device import undisturbed
from tests.engine.rig import request, text
from tests.supervisor.simulation import ON_ARRIVAL, ROWS, Simulation

with_and_without_overlap = pytest.mark.parametrize("overlaps", [False, True])


def question(number, length=5, new=60, seed=0):
    return request(text(length, first=1000 + number), new=new, seed=seed)


def outcome(generation):
    """200, `left` or an error's status. In any case its tokens are those of an undisturbed run."""
    answer, error = undisturbed(generation.prepared.request)[0], generation.finish.error
    assert generation.tokens.tolist() == (answer[: len(generation.tokens)] if error else answer)
    assert generation.text == "".join(map(chr, generation.tokens))
    if not error:
        return 200
    return "left" if "client left" in str(error) else error.status


def run_until_a_death(simulation):
    deaths = simulation.deaths
    while simulation.deaths == deaths:
        assert simulation.run(1)


@with_and_without_overlap
@pytest.mark.parametrize("position", [ON_ARRIVAL, 0, 4, 5, 40])
def test_a_poison_request_costs_two_deaths_and_is_then_refused(overlaps, position):
    simulation = Simulation(overlaps)
    culprit = simulation.submit(question(0), position)
    bystanders = [simulation.submit(question(number)) for number in (1, 2, 3)]
    simulation.finish()
    assert list(map(outcome, [culprit, *bystanders])) == [422, 200, 200, 200]
    assert simulation.deaths == 2
    with pytest.raises(Convicted):
        simulation.submit(question(0, seed=1))


@with_and_without_overlap
def test_a_conviction_spares_the_other_answers_their_trials(overlaps):
    simulation = Simulation(overlaps)
    simulation.submit(question(0), 20)
    bystanders = [simulation.submit(question(number)) for number in (1, 2, 3)]
    run_until_a_death(simulation)
    assert all(each.alone_until for each in bystanders)
    lengths = [len(each.tokens) for each in bystanders]
    run_until_a_death(simulation)
    assert [(len(each.tokens), each.alone_until) for each in bystanders] == [
        (n, 0) for n in lengths
    ]


@with_and_without_overlap
def test_a_request_that_also_kills_while_all_catch_up_costs_one_more_death(overlaps):
    simulation = Simulation(overlaps)
    bystanders = [simulation.submit(question(number)) for number in (1, 2, 3)]
    culprit = simulation.submit(question(0), 20)
    run_until_a_death(simulation)
    assert all(each.alone_from for each in (culprit, *bystanders))
    simulation.fatal_positions[culprit.prepared.request.prompt] = 0
    simulation.finish()
    assert list(map(outcome, [culprit, *bystanders])) == [422, 200, 200, 200]
    assert simulation.deaths in (2, 3)


def test_the_copies_of_a_convicted_request_end_with_it():
    simulation = Simulation()
    choices = [simulation.submit(question(0, seed=seed), 10) for seed in range(ROWS)]
    simulation.finish()
    assert set(map(outcome, choices)) == {422}
    assert simulation.deaths == 2


@with_and_without_overlap
def test_poison_requests_whose_clients_leave_before_the_trial_wear_nobody_down(overlaps):
    simulation = Simulation(overlaps)
    bystander = simulation.submit(question(0, new=200))
    for number in range(1, 2 * MAX_DEATHS):
        simulation.run(10)
        culprit = simulation.submit(question(number), 6)
        run_until_a_death(simulation)
        simulation.leave(culprit)
    simulation.finish()
    assert outcome(bystander) == 200


@with_and_without_overlap
@pytest.mark.parametrize("leave", [Simulation.leave, lambda s, g: s.supervisor.abort([g])])
def test_a_request_that_is_sent_and_abandoned_is_convicted_all_the_same(overlaps, leave):
    simulation = Simulation(overlaps)
    bystander = simulation.submit(question(1))
    with pytest.raises(Convicted):
        for seed in range(10):
            deaths, culprit = simulation.deaths, simulation.submit(question(0, seed=seed), 2)
            while simulation.deaths == deaths:
                simulation.turn()
            leave(simulation, culprit)
    simulation.finish()
    assert (simulation.deaths, outcome(bystander)) == (2, 200)


def test_a_request_is_tried_if_its_client_left_during_the_fatal_step():
    simulation = Simulation(overlaps=True)
    culprit = simulation.submit(question(0), 2)
    simulation.turn()
    assert not simulation.deaths
    simulation.leave(culprit)
    simulation.finish()
    assert culprit.prepared in simulation.supervisor.quarantine
    assert simulation.deaths == 2


def test_an_innocent_whose_client_left_is_run_only_until_it_is_cleared():
    simulation = Simulation()
    stream = simulation.submit(question(0, new=300))
    simulation.run(5)
    simulation.submit(question(1), 2)
    run_until_a_death(simulation)
    simulation.leave(stream)
    assert not simulation.run(20)
    assert (outcome(stream), len(simulation.supervisor.quarantine)) == ("left", 1)


def test_an_innocent_on_trial_is_not_convicted_of_a_death_in_a_chore():
    simulation = Simulation(overlaps=True)
    innocent = simulation.submit(question(0))
    simulation.turn()
    simulation.die(from_outside=False)
    simulation.turn()
    with simulation.managers[0].recorder.doing(Thread.LISTENER, Chore(Task.UNKNOWN)):
        steps, chores = (
            (recorder := simulation.managers[0].recorder).steps_after(0),
            recorder.chores(),
        )
    verdict = judge(Death("a fault", False, steps, chores), 0, {innocent.id: innocent})
    assert (len(steps), verdict.accused) == (1, None)
    assert judge(Death("a fault", False, steps, set()), 0, {innocent.id: innocent}).accused


@with_and_without_overlap
@pytest.mark.parametrize("position", [ON_ARRIVAL, 1, 20])
@pytest.mark.parametrize(("replicas", "reload_turns"), [(1, 0), (2, 0), (3, 0), (2, 20), (3, 20)])
def test_a_call_of_many_poison_rows_costs_four_deaths(overlaps, position, replicas, reload_turns):
    simulation = Simulation(overlaps, replicas=replicas, reload_turns=reload_turns)
    bystanders = [simulation.submit(question(number)) for number in (20, 21, 22)]
    simulation.run(5)
    rows = simulation.call([(question(number), position) for number in range(12)])
    simulation.finish()
    assert (set(map(outcome, rows)), set(map(outcome, bystanders))) == ({422}, {200})
    assert simulation.deaths == MAX_DEATHS


@pytest.mark.parametrize("replicas", [1, 3])
def test_one_poison_row_does_not_end_its_call(replicas):
    simulation = Simulation(replicas=replicas)
    rows = simulation.call([(question(number), 8 if number == 5 else None) for number in range(20)])
    simulation.finish()
    assert list(map(outcome, rows)) == [200] * 5 + [422] + [200] * 14
    assert simulation.deaths == 2


@pytest.mark.parametrize("are_one_call", [False, True])
def test_after_a_fatal_trial_bystanders_run_until_a_standby_is_ready(are_one_call):
    simulation = Simulation(standby_turns=30)
    stream = simulation.submit(question(9, new=200))
    simulation.run(5)
    rows = [(question(number), 1) for number in range(3)]
    for call in [rows] if are_one_call else [[row] for row in rows]:
        simulation.call(call)
    progress = []
    for _ in range(4):
        before = len(stream.tokens)
        run_until_a_death(simulation)
        progress.append(len(stream.tokens) - before)
    assert progress[1] < 5, "the first trial starts at once"
    assert min(progress[2:]) > 25
    simulation.finish()
    assert (outcome(stream), simulation.deaths) == (200, 4)


def test_streams_that_were_not_tried_before_the_culprit_wait_for_no_standby():
    simulation = Simulation(standby_turns=10**9)
    culprit, *streams = (simulation.submit(question(n), None if n else 20) for n in range(4))
    simulation.run(200)
    assert list(map(outcome, [culprit, *streams])) == [422, 200, 200, 200]


def test_a_small_call_is_tried_before_a_large_one():
    simulation = Simulation(standby_turns=10**9)
    simulation.call([(question(number), 1) for number in range(3)])
    innocent = simulation.submit(question(9))
    simulation.run(200)
    assert (outcome(innocent), simulation.deaths_attended[innocent.id]) == (200, 1)


@pytest.mark.parametrize("from_outside", [False, True])
def test_a_request_that_is_present_at_too_many_unexplained_deaths_gets_a_503(from_outside):
    simulation = Simulation(overlaps=True)
    stream = simulation.submit(question(0))
    for _ in range(MAX_DEATHS):
        simulation.run(8)
        assert not stream.finish
        simulation.die(from_outside)
    assert outcome(stream) == 503
    assert len(simulation.supervisor.quarantine) == 0


@with_and_without_overlap
def test_a_batch_that_is_too_large_shrinks_until_it_runs(overlaps):
    simulation = Simulation(overlaps, fatal_rows=3)
    streams = [simulation.submit(question(number, length=2, new=30)) for number in range(ROWS)]
    simulation.finish()
    assert set(map(outcome, streams)) == {200}
    assert simulation.deaths == 2


@with_and_without_overlap
@pytest.mark.parametrize("reload_turns", [0, 30])
def test_a_poison_request_and_its_copies_kill_workers_of_one_replica_only(overlaps, reload_turns):
    simulation = Simulation(overlaps, replicas=3, reload_turns=reload_turns)
    bystanders = [simulation.submit(question(number)) for number in range(1, 7)]
    copies = [simulation.submit(question(0), 10)]
    run_until_a_death(simulation)
    copies += [simulation.submit(question(0, seed=seed)) for seed in range(1, 4)]
    simulation.finish()
    assert (set(map(outcome, copies)), set(map(outcome, bystanders))) == ({422}, {200})
    assert sorted(manager.deaths for manager in simulation.managers) == [0, 0, 2]


def test_a_request_that_breaks_replicas_for_good_is_stopped_at_the_second():
    simulation = Simulation(replicas=3, reload_turns=10**9)
    culprit, *bystanders = (simulation.submit(question(n), None if n else 10) for n in range(6))
    for _ in range(2):
        run_until_a_death(simulation)
        simulation.supervisor.on_outage(culprit.replica, Outage.FAILING)
    simulation.run(500)
    assert (outcome(culprit), set(map(outcome, bystanders))) == (503, {200})
    assert simulation.deaths == 2


def random_simulation(dice, **options):
    replicas, reload_turns = dice.choice([(1, 0), (1, 0), (2, 0), (2, 20), (3, 20)])
    options["standby_turns"] = dice.choice([1, 10, 40])
    return Simulation(dice.random() < 0.5, replicas=replicas, reload_turns=reload_turns, **options)


def random_poison(dice, tokens, rate):
    if dice.random() >= rate:
        return None
    return ON_ARRIVAL if dice.random() < 0.2 else dice.randrange(tokens - 1)


def play(simulation, dice, kill_rate):
    """Returns each generation, and whether it is poison."""
    history = []
    for number in range(300):
        roll = dice.random()
        if roll < 0.15:
            length, new = dice.randint(1, 60), dice.randint(1, 60)
            position = random_poison(dice, length + new, rate=0.3)
            generation = simulation.submit(question(number, length, new, number), position)
            history.append((generation, position is not None))
        elif roll < 0.15 + kill_rate:
            simulation.die(from_outside=True, rank=number % len(simulation.managers))
        elif roll < 0.2 and history:
            simulation.leave(dice.choice(history[-8:])[0])
        elif roll < 0.5:
            simulation.hear()
        else:
            simulation.turn()
    simulation.finish()
    return history


@pytest.mark.parametrize("seed", range(60))
def test_however_many_poison_requests_come_and_go_only_they_fail(seed):
    dice = random.Random(seed)
    simulation = random_simulation(dice)
    history = play(simulation, dice, kill_rate=0)
    for generation, is_poison in history:
        assert outcome(generation) in ("left", 422 if is_poison else 200)
    assert simulation.deaths <= 2 * sum(is_poison for _, is_poison in history)


@pytest.mark.parametrize("seed", range(60))
def test_kills_and_faults_of_large_batches_convict_no_innocent_and_come_to_an_end(seed):
    dice = random.Random(seed)
    simulation = random_simulation(dice, fatal_rows=dice.randint(2, ROWS + 4))
    history = play(simulation, dice, kill_rate=0.02)
    for generation, is_poison in history:
        assert outcome(generation) in ("left", 503, 422 if is_poison else 200)
        assert is_poison or generation.prepared not in simulation.supervisor.quarantine
        if outcome(generation) == 503:
            assert simulation.deaths_attended[generation.id] >= MAX_DEATHS


@pytest.mark.parametrize("seed", range(60))
def test_whatever_its_rows_and_whenever_its_client_leaves_a_call_costs_at_most_four_deaths(seed):
    dice = random.Random(seed)
    simulation, rate = random_simulation(dice), dice.choice([0.1, 0.5, 1])
    bystanders = [simulation.submit(question(100 + n, new=40)) for n in range(dice.randint(1, 6))]
    simulation.run(dice.randrange(10))
    rows = [
        (question(n, new=20), random_poison(dice, 25, rate)) for n in range(dice.randint(2, 30))
    ]
    call = simulation.call(rows)
    if dice.random() < 0.3:
        simulation.run(dice.randrange(40))
        simulation.leave(*call)
    simulation.finish()
    assert simulation.deaths <= MAX_DEATHS
    assert set(map(outcome, bystanders)) == {200}
    for generation, (_, position) in zip(call, rows, strict=True):
        if position is None:
            assert generation.prepared not in simulation.supervisor.quarantine
            assert outcome(generation) in (200, "left") or simulation.deaths == MAX_DEATHS
