"""`/v1/messages` shows the model what chat shows it, and answers in Anthropic's form."""

import base64
import json

import anthropic
import pytest

from tests.api.anthropic.clients import MESSAGES, as_tool, ask, prompt_tokens, sdk_for
from tests.api.openai.tools import WEATHER
from tests.api.traffic import CHAT, IMAGE, KEY, LATE_POISON, POISON, image_part, user
from tests.checkpoints import picture
from tests.servers import data_url
from tests.vision.pdfs import numbered

GREEDY = {"temperature": 0}
ASKED = {"model": "tiny", "max_tokens": 12, "messages": user("Hello"), "extra_body": GREEDY}
PDF = base64.b64encode(numbered(2)).decode()


@pytest.fixture
def sdk(server):
    with sdk_for(server) as client:
        yield client


def text(words):
    return {"type": "text", "text": words}


def image(url=IMAGE):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


def document(**source):
    return {"type": "document", "source": source}


def said(role, content):
    return {"role": role, "content": content}


def assert_as_in_chat(server, message, messages, **fields):
    body = {"messages": messages, "max_tokens": 12, **GREEDY, **fields}
    reply = server.post(body, CHAT).raise_for_status().json()
    assert prompt_tokens(message) == reply["usage"]["prompt_tokens"]
    assert message.content[0].text == reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"messages": [said("user", "Hi")]}, {"messages": user("Hi")}),
        ({"messages": user(image(), "What?")}, {"messages": user(image_part(), "What?")}),
        (
            {"system": [text("x-anthropic-billing-header: cch=1;"), text("Be"), text("brief")]},
            {"messages": [said("system", "Be\n\nbrief"), *user("Hello")]},
        ),
        (
            {"messages": user(document(type="base64", data=PDF) | {"title": "Bill"}, "Sum?")},
            {"messages": user("Bill", image_part(PDF), "Sum?")},
        ),
        (
            {"messages": user(document(type="text", data="Owed: 4") | {"context": "A note"})},
            {"messages": user("A note\nOwed: 4")},
        ),
        (
            {"messages": user(document(type="content", content=[text("See"), image()]))},
            {"messages": user("See", image_part())},
        ),
        (
            {"messages": [*user("Hi"), said("assistant", "Good")]},
            {"messages": [*user("Hi"), said("assistant", "Good")], "continue_final_message": True},
        ),
    ],
    ids=["text", "image", "system", "PDF", "text document", "blocks", "prefill"],
)
def test_the_model_sees_what_it_sees_in_chat(server, sdk, ours, chats):
    message = ask(sdk, **ASKED | ours)
    assert_as_in_chat(server, message, **chats)
    counted = sdk.messages.count_tokens(**{"model": "tiny", "messages": user("Hello")} | ours)
    assert counted.input_tokens == prompt_tokens(message)


def test_a_streamed_tool_loop_with_screenshots(server, sdk):
    tools = {"tools": [as_tool(WEATHER | {"strict": True})]}
    forced = {"tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 200}
    messages, chats = user("Rain?"), user("Rain?")
    for step in range(2):
        message = ask(sdk, **ASKED | tools | forced | {"messages": messages})
        (call,) = message.content
        assert (message.stop_reason, call.name, [*call.input]) == ("tool_use", "weather", ["city"])
        screenshot = data_url(picture(80, 60, step))
        result = {"type": "tool_result", "tool_use_id": call.id, "is_error": bool(step)}
        result["content"] = [text("Seen"), image(screenshot)]
        messages += [said("assistant", message.content), said("user", [result, text("Go on")])]

        function = {"name": "weather", "arguments": json.dumps(call.input)}
        chats += [said("assistant", "") | {"tool_calls": [{"id": call.id, "function": function}]}]
        content = [text("Error: " * step + "Seen"), image_part(screenshot)]
        chats += [said("tool", content) | {"tool_call_id": call.id}, *user("Go on")]
    last = ask(sdk, **ASKED | tools | {"messages": messages, "tool_choice": {"type": "none"}})
    assert_as_in_chat(server, last, chats)
    assert last.usage.cache_read_input_tokens > last.usage.input_tokens


def test_it_says_why_it_stopped(server, sdk):
    whole = ask(sdk, **ASKED)
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", 12)
    ending = whole.content[0].text[-1]
    stopped = ask(sdk, **ASKED, stop_sequences=[ending])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ending)

    context = server.post({"prompt": ""}, "/tokenize").json()["max_model_len"]
    long = {"messages": user("a" * (context - 40)), "max_tokens": 32000}
    full = ask(sdk, **ASKED | long | {"extra_body": GREEDY | {"ignore_eos": True}})
    assert full.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(full) + full.usage.output_tokens == context


