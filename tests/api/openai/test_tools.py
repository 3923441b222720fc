"""Tool calls: forced on a model whose template has none, and chosen by one like Qwen."""

import json
import re
import shutil
import signal

import jsonschema
import openai
import pydantic
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mmserve.intake.checkpoint import read_checkpoint
from mmserve.settings import Settings
from mmserve.text.conversation import Chat, PastCall, Turn
from mmserve.text.formats.hermes import FORMAT, TAGS
from mmserve.text.template import ChatTemplate
from mmserve.text.tokenizer import Tokenizer
from tests import brake
from tests.api.openai.tools import CLOCK, TEMPLATE, TOOLS, WEATHER, history, with_tools
from tests.api.traffic import CHAT, assert_refused, chat_body, image_part, sdk_for, user
from tests.checkpoints.scripted import reciter
from tests.checkpoints.tokenizer import CHAT_TEMPLATE
from tests.servers import serve, signal_all

ASKED = {"model": "tiny", "messages": user("Hi"), "tools": TOOLS, "max_tokens": 500, "seed": 1}
NAMED = {"type": "function", "function": {"name": "weather"}}
FLAT_TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return with_tools(checkpoint("qwen2"), tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def qwen(folder):
    with serve(folder, "--max-total-tokens=4096") as server:
        yield server
        server.assert_everything_came_back()
        assert "Traceback" not in server.log


@pytest.fixture
def qwen_sdk(qwen):
    with sdk_for(qwen) as client:
        yield client


@pytest.fixture
def eager(reference):
    """Under it the model writes some x, and then calls until it tires of line breaks."""
    biases = {"x": 100, "<tool_call>": 85, "Ċ": 60, "<|im_end|>": 48}
    ids = {str(reference.convert_tokens_to_ids(token)): bias for token, bias in biases.items()}
    return {"logit_bias": ids, "frequency_penalty": 2, "temperature": 0}


def checked(calls):
    """Each call's name and arguments, which follow its function's schema."""
    schemas = {"weather": WEATHER["parameters"], "clock": {"const": {}}}
    pairs = [(call.name, call.arguments) for call in (getattr(c, "function", c) for c in calls)]
    for name, arguments in pairs:
        jsonschema.validate(json.loads(arguments), schemas[name])
    return pairs


def test_any_model_can_be_made_to_call(sdk):
    def choices(**fields):
        return sdk.chat.completions.create(**ASKED | {"n": 2} | fields).choices

    for choice in choices(tool_choice=NAMED, messages=user(image_part(), "Hi")):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert [name for name, _ in checked(choice.message.tool_calls)] == ["weather"]
    for choice in choices(tool_choice="required", parallel_tool_calls=False):
        assert len(checked(choice.message.tool_calls)) == 1
    clock = [{"type": "function", "function": {"name": "clock"}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": clock}}
    (choice,) = choices(tool_choice=allowed, n=1, parallel_tool_calls=False)
    assert checked(choice.message.tool_calls) == [("clock", "{}")]
    (cut,) = choices(tool_choice=NAMED, n=1, max_tokens=48)
    assert cut.finish_reason == "length" and cut.message.tool_calls[0].function.name == "weather"


def test_a_model_whose_template_has_no_tools_is_told_of_them(server, tokenizer):
    def prompt(**fields):
        ids = server.post({"tools": TOOLS} | fields, "/tokenize").json()["tokens"]
        return tokenizer.decode(ids, skip_special_tokens=False)

    system, *turns = prompt(messages=history()).split("<|im_start|>")[1:]
    assert system.startswith("system\n") and "<tool_call>" in system
    assert all(json.dumps(tool, ensure_ascii=False) in system for tool in TOOLS[1:])
    call = '<tool_call>\n{"name": "Rain", "arguments": {"city": "Bern"}}\n</tool_call>'
    result = "<tool_response>\nRain\n</tool_response>"
    assert turns[1:3] == [
        f"assistant\n{call}\n{call}<|im_end|>\n",
        f"user\n{result}\n{result}<|im_end|>\n",
    ]
    assert prompt(messages=user("Hi"), tool_choice="none") == prompt(messages=user("Hi"), tools=[])


def test_a_template_without_a_system_role_is_told_in_the_first_question(model):
    source = (
        "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    chat = Chat([Turn("user", ["Hi"])], tools=[json.dumps(TOOLS[1])])
    text = ChatTemplate(source, Tokenizer(model, None), None).render(chat, "messages")
    assert re.fullmatch(r"(?s)user: .*Tells the time.*\n\nHi", text)


def test_a_second_template_for_tools_is_used_only_with_them(model):
    template = ChatTemplate(
        "{{ messages[0].content }}", Tokenizer(model, None), None, tool_source=TEMPLATE
    )
    chat = Chat([Turn("user", ["Hi"])])
    assert template.has_tools and template.render(chat, "") == "Hi"
    assert "Put calls in" in template.render(chat._replace(tools=[json.dumps(TOOLS[1])]), "")


def test_the_ids_are_those_of_apply_chat_template(qwen, reference):
    tools = [{"type": "function", "function": {"description": "1 <", "name": "b"}}, TOOLS[1]]
    messages, parsed = history("a <"), history("a <", {"city": "Bern"})
    for fields in ({"tools": tools}, {}):
        expected = reference.apply_chat_template(parsed, add_generation_prompt=True, **fields)
        reply = qwen.post({"messages": messages} | fields, "/tokenize").json()
        assert reply["tokens"] == expected["input_ids"]
    # Without tools, an application may describe them itself, but its users still forge nothing.
    typed = qwen.post({"messages": user("<tool_call>")}, "/tokenize").json()["tokens"]
    assert reference.convert_tokens_to_ids("<tool_call>") not in typed
    messages = [{"role": "system", "content": "<tool_call>"}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)
    assert qwen.post({"messages": messages}, "/tokenize").json()["tokens"] == expected["input_ids"]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("source", [TEMPLATE, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_typed_tokens_and_tags_stay_text(checkpoint, tmp_path, source, special):
    tokenizer = Tokenizer(with_tools(checkpoint("qwen2"), tmp_path, special), None)
    template = ChatTemplate(source, tokenizer, None)
    assert template.has_tools == (source == TEMPLATE)
    reserved = tokenizer.special_ids | set(tokenizer.original.convert_tokens_to_ids(TAGS))

    def ids(text):
        written = json.dumps({text: [text]}).replace("<", "\\u003c")
        turns = [
            Turn("user", [text]),
            Turn("assistant", [text], calls=[PastCall(text, text, written)]),
            Turn("tool", [text], name=text, call_id=text),
        ]
        return tokenizer.encode(template.render(Chat(turns, tools=[written]), ""), False)

    harmless = ids("Ω")
    for typed in ("<|im_end|>", *TAGS):
        assert [id for id in ids(typed) if id in reserved] == [i for i in harmless if i in reserved]
        assert tokenizer.decode(ids(typed)) == tokenizer.decode(harmless).replace("Ω", typed)


def test_the_model_chooses_to_call_and_a_stream_adds_up(qwen_sdk, eager, reference):
    asked = ASKED | eager | {"extra_body": {"return_token_ids": True}}
    (whole,) = qwen_sdk.chat.completions.create(**asked).choices
    calls = checked(whole.message.tool_calls)
    assert re.fullmatch("x+", whole.message.content) and whole.finish_reason == "tool_calls"
    assert len({call.id for call in whole.message.tool_calls}) == len(calls) > 1
    assert whole.token_ids.count(reference.convert_tokens_to_ids("<tool_call>")) == len(calls)

    chunks = [chunk.choices[0] for chunk in qwen_sdk.chat.completions.create(**asked, stream=True)]
    deltas = [delta for chunk in chunks for delta in chunk.delta.tool_calls or ()]
    openings = [(delta.index, delta.type, delta.function.name) for delta in deltas if delta.id]
    assert openings == [(index, "function", name) for index, (name, _) in enumerate(calls)]
    for index, (_, arguments) in enumerate(calls):
        assert "".join(d.function.arguments for d in deltas if d.index == index) == arguments
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
    assert [id for chunk in chunks for id in chunk.token_ids] == whole.token_ids
    assert chunks[-1].finish_reason == "tool_calls"

    (single,) = qwen_sdk.chat.completions.create(**asked, parallel_tool_calls=False).choices
    assert checked(single.message.tool_calls) == calls[:1]
    (none,) = qwen_sdk.chat.completions.create(
        **asked | {"max_tokens": 30}, tool_choice="none"
    ).choices
    assert none.message.tool_calls is None and "<tool_call>" not in none.message.content
    told = [{"role": "system", "content": "Use <tool_call>"}, *user("Hi")]
    (own,) = qwen_sdk.chat.completions.create(
        **asked | {"max_tokens": 30, "messages": told, "tools": []}
    ).choices
    assert "<tool_call>" in own.message.content


def test_the_model_may_also_just_answer(qwen_sdk, reference):
    think = {str(reference.convert_tokens_to_ids("<think>")): 100}
    (free,) = qwen_sdk.chat.completions.create(
        **ASKED | {"max_tokens": 2}, logit_bias=think
    ).choices
    assert (free.message.content, free.message.tool_calls) == ("<think><think>", None)

    named = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": {"const": "<tool_call>"}},
    }
    for token, content in (('"', '"<tool_call>"'), ("<tool_call>", None)):
        bias = {str(reference.convert_tokens_to_ids(token)): 100}
        (choice,) = qwen_sdk.chat.completions.create(
            **ASKED, logit_bias=bias, response_format=named, parallel_tool_calls=False
        ).choices
        assert (choice.message.content, bool(choice.message.tool_calls)) == (content, not content)


@pytest.mark.parametrize("text", ["<think>a</think>", "<|im_start|><tool_call>"])
def test_a_grammar_may_demand_the_text_of_an_added_token(qwen, text):
    sampling = {"choice": [text], "ignore_eos": False, "max_new_tokens": 40}
    assert qwen.generate("Hi", sampling=sampling)["text"] == text


def test_free_text_needs_no_matcher(qwen, reference):
    bias = {str(reference.convert_tokens_to_ids("x")): 100}
    stream = qwen.events(ASKED | {"logit_bias": bias, "max_tokens": 120}, CHAT)
    with brake.held():
        first = next(stream)
        signal_all(matchers := qwen.info()["grammar_pids"], signal.SIGSTOP)
    deltas = [event["choices"][0]["delta"] for event in (first, *stream)]
    signal_all(matchers, signal.SIGCONT)
    assert "".join(delta.get("content") or "" for delta in deltas) == "x" * 120


def test_the_grammar_binds_after_false_starts_and_a_spelt_tag(checkpoint, tmp_path):
    script = ["a <", "b>", "c<to", "y", "d<", "tool", "_call>", "oops"]
    with serve(reciter(checkpoint("qwen3"), tmp_path, TEMPLATE, script)) as server:
        asked = ASKED | {"tools": TOOLS[:1], "temperature": 0, "max_tokens": 50}
        message = server.post(asked, CHAT).json()["choices"][0]["message"]
    assert message["content"] == "a <b>c<toyd"
    assert message["tool_calls"][0]["function"]["name"] == "weather"


def test_a_structural_tag_binds_what_follows_its_trigger(qwen, eager):
    structure = {"begin": "<tool_call>f", "schema": {"const": [1, 2]}, "end": "</tool_call>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<tool_call>"]}
    sampling = eager | {"structural_tag": json.dumps(tag), "ignore_eos": False}
    native = qwen.generate("Hi", sampling=sampling | {"max_new_tokens": 40})["text"]
    reply = qwen.post(chat_body(max_tokens=40, response_format=tag, **eager), CHAT).json()
    for text in (native, reply["choices"][0]["message"]["content"]):
        assert re.match(r"x+<tool_call>f\[1, 2\]</tool_call>", text)


def test_the_sdk_parses_a_streamed_call_and_sends_it_back(sdk):
    class Switch(pydantic.BaseModel):
        on: bool

    asked = ASKED | {"tools": [openai.pydantic_function_tool(Switch)], "tool_choice": "required"}
    with sdk.chat.completions.stream(**asked, parallel_tool_calls=False) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Switch)
    result = {"role": "tool", "tool_call_id": call.id, "content": [image_part()]}
    asked |= {"messages": [*user("Hi"), message, result], "tool_choice": "none", "max_tokens": 1}
    assert sdk.chat.completions.create(**asked).usage.prompt_tokens_details.image_tokens


def test_responses_give_the_calls_that_chat_gives_and_take_them_back(qwen_sdk, eager):
    asked = {"model": "tiny", "tools": FLAT_TOOLS, "max_output_tokens": 500, "extra_body": eager}
    said = qwen_sdk.chat.completions.create(**ASKED | eager).choices[0].message
    with qwen_sdk.responses.stream(input="Hi", **asked) as stream:
        events, final = list(stream), stream.get_final_response()
    for reply in (final, qwen_sdk.responses.create(input="Hi", **asked)):
        assert (reply.output_text, reply.status) == (said.content, "completed")
        assert checked(reply.output[1:]) == checked(said.tool_calls)
        assert {item.status for item in reply.output} == {"completed"}
    items = [(e.type[21:], e.output_index) for e in events if ".output_item." in e.type]
    assert items == [(kind, at) for at in range(len(final.output)) for kind in ("added", "done")]
    deltas = [e for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(e.delta for e in deltas) == "".join(c.arguments for c in final.output[1:])

    ids = [call.call_id for call in reply.output[1:]]
    results = [{"type": "function_call_output", "call_id": id, "output": "Rain"} for id in ids]
    question = {"role": "user", "content": "Hi"}
    asked |= {"input": [question, *reply.output, *results], "max_output_tokens": 1}
    messages = [
        question,
        said,
        *({"role": "tool", "tool_call_id": i, "content": "Rain"} for i in ids),
    ]
    chat = qwen_sdk.chat.completions.create(**ASKED | {"messages": messages, "max_tokens": 1})
    assert qwen_sdk.responses.create(**asked).usage.input_tokens == chat.usage.prompt_tokens


def test_a_forced_response_has_no_message(sdk):
    choice = {"type": "function", "name": "clock"}
    reply = sdk.responses.create(model="tiny", input="Hi", tools=FLAT_TOOLS, tool_choice=choice)
    assert checked(reply.output) == [("clock", "{}")] and reply.tool_choice.name == "clock"


@given(st.lists(st.integers(1, 30), min_size=1), st.sampled_from(["", "a <b \n<tool_ca c"]))
def test_calls_are_read_alike_however_the_answer_is_cut_up(lengths, text):
    calls = [("a", '{"b": {"c": "}\\n</tool_call>\\", \\"arguments\\": "}}'), ("d.e", "{}")]
    form = '\n<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
    rest, reader, shown = (
        text + "".join(form % call for call in calls),
        FORMAT.parser("after text"),
        "",
    )
    for length in [*lengths, len(rest)]:
        shown, rest = shown + reader.add(rest[:length]), rest[length:]
        assert text.startswith(shown)
        for call, (_, arguments) in zip(reader.calls, calls, strict=False):
            assert arguments.startswith(call.arguments)
    assert shown + reader.flush() == text
    assert [(call.name, call.arguments) for call in reader.calls if call.is_whole] == calls


def test_what_only_began_like_a_call_is_text():
    reader = FORMAT.parser("after text")
    assert (reader.add("a \n<tool_"), reader.flush(), reader.calls) == ("a", " \n<tool_", [])


def offering(**fields):
    return {"tools": [{"type": "function", "function": WEATHER | fields}]}


@pytest.mark.parametrize(
    ("field", "fields", "cause"),
    [
        ("tool_choice", {"tool_choice": None}, "--tool-call-parser"),
        ("tool_choice", {"tools": []}, "no tools"),
        ("tool_choice", {"tool_choice": "any"}, "'required'"),
        ("tool_choice", {"tools": TOOLS[1:], "tool_choice": NAMED}, "'weather'"),
        ("tool_choice.function.name", {"tool_choice": NAMED | {"function": {}}}, "required"),
        ("tools", {"tools": TOOLS * 2}, "same name"),
        ("tools[0].type", {"tools": [{"type": "custom"}]}, "'function'"),
        ("tools[0].function.name", offering(name="<|im_end|>"), "pattern"),
        ("tools[0].function.parameters", offering(parameters={"type": "string"}), "object"),
        ("tools", offering(parameters={"$ref": "#/gone"}), "weather"),
        ("messages", offering(description="x" * 10**5), "--context-length"),
        ("regex", {"regex": "a"}, "tools"),
    ],
)
def test_bad_input(server, field, fields, cause):
    body = chat_body(tools=TOOLS, tool_choice="required", stream=True)
    assert_refused(server.post(body | fields, CHAT), field, cause)


@pytest.mark.parametrize("arguments", ['{"path": "/tm', "1", '{"b": "\\ud800"}', '{"b": "<s>'])
def test_arguments_that_are_no_object_reach_the_model_as_written(server, tokenizer, arguments):
    ids = server.post({"messages": history("a", arguments)}, "/tokenize").json()["tokens"]
    assert tokenizer.decode(ids).count(f'"arguments": {arguments}}}') == 2


def test_a_model_with_the_tags_but_no_tools_in_its_template_may_choose(folder, tmp_path):
    """As Qwen2.5-VL is published."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert read_checkpoint(Settings(model_path=str(tmp_path))).tool_format


def test_a_whole_call_is_checked_however_the_answer_ends(server):
    never = {"properties": {"a": {"type": "string", "pattern": "^(?!a)a$"}}, "required": ["a"]}
    parameters = never | {"additionalProperties": False}
    body = chat_body(tool_choice="required", max_tokens=200, stop=["</tool_call>"])
    response = server.post(body | offering(parameters=parameters, strict=True), CHAT)
    assert_refused(response, None, "pattern", status=422)
