import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import httpx
import pillow_heif
import psutil
import pytest
from gradio_client import Client, handle_file
from PIL import Image

from tests.tools.commands import HOUSE, MMSERVE, plain_answer, refusal, running, survivors
from tests.tools.peers import DONE, answer, ending, event, piece, scripted_peer

MARKUP = '<img src=x onerror="alert(1)">'


@contextmanager
def demo(folder, *flags):
    env = os.environ | {"GRADIO_TEMP_DIR": str(folder / "uploads")}
    command = [*MMSERVE, "demo", "--port=0", *flags]
    with running(command, env=env, cwd=folder, stderr=subprocess.PIPE) as process:
        line = process.stdout.readline()
        assert line.startswith("The demo is at http://127.0.0.1:"), process.stderr.read()
        url = line.split()[-1]
        httpx.get(url, timeout=120, trust_env=False).raise_for_status()
        with closing(Client(url, verbose=False, analytics_enabled=False)) as page:
            yield page, process


@pytest.fixture(scope="module")
def page(server, tmp_path_factory):
    with demo(tmp_path_factory.mktemp("demo"), "--url", server.url) as (page, _):
        yield page


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_peer() as peer, demo(tmp_path_factory.mktemp("demo"), "--url", peer.url) as d:
        yield d[0], peer


def submit(page, image, question):
    picture = image and handle_file(image)
    return page.submit(picture, question, "auto", 12, 0, api_name="/ask")


def ask(page, image, question="What is this?"):
    return submit(page, image, question).result(120)


@pytest.mark.parametrize("image", [HOUSE, None])
def test_it_shows_the_servers_answer(page, server, image):
    text, status = ask(page, image)
    assert text == plain_answer(server, [image] if image else [], "What is this?", 12).lstrip()
    assert "tokens in" in status


def test_mistakes_get_a_message_and_the_page_goes_on(page, tmp_path):
    (broken := tmp_path / "broken.png").write_text("hello")
    assert "broken.png: the data is not an image" in ask(page, broken)[1]
    assert "Type a question" in ask(page, HOUSE, " ")[1]
    assert "failure" not in ask(page, HOUSE)[1]


def test_a_format_that_only_the_server_reads_works(page, tmp_path):
    with Image.open(HOUSE) as house:
        pillow_heif.from_pillow(house.reduce(8)).save(photo := tmp_path / "photo.heic")
    assert "tokens in" in ask(page, photo)[1]


def test_what_the_page_is_made_of(page):
    components = page.config["components"]

    def props(kind):
        return [each["props"] for each in components if each["type"] == kind]

    assert page.config["analytics_enabled"] is False
    assert not props("markdown")
    assert "tiny&lt;b&gt;" in props("html")[0]["value"]
    assert props("radio")[0]["value"] == "low"  # on a CPU
    samples = props("dataset")[0]["samples"]
    assert len(samples) == 3
    for picture, _ in samples:
        served = httpx.get(httpx.URL(page.src).join(picture["url"]), trust_env=False)
        assert served.content == HOUSE.with_name(picture["orig_name"]).read_bytes()


def test_a_file_that_was_not_uploaded_is_not_read(scripted, tmp_path):
    page, peer = scripted
    peer.bodies.clear()
    (private := tmp_path / "private.png").write_bytes(HOUSE.read_bytes())
    picture = {"path": str(private), "meta": {"_type": "gradio.FileData"}}
    with httpx.Client(base_url=page.src, trust_env=False, timeout=60) as http:
        for named, refused in [(picture, "event: error"), ({"path": str(private)}, "Upload it")]:
            data = {"data": [named, "What?", "auto", 12, 0]}
            call = http.post("/gradio_api/call/ask", json=data).json()["event_id"]
            assert refused in http.get(f"/gradio_api/call/ask/{call}").text
    assert not peer.bodies


def test_the_answer_streams(scripted):
    page, peer = scripted
    has_seen = threading.Event()

    def reply(_):
        yield piece("A red")
        has_seen.wait(60)
        yield piece(" roof") + ending(2)

    peer.reply = reply
    job = submit(page, HOUSE, "What?")
    assert next(text for text, _ in job if text) == "A red"
    has_seen.set()
    assert job.result(60)[0] == "A red roof"


def test_markup_stays_text(scripted):
    page, peer = scripted
    peer.reply = lambda _: answer(MARKUP)
    assert ask(page, HOUSE)[0] == MARKUP
    (box,) = (c for c in page.config["components"] if c["props"].get("elem_id") == "answer")
    assert box["type"] == "textbox"

    peer.reply = lambda _: [piece("Half"), event({"error": {"message": MARKUP}}), DONE]
    text, status = ask(page, HOUSE)
    assert text == "Half"
    assert "&lt;img" in status
    assert "<img" not in status


def test_it_starts_a_server_and_ctrl_c_ends_both(checkpoint, tmp_path):
    flags = ["--model", checkpoint("llava"), "--device=cpu", "--no-standby"]
    with demo(tmp_path, *flags) as (page, process):
        assert "tokens in" in ask(page, HOUSE)[1]
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert family
        assert not survivors(family)
        assert "Traceback" not in process.stderr.read()


def test_start_up_mistakes_get_one_clear_line(peer, closed_url, monkeypatch):
    assert "already in use" in refusal("demo", "--port", peer.server_port, "--url", peer.url)
    assert "cannot connect" in refusal("demo", "--port=0", "--url", closed_url)
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "[demo] extra" in refusal("demo", "--port=0", "--url", closed_url)
