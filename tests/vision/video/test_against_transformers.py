"""Every family with video against transformers' own video processor and model."""

import json
import random
import shutil
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

from mmserve.models.loading.config import read_spec
from mmserve.settings import Settings
from mmserve_vision.layout import Footage
from mmserve_vision.video.base import Pace
from tests.checkpoints import Oracle, picture, spelt
from tests.checkpoints.published_qwen import PUBLISHED, save_published
from tests.parity.comparing import DEVICE, assert_is_greedy, assert_rounds_like_transformers
from tests.servers import data_url, serve
from tests.vision.video import torchvision_process as theirs
from tests.vision.video.films import decode, encode, file_url, frame_urls, frames_of

pytestmark = pytest.mark.skipif(not theirs.is_possible(), reason="needs torchvision; see Makefile")
# 5.17 cuts Qwen2.5-VL's seconds to a whole number, lets text overlap a long video's positions,
# sizes an odd number of Qwen3-VL's frames otherwise, and wraps them in a second pair of tokens.
IS_MENDED = Version(transformers.__version__) >= Version("5.27")
THIRD = "qwen3-vl", "qwen3.5"  # their mixtures of experts have the same towers and processors
MODELS = "qwen2-vl", "qwen2.5-vl", *THIRD, "llava-onevision", "smolvlm", "gemma4-moe"
QWEN3_VIDEO = {
    "video_processor_type": "Qwen3VLVideoProcessor",
    "size": {"shortest_edge": 1024, "longest_edge": 40000},
    "patch_size": 8,
}


