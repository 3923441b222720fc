"""Answers that follow a grammar, and grammars that are bad, costly or interrupted."""

import asyncio
import json
import re
import signal
import sys
import time

import jsonschema
import psutil
import pytest

from benchmarks import read_invoices
from mmserve.callers import Share
from mmserve.grammar.kinds import Grammar
from mmserve.grammar.match import GrammarCost, Match
from mmserve.grammar.matchers import Grammars
from mmserve.ipc.pool import BadInput, Owner, Pool
from mmserve.settings import Settings
from mmserve.text.tokenizer import Tokenizer
from tests import brake
from tests.checkpoints import picture
from tests.servers import generate_body, serve, signal_all
from tests.supervisor.rig import error_of, serve_with_standby

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["é", "b", 3]}, "maxItems": 3},
        "paid": {"type": "boolean"},
    },
    "required": ["name", "tags", "paid"],
    "additionalProperties": False,
}
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200}
LONG = "([a-f]{3}-[0-9]{2};){60}"
OWNER, SEVENS = Owner("", Share()), Grammar("regex", b"7+")


@pytest.fixture(scope="module")
def server(checkpoint):
    """Its cache is small enough to preempt."""
    flags = ("--max-total-tokens=1024", "--grammar-timeout=3", "--max-grammar-bytes=400000")
    with serve_with_standby(checkpoint("llava"), *flags) as server:
        yield server


def body(text="Hello", images=(), **sampling):
    seeded = {"temperature": 1, "sampling_seed": 1, "max_new_tokens": 500, "ignore_eos": False}
    return generate_body(text, images, seeded | sampling)


def test_each_kind_of_grammar_is_followed_in_one_batch(server):
    kinds = [
        {"json_schema": json.dumps(SCHEMA)},
        {"regex": r"(yes|no), \d{2,4} 😀"},
        {"ebnf": 'root ::= "(" root ")" | "x"', "logit_bias": {"7": 1}},
        {"ignore_eos": True, "max_new_tokens": 30},
    ]
    bodies = [body("<image>Well?", [picture(60, 40)], **kind) for kind in kinds]
    batch = bodies[0] | {"text": [each["text"] for each in bodies]}
    batch["image_data"] = bodies[0]["image_data"][0]
    answers = server.post(
        batch | {"sampling_params": [b["sampling_params"] for b in bodies]}
    ).json()
    jsonschema.validate(json.loads(answers[0]["text"]), SCHEMA)
    assert re.fullmatch(kinds[1]["regex"], answers[1]["text"])
    depth = answers[2]["text"].count("(")
    assert answers[2]["text"] == "(" * depth + "x" + ")" * depth
    assert [a["meta_info"]["finish_reason"]["type"] for a in answers] == [*["stop"] * 3, "length"]
    assert [server.post(each).json()["text"] for each in bodies] == [a["text"] for a in answers]


def test_chat_takes_openais_and_vllms_forms(server):
    def texts(**fields):
        choices = server.post(HELLO | {"n": 4, "seed": 1} | fields, CHAT).json()["choices"]
        return [choice["message"]["content"] for choice in choices]

    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    answers = texts(response_format=named)
    assert len(set(answers)) > 1
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert texts(structured_outputs={"json": SCHEMA}) == answers
    for format in (named, {"schema": SCHEMA}):
        assert texts(response_format=format | {"type": "json_object"}, n=1) == answers[:1]
    assert all(text.startswith("{") for text in texts(response_format={"type": "json_object"}))
    assert set(texts(structured_outputs={"choice": ["cat", "dog"]})) <= {"cat", "dog"}


def test_forced_text_and_a_prediction_are_drafts_and_change_no_answer(server):
    def accepted(source):
        return server.metrics()["mmserve_draft_tokens_total", "accepted", source]

    def answer(**fields):
        return server.post(asked | fields, CHAT).json()["choices"][0]["message"]["content"]

    asked = HELLO | {"seed": 1, "structured_outputs": {"regex": "(item [a-z]{12}; ){6}"}}
    expected, deadline = answer(), time.monotonic() + 60
    while not (accepted("grammar") and accepted("prediction")):  # once a shared matcher is up
        assert answer(prediction={"type": "content", "content": expected}) == expected
        assert time.monotonic() < deadline


def test_the_benchmark_of_invoices(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["read_invoices", server.url, server.url, "--invoices=1"])
    read_invoices.main()
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["same_as_the_first_server"] for row in rows] == [1, 1]
    assert all(row["decoded_tokens_a_second"] for row in rows)


