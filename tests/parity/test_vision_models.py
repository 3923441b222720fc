"""Every vision family against transformers in fp32, on the GPU where there is one."""

import pytest
from PIL import Image

from tests.checkpoints import VISION_MODELS, Oracle, picture
from tests.parity.comparing import DEVICE, TOLERANCE, Case, ask, assert_matches
from tests.servers import serve

SIZES = [(70, 84), (84, 70), (700, 840), (950, 1256), (333, 97), (56, 56), (22, 3), (1, 1)]


@pytest.fixture(scope="module", params=VISION_MODELS)
def folder(request, checkpoint):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def roomy(folder):
    flags = ("--max-total-tokens=8192", "--max-running-requests=16", "--chunked-prefill-size=1024")
    with serve(folder, "--dtype=float32", *flags, device=DEVICE) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(folder):
    """A step is smaller than an image, and the caches hold very little."""
    flags = ("--max-total-tokens=640", "--chunked-prefill-size=13", "--image-cache-tiles=1")
    flags += ("--max-videos-per-request=0",)  # or the cache would have room for a video
    with serve(folder, "--dtype=float32", *flags, device=DEVICE) as server:
        yield server


def about(size, seed, text="Look: <image>\nWhat is in the picture?"):
    return Case(text, (picture(*size, seed),))


def test_images_of_every_shape_alone(roomy, oracle):
    for seed, size in enumerate(SIZES):
        (meta,) = assert_matches(roomy, oracle, about(size, seed))
        assert meta["cached_tokens"] == 0


def test_a_batch_of_images_and_text(roomy, oracle):
    cases = [about(size, 100 + seed) for seed, size in enumerate(SIZES)]
    assert_matches(roomy, oracle, *cases, Case("No image here."), Case("<image>", cases[0].images))


def test_two_images_and_the_same_two_swapped(roomy, oracle):
    first, second = picture(90, 60, 20), picture(61, 130, 21)
    text = "Compare these two, please: <image> and <image><|im_end|>"
    assert_matches(roomy, oracle, Case(text, (first, second)))
    (swapped,) = assert_matches(roomy, oracle, Case(text, (second, first)))
    assert swapped["cached_tokens"] <= text.index("<image>") + 8
    assert_matches(roomy, oracle, Case("<image><image>", (first, first)))


def test_cached_answers_equal_cold_ones(roomy, oracle):
    case = about((120, 90), 30, "<image>\nA long enough question about the picture?")
    (cold,) = assert_matches(roomy, oracle, case)
    (cached,) = assert_matches(roomy, oracle, case)
    assert cold["cached_tokens"] == 0
    assert cached["cached_tokens"] == (cached["prompt_tokens"] - 1) // 16 * 16
    # The cached prefix of this one ends inside the image, or shortly after it.
    (other,) = assert_matches(roomy, oracle, case._replace(text="<image>Who?"))
    assert 0 < other["cached_tokens"] < other["prompt_tokens"]
    # Only the features can be reused here.
    assert_matches(roomy, oracle, case._replace(text="Once more, <image>"))


def test_the_caches_tell_lookalikes_apart(roomy, oracle):
    pixels = bytes(range(0, 252, 14))
    pictures = [
        *(Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")),
        *(Image.frombytes("RGB", size, pixels) for size in ((2, 3), (3, 2))),
    ]
    for image in pictures:
        (meta,) = assert_matches(roomy, oracle, Case("<image>Which colour is this?", (image,)))
        assert meta["cached_tokens"] == 0


def test_chunks_that_end_inside_images(cramped, oracle):
    two = Case("<image> or <image>?", (picture(200, 150, 40), picture(150, 200, 41)))
    assert_matches(cramped, oracle, two)
    assert_matches(cramped, oracle, about((97, 333), 42), about((84, 70), 43))


def test_answers_survive_preemption(cramped, oracle):
    cases = [about((200, 50), 50 + seed) for seed in range(6)]
    assert_matches(cramped, oracle, *cases, tokens=140)
    assert cramped.info()["preemptions"] > 0


def test_prompt_logprobs_leave_out_the_image(cramped, oracle):
    case = about((120, 90), 60)
    expected, marker = oracle.generate(*case), oracle.model.config.image_token_id
    pairs = zip(expected.prompt_logprobs, expected.prompt_ids, strict=True)
    logprobs, ids = zip(*(pair for pair in pairs if pair[1] != marker), strict=True)
    for _ in ("cold", "cached"):
        (answer,) = ask(cramped, [case], logprob_start_len=0)
        entries = answer["meta_info"]["input_token_logprobs"]
        assert tuple(entry[1] for entry in entries) == ids
        assert tuple(entry[0] for entry in entries) == pytest.approx(logprobs, abs=TOLERANCE)
