"""Quantised experts, and the other layers that came with them, load as what they mean."""

import json
import shutil

import pytest
import torch

from mmserve.errors import StartupError
from mmserve.models.layers.experts import Experts
from mmserve.models.loading.config import read_spec
from mmserve.models.model import Model
from mmserve.models.quantization.experts import MATRIX_PARTS, QuantizedExperts
from mmserve.models.quantization.layers import quantized_projections
from mmserve.models.sharding import split_model
from mmserve.settings import Settings
from mmserve_kernels import fallback
from mmserve_kernels.experts.routing import route
from mmserve_kernels.experts.weights import Fp8Experts, Int4Experts
from mmserve_kernels.matmul.int4_layout import unpack_torch
from tests.checkpoints import published
from tests.checkpoints.quantized import EVERY_FORMAT, FP8, quantize
from tests.kernels.precision import DEVICE
from tests.models import test_shards
from tests.models.loading.test_loading import change_config, change_tensors
from tests.models.quantization.test_formats import load, matrices

REFUSED = "gptq-act-order", "w4a16-act-order", "fbgemm"
SERVED = [format for format in EVERY_FORMAT if format not in REFUSED]
# Up begins inside a block of the gate's, and two ranks cut the groups of down's inputs.
WIDE = {"hidden_size": 160, "moe_intermediate_size": 192, "num_experts": 3}
EXPERTS = "model.layers.0.mlp.experts"


def experts_of(model):
    return [module for module in model.decoder.modules() if isinstance(module, Experts)]


def dequantized(experts, matrix):
    """[experts, outputs, inputs]"""
    if not isinstance(experts, QuantizedExperts) or matrix not in experts.matrices:
        return getattr(experts, matrix).data
    weights, inputs = experts.weights(matrix), experts.matrices[matrix].inputs
    if isinstance(weights, Int4Experts):
        each = (unpack_torch(weights.expert(e), torch.float32) for e in range(experts.spec.count))
        return torch.stack(list(each))[..., :inputs]
    runs = weights.scales.split(weights.output_block, 2)
    assert all((run == run[..., :1]).all() for run in runs)
    scales = weights.scales.mT.repeat_interleave(weights.block or inputs, 2)[..., :inputs]
    return weights.values.float() * scales


def expert_weights(model):
    return [dequantized(experts, name) for experts in experts_of(model) for name in MATRIX_PARTS]


def quantized_parts(model):
    parts = (part for each in quantized_projections(model.decoder) for part in each.parts)
    return {part.rpartition(".")[2] for part in parts}


def assert_loads_as_meant(folders):
    model, reference = map(load, folders)
    assert all(isinstance(experts, QuantizedExperts) for experts in experts_of(model))
    torch.testing.assert_close(expert_weights(model), expert_weights(reference))
    torch.testing.assert_close(matrices(model), matrices(reference))
    return model


@pytest.mark.parametrize("format", SERVED)
def test_each_expert_may_have_tensors_of_its_own(resized, tmp_path, format):
    assert_loads_as_meant(quantize(resized("qwen3-moe", **WIDE), format, tmp_path))


@pytest.mark.parametrize(
    ("format", "stacks"),
    [
        ("fp8-blocks", "transposed"),
        ("fp8-blocks", "upright"),
        ("fp8-transformers", "upright"),
        ("compressed-channel", "transposed"),
        ("w4a16", "upright"),
        ("w4a16-per-channel", "upright"),
    ],
)
def test_experts_may_be_stacked(resized, tmp_path, format, stacks):
    assert_loads_as_meant(quantize(resized("qwen3-moe", **WIDE), format, tmp_path, stacks=stacks))


def test_qwen3_5s_own_gptq_has_zeros_of_version_2_and_names_no_version(checkpoint, tmp_path):
    skip = "attn", "shared_expert", "mtp", "visual"
    folders = quantize(checkpoint("qwen3.5-moe"), "gptq-v2", tmp_path, skip, sym=True)
    dynamic = {"lm_head": {}} | {f"-:.*{part}.*": {} for part in skip}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
    change_config(folders[0], quantization_config=config | {"dynamic": dynamic})
    assert not quantized_parts(assert_loads_as_meant(folders))


