import base64
import io
import itertools
import json
import os
import shutil
import sys
import threading
import time
from contextlib import redirect_stdout

import pytest
from PIL import Image

from benchmarks.write_pages import new_page
from mmserve import __version__
from mmserve.bench.results import Trace, summarise
from mmserve.bench.workloads import WORKLOADS
from mmserve.client.replies import Usage
from tests.cli.commands import HOUSE, refusal, run
from tests.cli.peers import DONE, Refusal, answer, ending, event, piece

WARM_UP_TOKENS = 4


@pytest.fixture
def record(tmp_path):
    return tmp_path / "record.json"


def results(record):
    return json.loads(record.read_text())["results"]


def timed(bodies):
    return [body for body in bodies if body["max_tokens"] != WARM_UP_TOKENS]


def image_of(body):
    url = body["messages"][0]["content"][0]["image_url"]["url"]
    return base64.b64decode(url.partition(",")[2])


def test_a_sweep_over_a_real_server(server, record, tmp_path, capsys):
    plot = tmp_path / "plot.png"
    sweep = ["caption", "tag", "--clients", 1, 3, "--requests=6", "--output-tokens=5"]
    run("bench", *sweep, "--url", server.url, "--json", record, "--plot", plot)
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    runs = list(itertools.product(["caption", "tag"], [1, 3]))
    for (name, clients), result in zip(runs, results(record), strict=True):
        assert [name, str(clients), "6", "0"] in rows
        assert (result["workload"], result["clients"]) == (name, clients)
        assert result["mean_output_tokens"] == 5
        assert 0 < result["first_token_ms"]["p50"] <= result["latency_ms"]["p50"]
    with Image.open(plot) as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(1 << 24)}
    assert {(0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)} <= colours  # a line for each workload
    server.assert_everything_came_back()


def test_figures_worked_by_hand():
    traces = [
        Trace([0.1, 0.2, 0.5], Usage(prompt_tokens=10, completion_tokens=5)),
        Trace([0.3, 0.9], Usage(prompt_tokens=20, completion_tokens=3)),
        Trace([0.001, 0.002], Usage(prompt_tokens=99, completion_tokens=99), failure="died"),
    ]
    result = summarise(WORKLOADS["tag"], traces, seconds=2, cpu=0.5, repeated_images=0)
    assert (result.succeeded, result.failed, result.failures) == (2, 1, {"died": 1})
    assert (result.requests_per_second, result.output_tokens_per_second) == (1, 4)
    assert (result.mean_prompt_tokens, result.client_cpu) == (15, 0.25)
    figures = (result.first_token_ms, result.per_token_ms, result.gap_ms, result.latency_ms)
    assert [spread.p50 for spread in figures] == pytest.approx([200, 200, 300, 700])


def test_failures_are_counted_and_shown(peer, record, tmp_path, capsys):
    replies = [
        answer("A", " cat"),
        Refusal(429, b'{"error": {"message": "[bold]full"}}'),
        [piece("A"), event({"error": {"message": "it died"}}), DONE],
        [piece("A")],
    ]
    turns = itertools.cycle(replies)
    peer.reply = lambda body: next(turns) if timed([body]) else replies[0]
    files = ["--json", record, "--plot", tmp_path / "plot.svg"]
    assert "6 request(s) failed" in refusal("bench", "--url", peer.url, "--requests=8", *files)
    (result,) = results(record)
    assert (result["succeeded"], result["failed"]) == (2, 6)
    assert result["requests_per_second"] == pytest.approx(2 / result["seconds"])
    out = capsys.readouterr().out
    for reason in ("[bold]full (HTTP 429)", "it died", "the stream ended before"):
        assert f"2 failed: {reason}" in out
    assert "answers had 2.0 tokens on average, not 128" in out
    assert "1 (6 failed)" in (tmp_path / "plot.svg").read_text()


def test_a_run_with_no_success_has_no_times(peer, record, tmp_path):
    peer.reply = lambda body: Refusal(500, b"") if timed([body]) else answer("A")
    files = ["--json", record, "--plot", tmp_path / "plot.pdf"]
    assert "2 request(s) failed" in refusal("bench", "--url", peer.url, "--requests=2", *files)
    (result,) = results(record)
    assert (result["requests_per_second"], result["latency_ms"]) == (0, None)


def test_a_sweep_that_breaks_off_keeps_its_results(peer, record):
    peer.reply = lambda _: answer("A") if len(peer.bodies) <= 3 else Refusal(503, b"gone")
    sweep = ["--clients", 1, 2, "--requests=2", "--json", record]
    assert "warm-up request of 'single' failed: gone" in refusal("bench", "--url", peer.url, *sweep)
    assert [result["succeeded"] for result in results(record)] == [2]


def test_the_file_is_written_though_nobody_reads_the_table(peer, record):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, redirect_stdout(pipe), pytest.raises(SystemExit):
        run("bench", "--url", peer.url, "--requests=1", "--json", record)
    assert results(record)[0]["succeeded"] == 1


