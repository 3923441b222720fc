"""An image marker whose id lay beyond the embedding table once poisoned a server's GPU for good.

It came with a separate tokenizer, a frequency penalty of 2, a stop string and a cached prefix.
"""

import json
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer

from tests.checkpoints import SPARE_ROWS, picture
from tests.parity.comparing import DEVICE
from tests.servers import generate_body, serve

SYSTEM = "<|im_start|>system\nAnswer the questions.<|im_end|><|im_start|>user\n"
PROMPT = SYSTEM + "<image>\nDescribe this picture.<|im_end|><|im_start|>assistant\n"
SAMPLING = {"frequency_penalty": 2, "stop": "<|im_end|>", "max_new_tokens": 24}
FLAGS = ("--dtype=float32", "--max-total-tokens=2048", "--context-length=2048", "--random-seed=1")


@pytest.fixture(scope="module")
def stray_marker(checkpoint, tmp_path_factory):
    """The model, its tokenizer with the marker moved past the last row, and the marker's id."""
    model, tokens = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("tokenizer")
    shutil.copytree(checkpoint("llava-next"), model, dirs_exist_ok=True)
    for path in model.glob("tokenizer*"):
        path.rename(tokens / path.name)
    saved = (tokens / "tokenizer.json").read_text()
    tokenizer = Tokenizer.from_str(saved.replace("<image>", "<unused>"))
    fillers = [f"<filler{n}>" for n in range(SPARE_ROWS)]
    tokenizer.add_special_tokens([AddedToken(t, special=True) for t in (*fillers, "<image>")])
    tokenizer.save(str(tokens / "tokenizer.json"))
    config = json.loads((model / "config.json").read_text())
    marker = config["image_token_index"] = tokenizer.token_to_id("<image>")
    assert marker == config["text_config"]["vocab_size"]
    (model / "config.json").write_text(json.dumps(config))
    return model, tokens, marker


@pytest.fixture(scope="module")
def server(stray_marker):
    model, tokens, _ = stray_marker
    with serve(model, f"--tokenizer-path={tokens}", *FLAGS, device=DEVICE) as server:
        server.generate(SYSTEM + "Hello")
        yield server
        assert server.info()["engine_restarts"] == server.info()["step_retries"] == 0


def test_with_its_image_it_is_answered_as_if_the_marker_had_a_row(server, stray_marker, checkpoint):
    image, marker = picture(700, 840), stray_marker[2]
    answer = server.generate(PROMPT, [image], SAMPLING)
    assert answer["meta_info"]["cached_tokens"] >= 16
    no_fillers = {str(marker - 1 - n): -100 for n in range(SPARE_ROWS)}
    answer = server.generate(PROMPT, [image], SAMPLING | {"logit_bias": no_fillers})
    with serve(checkpoint("llava-next"), *FLAGS, device=DEVICE) as ordinary:
        assert answer["output_ids"] == ordinary.generate(PROMPT, [image], SAMPLING)["output_ids"]


def test_as_ids_with_its_image_it_is_answered_too(server, stray_marker):
    ids = Tokenizer.from_file(str(stray_marker[1] / "tokenizer.json")).encode(PROMPT).ids
    assert stray_marker[2] in ids
    by_ids = server.generate(None, [picture(90, 60)], SAMPLING, input_ids=ids)
    assert (
        by_ids["output_ids"] == server.generate(PROMPT, [picture(90, 60)], SAMPLING)["output_ids"]
    )


def test_without_its_image_it_gets_a_400_and_the_server_goes_on(server, stray_marker):
    before = server.generate(SYSTEM + "Hello")["output_ids"]
    for field, prompt in (("text", PROMPT), ("input_ids", [1, 2, stray_marker[2]])):
        response = server.post(generate_body(sampling=SAMPLING) | {field: prompt})
        assert response.status_code == 400
        assert response.json()["error"]["param"] == field
        assert "<image>" in response.json()["error"]["message"]
    assert server.generate(SYSTEM + "Hello")["output_ids"] == before
    server.assert_everything_came_back()