def test_a_stack_may_have_one_scale_for_the_gate_and_one_for_up(quantized, tmp_path):
    source, _ = quantized("qwen3-moe", "fp8-transformers", stacks="upright")
    folder, name = shutil.copytree(source, tmp_path / "copy"), f"{EXPERTS}.gate_up_proj_scale_inv"
    factors = torch.tensor([[1.0], [2.0]])
    change_tensors(folder, lambda old: old | {name: old[name].view(-1, 1, 1) * factors})
    gate, up = expert_weights(load(source))[0].chunk(2, 1)
    assert torch.equal(expert_weights(load(folder))[0], torch.cat([gate, 2 * up], 1))


@pytest.mark.parametrize("format", ["fp8-blocks", "compressed-channel", "awq"])
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("qwen3.5-moe", {"in_proj_qkv", "in_proj_z", "out_proj", "down_proj"}),
        ("qwen3-vl-moe", {"q_proj"}),
        ("gemma4-moe", {"down_proj"}),
        ("gemma4-e", {"per_layer_input_gate", "per_layer_projection"}),
    ],
)
def test_every_family(quantized, name, parts, format):
    assert parts <= quantized_parts(assert_loads_as_meant(quantized(name, format)))


def test_only_the_experts_or_only_one_of_their_matrices_may_be_quantised(quantized):
    """With the config of Qwen3.5's own GPTQ, whose rules that change nothing are no obstacle."""
    skip = "attn", "shared_expert", "down_proj"
    folders = quantized("qwen3.5-moe", "gptq", skip=skip)
    dynamic = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}}
    change_config(folders[0], quantization_config=EVERY_FORMAT["gptq"][1] | {"dynamic": dynamic})
    model = assert_loads_as_meant(folders)
    assert not quantized_parts(model) and list(experts_of(model)[0].matrices) == ["gate_up"]


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_quantising_at_load_spares_the_routers(checkpoint, quantized, name):
    at_load = load(checkpoint(name), quantization="fp8")
    published = load(quantized(name, "compressed-channel")[0])
    assert isinstance(experts_of(at_load)[0].weights("down"), Fp8Experts)
    assert quantized_parts(at_load) == quantized_parts(published)
    assert not quantized_parts(at_load) & {"gate", "proj", "shared_expert_gate", "in_proj_a"}
    torch.testing.assert_close(expert_weights(at_load), expert_weights(published))


def test_quantised_tensors_of_parts_that_do_not_run_are_skipped(quantized, tmp_path):
    source, _ = quantized("qwen3.5-moe", "fp8-blocks")
    folder = shutil.copytree(source, tmp_path / "copy")
    layers = "mtp.layers.0.mlp.experts.0.up_proj", "model.audio_tower.layers.0.linear"
    extra = {f"{name}.weight": torch.ones(2, 2).to(FP8) for name in layers}
    extra |= {f"{name}.weight_scale_inv": torch.ones(1, 1) for name in layers}
    change_tensors(folder, lambda old: old | extra)
    torch.testing.assert_close(expert_weights(load(folder)), expert_weights(load(source)))


@pytest.mark.parametrize(
    ("format", "stacks"),
    [
        ("fp8-blocks", None),
        ("fp8-blocks", "transposed"),
        ("compressed-channel", None),
        ("gptq", None),
        ("gptq-per-channel", None),
        ("w4a16", "upright"),
    ],
)
def test_ranks_divide_each_expert_also_inside_its_groups(resized, tmp_path, format, stacks):
    source, dense = resized("qwen3-moe", **WIDE), ("self_attn", "layers.1.")
    folder, _ = quantize(source, format, tmp_path, dense, stacks)
    gate_up, down = expert_weights(load(folder))[:2]
    for rank, model in enumerate(test_shards.load(folder, 2)):
        own = gate_up.unflatten(1, (2, 2, -1))[:, :, rank].flatten(1, 2), down.chunk(2, 2)[rank]
        torch.testing.assert_close(expert_weights(model)[:2], own, rtol=0, atol=0)
    if format in ("fp8-blocks", "gptq", "w4a16"):
        with pytest.raises(StartupError, match=r"--tp-size .* 48 of the 192 inputs of the experts"):
            test_shards.load(folder, 4)


