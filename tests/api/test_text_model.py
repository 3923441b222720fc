"""A model without a tower, whose tokenizer has more ids than it has rows."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.api.traffic import CHAT, IMAGE, assert_refused, chat_body, image_part, serve_tiny
from tests.checkpoints import SPARE_ROWS
from tests.servers import generate_body


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(checkpoint("llama"), folder, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([*(f"<filler{n}>" for n in range(SPARE_ROWS)), "<rowless>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    with serve_tiny(folder, "--max-total-tokens=2048") as server:
        yield server


def test_text_that_yields_an_id_without_a_row_is_refused(server):
    assert "1 tokens have no embedding" in server.log
    before = server.generate("Hi")["output_ids"]
    assert_refused(server.post(generate_body("Hi <rowless>")), "text", "<rowless>")
    assert_refused(server.post(chat_body("Hi <rowless>"), CHAT), "messages", "<rowless>")
    assert server.generate("Hi")["output_ids"] == before
    server.assert_everything_came_back()


def test_an_image_is_refused_and_its_marker_is_text(server):
    assert_refused(
        server.post(generate_body("<image>", image_data=IMAGE)), "image_data", "no images"
    )
    field = "messages[0].content[0].image_url"
    assert_refused(server.post(chat_body(image_part()), CHAT), field, "no images")
    assert server.generate("<image>")["meta_info"]["prompt_tokens"] == 1 + len("<image>")


def test_chat_takes_omitted_fields_from_the_generation_config(server):
    def answers(**fields):
        reply = server.post(chat_body(temperature=5, n=4, seed=1, **fields), CHAT).json()
        return {choice["message"]["content"] for choice in reply["choices"]}

    assert (len(answers()), len(answers(top_k=None)), len(answers(top_k=0))) == (1, 1, 4)
