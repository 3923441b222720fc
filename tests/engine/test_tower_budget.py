"""How an image's tiles and tokens are spread over steps."""

import pytest

from tests.engine.device import pixels_of
from tests.engine.rig import Rig, picture, request, text

# A tile's cost and a step's budget are those that a worker derives for the model on a GPU.
MODELS = {
    "llava-1.5-7b": (picture("a", tiles=1, tokens=576), 634, 28, 4096),
    "llava-1.6-7b": (picture("a", tiles=5, tokens=2340), 2398, 28, 4096),
    "smolvlm-256m": (picture("a", tiles=13, tokens=64, runs=13), 920, 1001, 16384),
}


def costs(rig):
    return [plan.cost for plan in rig.runner.plans]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("lead", [0, 5, 50], ids="{} tokens before the image".format)
def test_a_lone_image_request_gets_its_first_token_from_one_step(model, lead):
    image, length, tile_cost, step_tokens = MODELS[model]
    rig = Rig(pages=200, tile_cost=tile_cost, step_tokens=step_tokens)
    rest = length - lead - request(image).prompt_length
    rig.serve(request(text(lead), image, text(rest), new=1))
    assert costs(rig) == [length + image[1].tiles * tile_cost]


def test_offered_pixels_are_not_asked_for_and_are_kept_for_one_turn_only():
    rig, (used, unused) = Rig(), (picture(name) for name in "ab")
    for digest, _ in used, unused:
        rig.scheduler.features.offer(digest, pixels_of(digest))
    first = rig.submit(request(used, new=1))
    rig.turn_and_ask()
    assert not rig.wanted and costs(rig) == [10 + 20]
    second = rig.submit(request(unused, new=1))
    rig.turn_and_ask()
    assert rig.wanted == [b"b"]
    rig.finish()
    rig.assert_undisturbed(first, second)


def test_long_text_is_computed_while_the_pixels_travel():
    rig = Rig(step_tokens=1000)
    rig.serve(request(text(600), picture("a", tokens=20), new=1))
    assert costs(rig) == [600, 10 + 20]


def test_a_large_image_fills_steps_but_does_not_exceed_them():
    rig = Rig(tile_cost=30, step_tokens=100)
    rig.serve(request(picture("a", tiles=10, tokens=150), new=1))
    assert costs(rig) == [90, 90, 90, 30 + 70, 80]


def test_tiles_that_cost_more_than_a_step_go_one_at_a_time():
    rig = Rig(tile_cost=1000, step_tokens=512)
    rig.serve(*(request(picture(name, tiles=2), new=1) for name in "ab"))
    assert costs(rig) == [1000, 1000, 20 + 1000, 1000, 20]


def test_full_steps_have_a_round_number_of_tokens():
    rig = Rig(pages=700, tile_cost=28, step_tokens=4096)
    rig.serve(*(request(picture(name, tokens=576), text(58), new=1) for name in "abcdefghijklmnop"))
    tokens = [sum(chunk.end - chunk.start for chunk in plan.chunks) for plan in rig.runner.plans]
    assert tokens == [3840, 3840, 16 * 634 - 2 * 3840]
