"""A job goes on when its finished inputs are gone, and never on other weights."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.batch.jobs import asked, chat_reply, echoed, request, results, texts
from tests.cli.commands import HOUSE, refusal, run
from tests.cli.peers import Refusal
from tests.models.lora.making import make_adapter
from tests.servers import serve


def add(photos, *names):
    for name in names:
        (photos / name).write_text(name)


@pytest.mark.parametrize("moved", [["a.png"], ["a.png", "b.png"]])
def test_finished_images_may_be_moved_away(captions, photos, out, echo, capsys, moved):
    add(photos, "a.png", "b.png")
    run(*captions)
    before = out.read_bytes()
    for name in moved:
        (photos / name).unlink()
    run(*captions)
    add(photos, "c.png")
    for change in ("--prompt=Who?", "--max-tokens=9"):
        assert "different job's: 2 of its 2 rows" in refusal(*captions, change)
    run(*captions)
    assert out.read_bytes().startswith(before) and len(echo.bodies) == 3
    notes = capsys.readouterr().err
    assert f"keeping {len(moved)} row(s) whose input is gone" in notes and "3 of 3 rows" in notes
    (photos / "a.png").write_text("another picture")
    assert "1 of its 3 rows, such as 'a.png'" in refusal(*captions)


def test_the_error_of_an_image_that_is_gone_is_not_dropped(captions, photos, out, echo):
    add(photos, "a.png")
    echo.reply = lambda _: Refusal(400, b"no")
    refusal(*captions)
    (photos / "a.png").rename(photos / "b.png")
    echo.reply = lambda _: chat_reply("A cat")
    run(*captions, "--retry-errors")
    assert [(r["custom_id"], r["text"]) for r in results(out)] == [
        ("a.png", None),
        ("b.png", "A cat"),
    ]


def test_finished_requests_may_be_taken_out_but_not_changed(job, out, echo):
    run(*job(map(request, "ab")))
    run(*job(map(request, "bc")))
    assert texts(out) == sorted(map(asked, echo.bodies)) == ["a", "b", "c"]
    assert "such as 'c'" in refusal(*job([request("b"), request("c", body={})]))


def test_weights_that_were_trained_in_place_are_refused(checkpoint, tmp_path, photos, out):
    model = shutil.copytree(checkpoint("llava"), tmp_path / "model")
    shutil.copy(HOUSE, photos)
    command = ["batch", photos, "--prompt=What?", "--max-tokens=2", "--output", out]
    with serve(model) as server:
        run(*command, "--url", server.url)
        weights = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
        weights[max(weights)] += 0.01
        save_file(weights, model / "model.safetensors")
        shutil.copy(HOUSE, photos / "second.png")
        run(*command, "--url", server.url)  # which still has the first weights
    before = out.read_bytes()
    message = refusal(*command, f"--model-path={model}", "--device=cpu", "--no-standby")
    assert "has 2 rows, such as 'house.png', that other weights answered" in message
    assert out.read_bytes() == before


def test_an_adapter_that_was_trained_again_is_refused(checkpoint, tmp_path, photos, out):
    model = checkpoint("llava")
    for seed in (0, 1):
        make_adapter(model, tmp_path / "adapters" / str(seed), seed)
    shutil.copy(HOUSE, photos)
    with serve(model, f"--lora-dir={tmp_path / 'adapters'}") as server:
        command = ["batch", photos, "--prompt=What?", "--max-tokens=2", "--url", server.url]

        def load(path):
            server.post({"lora_name": "maps"}, "/unload_lora_adapter")
            body = {"lora_name": "maps", "lora_path": path}
            server.post(body, "/load_lora_adapter").raise_for_status()

        load("0")
        run(*command, "--output=base.jsonl")
        run(*command, "--output", out, "--adapter=maps")
        load("1")
        run(*command, "--output=base.jsonl")
        assert "other weights" in refusal(*command, "--output", out, "--adapter=maps")
        load("0")
        run(*command, "--output", out, "--adapter=maps")


def test_another_name_of_the_model_is_no_adapter(checkpoint, tmp_path, photos, out):
    model = checkpoint("llava")
    adapter = make_adapter(model, tmp_path / "adapter")
    shutil.copy(HOUSE, photos)
    with serve(model, "--served-model-name", "a", "b", f"--lora-paths=maps={adapter}") as server:
        command = "batch", photos, "--prompt=What?", "--output", out, "--url", server.url
        assert refusal(*command, "--adapter=b").endswith("no adapter 'b'; it has maps")


def test_a_server_that_comes_back_with_other_weights_stops_the_job(job, out, echo):
    def reply(body):
        if asked(body) == "a":
            return echoed(body)
        echo.pages["/model_info"] = {"weights_fingerprint": "new"}
        return Refusal(503, b"restarting")

    echo.pages["/model_info"], echo.reply = {"weights_fingerprint": "old"}, reply
    assert "come back with other weights" in refusal(*job(map(request, "ab")), "--concurrency=1")
    assert [(r["text"], r["weights_fingerprint"]) for r in results(out)] == [("a", "old")]


def test_weights_that_cannot_be_checked_get_a_notice(job, out, echo, capsys):
    echo.pages["/model_info"] = {"weights_fingerprint": "old"}
    run(*job([request("a")]))
    echo.pages.clear()
    run(*job(map(request, "ab")))
    assert "gives no fingerprint" in capsys.readouterr().err and texts(out) == ["a", "b"]