def test_a_schema_at_the_wrong_level_is_not_taken_for_any_object(server):
    format = {"type": "json_schema", "json_schema": SCHEMA}
    reply = server.post(HELLO | {"response_format": format}, CHAT)
    assert "response_format.json_schema.schema: is required" in error_of(reply, 400)
    reply = server.post({"input": "Hello", "text": {"format": format}}, "/v1/responses")
    assert "text.format.schema: is required" in error_of(reply, 400)


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"regex": "(a"}, "sampling_params.regex: .*unclosed"),
        ({"regex": r"(a)\1"}, "sampling_params.regex: .*backreferences"),
        ({"json_schema": "{"}, "sampling_params.json_schema: "),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": "array", "uniqueItems": 3}}, "uniqueItems is invalid"),
        ({"ebnf": "root ::= missing"}, "sampling_params.ebnf: .*missing"),
        ({"ebnf": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000}, "sampling_params.ebnf: "),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "cannot be used together"),
        ({"regex": "a", "min_new_tokens": 3}, "min_new_tokens"),
        ({"regex": "a" * 400_001}, "--max-grammar-bytes"),
    ],
    ids=range(10),
)
def test_a_bad_grammar_is_refused_before_it_runs(server, sampling, message):
    assert re.search(message, error_of(server.post(body(**sampling)), 400))
    assert server.post(body(regex="ok")).json()["text"] == "ok"


def test_answers_survive_preemption_and_the_deaths_of_workers_and_matchers(server):
    request = body(regex=LONG, n=3)
    expected = [answer["text"] for answer in server.post(request).json()]
    assert all(re.fullmatch(LONG, text) for text in expected)
    assert server.info()["preemptions"] > 0
    info, events = server.wait_for(lambda info: info["standby_pids"]), server.events(request)
    with brake.held():
        next(events)
        signal_all(info["engine_pids"], signal.SIGKILL)
        server.wait_for(lambda info: info["engine_restarts"] and info["engine_pids"])
        signal_all(info["grammar_pids"], signal.SIGKILL)
    texts = {event["index"]: event["text"] for event in events}
    assert [texts[index] for index in range(3)] == expected
    assert server.info()["engine_restarts"] == 1
    server.assert_everything_came_back()


def test_a_matcher_is_sent_only_what_it_lacks(checkpoint):
    tokenizer, sent = Tokenizer(checkpoint("llava"), None), []
    ids, grammar = tokenizer.encode("abcd", False), Grammar("regex", b"abcd")

    class Watched(Match):
        def compose(self, tokens, pid):
            job, text = super().compose(tokens, pid)
            sent.append((job.tokens, text))
            return job, text

    async def follow():
        grammars, match = (
            Grammars(Settings(), tokenizer, len(tokenizer.ids), frozenset()),
            Watched(grammar, OWNER, GrammarCost(), 1),
        )
        try:
            for length in (1, 2, 3):
                if length == 3:  # as if the process had dropped the answer for others
                    await grammars.allowed_tokens(Match(grammar, OWNER, GrammarCost(), 1))
                mask = await grammars.allowed_tokens(match, ids[:length])
                assert int.from_bytes(mask, "little") == 1 << ids[length]
        finally:
            await grammars.close()

    asyncio.run(follow())
    assert sent == [(ids[:1], b"abcd"), (ids[1:2], None), (ids[2:3], None), (ids[:3], b"abcd")]


def test_an_answer_outlives_the_shared_matchers_that_hang(server):
    request = body(regex=LONG, max_new_tokens=100)
    expected, stream = server.post(request).json()["text"], server.events(request)
    with brake.held():
        next(stream)
        usual = psutil.Process(server.process.pid).nice()  # the isolated ones yield the CPU
        pids = server.info()["grammar_pids"]
        signal_all([pid for pid in pids if psutil.Process(pid).nice() == usual], signal.SIGSTOP)
    *_, last = stream
    assert last["text"] == expected
    server.assert_everything_came_back()


def test_a_grammar_that_hangs_every_matcher_fails_and_stalls_no_other(server):
    stream = server.events(body(regex=LONG))
    with brake.held():
        next(stream)
        signal_all(running := server.info()["grammar_pids"], signal.SIGSTOP)
    assert len(server.generate("Hello")["output_ids"]) == 8
    *_, last = stream
    assert last["error"]["code"] == 422 and "--grammar-timeout" in last["error"]["message"]
    signal_all(running, signal.SIGCONT)
    assert server.post(body(regex="ok")).json()["text"] == "ok"
    server.assert_everything_came_back()


