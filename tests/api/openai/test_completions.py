"""Completions and the tokenizer's routes."""

import openai
import pytest

from tests.api.traffic import (
    CHAT,
    LATE_POISON,
    POISON,
    assert_refused,
    chat_body,
    forcing,
    image_part,
    user,
)
from tests.checkpoints import CONTEXT, picture

PATH = "/v1/completions"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's view


def complete(client, prompt="Hello", extra=None, **fields):
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 8} | fields
    extra = {"ignore_eos": True} | (extra or {})
    return client.completions.create(prompt=prompt, extra_body=extra, **fields)


def lenient(server):
    """The SDK's types allow no null in a chunk's finish_reason, or in an echo's first logprob."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_text_and_ids_get_the_answer_of_transformers(sdk, oracle):
    expected = oracle.generate("Hello")
    for prompt in ("Hello", expected.prompt_ids):
        reply = complete(sdk, prompt, {"return_token_ids": True}, logprobs=2)
        (choice,) = reply.choices
        assert (reply.object, choice.finish_reason) == ("text_completion", "length")
        assert choice.prompt_token_ids == expected.prompt_ids
        assert choice.token_ids == expected.output_ids
        assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        tops = choice.logprobs.top_logprobs
        assert [max(top, key=top.get) for top in tops] == choice.logprobs.tokens
        assert {len(top) for top in tops} == {2}
    assert complete(sdk, max_tokens=openai.omit).usage.completion_tokens == 16


def test_a_batch_is_grouped_by_prompt_and_counts_each_prompt_once(sdk):
    alone = [complete(sdk, prompt) for prompt in ("Hello", "Goodbye now")]
    reply = complete(sdk, ["Hello", "Goodbye now"], n=2)
    texts = [each.choices[0].text for each in alone for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)
    assert reply.usage.completion_tokens == 32


def test_an_echo_scores_the_prompt(server, oracle):
    prompt = "Hi é there"
    with lenient(server) as client:
        (choice,) = complete(client, prompt, echo=True, logprobs=0, max_tokens=0).choices
    expected, logprobs = oracle.generate(prompt).prompt_logprobs, choice.logprobs
    assert choice.text == prompt
    assert logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert (logprobs.tokens[0], logprobs.top_logprobs[0]) == ("<s>", None)
    assert "bytes:\\xc3" in logprobs.tokens
    for token, offset in zip(logprobs.tokens[1:], logprobs.text_offset[1:], strict=True):
        assert prompt.startswith("é" if token.startswith("bytes:") else token, offset)


def test_a_stream_adds_up_to_the_reply(server):
    fields = {"prompt": [[1, 2], [3]], "n": 2, "echo": True, "logprobs": 1}
    fields |= {"temperature": 1, "seed": 3, "max_tokens": 20}
    with lenient(server) as client:
        reply = complete(client, **fields)
        *chunks, last = complete(
            client, **fields, stream=True, stream_options={"include_usage": True}
        )
    assert (last.choices, last.usage) == ([], reply.usage)
    for whole in reply.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length"]
        for name, column in whole.logprobs:
            joined = [value for piece in pieces for value in getattr(piece.logprobs, name)]
            if name in ("tokens", "text_offset"):
                assert joined == column
            assert len(joined) == len(column)


def test_stop_reason_names_the_clients_own_stop(sdk, tokenizer):
    ids = tokenizer.encode("xyz", add_special_tokens=False).ids
    for stop, reason in (({"stop": "y"}, "y"), ({"stop_token_ids": [ids[1]]}, ids[1])):
        (choice,) = complete(sdk, extra=forcing(ids) | stop).choices
        assert (choice.text, choice.finish_reason, choice.stop_reason) == ("x", "stop", reason)
    eos = forcing([tokenizer.token_to_id("<|im_end|>")]) | {"ignore_eos": False}
    (choice,) = complete(sdk, extra=eos).choices
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)


def test_failures_are_typed(strict, sdk):
    with pytest.raises(openai.BadRequestError, match=r"prompt\[1\].*vocabulary"):
        complete(sdk, [[1], [10**6]])
    with pytest.raises(openai.BadRequestError, match="--max-batch-size"):
        complete(sdk, ["a"] * 7)
    with pytest.raises(openai.UnprocessableEntityError):
        complete(sdk, POISON, stream=True)
    with lenient(strict) as client, pytest.raises(openai.APIError, match="runs alone"):
        list(complete(client, stream=True, max_tokens=400, **LATE_POISON))


def test_tokenize_gives_the_ids_of_transformers_and_detokenize_the_text(server, oracle):
    text = "Hi <image> é<|im_end|>"
    reply = server.post({"prompt": text, "return_token_strs": True}, "/tokenize").json()
    ids = oracle.tokenizer(text).input_ids
    names = oracle.tokenizer.convert_ids_to_tokens(ids)
    assert reply == {
        "count": len(ids),
        "max_model_len": CONTEXT,
        "tokens": ids,
        "token_strs": names,
    }
    bare = server.post({"prompt": text, "add_special_tokens": False}, "/tokenize").json()["tokens"]
    assert bare == ids[1:]
    assert server.post({"tokens": bare}, "/detokenize").json() == {"prompt": text}
    assert server.post({"prompt": "x" * CONTEXT}, "/tokenize").json()["count"] == CONTEXT + 1


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}},
            "7",
        ),
        ({"structured_outputs": {"regex": "ok"}}, "ok"),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"choice": ["no"]}, "no"),
    ],
)
def test_every_prompt_of_a_batch_follows_the_grammar(sdk, fields, text):
    reply = sdk.completions.create(model="tiny", prompt=["a", "b"], n=2, extra_body=fields)
    assert [(each.text, each.finish_reason) for each in reply.choices] == [(text, "stop")] * 4


@pytest.mark.parametrize(
    "name", ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"]
)
def test_each_route_heeds_the_others_names_for_the_limit(server, name):
    prompts = {
        PATH: {"prompt": "a"},
        CHAT: {"messages": user("a")},
        "/v1/responses": {"input": "a"},
    }
    for path, prompt in prompts.items():
        usage = server.post(prompt | {name: 3, "ignore_eos": True}, path).json()["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == 3
        assert_refused(server.post(prompt | {name: -1}, path), name)


def test_tokenize_counts_a_conversation_as_chat_does(server, oracle):
    prompt = oracle.processor.apply_chat_template(
        user({"type": "image"}, "Hi"), add_generation_prompt=True
    )
    body = chat_body(image_part(), "Hi", return_token_ids=True)
    ids = server.post(body, "/tokenize").json()["tokens"]
    assert ids == oracle.generate(prompt, [picture(90, 60)]).prompt_ids
    assert ids == server.post(body, CHAT).json()["prompt_token_ids"]
    server.assert_everything_came_back()


def test_tokenize_tells_what_the_model_sees_of_an_image(server, tokenizer):
    reply = server.post(chat_body(image_part(), return_image_regions=True), "/tokenize").json()
    (image,) = reply["images"]
    assert (image["width"], image["height"]) == (90, 60)
    assert image["tokens"] == reply["tokens"].count(tokenizer.token_to_id("<image>"))
    overview, tiles = image["views"]
    assert overview == [[0, 0, 90, 60]]
    assert len(tiles) > 1
    assert sum((right - left) * (bottom - top) for left, top, right, bottom in tiles) == 90 * 60


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"),
    [
        (PATH, {}, "prompt", "required"),
        (PATH, {"prompt": []}, "prompt", "empty"),
        (PATH, {"prompt": ["a", ""]}, "prompt[1]", "empty"),
        (PATH, {"prompt": "<image>"}, "prompt", "marker"),
        (PATH, {"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        (PATH, {"prompt": "a", "best_of": 2}, "best_of", "not supported"),
        (PATH, {"prompt": "a", "logprobs": 21}, "logprobs", "20"),
        (PATH, {"prompt": "a", "regex": "("}, "regex", "unclosed"),
        (PATH, {"prompt": "a", "model": "tiny:gone"}, "model", "adapter"),
        ("/tokenize", {}, "prompt", "either"),
        ("/tokenize", chat_body(media_io_kwargs={"video": {}}), "media_io_kwargs", "not supported"),
        ("/tokenize", {"prompt": "x" * 100 * CONTEXT}, "prompt", "--context-length"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "vocabulary"),
        ("/detokenize", {"tokens": [2**70]}, "tokens", "vocabulary"),
        ("/detokenize", {"tokens": [1] * (CONTEXT + 1)}, "tokens", "--context-length"),
    ],
)
def test_bad_input(server, path, body, field, cause):
    assert_refused(server.post(body, path), field, cause)