@pytest.mark.parametrize("format", ["fp8-blocks", "compressed-channel", "gptq-act-order"])
def test_ranks_divide_deltanets_fused_heads(resized, tmp_path, format):
    sizes = {"linear_key_head_dim": 96, "linear_value_head_dim": 64, "head_dim": 64}
    source = resized("qwen3.5-text", intermediate_size=256, **sizes)
    test_shards.assert_parts_make_the_whole(quantize(source, format, tmp_path)[0], 2)


@pytest.mark.usefixtures("faithful_fp8")
@pytest.mark.parametrize("format", ["fp8-blocks", "compressed-channel", "gptq"])
def test_the_kernels_read_a_ranks_experts_as_the_twin_does(resized, tmp_path, monkeypatch, format):
    folder, _ = quantize(resized("qwen3-moe", **WIDE), format, tmp_path, ("self_attn", "layers.1."))
    experts = experts_of(test_shards.load(folder, 2)[1])[0]
    x = torch.randn(3, WIDE["hidden_size"], generator=torch.Generator().manual_seed(0))
    expected = experts.forward(x, route(x[:, :3], 2, True))
    monkeypatch.setattr(fallback, "_runs_kernels", lambda _: True)
    x = x.to(DEVICE)
    actual = experts.to(DEVICE).forward(x, route(x[:, :3].contiguous(), 2, True)).cpu()
    # On a GPU, FP8's short sums tip some roundings between the two products.
    assert (actual - expected).norm() < (2e-2 if DEVICE == "cuda" else 1e-5) * expected.norm()


@pytest.mark.parametrize("format", ["fp8-blocks", "fp8", "awq"])
def test_dummy_weights_are_small_and_the_same_each_time(quantized, format):
    folder, _ = quantized("qwen3.5-moe", format)
    first, second = (expert_weights(load(folder, load_format="dummy")) for _ in range(2))
    assert all(0.0009 < expert.abs().max() < 0.00101 for stack in first for expert in stack)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("format", REFUSED)
def test_a_format_that_experts_cannot_have_is_refused(quantized, format):
    with pytest.raises(StartupError, match=r"experts (with act-order|in fbgemm_fp8)"):
        load(quantized("qwen3-moe", format)[0])


@pytest.mark.parametrize(
    ("stacks", "changes", "message"),
    [
        (None, {"4.up_proj.weight_scale_inv": None}, r"lacks .*experts.4.up_proj.weight_scale$"),
        (None, {"4.up_proj.weight": torch.ones(48, 64)}, r"4.up_proj.weight is stored as torch.f"),
        (None, {"6.up_proj.weight": torch.ones(48, 64).to(FP8)}, r"unused: .*experts.6.up_proj"),
        ("upright", {"down_proj_scale_inv": None}, r"lacks .*experts.down_proj.weight_scale$"),
        ("upright", {"down_proj_scale_inv": torch.ones(5, 1, 1)}, r"\[5, 1, 1\], for 6 experts"),
        ("upright", {"down_proj_scale_inv": torch.ones(6, 2, 1)}, r"scale has the shape \[2, 1\]"),
        ("upright", {"0.down_proj.weight": torch.ones(64, 48).to(FP8)}, r"experts.0.down_proj"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(
    quantized, tmp_path, stacks, changes, message
):
    folder = shutil.copytree(quantized("qwen3-moe", "fp8-blocks", stacks=stacks)[0], tmp_path / "c")
    changes = {f"{EXPERTS}.{name}": tensor for name, tensor in changes.items()}
    change_tensors(folder, lambda old: {k: v for k, v in (old | changes).items() if v is not None})
    with pytest.raises(StartupError, match=message):
        load(folder)


@published.needed
def test_a_published_mixture_takes_a_byte_a_weight_in_block_fp8(tmp_path):
    config = json.loads((published.FOLDER / "Qwen--Qwen3.5-35B-A3B/config.json").read_text())
    quantized = config["text_config"] | {"quantization_config": EVERY_FORMAT["fp8-blocks"][1]}
    (tmp_path / "config.json").write_text(json.dumps(quantized))
    whole = read_spec(Settings(load_format="dummy", disable_speculation=True), tmp_path)
    for ranks, size in (1, 36.7e9), (4, 9.95e9):
        model = Model(split_model(whole, ranks)[-1])
        assert model.weight_bytes(torch.bfloat16) == pytest.approx(size, rel=0.02)
