"""What Gemma 4's images get from a server: bounds, adapters on the tower, and refusals."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from mmserve import Engine
from mmserve.errors import StartupError
from tests.checkpoints import Oracle, picture
from tests.models.lora.making import make_adapter, oracle_with
from tests.parity.comparing import DEVICE, Case, assert_matches
from tests.servers import serve

SQUARE = 12 * 12
CASE = Case("Look: <image> and <image>What differs?", (picture(200, 130), picture(17, 40)))
ADAPTERS = {
    "towers": {"target_modules": ["linear", "input_proj", "embedding_projection"]},
    "projector": {"target_modules": ["k_proj.linear"], "modules_to_save": ["embed_vision"]},
}
SOUND = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
LINK = {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,AAAA"}}
NO_AUDIO = "audio is not supported"
NO_SOUND, NO_LINK = f"is input_audio, but {NO_AUDIO}", f"is audio_url, but {NO_AUDIO}"


def with_budget(oracle, budget):
    oracle.processor.image_processor.max_soft_tokens = budget
    return oracle


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    return {
        name: make_adapter(checkpoint("gemma4-e"), tmp_path_factory.mktemp(name), **options)
        for name, options in ADAPTERS.items()
    }


@pytest.fixture(scope="module")
def server(checkpoint, adapters):
    """The checkpoint's budget is 70. An image pauses between the tower's layers."""
    flags = [f"--max-pixels={140 * SQUARE}", "--chunked-prefill-size=200"]
    flags += "--lora-paths", *(f"{name}={path}" for name, path in adapters.items())
    with serve(checkpoint("gemma4-e"), "--dtype=float32", *flags, device=DEVICE) as server:
        yield server


def test_the_flag_raises_the_budget_and_a_request_lowers_it(server, checkpoint):
    oracle, bounds = Oracle(checkpoint("gemma4-e")), {"max_pixels": 70 * SQUARE}
    (large,) = assert_matches(server, with_budget(oracle, 140), CASE)
    (small,) = assert_matches(server, with_budget(oracle, 70), CASE, mm_processor_kwargs=bounds)
    assert (large["image_tokens"], small["image_tokens"]) == (126 + 126, 60 + 60)


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_on_the_tower_match_peft(server, checkpoint, adapters, name):
    adapted, base = (
        with_budget(oracle_with(checkpoint("gemma4-e"), each), 140)
        for each in (adapters[name], None)
    )
    assert_matches(server, adapted, CASE, lora_path=name)
    assert adapted.generate(*CASE).logprobs != pytest.approx(
        base.generate(*CASE).logprobs, abs=0.05
    )


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [SOUND]}]}, NO_SOUND),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [LINK]}]}, NO_LINK),
        ("/tokenize", {"messages": [{"role": "user", "content": [SOUND]}]}, NO_SOUND),
        ("/v1/responses", {"input": [{"role": "user", "content": [SOUND]}]}, NO_SOUND),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [SOUND]}], "max_tokens": 1},
            NO_SOUND,
        ),
        ("/v1/completions", {"prompt": "Hear", "audio_data": "AAAA"}, "audio_data"),
        ("/v1/completions", {"prompt": "Hear <|audio|>"}, NO_AUDIO),
        ("/generate", {"text": "Hear", "audio_data": "AAAA"}, "audio_data"),
        ("/generate", {"text": "Hear <|audio|>"}, NO_AUDIO),
    ],
)
def test_audio_is_refused_by_name(server, path, body, name):
    response = server.post(body, path)
    assert response.status_code == 400 and name in response.text


def test_layers_with_one_input_must_agree_on_its_bounds(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma4-e"), tmp_path / "model")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["model.vision_tower.encoder.layers.1.self_attn.v_proj.input_max"] += 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(
        StartupError, match=r"layers\.1\.self_attn\.q_proj\.input_max, and they differ"
    ):
        Engine(folder, device="cpu", no_standby=True)