def test_an_answer_follows_its_schema(sdk):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    config = {"format": {"type": "json_schema", "schema": schema | {"type": "object"}}}
    message = ask(sdk, **ASKED | {"max_tokens": 50}, output_config=config)
    assert (json.loads(message.content[0].text), message.stop_reason) == ({"a": 1}, "end_turn")


def test_users_do_not_share_a_cache(sdk):
    def cached(name):
        fields = {"messages": user("A secret " * 9), "metadata": {"user_id": name}}
        return sdk.messages.create(**ASKED | fields).usage.cache_read_input_tokens

    assert [cached(name) > 0 for name in "aab"] == [False, True, False]


def test_what_claude_code_adds_is_passed_over(sdk):
    marked = text("Hello") | {"cache_control": {"type": "ephemeral"}}
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    fields = ASKED | {"messages": user(marked), "context_management": edits}
    assert sdk.beta.messages.create(**fields).content[0].text == ask(sdk, **ASKED).content[0].text


BLOCK = "messages[0].content[0]"
RESULT = {"type": "tool_result", "tool_use_id": "a"}
CALL = {"type": "tool_use", "id": "a", "name": "b", "input": {}}


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"min_tokens": 2}, "min_tokens", "max_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences", "empty"),
        ({"messages": user({"type": "image_url"})}, BLOCK, "'image'"),
        ({"messages": user(CALL)}, BLOCK, "tool_result"),
        ({"messages": user(document(type="file", file_id="a"))}, f"{BLOCK}.source", "stores"),
        (
            {"messages": user(RESULT | {"content": [image("a,AAAA")]})},
            f"{BLOCK}.content[0].source.data",
            "not an image",
        ),
        (
            {"messages": user(document(type="text", data="a") | {"citations": {"enabled": True}})},
            f"{BLOCK}.citations.enabled",
            "False",
        ),
        ({"messages": user(RESULT | {"content": [text("")] * 40000})}, "messages", "32768"),
        ({"messages": [*user("a"), said("assistant", [CALL])]}, "messages", "end in text"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools[0].type", "custom"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
        (
            {
                "output_format": {"type": "json_object"},
                "output_config": {"format": {"type": "json_object"}},
            },
            "output_config.format",
            "together with output_format",
        ),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers", "not supported"),
        (
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "context_management.edits[0].type",
            "clear_thinking",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, field, words):
    response = server.post({"max_tokens": 1, "messages": user("Hi")} | fields, MESSAGES)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert (body["error"]["type"], body["error"]["param"]) == ("invalid_request_error", field)
    assert words in body["error"]["message"]


def test_a_failure_is_raised_before_a_stream_and_in_one(strict):
    with sdk_for(strict) as sdk:
        with pytest.raises(anthropic.UnprocessableEntityError):
            sdk.messages.create(**ASKED | {"messages": user(POISON)}, stream=True)
        late = ASKED | {"max_tokens": 400, "extra_body": GREEDY | LATE_POISON}
        with sdk.messages.stream(**late) as stream:
            assert next(stream.text_stream).startswith("!")
            with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
                stream.until_done()


def test_the_key_may_be_in_x_api_key(guarded):
    with sdk_for(guarded, KEY) as sdk:
        assert sdk.messages.create(**ASKED).content
    with sdk_for(guarded, "wrong") as sdk, pytest.raises(anthropic.AuthenticationError) as failure:
        sdk.messages.create(**ASKED)
    assert failure.value.body["type"] == "error"
    assert failure.value.body["error"]["type"] == "authentication_error"


def test_a_call_for_no_tokens_fills_the_cache(sdk):
    asked = ASKED | {"system": "A long prompt that is cached ahead of its use. " * 3}
    warming = ask(sdk, **asked | {"max_tokens": 0})
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert sdk.messages.create(**asked).usage.cache_read_input_tokens > 100
