"""The models of benchmarks/ are served, and make prompts as long as the published figures' were."""

import json

import pytest

from benchmarks.write_models import read_shape, write_model
from benchmarks.write_weights import write_weights
from tests.cli.commands import run
from tests.servers import serve

NARROW = {"hidden_size": 128, "intermediate_size": 128}


def shrink(config):
    """Only the widths and depths, on which no prompt's length depends."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config.get("text_config", config).update(NARROW | heads, num_hidden_layers=2)
    tower, text = config.get("vision_config", {}), config.get("text_config", {})
    if "num_experts" in text:
        text.update(num_experts=8, moe_intermediate_size=128)
    if "full_attention_interval" in text:
        text.update(full_attention_interval=2, linear_num_key_heads=1, linear_num_value_heads=2)
    if "num_kv_shared_layers" in text:
        text.update(num_kv_shared_layers=0, hidden_size_per_layer_input=16)
    if "depth" in tower:
        tower.update(NARROW, depth=2, num_heads=2, out_hidden_size=128)
        tower["deepstack_visual_indexes"] = [0] if tower["deepstack_visual_indexes"] else []
    elif "head_dim" in tower:
        tower.update(NARROW, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
    elif tower:
        tower.update(NARROW, num_hidden_layers=2, num_attention_heads=2)


@pytest.mark.parametrize(
    ("name", "workload", "prompt_tokens"),
    [
        ("qwen3-vl-8b", "extract", 827),
        ("qwen3-vl-2b", "single", 827),
        ("qwen3.5-9b", "single", 827),
        ("qwen3-vl-30b-a3b", "single", 827),
        ("qwen3-vl-30b-a3b-fp8", "single", 827),
        ("gemma-4-e4b", "single", 325),
        ("llava-1.5-7b", "single", 634),
        ("llama-3-8b-mqa", "flood", 1024),
    ],
)
def test_a_written_model_is_served(name, workload, prompt_tokens, tmp_path):
    shape, record = read_shape(name), tmp_path / "record.json"
    shrink(shape.files["config"])
    write_model(shape, tmp_path / name)
    with serve(tmp_path / name, "--load-format=dummy", "--context-length=2048") as server:
        small = ["--requests=1", "--output-tokens=6", "--new-connections"]
        run("bench", workload, *small, "--url", server.url, "--json", record)
    (result,) = json.loads(record.read_text())["results"]
    assert (result["mean_prompt_tokens"], result["mean_output_tokens"]) == (prompt_tokens, 6)


@pytest.mark.parametrize("name", ["qwen3-vl-30b-a3b", "qwen3-vl-30b-a3b-fp8"])
def test_a_mixture_is_served_from_written_weights(name, tmp_path):
    shape, record = read_shape(name), tmp_path / "record.json"
    shrink(shape.files["config"])
    shape.files["config"]["text_config"].update(num_hidden_layers=8, moe_intermediate_size=256)
    write_model(shape, tmp_path / name)
    write_weights(tmp_path / name, layers=2)
    with serve(tmp_path / name, "--context-length=2048") as server:
        run("bench", "tag", "--requests=1", "--url", server.url, "--json", record)
    (result,) = json.loads(record.read_text())["results"]
    assert result["mean_output_tokens"] == 4
