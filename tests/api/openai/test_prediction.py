"""OpenAI's predicted outputs."""

import pytest

from tests.api.traffic import CHAT, assert_refused, chat_body, user

LETTERS = list(range(ord("a"), ord("z") + 1))


@pytest.fixture
def ask(sdk, tokenizer):
    """The tiny model may write only letters, so that its text gives the same tokens again."""
    letters = [tokenizer.token_to_id(chr(code)) for code in LETTERS]
    more = {"allowed_token_ids": letters}

    def ask(content=None, **fields):
        if content is not None:
            fields["prediction"] = {"type": "content", "content": content}
        return sdk.chat.completions.create(
            model="any", messages=user("Hi"), max_tokens=40, seed=1, extra_body=more, **fields
        )

    return ask


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_a_prediction_changes_no_answer_and_is_counted(ask):
    plain = ask()
    text = plain.choices[0].message.content
    assert counts(plain.usage) == (0, 0)
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    for content, expected in [
        (text, (40, 0)),
        (parts, (40, 0)),
        (text[:15] + "12345" + text[20:], (35, 5)),
        (text[:10] + text[25:], (25, 0)),
        ("1234567", (0, 7)),
        ("", (0, 0)),
    ]:
        reply = ask(content)
        assert reply.choices[0].message.content == text
        assert (counts(reply.usage), reply.usage.completion_tokens) == (expected, 40)


def test_a_stream_counts_it_for_each_choice(ask):
    text = ask().choices[0].message.content
    *_, last = ask(text, n=2, stream=True, stream_options={"include_usage": True})
    accepted, rejected = counts(last.usage)
    assert 40 <= accepted < 80 and accepted + rejected == 80


@pytest.mark.parametrize(
    ("prediction", "field", "words"),
    [
        ({"type": "file", "content": "a"}, "prediction.type", "content"),
        ({"type": "content"}, "prediction.content", "required"),
        ({"type": "content", "content": [{"type": "text"}]}, "prediction.content[0].text", ""),
        ({"type": "content", "content": "1" * 5000}, "prediction", "--context-length"),
        ({"type": "content", "content": "1" * 5_000_000}, "prediction", "--context-length"),
    ],
)
def test_a_bad_prediction_is_refused(server, prediction, field, words):
    assert_refused(server.post(chat_body(prediction=prediction), CHAT), field, words)


def test_markers_in_a_prediction_do_no_harm(ask):
    text = ask().choices[0].message.content
    reply = ask(f"{text[:20]}<image><|im_end|>{text[20:]}")
    assert reply.choices[0].message.content == text