@pytest.fixture
def run(checkpoint):
    """Runs a scenario, which gets the matchers and a way to ask them for a mask."""
    tokenizer = Tokenizer(checkpoint("llava"), None)
    grammars = Grammars(Settings(grammar_timeout=600), tokenizer, len(tokenizer.ids), frozenset())

    def ask(cost, answer=None, grammar=SEVENS):
        owner = Owner("", Share(call=id(cost)))
        return asyncio.create_task(grammars.allowed_tokens(Match(grammar, owner, cost, answer)))

    with asyncio.Runner() as runner:
        try:
            yield lambda scenario: runner.run(asyncio.wait_for(scenario(grammars, ask), 120))
        finally:
            runner.run(grammars.close())


def test_slow_tokens_add_up_to_the_timeout(run, monkeypatch):
    async def scenario(grammars, ask):
        await ask(cost := GrammarCost())
        assert cost.spent[SEVENS] > 0
        cost.spent[SEVENS] = 600
        with pytest.raises(BadInput, match="in all"):
            await ask(cost, 2)

    monkeypatch.setattr("mmserve.grammar.matchers._SLOW_SECONDS", 0)
    run(scenario)


@pytest.mark.parametrize("is_new", [False, True])
def test_256_rows_with_a_slow_grammar_hold_up_no_other_call(run, is_new):
    async def scenario(grammars, ask):
        slow, numbers = GrammarCost(), [None] * 256 if is_new else range(256)
        mask = await ask(GrammarCost())
        await asyncio.gather(*(ask(slow, number) for number in numbers))
        signal_all(grammars.pids, signal.SIGSTOP)
        stuck = [ask(slow, number) for number in numbers]
        assert await ask(GrammarCost(), None if is_new else 999) == mask
        assert all(job.cancel() for job in stuck)

    run(scenario)


def test_an_ordinary_compilation_keeps_a_call_in_the_quick_lane_but_slow_work_does_not(
    run, monkeypatch
):
    async def slow_to_compile(pool, *arguments):
        result, files = await ask_pool(pool, *arguments)
        result.seconds, result.setup_seconds = next(timings)
        return result, files

    async def scenario(grammars, ask):
        cost, lanes = GrammarCost(), []
        for answer in (None, *range(6)):
            await ask(cost, answer)
            lanes.append(cost.running.lane)
        assert lanes == [0, 0, 0, 0, 0, 1, 1]
        await ask(cost := GrammarCost())
        assert cost.running.lane == 2

    timings = iter([(0.2, 0), *[(0.001, 0.2)] * 3, (0.2, 0), (0.2, 0), (0.001, 0), (3, 0)])
    ask_pool = Pool.ask
    monkeypatch.setattr(Pool, "ask", slow_to_compile)
    run(scenario)


def test_a_mask_that_nobody_waits_for_any_more_is_given_up(checkpoint):
    with serve(checkpoint("llava"), "--grammar-timeout=600") as server:
        assert server.post(body(regex="ok")).json()["text"] == "ok"
        stream = server.events(body(regex=f"(?x){LONG}" + " " * 140_000))  # too long to be shared
        with brake.held():
            next(stream)
            signal_all(running := server.info()["grammar_pids"], signal.SIGSTOP)
        server.generate("Hello")  # by when the stream has asked for another mask
        stream.close()
        server.wait_for(lambda info: set(running) - set(info["grammar_pids"]))
        server.assert_everything_came_back()


def test_any_of_a_models_end_tokens_may_end_a_grammar_and_none_may_cut_it_short(checkpoint):
    tokenizer = Tokenizer(checkpoint("llava"), None)
    ends = {tokenizer.original.eos_token_id, tokenizer.special_id("<pad>")}
    (digit,) = tokenizer.encode("7", False)

    async def allowed_after(*answers):
        grammars = Grammars(Settings(), tokenizer, len(tokenizer.ids), frozenset(ends))
        try:
            grammar = Grammar("regex", b"7+")
            matches = [(Match(grammar, OWNER, GrammarCost()), each) for each in answers]
            masks = [await grammars.allowed_tokens(*each) for each in matches]
        finally:
            await grammars.close()
        return [{id for id in tokenizer.ids if m[id // 8] >> id % 8 & 1} for m in masks]

    assert asyncio.run(allowed_after([], [digit])) == [{digit}, {digit, *ends}]
