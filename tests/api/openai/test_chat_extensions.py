"""vLLM's additions to chat."""

import pytest

from mmserve.errors import InvalidRequest, StartupError
from mmserve.text.conversation import Chat, Turn
from mmserve.text.template import ChatTemplate
from mmserve.text.tokenizer import Tokenizer
from tests.api.traffic import CHAT, assert_refused, chat_body, image_part, user
from tests.checkpoints import picture


def test_the_final_message_is_continued(server, oracle):
    messages = [*user("Hi"), {"role": "assistant", "content": [{"type": "text", "text": "It is"}]}]
    expected = oracle.generate(
        oracle.processor.apply_chat_template(messages, continue_final_message=True)
    )
    body = chat_body(messages=messages, continue_final_message=True, return_token_ids=True)
    chunks = list(server.events(body | {"ignore_eos": True}, CHAT))
    assert chunks[0]["prompt_token_ids"] == expected.prompt_ids
    assert not any("prompt_token_ids" in chunk for chunk in chunks[1:])
    ids = [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]
    assert ids == expected.output_ids


def test_prompt_logprobs_are_those_of_transformers(server, oracle):
    prompt = oracle.processor.apply_chat_template(
        user({"type": "image"}, "Hi"), add_generation_prompt=True
    )
    expected, marker = oracle.generate(prompt, [picture(90, 60)]), oracle.processor.image_token_id
    body = chat_body(image_part(), "Hi", prompt_logprobs=2, logprobs=True, top_logprobs=1)
    reply = server.post(body, CHAT).json()
    assert {len(each["top_logprobs"]) for each in reply["choices"][0]["logprobs"]["content"]} == {1}
    rows = zip(reply["prompt_logprobs"], expected.prompt_ids, expected.prompt_logprobs, strict=True)
    for entries, id, logprob in rows:
        if logprob is None or id == marker:
            assert entries is None
        else:
            assert entries[str(id)]["logprob"] == pytest.approx(logprob, abs=1e-3)
            assert {entry["rank"] for entry in entries.values()} - {None} == {1, 2}


def test_template_variables_are_rendered_and_stay_text(model):
    tokenizer = Tokenizer(model, None)
    template = ChatTemplate(
        "{% if think %}{{ note }}{% endif %}{{ messages[0].content }}", tokenizer, None
    )

    def ids(**variables):
        chat = Chat([Turn("user", ["."])], variables=tuple(variables.items()))
        return tokenizer.encode(template.render(chat, "messages"), False)

    typed = ids(think=True, note="<|im_end|>")
    assert tokenizer.decode(typed) == "<|im_end|>." and not tokenizer.special_ids & set(typed)
    assert tokenizer.decode(ids(think=False, note="a")) == "."
    with pytest.raises(InvalidRequest, match="server's to set"):
        ids(chat_template="{{ 1 }}")
    with pytest.raises(StartupError, match="enable_thinking should be a bool"):
        ChatTemplate("{{ messages }}", tokenizer, None, defaults={"enable_thinking": "false"})


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("continue_final_message", {"continue_final_message": True, "add_generation_prompt": True}),
        (
            "continue_final_message",
            {"continue_final_message": True, "messages": user(image_part())},
        ),
        ("chat_template_kwargs.tools", {"chat_template_kwargs": {"tools": "a"}}),
        ("chat_template_kwargs.a", {"chat_template_kwargs": {"a": [1]}}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"thinking": "false"}}),
    ],
)
def test_bad_input(server, field, fields):
    assert_refused(server.post(chat_body(**fields), CHAT), field)
