"""From a checkpoint's configuration files to a `ModelSpec`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mmserve.errors import StartupError
from mmserve.models import original_llava
from mmserve.models.hub import fetch_weights, read_json
from mmserve.models.quantization.config import find_modules, read_quantization
from mmserve.models.spec import DecoderSpec, ModelSpec, Rope
from mmserve.models.video import with_video
from mmserve.settings import Settings
from mmserve_vision import families
from mmserve_vision.families.settings import Json
from mmserve_vision.families.whole import WholeFamily

_DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
_MODEL_TYPES = (*families.MODEL_TYPES, *_DECODER_TYPES)
_THREE_AXIS_TYPES = {  # the decoder that each is, apart from its positions
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
}
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_spec(settings: Settings, folder: Path) -> ModelSpec:
    saved = read_json(folder / "config.json")
    config, vision = _read_settings(settings.model_path, saved, folder)
    text = config.get_text_config()
    decoder = _read_decoder(text, tied=config.tie_word_embeddings)
    if bool(decoder.rope.axes) != isinstance(vision, families.Qwen):
        raise StartupError(f"{config.model_type} cannot have the language model {text.model_type}")
    if settings.min_pixels or settings.max_pixels:
        vision = _bound_pixels(vision, settings)
    dtype = config.dtype or text.dtype
    quantization = read_quantization(saved, folder, settings.quantization)
    context_length = _context_length(text, settings.context_length)
    video = None
    if vision:
        vision, video = with_video(vision, config.to_dict(), folder, settings, context_length)
    files = () if settings.load_format == "dummy" else fetch_weights(settings.model_path, folder)
    names_tower = bool(files) and original_llava.is_original(saved)
    return ModelSpec(
        model_type=config.model_type,
        architectures=tuple(config.architectures or ()),
        decoder=decoder,
        vision=vision,
        video=video,
        context_length=context_length,
        saved_dtype=dtype and str(dtype).removeprefix("torch."),
        weight_files=files,
        tower_files=original_llava.fetch_tower_weights(saved, folder, files) if names_tower else (),
        quantization=find_modules(quantization, files),
    )


def _require(value: Any, supported: Any, what: str) -> None:
    if value not in supported:
        raise StartupError(f"{what} {value!r} is not supported. Supported: {', '.join(supported)}")


def _read_settings(name: str, saved: Json, folder: Path) -> tuple[Any, families.Family | None]:
    """transformers' config, and the family if the model takes images."""
    if not saved:
        raise StartupError(f"{name} has no config.json")
    if original_llava.is_original(saved):
        converted, preprocessor = original_llava.convert_settings(saved, folder)
        config = _read_config(name, lambda: AutoConfig.for_model(**converted))
        return config, _read_family(config, preprocessor, {})
    _require(saved.get("model_type"), _MODEL_TYPES, "the architecture")
    config = _read_config(name, lambda: AutoConfig.from_pretrained(folder, trust_remote_code=False))
    _require(config.model_type, _MODEL_TYPES, "the architecture")  # which transformers may rename
    return config, None if config.model_type in _DECODER_TYPES else _read_vision(config, folder)


