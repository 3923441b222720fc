"""Thinking models, through the SDK."""

import json

import pytest
import transformers

from tests.api.openai.tools import CLOCK
from tests.api.traffic import CHAT, assert_refused, forcing, sdk_for, user
from tests.checkpoints.scripted import (
    ANSWER,
    CONTENT_TOKENS,
    OPENING_TEMPLATE,
    TEMPLATE,
    THOUGHT,
    thinker,
)
from tests.servers import serve

ASKED = {"model": "tiny", "messages": user("Why?"), "temperature": 0, "max_tokens": 80}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


@pytest.fixture(scope="module", params=[TEMPLATE, OPENING_TEMPLATE], ids=["own", "opened"])
def folder(request, checkpoint, tmp_path_factory):
    return thinker(checkpoint("qwen3"), tmp_path_factory.mktemp("thinker"), request.param)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-total-tokens=4096") as server:
        yield server
        server.assert_everything_came_back()
        assert "Traceback" not in server.log


@pytest.fixture
def sdk(server):
    with sdk_for(server) as client:
        yield client


def ask(server, **fields):
    """The thought, the answer and the finish reason, which are the same whole and streamed."""
    response = server.post(ASKED | fields, CHAT)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    deltas = [event["choices"][0]["delta"] for event in server.events(ASKED | fields, CHAT)]
    for name in ("reasoning_content", "reasoning", "content"):
        assert "".join(d.get(name) or "" for d in deltas) == (choice["message"].get(name) or "")
    message = choice["message"]
    assert message.get("reasoning") == message.get("reasoning_content")
    return message.get("reasoning"), message["content"], choice["finish_reason"]


def prompt_of(server, **fields):
    tokens = server.post(fields, "/tokenize").json()["tokens"]
    return server.post({"tokens": tokens}, "/detokenize").json()["prompt"]


