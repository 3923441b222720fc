"""From a checkpoint's configuration files to a `ModelSpec`."""

from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mmserve.errors import StartupError
from mmserve.models.hub import fetch_weights, read_json
from mmserve.models.quantization.config import find_modules, read_quantization
from mmserve.models.spec import DecoderSpec, ModelSpec
from mmserve.settings import Settings
from mmserve_vision import families

_DECODER_TYPES = ("llama", "mistral", "qwen2")
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_spec(settings: Settings, folder: Path) -> ModelSpec:
    config = _read_config(settings.model_path, folder)
    text = config.get_text_config()
    _require(text.model_type, _DECODER_TYPES, "the language model")
    decoder = _read_decoder(text, tied=config.tie_word_embeddings)
    vision = None if config.model_type in _DECODER_TYPES else _read_vision(config, folder)
    dtype = config.dtype or text.dtype
    quantization = read_quantization(read_json(folder / "config.json"), settings.quantization)
    context_length = _context_length(text, settings.context_length)
    files = () if settings.load_format == "dummy" else fetch_weights(settings.model_path, folder)
    return ModelSpec(
        model_type=config.model_type,
        architectures=tuple(config.architectures or ()),
        decoder=decoder,
        vision=vision,
        context_length=context_length,
        saved_dtype=dtype and str(dtype).removeprefix("torch."),
        weight_files=files,
        quantization=find_modules(quantization, files),
    )


def _require(value: Any, supported: Any, what: str) -> None:
    if value not in supported:
        raise StartupError(f"{what} {value!r} is not supported. Supported: {', '.join(supported)}")


def _read_config(name: str, folder: Path) -> Any:
    raw = read_json(folder / "config.json")
    if not raw:
        raise StartupError(f"{name} has no config.json")
    _require(raw.get("model_type"), (*families.MODEL_TYPES, *_DECODER_TYPES), "the architecture")
    if "mm_vision_tower" in raw:
        raise StartupError(
            f"{name} is in the original LLaVA format, which is not supported; "
            "use its conversion for transformers (such as those of llava-hf)"
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise StartupError(f"transformers cannot read {name}'s config.json: {error}") from error


def _read_vision(config: Any, folder: Path) -> families.Family:
    processor = read_json(folder / "processor_config.json")
    preprocessor = processor.get("image_processor") or read_json(
        folder / "preprocessor_config.json"
    )
    if not preprocessor:
        raise StartupError(
            f"{folder} has no preprocessor_config.json to say how images are resized"
        )
    try:
        return families.read_family(config.to_dict(), preprocessor, processor)
    except ValueError as error:
        raise StartupError(str(error)) from error


def _read_decoder(text: Any, tied: bool) -> DecoderSpec:
    _require(text.hidden_act, _ACTIVATIONS, "hidden_act")
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    frequencies, scale = _rope(text, head_size)
    is_llama = text.model_type == "llama"
    return DecoderSpec(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        mlp_size=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=head_size,
        windows=_windows(text),
        norm_eps=text.rms_norm_eps,
        activation=_ACTIVATIONS[text.hidden_act],
        qkv_bias=text.model_type == "qwen2" or (is_llama and text.attention_bias),
        output_bias=is_llama and text.attention_bias,
        mlp_bias=is_llama and text.mlp_bias,
        tied_embeddings=tied,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
    )


def _windows(text: Any) -> tuple[int | None, ...]:
    if text.model_type == "qwen2":
        sliding = [kind == "sliding_attention" for kind in text.layer_types]
    else:
        sliding = [text.model_type == "mistral"] * text.num_hidden_layers
    return tuple(text.sliding_window if slides else None for slides in sliding)


def _rope(text: Any, head_size: int) -> tuple[torch.Tensor, float]:
    rope = text.rope_parameters
    _require(rope["rope_type"], ("default", *ROPE_INIT_FUNCTIONS), "rope_type")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    if rope["rope_type"] == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](text)
    return frequencies, float(scale)


def _context_length(text: Any, wanted: int | None) -> int:
    rope, trained = text.rope_parameters, text.max_position_embeddings
    longest = trained
    # Past these lengths, dynamic and long RoPE change every earlier position's rotation, which
    # keys in a cache cannot follow.
    if rope["rope_type"] == "longrope":
        longest = rope["original_max_position_embeddings"]
    elif rope["rope_type"] in ("linear", "yarn") and rope.get("factor"):
        unscaled = rope.get("original_max_position_embeddings", trained)
        longest = max(trained, int(unscaled * rope["factor"]))
    if wanted and wanted > longest:
        raise StartupError(f"--context-length {wanted} is more than the model's {longest}")
    return int(wanted or min(trained, longest))