def test_the_file_keeps_the_fields_of_the_first_release(peer, record, tmp_path):
    cafe = os.fsdecode(b"caf\xe9")  # which JSON cannot hold
    shutil.copytree(HOUSE.parent, tmp_path / cafe)
    options = ["--requests=1", "--images", tmp_path / cafe, "--prompt", cafe]
    run("bench", "--url", peer.url, *options, "--json", record)
    written = json.loads(record.read_text())
    stated = {"version": __version__, "url": peer.url, "model": "theirs", "prompt": "caf?"}
    stated |= {"images": f"{tmp_path}/caf?", "detail": "auto", "allow_eos": False}
    assert {name: written[name] for name in stated} == stated
    (result,) = written["results"]
    assert result.keys() >= {
        *("workload", "clients", "succeeded", "failed", "failures", "seconds", "client_cpu"),
        *("requests_per_second", "output_tokens_per_second", "repeated_images"),
        *("max_output_tokens", "mean_output_tokens", "mean_prompt_tokens"),
    }
    for name in ("first_token_ms", "per_token_ms", "gap_ms", "latency_ms"):
        assert result[name].keys() >= {"p50", "p90", "p99", "max"}


def test_an_early_empty_event_is_not_the_first_token(peer, record):
    def reply(_):
        yield event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(0.2)
        yield piece("A") + ending(1)

    peer.reply = reply
    run("bench", "--url", peer.url, "--requests=1", "--json", record)
    assert results(record)[0]["first_token_ms"]["p50"] >= 195  # the loop's clock counts in ms


def test_a_server_that_counts_no_tokens_gets_no_token_figures(peer, record):
    peer.reply = lambda _: [piece("A"), piece("b", "stop")]
    run("bench", "--url", peer.url, "--requests=2", "--json", record)
    (result,) = results(record)
    assert result["succeeded"] == 2
    assert result["output_tokens_per_second"] is result["per_token_ms"] is None


def test_clients_run_together(peer, record):
    everyone = threading.Barrier(5, timeout=30)

    def reply(_):
        everyone.wait()
        return answer("A")

    peer.reply = reply
    run("bench", "--url", peer.url, "--clients=5", "--requests=10", "--json", record)
    assert results(record)[0]["succeeded"] == 10


def test_only_revisit_repeats_an_image_and_nothing_repeats_across_runs(peer):
    for _ in range(2):
        run("bench", "caption", "revisit", "--url", peer.url, "--clients=1", "--requests=10")
    visits = [list(group) for _, group in itertools.groupby(timed(peer.bodies), image_of)]
    assert list(map(len, visits)) == ([1] * 10 + [8, 2]) * 2
    assert len({image_of(body) for body in peer.bodies}) == len(visits) + 4  # with the warm-ups
    assert len({json.dumps(body) for body in peer.bodies}) == len(peer.bodies)


def test_a_photo_is_as_large_as_a_phones(peer):
    run("bench", "photo", "--url", peer.url, "--requests=1")
    photo = image_of(peer.bodies[-1])
    assert Image.open(io.BytesIO(photo)).size == (4032, 3024)
    assert 2e6 < len(photo) < 6e6


def test_the_users_folder_key_and_options(peer, record, tmp_path, capsys):
    (folder := tmp_path / "mine" / "été").mkdir(parents=True)
    shutil.copy(HOUSE, folder / "A.PNG")
    shutil.copy(HOUSE.with_name("shapes.png"), folder.parent / "b.png")
    (folder / ".thumbnails").mkdir()
    os.mkfifo(folder / "pipe.png")
    for clutter in ("notes.txt", "._A.PNG", ".thumbnails/A.png"):
        (folder / clutter).write_text("no image")
    peer.key = "sesame"
    options = ["--model=other", "--prompt=Count.", "--detail=low", "--allow-eos", "--requests=3"]
    where = ["--url", peer.url, "--api-key=sesame", "--images", folder.parent, "--json", record]
    run("bench", *options, *where)
    bodies = timed(peer.bodies)
    files = [folder / "A.PNG", folder.parent / "b.png"]
    assert set(map(image_of, bodies)) == {file.read_bytes() for file in files}
    for body in bodies:
        image, text = body["messages"][0]["content"]
        assert (body["model"], image["image_url"]["detail"]) == ("other", "low")
        assert text["text"].endswith("Count.")
        assert "ignore_eos" not in body
    assert "1 image(s) had been sent before" in capsys.readouterr().out
    assert "sesame" not in record.read_text()


def test_pdfs_are_sent_as_they_are(peer, tmp_path):
    (tmp_path / "page.pdf").write_bytes(page := new_page())
    run("bench", "--url", peer.url, "--images", tmp_path, "--requests=1")
    assert set(map(image_of, timed(peer.bodies))) == {page}


def test_mistakes_are_found_before_any_run(closed_url, tmp_path, monkeypatch):
    assert f"cannot connect to {closed_url}" in refusal("bench")
    assert "is not a folder" in refusal("bench", "--images", tmp_path / "gone")
    assert "holds no" in refusal("bench", "--images", tmp_path)
    assert ".png" in refusal("bench", "--plot", tmp_path / "plot.txt")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plot] extra" in refusal("bench", "--plot", tmp_path / "plot.png")
