"""How an answer is shown, in a real browser."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from mmserve.client.replies import ImageRegions
from mmserve.demo.answers import columns
from mmserve.demo.boxes import Box, find_boxes
from mmserve.demo.chat import Seen
from mmserve.demo.files import File, Painter
from mmserve.demo.snippets import snippets
from mmserve.settings import KEY_VARIABLE
from tests.cli.commands import HOUSE
from tests.cli.peers import DONE, answer, ending, event, piece, thought
from tests.demo.demos import KEY, SHAPES, Dictation, upload

MARKUP = '<img src=x class="injected"> ![a](/x) [b](/y) <http://127.0.0.1/z> ${1+1} {{value}}'


def test_an_answer_reads_as_the_model_wrote_it(visitor, peer):
    paragraphs = [
        *("482915.", "2*3*4 = 24", "2**3**4 and a*b*c", "__init__ in snake_case_name"),
        *("7. seven", "3) three", "- 5", r"C:\*\new &amp; $5 or $6", "if x:\n    y  = 1"),
        *("长*宽*高", "длина*ширина*высота"),
    ]
    peer.reply = lambda _: answer("\n\n".join(paragraphs))
    visitor.ask("Read it")
    assert visitor.answer.inner_text().split() == " ".join(paragraphs).split()
    assert "if x:\n    y  = 1" in visitor.answer.inner_text()


def test_copy_gives_the_answer_as_written(visitor, peer):
    written = '# A <b>\n\n1. **"one"** & `two`'
    peer.reply = lambda _: answer(written)
    visitor.ask("What?")
    expect(visitor.answer.locator("h1")).to_have_text("A <b>")
    visitor.press("Copy")
    expect(visitor.turns).to_contain_text("Copied")
    assert visitor.clipboard(containing="one") == written


def test_nobodys_text_becomes_markup(visitor, peer):
    boxed = json.dumps({"bbox_2d": [1, 1, 9, 9], "label": "<img src=x class=injected>"})
    peer.pages["/model_info"] = {"model_type": "qwen3_vl"}
    pieces = [thought(MARKUP), piece(f"{MARKUP}\n```{MARKUP}\n{boxed}\n```")]
    peer.reply = lambda _: [*pieces, event({"error": {"message": MARKUP}}), DONE]
    visitor.ask(MARKUP, upload("a\" class='injected' #%.png", HOUSE.read_bytes()))
    for part in ".question", ".thought", ".answer", ".failure":
        expect(visitor.turns.locator(part)).to_contain_text(MARKUP)
    expect(visitor.turns.locator(".box")).to_contain_text("<img")
    expect(visitor.page.locator(".injected, article a, .answer img")).to_have_count(0)


@pytest.mark.parametrize(("context", "most"), [(262144, 8192), (4096, None)])
def test_a_thought_has_room_and_folds_away(visitor, peer, context, most):
    peer.pages["/model_info"] = {"reasoning_parser": "qwen3"}
    peer.pages["/server_info"] = {"context_length": context}
    peer.reply = reply = Dictation(thought("Whiskers"))
    visitor.send("What?")
    expect(visitor.page.get_by_text("Whiskers")).to_be_visible()
    reply.say(piece("A"))
    expect(visitor.page.get_by_text("Whiskers")).to_be_hidden()

    visitor.turns.get_by_text("Thought").click()
    reply.say(piece(" cat"), ending(3))
    visitor.wait()
    expect(visitor.answer).to_have_text("A cat")
    expect(visitor.page.get_by_text("Whiskers")).to_be_visible()
    assert peer.bodies[0]["max_tokens"] == most


def test_an_answer_to_a_schema_is_a_table(visitor, peer):
    items = '[{"name": "<b>Tea</b>", "price": 4.50}, {"name": "Bun", "hot": true}]'
    peer.reply = lambda _: answer(f'{{"items": {items}, "total": 7.0}}')
    with visitor.setting("Settings", "JSON schema", "{"):
        visitor.ask("List them")
        expect(visitor.failure).to_contain_text("The JSON schema under Settings cannot be read")
    with visitor.setting("Settings", "JSON schema", '{"type": "object"}'):
        visitor.press("Retry")
        cells = visitor.answer.locator("td table :is(th, td)")
        rows = ["name", "price", "hot"], ["<b>Tea</b>", "4.50", ""], ["Bun", "", "true"]
        expect(cells).to_have_text([cell for row in rows for cell in row])
    expect(visitor.answer.locator("tr").last).to_have_text("total7.0")
    (body,) = peer.bodies
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_half_a_character_in_an_answer_does_not_end_the_chat(visitor, peer):
    peer.reply = lambda _: answer(r'{"a": "\ud83d"}')
    with visitor.setting("Settings", "JSON schema", '{"type": "object"}'):
        visitor.ask("List them")
    expect(visitor.answer).to_have_text(r'{"a": "\ud83d"}')


def test_objects_with_little_in_common_share_no_columns():
    assert columns([{f"key{number}": 1} for number in range(1000)]) == []


def test_boxes_are_drawn_on_the_picture_unless_it_is_unclear_which(visitor, peer):
    peer.pages["/model_info"] = {"model_type": "qwen3_vl"}
    peer.reply = lambda _: answer('[{"bbox_2d": [100, 200, 600, 900], "label": "door"}]')
    visitor.ask("Find the door", HOUSE)
    picture, box = visitor.turns.locator(".boxes img"), visitor.turns.locator(".box")
    visitor.pixels(picture)
    expect(box).to_have_text("door")
    outer, inner = picture.bounding_box(), box.bounding_box()
    for start, side, expected in ("x", "width", (0.1, 0.5)), ("y", "height", (0.2, 0.7)):
        place = (inner[start] - outer[start]) / outer[side], inner[side] / outer[side]
        assert place == pytest.approx(expected, abs=0.005)

    visitor.ask("And here?", SHAPES)
    expect(visitor.turns.last).to_contain_text("only while a chat has a single picture")
    expect(box).to_have_count(1)


@pytest.mark.parametrize(
    ("model_type", "written", "is_drawn"),
    [
        ("qwen2_vl", "<|box_start|>(100,200),(500,1000)<|box_end|>", True),
        ("qwen2_5_vl", '{"bbox_2d": [28, 28, 140, 140]}', True),
        ("gemma4", '{"box_2d": [200, 100, 1000, 500]}', True),
        ("idefics3", "<loc_50><loc_100><loc_250><loc_500>", True),
        ("qwen3_vl", '{"bbox_2d": [0.1, 0.2, 0.5, 1]}', False),
        ("qwen3_vl", '{"bbox_2d": [100, 200, 500, 1200]}', False),
        ("llava", '{"bbox_2d": [100, 200, 500, 1000]}', False),
    ],
)
def test_each_family_has_its_own_scale_for_boxes(tmp_path, model_type, written, is_drawn):
    regions = ImageRegions(2000, 1000, 50, [], resized=[(280, 140)])
    seen = Seen(File("a.png", tmp_path, "", Painter()), regions=regions)
    drawn, why_not = find_boxes(written, model_type, [seen])
    assert drawn == ((Box("", 0.1, 0.2, 0.5, 1),) if is_drawn else ())
    assert bool(why_not) != is_drawn


def test_a_label_may_hold_braces_and_escapes(tmp_path):
    labels = [r'"x^{2} \u00e9 \"b\""', r'"\ud83d"', '"a 5" nail"']
    written = ", ".join(f'{{"bbox_2d": [1, 1, 9, 9], "label": {label}}}' for label in labels)
    drawn, _ = find_boxes(written, "qwen3_vl", [Seen(File("a.png", tmp_path, "", Painter()))])
    assert [box.label for box in drawn] == ['x^{2} é "b"', r"\ud83d", "a 5"]


def test_the_copied_programs_send_the_same_request_and_hold_no_key(visitor, peer, tmp_path):
    (picture := tmp_path / "my house.png").write_bytes(HOUSE.read_bytes())
    peer.reply = lambda _: answer('$(echo a) `echo b` $HOME \\n "é"\nEND\n')
    visitor.ask("What?", picture)
    visitor.ask("It's why?")
    sent = {key: value for key, value in peer.bodies[-1].items() if "stream" not in key}

    reply = {"choices": [{"message": {"content": "Because"}}]}
    peer.reply = lambda _: [json.dumps(reply).encode()]
    visitor.open_tab("Code")
    expect(visitor.page.locator("#curl")).to_contain_text("It's why?")
    for name, mark, interpreter in ("curl", "<<END", "sh"), ("python", "import os", sys.executable):
        visitor.page.locator(f"#{name}").get_by_role("button", name="Copy").click()
        program = visitor.clipboard(containing=mark)
        assert KEY not in program + visitor.page.content()
        env = os.environ | {KEY_VARIABLE: KEY, "no_proxy": "*"}
        done = subprocess.run(
            [interpreter, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert "Because" in done.stdout, done.stderr
        assert peer.bodies.pop() == sent


def test_a_program_tells_apart_files_of_one_name(tmp_path):
    files = [File("image.png", tmp_path, "", Painter()) for _ in range(3)]
    for file, picture in zip(files, [HOUSE, SHAPES, HOUSE], strict=True):
        file.copy_from(picture)
    for program in snippets("http://127.0.0.1", {"messages": files}):
        assert re.findall(r"image[-\d]*\.png", program) == ["image.png", "image-2.png", "image.png"]
