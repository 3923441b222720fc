"""A call's answers to one prompt compute it once."""

import pytest

from mmserve.callers import Share
from tests.engine.rig import Rig, picture, request, text

PROMPT = request(text(100), picture("red", tokens=100), text(100, 2000), new=4)
KINDS = {"full": {}, "window": {"window": 32, "window_pages": 128}, "state": {"state_slots": 24}}


def prefilled(rig):
    sizes = (chunk.end - chunk.start for plan in rig.runner.plans for chunk in plan.chunks)
    return sum(size for size in sizes if size > 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step_tokens", [64, 4096])
def test_the_rest_compute_only_the_last_page(kind, step_tokens):
    rig = Rig(pages=256, step_tokens=step_tokens, **KINDS[kind])
    assert rig.serve(*[PROMPT] * 8) == [0] + [288] * 7
    assert prefilled(rig) <= 300 + 7 * 12


def test_when_the_first_leaves_another_takes_its_place():
    rig = Rig(pages=256, step_tokens=64)
    first, *rest = (rig.submit(PROMPT) for _ in range(4))
    while not prefilled(rig):
        rig.turn()
    rig.abort(first)
    rig.finish()
    rig.assert_undisturbed(*rest)
    assert prefilled(rig) < 2 * 300


def test_nobody_waits_for_another_call():
    rig = Rig(pages=256, step_tokens=4096)
    for call in range(3):
        rig.submit(request(text(300)), Share(call=call))
    rig.turn()
    assert prefilled(rig) == 3 * 300
