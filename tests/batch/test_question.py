"""What is sent about a folder's files."""

import json

import pytest

from tests.batch.jobs import asked, chat_reply, columns, results, sent_files
from tests.cli.commands import refusal, run
from tests.cli.peers import Refusal
from tests.servers import serve
from tests.vision.pdfs import numbered
from tests.vision.video.films import encode, frames_of

SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "number"}}}


@pytest.fixture(autouse=True)
def one_picture(photos):
    (photos / "a.png").write_bytes(b"picture")


def test_the_options_are_sent_and_are_part_of_the_job(captions, echo, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-16")
    options = ["--system=Be brief.", "--json-schema=schema.json", '--extra-body={"seed": 7}']
    run(*captions, *options)
    (body,) = echo.bodies
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert json.dumps(body["response_format"]["json_schema"]["schema"]) == json.dumps(SCHEMA)
    assert (body["seed"], body["max_tokens"]) == (7, 1024)
    run(*captions, *options, "--json-schema", json.dumps(SCHEMA, indent=2))
    assert len(echo.bodies) == 1
    for change in (
        "--system=No.",
        '--json-schema={"type": "object"}',
        "--extra-body={}",
        "--per-page",
    ):
        assert "different job's" in refusal(*captions, *options, change)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (['--extra-body={"messages": []}'], "cannot set messages"),
        (['--extra-body={"max_completion_tokens": 1}', "--max-tokens=2"], "--max-tokens sets too"),
        (['--extra-body={"max_new_tokens": 1}', "--max-tokens=2"], "--max-tokens sets too"),
        (['--extra-body={"mm_processor_kwargs": {"pages": [1]}}', "--per-page"], "choose pages"),
        (["--image-column=image"], "is for Parquet"),
    ],
)
def test_options_that_clash_are_refused(captions, options, cause):
    assert cause in refusal(*captions, *options)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ('--json-schema={"total": 12.5}', "give the schema itself"),
        ("--json-schema=missing.json", "cannot read missing.json"),
        ("--extra-body=[1]", "not a JSON object"),
        ("--export=table.xlsx", "must end in .csv or .parquet"),
    ],
)
def test_a_malformed_option_is_refused(captions, option, cause, capsys):
    with pytest.raises(SystemExit):
        run(*captions, option)
    assert cause in capsys.readouterr().err


def test_the_first_failure_is_shown(captions, photos, echo, capsys):
    (photos / "b.png").write_bytes(b"picture")
    echo.reply = lambda _: Refusal(400, b'{"error": "no such field"}')
    refusal(*captions, "--concurrency=1")
    notes = capsys.readouterr().err
    assert "'a.png': no such field" in notes and "b.png" not in notes


def test_a_pdf_is_sent_whole_from_a_folder_or_by_itself(captions, photos, echo):
    (photos / "a.png").unlink()
    (photos / "attachment").write_bytes(numbered(3))
    run(*captions)
    run("batch", photos / "attachment", *captions[2:], "--output=alone.jsonl")
    assert list(map(sent_files, echo.bodies)) == [[numbered(3)]] * 2
    assert asked(echo.bodies[0])[0]["image_url"]["url"].startswith("data:application/pdf;")


def test_videos_are_known_by_their_bytes_and_answered(checkpoint, captions, photos, out):
    frames = frames_of(64, 64, 8)
    films = {"clip.MOV": "mov", "mail": "mp4", "stream.ts": "mpegts"}
    for name, container in films.items():
        (photos / name).write_bytes(encode(frames, container=container))
    (photos / "code.ts").write_text("Good code, in TypeScript")
    (photos / "a.png").unlink()
    with serve(checkpoint("qwen3-vl")) as server:
        run(*captions, "--url", server.url, "--max-tokens=1", "--per-page")
    assert {(r["custom_id"], r["error"]) for r in results(out)} == {(name, None) for name in films}


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ("--max-tokens=5", "max_tokens"),
        ('--extra-body={"max_completion_tokens": 5}', "max_completion_tokens"),
        ('--extra-body={"max_new_tokens": 5}', "max_new_tokens"),
    ],
)
def test_only_the_answers_that_were_cut_off_get_more_room(captions, photos, echo, option, field):
    def reply(body):
        text = sent_files(body)[0].decode()
        return chat_reply(text[: body[field]], "length" if len(text) > body[field] else "stop")

    (photos / "b.png").write_bytes(b"cat")
    echo.reply, command = reply, [*captions, option, "--export=table.csv"]
    run(*command)
    assert columns("table.csv", "status", "answer") == [("cut off", "pictu"), ("ok", "cat")]
    run(*command, "--retry-cut-off=20")
    run(*command)
    assert columns("table.csv", "status", "answer") == [("ok", "picture"), ("ok", "cat")]
    assert [key for body in echo.bodies for key in body if key.startswith("max_")] == [field] * 3