def test_the_thought_comes_apart_and_is_counted(server, sdk):
    assert ask(server) == (THOUGHT, ANSWER, "stop")
    usage = sdk.chat.completions.create(**ASKED).usage
    assert usage.completion_tokens_details.reasoning_tokens == len(THOUGHT)
    assert ask(server, include_reasoning=False) == (None, ANSWER, "stop")
    assert ask(server, max_tokens=3) == (THOUGHT[:2], "", "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "low"},
        {"chat_template_kwargs": {"enable_thinking": None}, "reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"},
    ],
)
def test_thinking_can_be_switched_off(server, fields):
    assert ask(server, **fields) == (None, ANSWER, "stop")
    assert prompt_of(server, messages=user("a"), **fields).endswith("t\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize("budget", [0, 1, 3, 4, 5, 60])
def test_a_budget_ends_the_thought_and_the_answer_follows(server, budget):
    thought = THOUGHT[:budget] or None
    assert ask(server, thinking_token_budget=budget) == (thought, ANSWER, "stop")
    constrained = ask(server, thinking_token_budget=budget, response_format=FORMAT)
    assert constrained == (thought, '{"a": 1}', "stop")


def test_allowed_tokens_do_not_get_lost_in_a_thought(server, folder):
    letter = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("q")
    only = {"allowed_token_ids": [letter], "max_tokens": 4}
    assert ask(server, **only, enable_thinking=False) == (None, "qqqq", "length")
    if prompt_of(server, messages=user("a")).endswith("<think>\n"):
        assert_refused(server.post(ASKED | only, CHAT), "allowed_token_ids", "enable_thinking")
        assert ask(server, **only, thinking_token_budget=1) == ("q", "qq", "length")
    else:
        assert ask(server, **only) == (None, "qqqq", "length")


def test_a_low_effort_ends_an_endless_thought(server, folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    endless = {"logit_bias": {str(ids("m")): 25, str(ids("{")): -100}, "max_tokens": 300}
    assert ask(server, **endless)[1:] == ("", "length")
    thought, *rest = ask(server, **endless, reasoning_effort="minimal")
    assert (len(thought), rest) == (256, [ANSWER, "stop"])


def test_grammars_tools_and_stop_strings_apply_after_the_thought(server, sdk):
    assert ask(server, response_format=FORMAT) == (THOUGHT, '{"a": 1}', "stop")
    assert ask(server, regex="\n\n\n no") == (THOUGHT, "\n\n\n no", "stop")
    assert ask(server, stop=["m", "\n", "s"]) == (THOUGHT, "Ye", "stop")
    tools = [{"type": "function", "function": CLOCK}]
    assert ask(server, tools=tools) == (THOUGHT, ANSWER, "stop")
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = sdk.chat.completions.create(**ASKED, **forced).choices
    assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert choice.message.tool_calls[0].function.name == "clock"


def test_under_a_schema_the_model_cannot_stop_inside_its_thought(server, folder):
    eos = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    eager = {"logit_bias": {str(eos): 100}, "response_format": FORMAT}
    assert ask(server, **eager) == (THOUGHT, '{"a": 1}', "stop")


@pytest.mark.parametrize(
    "said",
    [
        {"content": "A", "reasoning_content": "OLD"},
        {"content": "A", "reasoning": "OLD"},
        {"content": "A", "thinking": "OLD"},
        {"content": "A", "reasoning_details": [{"type": "reasoning.text", "text": "OLD"}]},
        {"content": [{"type": "thinking", "thinking": "OLD"}, "A"]},
        {"content": "<think>\nOLD\n</think>\n\nA"},
        {"content": "OLD\n</think>\n\nA"},
    ],
)
def test_a_past_thought_is_the_templates_to_keep_or_drop(server, said):
    messages = [*user("Q"), {"role": "assistant", **said}]
    assert "<think>\nOLD\n</think>\n\nA<|im_end|>" in prompt_of(server, messages=messages)
    assert "OLD" not in prompt_of(server, messages=[*messages, *user("R")])


def test_an_answer_that_quotes_a_thought_stays_whole(server):
    said = {"role": "assistant", "content": "Like so:\n<think>\nx\n</think>\n\nanswer"}
    assert said["content"] in prompt_of(server, messages=[*user("Q"), said, *user("R")])


@pytest.mark.parametrize("said", [{"content": "<think>\nSo H"}, {"reasoning": "So H"}])
def test_a_thought_that_the_client_has_begun_goes_on(server, said):
    fields = {
        "messages": [*user("Q"), {"role": "assistant", **said}],
        "continue_final_message": True,
    }
    assert prompt_of(server, **fields).endswith("assistant\n<think>\nSo H")
    assert ask(server, **fields) == (THOUGHT[1:], ANSWER, "stop")


def test_a_thought_cannot_be_typed_but_content_tokens_can(server, folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    markers = ["<think>", "</think>", "<tool_call>", "<|im_start|>", "<|im_end|>", "<s>", "<pad>"]

    def counts(text):
        tokens = server.post({"messages": user(text)}, "/tokenize").json()["tokens"]
        return [tokens.count(id) for id in ids(markers)], [*map(tokens.count, ids(CONTENT_TOKENS))]

    assert counts("".join(markers + CONTENT_TOKENS)) == (counts("a")[0], [1, 1])


def test_content_tokens_stay_in_the_answer_and_markers_do_not(server, folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    fields = forcing(ids(["<fcel>", "<pad>", "7", "<|box_start|>"]))
    chat = fields | {"max_tokens": 4, "enable_thinking": False}
    assert ask(server, **chat)[1] == "<fcel>7<|box_start|>"
    assert ask(server, **chat, skip_special_tokens=True)[1] == "7"
    assert ask(server, **chat, skip_special_tokens=False)[1] == "<fcel><pad>7<|box_start|>"
    raw = server.generate("a", sampling=fields | {"max_new_tokens": 4})
    assert raw["text"] == "<fcel>7<|box_start|>"


def test_responses_have_a_reasoning_item_that_can_be_sent_back(server, sdk):
    asked = {"model": "tiny", "temperature": 0, "input": "Why?", "reasoning": {"effort": "low"}}
    whole = sdk.responses.create(**asked)
    with sdk.responses.stream(**asked) as stream:
        events, streamed = list(stream), stream.get_final_response()
    for response in whole, streamed:
        thought, message = response.output
        assert (thought.type, thought.content[0].text) == ("reasoning", THOUGHT)
        assert (message.status, response.output_text) == ("completed", ANSWER)
        assert response.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    assert "".join(e.delta for e in events if e.type == "response.reasoning_text.delta") == THOUGHT

    question = {"role": "user", "content": "Why?"}
    again = sdk.responses.create(**asked | {"input": [question, *whole.output]})
    said = {"role": "assistant", "content": ANSWER, "reasoning": THOUGHT}
    as_chat = server.post({"messages": [question, said]}, "/tokenize").json()
    assert again.usage.input_tokens == as_chat["count"]

    *_, last = sdk.responses.create(**asked, max_output_tokens=3, stream=True)
    assert last.type == "response.incomplete"
    assert [(item.type, item.status) for item in last.response.output] == [
        ("reasoning", "incomplete")
    ]


def test_the_flags_set_the_default_and_the_parser(folder):
    default = json.dumps({"enable_thinking": False})
    with serve(folder, f"--default-chat-template-kwargs={default}") as server:
        assert ask(server) == (None, ANSWER, "stop")
        assert ask(server, reasoning_effort="high") == (THOUGHT, ANSWER, "stop")
        assert_refused(
            server.post(ASKED | {"separate_reasoning": False}, CHAT), "separate_reasoning"
        )
    with serve(folder, "--reasoning-parser=none") as server:
        assert ask(server) == (None, f"<think>{THOUGHT}</think>\n\n{ANSWER}", "stop")