def _read_config(name: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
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
    return _read_family(config, preprocessor, processor)


def _read_family(config: Any, preprocessor: Json, processor: Json) -> families.Family:
    try:
        return families.read_family(config.to_dict(), preprocessor, processor)
    except ValueError as error:
        raise StartupError(str(error)) from error


def _bound_pixels(vision: families.Family | None, settings: Settings) -> families.Family:
    if not isinstance(vision, WholeFamily):
        raise StartupError(
            "--min-pixels and --max-pixels are only for models that keep an image's resolution"
        )
    most = settings.max_pixels or vision.max_pixels
    least = settings.min_pixels or min(vision.min_pixels, most)
    if least > most:
        raise StartupError(f"--min-pixels {least} is more than --max-pixels, {most}")
    return msgspec.structs.replace(vision, min_pixels=least, max_pixels=most)


def _read_decoder(text: Any, tied: bool) -> DecoderSpec:
    kind = _THREE_AXIS_TYPES.get(text.model_type, text.model_type)
    _require(kind, _DECODER_TYPES, "the language model")
    if not getattr(text, "is_causal", True):
        raise StartupError("is_causal = False is not supported")
    is_gemma = kind == "gemma3_text"
    activation = "hidden_activation" if is_gemma else "hidden_act"
    _require(getattr(text, activation), _ACTIVATIONS, activation)
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    attention_bias = kind in ("llama", "qwen3", "gemma3_text") and text.attention_bias
    decoder = DecoderSpec(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        mlp_size=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=head_size,
        windows=_windows(text),
        norm_eps=text.rms_norm_eps,
        activation=_ACTIVATIONS[getattr(text, activation)],
        qkv_bias=kind == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=kind == "llama" and text.mlp_bias,
        tied_embeddings=tied,
        rope=_rope(text, head_size, "full_attention" if is_gemma else None),
        attention_scale=head_size**-0.5,
        has_head_norm=kind == "qwen3",
    )
    return _as_gemma(decoder, text) if is_gemma else decoder


def _as_gemma(decoder: DecoderSpec, text: Any) -> DecoderSpec:
    for name in "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
        if value := getattr(text, name):
            raise StartupError(f"{name} = {value!r} is not supported")
    has_windows = any(decoder.windows)
    return msgspec.structs.replace(
        decoder,
        window_rope=_rope(text, decoder.head_size, "sliding_attention") if has_windows else None,
        attention_scale=text.query_pre_attn_scalar**-0.5,
        embedding_scale=decoder.hidden_size**0.5,
        has_head_norm=True,
        has_update_norms=True,
        norms_add_one=True,
        overflows_float16=True,
    )


def _windows(text: Any) -> tuple[int | None, ...]:
    if text.model_type in ("qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "gemma3_text"):
        sliding = [kind == "sliding_attention" for kind in text.layer_types]
    else:
        sliding = [text.model_type == "mistral"] * text.num_hidden_layers
    return tuple(text.sliding_window if slides else None for slides in sliding)


def _rope(text: Any, head_size: int, layer_type: str | None) -> Rope:
    """`layer_type` is for a config that has one set of parameters for each."""
    rope = text.rope_parameters[layer_type] if layer_type else text.rope_parameters
    _require(rope["rope_type"], ("default", *ROPE_INIT_FUNCTIONS), "rope_type")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_size, 2).float() / head_size
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](text, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), _rope_axes(text, head_size // 2), float(scale))


def _rope_axes(text: Any, pairs: int) -> tuple[int, ...]:
    if text.model_type not in _THREE_AXIS_TYPES:
        return ()
    if text.model_type == "qwen3_vl_text":  # the axes take turns, and time has what is left
        counts = text.rope_parameters.get("mrope_section", (24, 20, 20))
        return tuple(pair % 3 if pair < 3 * counts[pair % 3] else 0 for pair in range(pairs))
    counts = text.rope_parameters.get("mrope_section", (16, 24, 24))
    if sum(counts) != pairs:
        raise StartupError(f"mrope_section {counts} must add up to {pairs}, half of a head")
    return tuple(index % 3 for index, count in enumerate(counts) for _ in range(count))


def _context_length(text: Any, wanted: int | None) -> int:
    saved, trained = text.rope_parameters, text.max_position_embeddings
    ropes = [each for each in saved.values() if isinstance(each, dict)] or [saved]
    longest = min(_longest_context(rope, trained) for rope in ropes)
    if wanted and wanted > longest:
        raise StartupError(f"--context-length {wanted} is more than the model's {longest}")
    return int(wanted or min(trained, longest))


def _longest_context(rope: dict[str, Any], trained: int) -> int:
    # Past these lengths, dynamic and long RoPE change every earlier position's rotation, which
    # keys in a cache cannot follow.
    if rope["rope_type"] == "longrope":
        return int(rope["original_max_position_embeddings"])
    if rope["rope_type"] in ("linear", "yarn") and rope.get("factor"):
        unscaled = rope.get("original_max_position_embeddings", trained)
        return max(trained, int(unscaled * rope["factor"]))
    return trained
