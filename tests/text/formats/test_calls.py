"""Calls in Qwen3.5's and Gemma 4's formats: as templates write them, grammars and parsers too."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest

from mmserve.grammar.check import check_answer
from mmserve.grammar.kinds import translate
from tests.grammar.test_random_schemas import draw_schema
from tests.text.formats.rig import tool

PIECES = [
    *(
        "a",
        "é中",
        " ",
        "\n",
        "\t",
        "\r\n",
        '"',
        "\\",
        "123",
        "null",
        "True",
        "{",
        "}",
        "[",
        ",",
        ":",
    ),
    *("</parameter>", "\n</parameter>\nb", "<parameter=b>", "</function>", "</tool_call>"),
    *("<tool_call>", '<|"|>', "<tool_call|>", "<|tool_call>", "<channel|>"),
]
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def having(**properties):
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


def draw(rng, depth):
    """A schema, and a value that follows it."""
    kind = rng.choice(["string", "string", "scalar", *["array", "object", "union"] * bool(depth)])
    if kind == "string":
        text = "".join(rng.choices(PIECES, k=rng.randint(0, 4))) + rng.choice(["", " ", "!"])
        if "\n</parameter>\n<" in f"\n{text}\n<":  # which Qwen's format may take for the end
            return draw(rng, depth)
        return rng.choice([STRING, {"$ref": "#/$defs/text"}, {"enum": [text, "b"]}]), text
    if kind == "scalar":
        type, value = rng.choice(
            [("integer", -12), ("number", 0.25), ("boolean", rng.random() < 0.5), ("null", None)]
        )
        return rng.choice([{"type": type}, {"const": value}, {}]), value
    if kind == "union":
        schema, value = draw(rng, depth - 1)
        return {"anyOf": [schema, {"const": [7]}]}, value
    members = {
        key: draw(rng, depth - 1) for key in rng.sample(["a", "ab", "é-1 x"], rng.randint(0, 3))
    }
    schemas, values = ({key: pair[at] for key, pair in members.items()} for at in (0, 1))
    if kind == "array":
        return {"type": "array", "prefixItems": list(schemas.values())}, list(values.values())
    return {"type": "object", "properties": schemas}, values


def test_random_calls_are_allowed_and_read_back_however_they_are_cut_up(any_rig):
    rig, marks = any_rig, any_rig.format.tokens
    for seed in range(80):
        rng = random.Random(seed)
        members = {key: draw(rng, 2) for key in rng.sample("abcd", rng.randint(0, 3))}
        schema = {"properties": {key: own for key, (own, _) in members.items()}}
        schema |= {"$defs": {"text": STRING}}
        arguments = {key: value for key, (_, value) in members.items()}
        calls = [arguments, arguments | {"unknown": rng.choice([1, "b c", [True], {"d": None}])}]
        ids = rig.encode("Sure. \n") + rig.written(*calls)
        assert rig.allows(schema, ids, optional=True), (schema, calls)
        assert canonical(rig.read(schema, ids)) == canonical(calls), schema

        own = {
            rig.tokenizer.find(t): seen.encode(errors="surrogatepass") for t, seen in marks.items()
        }
        data = b"".join(own.get(id, rig.tokenizer.token_bytes(id)) for id in ids)
        text = data.decode(errors="surrogatepass")
        cuts = sorted(rng.sample(range(len(text)), rng.randint(0, len(text) // 3)))
        parser, shown, sent = rig.format.parser("after text", [tool(schema)]), "", {}
        for start, end in pairwise([0, *cuts, len(text)]):
            shown += parser.add(text[start:end])
            for call in parser.calls:
                assert call.arguments.startswith(sent.get(call.id, ""))
                assert call.is_whole == is_json(call.arguments)
                sent[call.id] = call.arguments
        assert shown + parser.flush() == "Sure."
        assert canonical([json.loads(each) for each in sent.values()]) == canonical(calls)


def canonical(value):
    """Unlike ==, it tells true from 1."""
    return json.dumps(value, sort_keys=True)


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def test_whatever_a_random_schemas_grammar_allows_is_json_and_is_checked(rig):
    judged = {True: 0, False: 0}
    for seed in range(60):
        rng = random.Random(seed)
        schema = having(a=draw_schema(rng, 1)) if seed % 2 else {"allOf": [draw_schema(rng, 2)]}
        grammar = rig.grammar(schema)
        try:
            assert translate("tool_calls", grammar).needs_check
        except ValueError as error:
            assert "Unsatisfiable" in str(error)
            continue
        for ids in filter(None, (rig.walk(schema, rng) for _ in range(2))):
            (value,) = rig.read(schema, ids)
            whole = {"type": "object"} | schema
            is_valid = jsonschema.Draft202012Validator(whole).is_valid(value)
            violation = check_answer("tool_calls", grammar, "", [("f", json.dumps(value))])
            assert (violation is None) == is_valid
            judged[is_valid] += 1
    assert judged[True] > 40 and judged[True] > 4 * judged[False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGER | {"minimum": 3}, [3], [2, "a", 3.5, None]),
        ({"enum": ["a", "a b", 1], "maxLength": 1}, ["a", 1], ["a b", "b", "", 2]),
        (STRING | {"pattern": "^a/.$|c"}, ["a/é", "\nc\n"], ["a/", "ba/é", ""]),
        (STRING | {"minLength": 1, "maxLength": 2}, ["中\n", "a"], ["", "abc"]),
        (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-04-31", "today"]),
        (STRING | {"format": "date-time"}, ["2024-01-31T10:00:00Z"], ["2024-01-31"]),
        ({"type": "array", "items": INTEGER, "maxItems": 2}, [[], [1, 2]], [[1, 2, 3], ["1"]]),
        ({"const": {"b": [1, "c"]}}, [{"b": [1, "c"]}], [{"b": [1]}, {}, {"b": [1, "d"]}]),
        ({"anyOf": [{"$ref": "#"}, NULL]}, [None, {"a": {"a": None}}], [{}, {"a": 1}]),
        ({"type": "boolean", "nullable": True}, [True, False, None], [1, "yes"]),
    ],
)
def test_the_grammar_holds_a_value_to_its_schema(rig, schema, good, bad):
    schema = having(a=schema)
    for value in good:
        assert rig.allows(schema, ids := rig.written({"a": value})), value
        assert canonical(rig.read(schema, ids)) == canonical([{"a": value}])
    assert [value for value in bad if rig.allows(schema, rig.written({"a": value}))] == []


def test_a_long_bound_does_not_exhaust_the_lexer(rig):
    schema = having(a=STRING | {"maxLength": 5000}, b=STRING | {"minLength": 500})
    assert rig.allows(schema, rig.written({"a": "ab\n" * 1000, "b": "cd\n" * 200}))


@pytest.mark.parametrize("count", [2, 70])
def test_required_parameters_come_and_no_others(rig, count):
    arguments = {f"k{at:02}": "a" for at in range(count)}
    schema = having(**dict.fromkeys(arguments, STRING))
    assert rig.allows(schema, rig.written(arguments, arguments))
    assert not rig.allows(schema, rig.written(arguments, arguments), several=False)
    for wrong in ({}, {"k00": "a"}, arguments | {"z": "a"}):
        assert not rig.allows(schema, rig.written(wrong))


def test_an_answer_may_be_text_or_calls_but_no_text_follows_a_call(rig):
    text, call = rig.encode("Hi"), rig.written({})
    answers = [text, call, text + call, call + text]
    assert [rig.allows({}, ids, optional=True) for ids in answers] == [True, True, True, False]
    assert [rig.allows({}, ids) for ids in answers] == [False, True, False, False]


def test_a_string_is_sent_as_it_grows(rig):
    schema = having(a={"anyOf": [STRING, NULL]})
    ids, output = rig.written({"a": "no x"}), rig.output(schema)
    for id in ids[: ids.index(*rig.encode("x")) + 1]:
        output.add(id)
    output.flush()
    assert [(c.arguments, c.is_whole) for c in output.tool_calls] == [('{"a": "no x', False)]


def qwen_call(rig, *members):
    written = "".join(f"<parameter={key}>{text}</parameter>\n" for key, text in members)
    return rig.encode(f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("123", "null", "True", "[1]", '"a"', "\n a \n")),
        ({"$ref": "#text"}, "123", "123"),
        ({"$dynamicRef": "#/$defs/text"}, "123", "123"),
        ({"$id": "parts/a", "$ref": "#/$defs/own", "$defs": {"own": STRING}}, "123", "123"),
        ({"allOf": [{"type": ["string", "number"]}, {"enum": ["1", "2"]}]}, "1", "1"),
        *(({"type": ["string", "null"]}, text, None) for text in ("None", "null")),
        *(({"type": ["string", "null"]}, text, text) for text in ("123", "nul", "None.")),
        ({"oneOf": [STRING, INTEGER]}, "12", 12),
        *(({"oneOf": [STRING, INTEGER]}, text, text) for text in ("1.5", "007", "12 ", "-")),
        *(({}, text, text) for text in ("NaN", "[NaN]", "{a}", "[1] ", '"a"', "")),
        ({}, '{\n  "b": [1]\n}', {"b": [1]}),
        (STRING, "a\n</parameter>\n<b>\n</parameter>", "a\n</parameter>\n<b>\n</parameter>"),
    ],
)
def test_qwens_values_are_typed_by_the_schema(rigs, schema, text, value):
    rig = rigs("qwen3_xml")
    schema = having(a=schema) | {"$defs": {"text": STRING | {"$anchor": "text"}}}
    assert rig.allows(schema, ids := qwen_call(rig, ("a", f"\n{text}\n")))
    assert canonical(rig.read(schema, ids)) == canonical([{"a": value}])


def test_qwens_values_are_not_typed_by_an_option_that_is_no_object(rigs):
    rig = rigs("qwen3_xml")
    schema = {"anyOf": [having(a=INTEGER), STRING | {"properties": 5}]}
    assert rig.allows(schema, ids := qwen_call(rig, ("a", "\n12\n")))
    assert rig.read(schema, ids) == [{"a": 12}]


def test_qwen_may_write_an_empty_string_on_no_line(rigs):
    rig, schema = rigs("qwen3_xml"), having(a=STRING, b=STRING)
    assert rig.allows(schema, ids := qwen_call(rig, ("a", "\n"), ("b", "\n")))
    assert rig.read(schema, ids) == [{"a": "", "b": ""}]
    assert not rig.allows(having(a=STRING, b=STRING | {"minLength": 1}), ids)


def test_qwen_is_led_to_a_missing_parameter_before_the_string_takes_the_end_in(rigs):
    rig = rigs("qwen3_xml")
    begun = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<"
    for schema, barred in (having(a=STRING, b=STRING), "/"), (having(a=STRING), "p"):
        allowed = rig.following(rig.grammar(schema), rig.encode(begun))
        assert [c for c in "/p" if rig.tokenizer.find(c) not in allowed] == [barred]


def test_a_key_that_qwen_cannot_write_is_refused(rigs):
    with pytest.raises(ValueError, match=r"parameters of f: .* cannot write the key 'a>b'"):
        translate("tool_calls", rigs("qwen3_xml").grammar(having(**{"a>b": STRING})))


def test_gemma_may_quote_a_key_but_not_disguise_one(rigs):
    rig, schema = rigs("gemma4"), {"properties": {"a": INTEGER, "x:y": INTEGER}}

    def call(members):
        return rig.encode(f"<|tool_call>call:f{{{members}}}<tool_call|>".replace("'", '<|"|>'))

    assert rig.allows(schema, ids := call("'x:y':1,'a':2,'':[]"))
    assert rig.read(schema, ids) == [{"x:y": 1, "a": 2, "": []}]
    for members in ("'a':'b'", "b:1, a:'b'", "\"a\":'b'"):
        assert not rig.allows(schema, call(members))
