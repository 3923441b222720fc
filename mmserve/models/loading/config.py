"""From a checkpoint's configuration files to a `ModelSpec`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers import AutoConfig

from mmserve.errors import StartupError
from mmserve.models.loading import original_llava
from mmserve.models.loading.checks import require_among
from mmserve.models.loading.decoder_config import DECODER_TYPES, read_decoder
from mmserve.models.loading.extras import report_skipped, with_cache_scales
from mmserve.models.loading.hub import fetch_weights, read_json
from mmserve.models.loading.mtp import with_mtp
from mmserve.models.loading.overrides import override_config
from mmserve.models.loading.processors import (
    Processors,
    read_media,
    read_processors,
    saved_video_processor,
)
from mmserve.models.loading.rope_config import read_context_length
from mmserve.models.loading.task import read_task
from mmserve.models.loading.tying import has_own_head
from mmserve.models.quantization.config import find_modules, read_quantization
from mmserve.models.spec import ModelSpec
from mmserve.settings import Settings
from mmserve_vision.families.registry import MODEL_TYPES
from mmserve_vision.families.settings import Json

_MODEL_TYPES = (*MODEL_TYPES, *DECODER_TYPES)


def read_spec(settings: Settings, folder: Path) -> ModelSpec:
    saved = read_json(folder / "config.json")
    config, processors = _read_settings(settings.model_path, saved, folder)
    config = override_config(config, settings.hf_overrides)
    text = config.get_text_config()
    context_length = read_context_length(text, settings.context_length)
    vision, video = read_media(config.to_dict(), processors, settings, context_length)
    task, verdict_ids = read_task(settings, config.model_type, folder)
    # An embedding model needs no head, and may have none whatever its config says.
    decoder = read_decoder(text, tied=config.tie_word_embeddings or task == "embed")
    if not vision:  # in text, all axes of a position are the same
        decoder = decoder.with_attention(lambda _, a: replace(a, rope=replace(a.rope, axes=())))
    elif vision.has_position_axes != decoder.has_position_axes:
        raise StartupError(f"{config.model_type} cannot have the language model {text.model_type}")
    dtype = config.dtype or text.dtype
    quantization = read_quantization(saved, folder, settings.quantization)
    files = () if settings.load_format == "dummy" else fetch_weights(settings.model_path, folder)
    if task == "generate" and not settings.disable_speculation:
        decoder = with_mtp(decoder, files)
    report_skipped(files, decoder)
    if decoder.tied_embeddings and task != "embed" and has_own_head(files):
        decoder = replace(decoder, tied_embeddings=False)
    if settings.kv_cache_dtype != "auto":
        decoder = with_cache_scales(decoder, files)
    names_tower = bool(files) and original_llava.is_original(saved)
    return ModelSpec(
        model_type=config.model_type,
        architectures=tuple(config.architectures or ()),
        decoder=decoder,
        vision=vision,
        video=video,
        task=task,
        verdict_ids=verdict_ids,
        context_length=context_length,
        saved_dtype=dtype and str(dtype).removeprefix("torch."),
        weight_files=files,
        tower_files=original_llava.fetch_tower_weights(saved, folder, files) if names_tower else (),
        quantization=find_modules(quantization, files, decoder),
    )


def _read_settings(name: str, saved: Json, folder: Path) -> tuple[Any, Processors | None]:
    """transformers' config, and the processors' settings if the model takes images."""
    if not saved:
        raise StartupError(f"{name} has no config.json")
    if original_llava.is_original(saved):
        converted, preprocessor = original_llava.convert_settings(saved, folder)
        config = _read_config(name, lambda: AutoConfig.for_model(**converted))
        return config, Processors(preprocessor, saved_video_processor(folder), {})
    require_among(saved.get("model_type"), _MODEL_TYPES, "the architecture")
    config = _read_config(name, lambda: AutoConfig.from_pretrained(folder, trust_remote_code=False))
    # transformers may have renamed it.
    require_among(config.model_type, _MODEL_TYPES, "the architecture")
    return config, None if config.model_type in DECODER_TYPES else read_processors(folder)


def _read_config(name: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:
        raise StartupError(f"transformers cannot read {name}'s config.json: {error}") from error