class Model:
    def __init__(self, name, folder, server, judge):
        self.name, self.folder, self.server, self.judge = name, folder, server, judge
        self.oracle = Oracle(folder)
        frames = {"llava-onevision": 32, "gemma4-moe": 4}.get(name)
        self.usual_pace = {"num_frames": frames} if frames else {"fps": 2}

    def inputs(self, text, images, videos, rate, options):
        text = spelt(text, self.server.model_type)
        if self.name in THIRD and not IS_MENDED:
            text = text.replace(spelt("<video>", "qwen3_vl"), "<|video_pad|>")
        inputs = self.judge(theirs.model_inputs, self.folder, text, images, videos, rate, options)
        return {name: torch.from_numpy(value) for name, value in inputs.items()}

    def assert_matches(self, inputs, text=None, images=(), **fields):
        text = text and spelt(text, self.server.model_type)
        fields |= {"return_logprob": True, "return_prompt_token_ids": True}
        answer = self.server.generate(text, images, {"max_new_tokens": 4}, **fields)
        assert answer["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        assert_is_greedy(answer, self.oracle, inputs)
        self.server.assert_everything_came_back()
        return answer["meta_info"]


@pytest.fixture(scope="module", params=MODELS)
def model(request, judge, checkpoint, tmp_path_factory):
    """In the published form, in which only the later models have settings for video."""
    folder = shutil.copytree(checkpoint(request.param), tmp_path_factory.mktemp("video") / "model")
    processor = json.loads((folder / "processor_config.json").read_text())
    images = processor.pop("image_processor")
    files = {"processor_config": processor, "preprocessor_config": images}
    if request.param in THIRD:
        colours = {key: images[key] for key in ("image_mean", "image_std")}
        files["video_preprocessor_config"] = QWEN3_VIDEO | colours
    if request.param == "smolvlm":
        pytest.importorskip("num2words")
        processor["processor_class"] = "SmolVLMProcessor"
        images["video_sampling"] = {"fps": 2, "max_frames": 20, "video_size": {"longest_edge": 72}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    # Steps end inside a video, and the cache holds just the largest one.
    tokens = 800 if request.param == "gemma4-moe" else 400  # its frames are never shrunk to fit
    flags = "--chunked-prefill-size=100", "--image-cache-tiles=1", f"--max-video-tokens={tokens}"
    with serve(folder, "--dtype=float32", *flags, device=DEVICE) as server:
        yield Model(request.param, folder, server, judge)


WHOLE = {"do_sample_frames": False}


def test_lists_of_frames_among_images(model):
    videos = [frames_of(150, 110, 4, 1), frames_of(150, 110, 4, 2)]
    images, text = [picture(60, 50, 3)], "First <video>, then <image> and <video>. What moved?"
    if model.name == "smolvlm":  # a word would split a video's last line breaks, but not as ids
        text = "First <video><image> and <video><|im_end|>What moved?"
    inputs = model.inputs(text, images, videos, 2.0, WHOLE)
    video_data = [{"url": frame_urls(video)} for video in videos]
    cold = model.assert_matches(inputs, text, images, video_data=video_data)
    ids = model.oracle.tokenizer.encode(spelt(text, model.server.model_type))
    if model.name == "smolvlm":  # its marker has no token, and gets the id after the last
        first, *rest = map(model.oracle.tokenizer.encode, text.split("<video>"))
        ids = first + [id for piece in rest for id in (len(model.oracle.tokenizer), *piece)]
    cached = model.assert_matches(inputs, None, images, video_data=video_data, input_ids=ids)
    assert cold["cached_tokens"] == 0 < cached["cached_tokens"]

    # The caches tell the same frames apart in another order, and at another rate.
    video_data[0]["url"].reverse()
    videos[0] = videos[0][::-1].copy()
    for fps in (2.0, 1.0):
        inputs = model.inputs(text, images, videos, fps, WHOLE)
        options = {"video_data": video_data, "mm_processor_kwargs": {"fps": fps}}
        model.assert_matches(inputs, text, images, **options)


@pytest.mark.gpu
def test_in_bfloat16_our_rounding_error_is_like_that_of_transformers(model):
    """In a mixture, the few tokens that rounding sends to another expert hold most of the error."""
    text, videos = "<video>What moved?", [frames_of(150, 110, 4, seed) for seed in range(48)]
    flags = "--dtype=bfloat16", "--max-total-tokens=8192", "--max-running-requests=16"
    with serve(model.folder, *flags, "--max-video-tokens=400", device=DEVICE) as server:
        answers = [
            server.generate(
                spelt(text, server.model_type),
                sampling={"max_new_tokens": 24},
                video_data=[{"url": frame_urls(video)}],
                return_logprob=True,
                top_logprobs_num=20,
            )
            for video in videos
        ]
    inputs = [model.inputs(text, [], [video], 2.0, WHOLE) for video in videos]
    assert_rounds_like_transformers(answers, inputs, model.folder, "bfloat16")


@pytest.mark.skipif(not IS_MENDED, reason="this release of transformers is wrong here")
def test_an_odd_number_of_small_frames_at_an_odd_rate(model):
    video = frames_of(13, 30, 11)
    inputs = model.inputs("<video>What?", [], [video], 0.7, WHOLE)
    frames = ",".join(url.partition(",")[2] for url in frame_urls(video))
    options = {"mm_processor_kwargs": {"fps": [0.7]}}
    model.assert_matches(
        inputs, "<video>What?", video_data=f"data:video/jpeg;base64,{frames}", **options
    )


@pytest.mark.skipif(not IS_MENDED, reason="this release of transformers is wrong here")
@pytest.mark.parametrize("options", [{}, {"fps": 1.5}, {"num_frames": 6}, WHOLE], ids=str)
def test_a_file_is_sampled_as_the_processor_does(model, options):
    data = encode(frames_of(64, 48, 9 if options is WHOLE else 47))
    asked = {"do_sample_frames": True, "fps": None} | (options or model.usual_pace)
    if model.name == "gemma4-moe" and "fps" in options:  # its num_frames overrules that there
        asked = {"num_frames": int(4.7 * options["fps"])}
    inputs = model.inputs("<video>What?", [], [decode(data)], 10.0, asked)
    fields = {"video_data": file_url(data), "mm_processor_kwargs": options}
    model.assert_matches(inputs, "<video>What?", **fields)


@pytest.mark.skipif(not IS_MENDED, reason="this release of transformers is wrong here")
def test_a_variable_rate_is_sampled_as_the_same_sight_at_a_constant_one(model):
    frames, repeats = frames_of(64, 48, 6), [1, 1, 35, 1, 3, 6]
    times = (100 * np.cumsum([0, *repeats])).tolist()
    data = encode(frames, times=times)
    asked = {"do_sample_frames": True, "fps": None} | model.usual_pace
    inputs = model.inputs("<video>What?", [], [decode(data).repeat(repeats, 0)], 10.0, asked)
    model.assert_matches(inputs, "<video>What?", video_data=file_url(data))


@pytest.mark.skipif(not IS_MENDED, reason="this release of transformers is wrong here")
def test_a_long_video_of_few_frames(model):
    data = encode(frames_of(64, 48, 8), Fraction(1, 512))
    frames = min(8, model.usual_pace.get("num_frames", 8))
    asked = {"do_sample_frames": True, "fps": None, "num_frames": frames}
    inputs = model.inputs("<video>What?", [], [decode(data)], 1 / 512, asked)
    model.assert_matches(inputs, "<video>What?", video_data=file_url(data))


def test_chat_puts_each_in_its_place_and_leaves_a_typed_marker_as_text(model):
    video, image = frames_of(60, 60, 2), picture(60, 50)
    typed = spelt("<video>", model.server.model_type)
    parts = [
        {"type": "video_url", "video_url": {"url": frame_urls(video)}},
        {"type": "image_url", "image_url": {"url": data_url(image)}},
    ]
    text = "<|im_start|>user\n<video>\n<image>\n<|im_end|>\n<|im_start|>assistant\n"
    expected = model.inputs(text, [image], [video], 2.0, WHOLE)["input_ids"][0].tolist()
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    assert model.server.post(body, "/tokenize").json()["tokens"] == expected
    parts.append({"type": "text", "text": typed})
    reply = model.server.post(body | {"return_token_ids": True}, "/v1/chat/completions").json()
    config = model.oracle.model.config
    marker = config.image_token_id if model.name == "smolvlm" else config.video_token_id
    assert reply["prompt_token_ids"].count(marker) == expected.count(marker)
    assert typed + "<|im_end|>" in model.oracle.tokenizer.decode(reply["prompt_token_ids"])


def test_torchvisions_own_resize_is_within_two_levels(model):
    if model.name == "smolvlm" and not model.judge(theirs.has_lanczos):
        pytest.skip("this torchvision resizes with bicubic in the place of Lanczos")
    arguments = spelt("<video>", model.server.model_type), [], [frames_of(333, 250, 2)], 2.0, WHOLE
    ours, own = (
        model.judge(theirs.model_inputs, model.folder, *arguments, with_pillow)
        for with_pillow in (True, False)
    )
    key, std = ("pixel_values", 0.5) if model.name == "smolvlm" else ("pixel_values_videos", 0.2686)
    std = 1 if model.name == "gemma4-moe" else std
    levels = np.abs(ours[key] - own[key]) * 255 * std
    assert levels.round().max() <= 2 and (levels > 0.5).mean() < 0.02


@cache
def footages():
    draw = random.Random(0)
    sizes = [(1920, 1080), (720, 1280), (640, 360), (3840, 2160), (176, 144), (20, 300)]
    paces = [{"fps": 2}, {"fps": 2}, {"fps": 0.3}, {"fps": 8}, {"num_frames": 8}]
    return [
        (*draw.choice(sizes), int(8 * 2000 ** draw.random()), rate, draw.choice(paces))
        for rate in (24, 25, 30000 / 1001, 60) * 50
    ]


@pytest.mark.skipif(not IS_MENDED, reason="this release of transformers is wrong here")
@pytest.mark.parametrize("is_capped", [False, True])
@pytest.mark.parametrize("name", ["Qwen2.5-VL-3B", "Qwen3-VL-4B"])
def test_frames_and_sizes_with_the_published_settings(judge, tmp_path, name, is_capped):
    folder = save_published(name, tmp_path)
    if is_capped:
        saved = list(PUBLISHED[name].values())[-1] | {"cap_pixels_per_frame": True}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(saved))
    settings = Settings(model_path=str(folder), load_format="dummy")
    spec = read_spec(settings, folder)
    expected = judge(theirs.frames_and_sizes, folder, footages())
    for (*size, count, rate, pace), (frames, resized) in zip(footages(), expected, strict=True):
        layout = spec.video.layout(Footage(tuple(size), count, rate), Pace(**pace))
        if frames[-1] == count:  # its steps in floating point sometimes overshoot the end
            continue
        frames += frames[-1:] * (len(frames) % 2)
        assert list(layout.clip.frames) == frames
        tokens = len(frames) // 2 * np.prod(resized) // spec.vision.square_side**2
        if tokens <= 16384:
            assert (layout.clip.size, layout.tokens) == (resized, tokens)
        assert min(tokens, 8192) <= layout.tokens <= 16384 <= spec.vision.max_rows
        assert spec.vision.work(layout, 2).staged_bytes <= spec.vision.most_staged_bytes(2)
