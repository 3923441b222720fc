"""PDFs, through a server."""

import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import read_pages
from mmserve.intake.checkpoint import read_checkpoint
from mmserve.settings import Settings
from mmserve_vision.paging import Drawing
from mmserve_vision.pdf import Pdf
from tests.api.traffic import (
    CHAT,
    Bystander,
    assert_refused,
    chat_body,
    image_part,
    sdk_for,
    serve_tiny,
    user,
)
from tests.intake.media.image_host import OK, image_host
from tests.servers import data_url
from tests.vision.pdfs import Page, box, locked, numbered, pdf, stream, text

SMALL = 144, 216  # 2 by 3 inches
DOCUMENT = pdf(
    *(Page(text(f"Page {n}", 9, 99, 30) + box(0, 0, 40 * n, 50), SMALL) for n in (1, 2, 3))
)
FIELD = "messages[0].content[0].file.file_data"
CRASHING_DPI = 61


def url_of(data):
    return f"data:application/pdf;base64,{base64.b64encode(data).decode()}"


def file_part(data=DOCUMENT):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": url_of(data)}}


def png_part(number, size):
    with Pdf(DOCUMENT) as document:
        return image_part(data_url(document.render(number, Drawing(size))))


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ["--max-images-per-request=4", "--image-timeout=5", "--max-total-tokens=16384"]
    flags += ["--allow-private-media-hosts", "--allowed-media-domains=127.0.0.1"]
    flags += [f"--inject-fault=exit:decoder:{2 * CRASHING_DPI}"]
    with serve_tiny(checkpoint("llava-next"), *flags) as server:
        yield server
        server.assert_everything_came_back()
        assert server.info()["engine_restarts"] == 0


def ask(server, *parts, **options):
    body = chat_body(*parts, "Total?", logprobs=True, mm_processor_kwargs=options)
    return server.post(body, CHAT)


def answer(server, *parts, **options):
    reply = ask(server, *parts, **options).raise_for_status().json()
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    return reply["usage"]["prompt_tokens"], pytest.approx(logprobs, abs=1e-4)


def assert_same(first, second):
    assert (first[0], first[1].expected) == second


def test_a_files_own_options_count_inside_it_as_beside_it(server):
    part = file_part()
    beside, inside = part | {"detail": "low"}, part | {"file": part["file"] | {"detail": "low"}}
    assert_same(answer(server, inside, pages=1), answer(server, beside, pages=1))
    assert answer(server, inside, pages=1)[0] < answer(server, part, pages=1)[0]
    reply = ask(server, part | {"file": part["file"] | {"max_pixels": 4096}})
    assert_refused(reply, "messages[0].content[0].file.max_pixels", "mm_processor_kwargs")


@pytest.mark.parametrize(
    ("pages", "numbers"), [(None, [0, 1, 2]), ("3,1", [2, 0]), ("2-", [1, 2]), ([2], [1]), (3, [2])]
)
def test_the_chosen_pages_are_seen_as_their_pictures_are(server, pages, numbers):
    pictures = (png_part(number, (100, 150)) for number in numbers)
    assert_same(answer(server, file_part(), pages=pages, dpi=50), answer(server, *pictures))


def test_a_page_is_drawn_at_the_size_that_the_model_takes(server, checkpoint):
    body = {"messages": user(file_part()), "return_image_regions": True}
    image, *_ = server.post(body, "/tokenize").raise_for_status().json()["images"]
    size = image["width"], image["height"]
    family = read_checkpoint(Settings(model_path=str(checkpoint("llava-next")))).spec.vision
    assert (None, size) in family.layout((1000, 1500), "auto").first_resizes
    assert_same(answer(server, file_part(), pages=1), answer(server, png_part(0, size)))


def test_every_way_to_send_one_gives_one_answer(server):
    options = {"temperature": 0, "extra_body": {"mm_processor_kwargs": {"dpi": 50}}}
    with sdk_for(server) as sdk, image_host() as host:
        host.script.append(OK + b"\r\n" + DOCUMENT)
        chats = [
            sdk.chat.completions.create(model="tiny", messages=user(part), max_tokens=16, **options)
            for part in (file_part(), image_part(url_of(DOCUMENT)))
        ]
        responses = [
            sdk.responses.create(model="tiny", input=user(part), max_output_tokens=16, **options)
            for part in (
                {"type": "input_file", "filename": "a.pdf", "file_data": url_of(DOCUMENT)},
                {"type": "input_file", "file_url": f"{host.url}/a.pdf"},
            )
        ]
    answers = {(each.choices[0].message.content, each.usage.prompt_tokens) for each in chats}
    assert answers == {(each.output_text, each.usage.input_tokens) for each in responses}
    assert len(answers) == 1


