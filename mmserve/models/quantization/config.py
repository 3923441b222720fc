"""From a checkpoint's `quantization_config` to a `Quantization`, or to a refusal by name."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mmserve.errors import StartupError
from mmserve.models.decoder_spec import DecoderSpec
from mmserve.models.loading.extras import skipped_part
from mmserve.models.loading.hub import read_json
from mmserve.models.loading.mtp import decoder_name
from mmserve.models.loading.tensors import open_tensors
from mmserve.models.quantization.stacks import split_name
from mmserve.models.spec import Quantization

Config = dict[str, Any]

_DECODER_LINEAR = re.compile(r"layers\.\d+\..+|per_layer_model_projection")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")
_FP8_BLOCK = 128


def read_quantization(config: Config, folder: Path, wanted: str | None) -> Quantization | None:
    """`config` is all of config.json, and `wanted` is --quantization."""
    try:
        if not (saved := _saved_config(config, folder)):
            if wanted not in (None, "fp8"):
                raise StartupError(
                    f"--quantization {wanted} needs a checkpoint in that format, but this one is "
                    "in full precision. Only fp8 quantises as it loads"
                )
            return Quantization(format="fp8_at_load") if wanted else None
        method = _field(saved, "quant_method", *_READERS)
        quantization = _READERS[method](saved)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read the quantization_config: {error!r}") from error
    if wanted not in (None, method) and not (wanted == "fp8" and quantization.is_fp8):
        needed = "full precision" if wanted == "fp8" else "that format"
        raise StartupError(
            f"--quantization {wanted} needs weights in {needed}, but these are {method}"
        )
    return quantization


def _saved_config(config: Config, folder: Path) -> Config:
    saved: Config = (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")  # llm-compressor's earlier name
        or {}
    )
    # AutoGPTQ and GPTQModel have a file of their own, of which config.json may repeat nothing.
    own = read_json(folder / "quantize_config.json")
    is_gptq = own and saved.get("quant_method", "gptq") == "gptq"
    return {"quant_method": "gptq"} | own | saved if is_gptq else saved


def find_modules(
    quantization: Quantization | None, files: tuple[str, ...], decoder: DecoderSpec
) -> Quantization | None:
    """The tensors say which layers are quantised: each maker matches its skip list differently."""
    if not quantization or not files or quantization.format == "fp8_at_load":
        return quantization
    saved_names = [name for path in files for name in _quantized_modules(path)]
    if not saved_names:
        raise StartupError(
            "no tensor is quantised, although a quantization_config or quantize_config.json says "
            "so. If the weights are in full precision, remove it"
        )
    modules: set[str] = set()
    for saved_name in saved_names:
        module = _EXPERT_NUMBER.sub("", decoder_name(saved_name, decoder))
        if _DECODER_LINEAR.fullmatch(module):
            modules.update(_unfused(module))
        elif not skipped_part(saved_name, decoder):
            raise StartupError(
                f"{saved_name} is quantised, which only the decoder's layers may be: "
                "not the tower, the projector, the embedding or the head"
            )
    return replace(quantization, modules=frozenset(modules))


def _unfused(module: str) -> list[str]:
    experts, is_fused, _ = module.partition(".experts.gate_up_proj")
    return [f"{experts}.experts.{p}_proj" for p in ("gate", "up")] if is_fused else [module]


def _quantized_modules(path: str) -> Iterator[str]:
    with open_tensors(path) as file:
        for name in file.offset_keys():
            module, kind = split_name(name)
            if kind in ("qweight", "weight_packed") or (
                kind == "weight" and file.get_slice(name).get_dtype().startswith("F8")
            ):
                yield module


def _field(config: Config, name: str, *supported: Any, default: Any = None) -> Any:
    """The field's value, which must be a supported one. Empty values count as absent."""
    value = default if config.get(name) in (None, {}, []) else config[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        choices = ", ".join("none" if choice is None else str(choice) for choice in supported)
        raise StartupError(
            f"the quantization_config's {name} {value!r} is not supported. Supported: {choices}"
        )
    return value


def _group_size(config: Config) -> int | None:
    size = _field(config, "group_size", -1, 32, 64, 128, 256, 512, 1024, default=128)
    return None if size == -1 else int(size)


def _read_gptq(config: Config) -> Quantization:
    _field(config, "bits", 4)
    _field(config, "pack_dtype", "int32", default="int32")
    _field(config, "is_marlin_format", False, default=False)
    # A rule that begins with "-:" only leaves layers unquantised, and an empty one does nothing.
    dynamic = config.get("dynamic") or {}
    rules = [rule for rule, changes in dynamic.items() if changes and not rule.startswith("-:")]
    _field({"dynamic": rules}, "dynamic", None)
    _field(config, "rotation", None)
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    group_size = _group_size(config)
    return Quantization(
        format=_field(config, key, "gptq", "gptq_v2", default="gptq"),
        group_size=group_size,
        act_order=bool(group_size and config.get("desc_act")),
    )


def _read_awq(config: Config) -> Quantization:
    """zero_point: false only says that the zeros, which are saved all the same, are equal."""
    _field(config, "bits", 4, default=4)
    _field(config, "version" if config.get("version") else "format", "gemm", default="gemm")
    if config.get("backend") == "llm-awq":  # other back ends choose a kernel, and this one a layout
        _field(config, "backend", "autoawq")
    return Quantization(format="awq", group_size=_group_size(config))


def _read_fp8(config: Config) -> Quantization:
    _field(config, "fmt", "e4m3", default="e4m3")
    has_blocks = _field(config, "weight_block_size", None, [_FP8_BLOCK, _FP8_BLOCK])
    return Quantization(format="fp8", group_size=_FP8_BLOCK if has_blocks else None)


def _read_fbgemm(config: Config) -> Quantization:
    limit = float(config.get("activation_scale_ub", 1200))
    if not limit > 0:
        raise ValueError(f"activation_scale_ub is {limit}")
    return Quantization(format="fp8", activation_limit=limit)


def _read_compressed_tensors(config: Config) -> Quantization:
    format = _field(config, "format", "float-quantized", "naive-quantized", "pack-quantized")
    _field(config, "transform_config", None)
    _field(config.get("sparsity_config") or {}, "format", "dense", default="dense")
    read = _read_int4_group if format == "pack-quantized" else _read_fp8_group
    schemes = set()
    for group in config["config_groups"].values():
        _field(group, "output_activations", None)
        schemes.add(read(group))
    if len(schemes) != 1:
        raise StartupError("the quantization_config's config_groups must have one scheme for all")
    return schemes.pop()


def _read_int4_group(group: Config) -> Quantization:
    _field(group, "input_activations", None)
    weights = group["weights"]
    _field(weights, "type", "int", default="int")
    _field(weights, "num_bits", 4, default=8)
    is_grouped = _field(weights, "strategy", "group", "channel", default="tensor") == "group"
    order = _field(
        weights, "actorder", False, "weight", "static", True, "group", "dynamic", default=False
    )
    return Quantization(
        format="compressed_int4",
        group_size=_group_size(weights) if is_grouped else None,
        act_order=is_grouped and order in (True, "group", "dynamic"),  # the others scatter no group
        saves_zeros=not _field(weights, "symmetric", True, False, default=True),
    )


def _read_fp8_group(group: Config) -> Quantization:
    if not group.get("input_activations"):
        raise StartupError(
            "a quantization_config without input_activations is not supported: "
            "FP8 weights are always multiplied with FP8 activations"
        )
    weights, inputs = group["weights"], group["input_activations"]
    for numbers in weights, inputs:
        _field(numbers, "type", "float", default="int")
        _field(numbers, "num_bits", 8, default=8)
        _field(numbers, "symmetric", True, default=True)
    if _field(weights, "strategy", "tensor", "channel", "block", default="tensor") != "block":
        return Quantization(format="fp8")
    _field(weights, "block_structure", [_FP8_BLOCK, _FP8_BLOCK])
    _field(inputs, "strategy", "group", default="tensor")
    return Quantization(format="fp8", group_size=_field(inputs, "group_size", _FP8_BLOCK))


_READERS: dict[str, Callable[[Config], Quantization]] = {
    "gptq": _read_gptq,
    "awq": _read_awq,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fbgemm,
    "compressed-tensors": _read_compressed_tensors,
}
