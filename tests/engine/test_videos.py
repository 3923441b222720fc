"""A video's frames may have to be decoded anew when the engine asks for them, which is slow."""

import pytest

from tests.engine.device import pixels_of
from tests.engine.rig import TILE_BYTES, Rig, picture, request, video


def turn_without_frames(rig):
    for _ in range(30):
        rig.turn_and_ask()
        if b"small" in rig.wanted:
            rig.deliver(rig.wanted.index(b"small"))


@pytest.mark.parametrize("room", [{"tiles": 8}, {"staging_bytes": 9 * TILE_BYTES}], ids=str)
@pytest.mark.parametrize(
    "ahead",
    [
        [video("a", 6), video("b", 6)],
        [video("a", 6), picture("large", 6)],
        [video(name, 2) for name in "abcd"],
    ],
    ids=["two long videos", "a video and a photo", "many short videos"],
)
def test_an_image_does_not_wait_for_the_frames_of_videos(room, ahead):
    rig = Rig(**room)
    ids = [rig.submit(request(each)) for each in (*ahead, picture("small"))]
    turn_without_frames(rig)
    assert list(rig.live) == ids[:-1]
    rig.finish()
    rig.assert_undisturbed(*ids)


def test_frames_that_came_with_their_request_are_not_waited_for():
    rig = Rig()
    rig.scheduler.features.offer(b"a", pixels_of(b"a"))
    rig.serve(*(request(video(name, 2)) for name in "ab"))


def test_a_video_that_is_given_up_makes_way_for_the_next():
    rig = Rig()
    first, second = (rig.submit(request(video(name, 2))) for name in "ab")
    turn_without_frames(rig)
    assert rig.wanted == [b"a"]
    rig.abort(first)
    rig.finish()
    rig.assert_undisturbed(second)
