"""What a worker is sent when a call is placed."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mmserve.intake.prepared_request import PreparedRequest
from mmserve.ipc.messages import Abort, FlushCaches
from mmserve.supervisor.quarantine import Quarantine
from mmserve.supervisor.supervisor import Supervisor
from mmserve.text.output import TextRules
from tests.engine.rig import picture, request, text
from tests.supervisor.simulation import Simulation
from tests.supervisor.test_blame import outcome, question


def test_a_huge_call_reaches_the_worker_in_parts_and_holds_up_no_other():
    simulation = Simulation()
    rows = simulation.call([(question(number, length=2, new=1), None) for number in range(4096)])
    bystander = simulation.submit(question(5000, new=2))
    assert len(simulation.managers[0].to_worker) < 300
    simulation.run(5)
    load = simulation.supervisor.load
    assert outcome(bystander) == 200
    assert abs(load.running + load.waiting - len(simulation.supervisor.live)) <= 8  # just refilled
    simulation.run(60)
    assert set(map(outcome, rows[:400])) == {200}
    simulation.leave(*rows)
    assert sum(isinstance(each, Abort) for each in simulation.managers[0].to_worker) < 300
    simulation.finish()


def test_suspects_under_way_are_replayed_before_others_can_take_their_pages():
    simulation = Simulation(overlaps=True)
    stream = simulation.submit(question(0))
    simulation.run(5)
    newcomer = simulation.submit(question(1))
    simulation.die(from_outside=False)
    replayed = [(each.id, bool(each.alone_until)) for each in simulation.managers[0].to_worker]
    assert replayed == [(stream.id, True), (newcomer.id, False)]


def test_a_flush_during_a_takeover_reaches_the_new_worker():
    supervisor, sent = Supervisor(None, None, Quarantine(0), Mock()), []
    order = supervisor.activation(0)
    assert supervisor.flush_caches()
    supervisor.on_active(0, SimpleNamespace(send=sent.append), SimpleNamespace(rows=8, pages=8))
    assert sent == [FlushCaches(order.cache_epoch + 1)]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [([1], [0]), ([100, 1], [0, 100]), ([1] * 64, [0, 1, 2, 3])],
    ids=["alone", "beside a batch", "in a crowd"],
)
def test_among_few_calls_each_ones_first_image_travels_with_it(calls, expected):
    media, sent = SimpleNamespace(hold=lambda file: file, lend_if_new=lambda file: ((1, 1), 0)), []
    letters = SimpleNamespace(special_ids=(), token_bytes=lambda id: b"")
    supervisor = Supervisor(letters, media, Quarantine(0), Mock())
    worker = SimpleNamespace(send=lambda message, descriptors=(): sent.append(message))
    supervisor.on_active(0, worker, SimpleNamespace(rows=8, pages=8))
    made = request(text(3), picture("cat"))
    prepared = PreparedRequest("name", made, TextRules(), {made.images[0].digest: None}, None)
    for rows in calls:
        supervisor.start([prepared] * rows)
    assert [index for index, submit in enumerate(sent) if submit.pixels] == expected