def test_pages_are_cached_and_drawn_again_when_they_are_not(server):
    def cached(dpi):
        usage = ask(server, file_part(), dpi=dpi).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

    expected = answer(server, file_part(), dpi=90)
    assert cached(90) > 0.7 and cached(91) < 0.3
    server.post({}, "/flush_cache").raise_for_status()
    assert_same(answer(server, file_part(), dpi=90), expected)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (locked(text("a"), b"secret"), {}, ["encrypted"]),
        (DOCUMENT[:400], {}, ["truncated"]),
        (numbered(1000), {}, ["1000 pages", "mm_processor_kwargs.pages", "--max-images-per"]),
        (numbered(1000), {"pages": "991-"}, ["10 pages", "--max-images-per"]),
        (DOCUMENT, {"pages": "1,4"}, ["3 page(s)", "page 4"]),
        (numbered(2), {"dpi": 2400, "pages": 2}, ["page 2 of 2", "--max-image-pixels"]),
        (pdf(Page(size=(14400, 14400))), {"dpi": 400}, ["200 by 200 inches"]),
    ],
    ids=["encrypted", "cut", "long", "long choice", "no such page", "fine", "vast"],
)
def test_a_file_that_cannot_be_served_says_why(server, data, options, words):
    assert_refused(ask(server, file_part(data), **options), FIELD, *words)


def test_a_few_pages_of_a_long_file_are_served(server):
    long, short = file_part(numbered(1000)), file_part(pdf(text("Page 700", size=48)))
    assert_same(answer(server, long, pages=700, dpi=10), answer(server, short, dpi=10))


@pytest.mark.parametrize("pages", ["first", [], [0], [1.5], True])
def test_pages_that_cannot_be_read_are_refused(server, pages):
    assert_refused(ask(server, file_part(), pages=pages), "mm_processor_kwargs.pages")


def test_a_stored_file_is_refused(server):
    response = ask(server, {"type": "file", "file": {"file_id": "file-1"}})
    assert_refused(response, "messages[0].content[0].file.file_id", "stores nothing")


def test_a_page_that_hangs_or_crashes_its_renderer_fails_alone(server):
    # Each of 20,000 translucent layers is drawn over the whole page.
    layer = stream(box(0, 0, 612, 792), "/Subtype/Form/BBox[0 0 612 792]/Group<</S/Transparency>>")
    resources = "/XObject<</L 3 0 R>>/ExtGState<</G<</ca 0.5/BM/Hue>>>>"
    endless = pdf(Page("/G gs " + "/L Do " * 20_000, resources=resources), objects=[layer])
    expected = answer(server, file_part(), dpi=50)
    with Bystander(server), ThreadPoolExecutor() as pool:
        hung = pool.submit(ask, server, file_part(endless), dpi=200)
        crashed = ask(server, file_part(), dpi=CRASHING_DPI, pages=1)
        assert_refused(crashed, FIELD, "page 1 of 3", "crashed")
        assert ask(server, file_part(), dpi=51).status_code == 200
        assert_refused(hung.result(), FIELD, "--image-timeout")
    assert_same(answer(server, file_part(), dpi=50), expected)


@pytest.mark.parametrize("form", [[], ["--png"]])
def test_the_benchmark_of_pages(server, tmp_path, monkeypatch, capsys, form):
    (tmp_path / "a.pdf").write_bytes(DOCUMENT)
    flags = [f"--url={server.url}", "--max-tokens=40", "--warm-up=0", "--clients", "1", "2"]
    monkeypatch.setattr(sys, "argv", ["read_pages", str(tmp_path), *flags, *form])
    cached = server.metrics()["mmserve_cached_prompt_tokens_total"]
    read_pages.main()
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["clients"], row["pages"]) for row in rows] == [(1, 1), (2, 8)]
    assert all(row["tokens_a_page"] and row["decoded_tokens_a_second"] for row in rows)
    assert server.metrics()["mmserve_cached_prompt_tokens_total"] == cached
