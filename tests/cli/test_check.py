import json
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image

from mmserve.check import agreement
from mmserve.check.cases import picture_cases
from mmserve.check.oracle import Oracle
from tests.checkpoints import VISION_MODELS, picture, spelt
from tests.checkpoints.original import as_original
from tests.cli.commands import HOUSE, refusal, run
from tests.forking import launch_forked


@pytest.fixture(autouse=True)
def forked_servers(monkeypatch, tmp_path):
    """Also holds that transformers has no weights while a server does."""
    oracles, open_reference = [], agreement.open_reference

    def noting(name):
        oracles.append(open_reference(name))
        return oracles[-1]

    @contextmanager
    def launch(flags):
        with (tmp_path / "log").open("w") as log, launch_forked(flags, log) as server:
            yield server
        assert "model" not in vars(oracles[-1])

    monkeypatch.setattr(agreement, "open_reference", noting)
    monkeypatch.setattr(agreement, "launch", launch)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llava-onevision", "float32"), ("glm-ocr", "float32"), ("qwen2", "bfloat16")],
)
def test_a_model_agrees(checkpoint, capsys, name, dtype):
    run("check", checkpoint(name), "--device=cpu", f"--dtype={dtype}", "--max-tokens=4")
    printed = capsys.readouterr().out
    assert f"mmserve agrees with transformers in {dtype}" in printed
    if name in VISION_MODELS:
        assert printed.count(" 4/4 ") == 5 and "receipt.png" in printed
    else:
        assert "text alone" in printed and ".png" not in printed


@pytest.mark.parametrize("name", VISION_MODELS)
def test_every_familys_prompt_has_a_place_for_each_picture(checkpoint, name):
    oracle = Oracle(checkpoint(name))
    prompt = oracle.prompt("Which?", 2)
    assert spelt("user\n<image>\n<image>\nWhich?", oracle.config.model_type) in prompt
    assert "pixel_values" in oracle.inputs(prompt, [picture(60, 40)] * 2)


def test_the_judge_runs_no_kernel_from_the_hub(checkpoint):
    assert Oracle(checkpoint("qwen2")).model.use_kernels is False


def test_the_original_format_needs_its_conversion_and_a_difference_shows(checkpoint, tmp_path):
    """The original pads, and this conversion crops: they agree only on a square."""
    model, tokenizer, _ = as_original(checkpoint("llava"), tmp_path)
    assert "--reference llava-hf/" in refusal("check", model)
    files = {tmp_path / "square.png": (80, 80), tmp_path / "wide.jpg": (120, 60)}
    for file, size in files.items():
        picture(*size).save(file)
    flags = [f"--tokenizer-path={tokenizer}", f"--reference={checkpoint('llava')}", "--device=cpu"]
    complaint = refusal("check", model, *flags, "--images", *files)
    assert "disagrees in float32 on wide.jpg, square.png + wide.jpg;" in complaint


def test_a_picture_is_read_as_the_server_reads_it(tmp_path):
    Image.new("RGBA", (2, 2)).save(clear := tmp_path / "clear.png")
    (case,) = picture_cases([clear])
    assert case.images[0].getpixel((0, 0)) == (255, 255, 255)


def test_what_cannot_be_checked_is_named(checkpoint, tmp_path):
    assert "missing.png" in refusal("check", checkpoint("llava"), "--images", "missing.png")
    assert "takes no images" in refusal("check", checkpoint("qwen2"), "--images", HOUSE)
    broken = shutil.copytree(checkpoint("qwen2"), tmp_path / "broken")
    (broken / "config.json").write_text(json.dumps({"model_type": "unknown"}))
    assert "nothing was compared" in refusal("check", broken)
