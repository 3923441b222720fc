"""Reads a checkpoint in the LLaVA authors' own format as its conversion for transformers.

Its config is the language model's with a few `mm_` fields more, and only names the tower.
"""

from pathlib import Path
from typing import Literal

import transformers
from msgspec import Struct

from mmserve.errors import StartupError
from mmserve.models.loading.hub import fetch, fetch_weights, read_json
from mmserve.models.loading.tensors import tensor_names
from mmserve_vision.families.settings import Json, parse, require

DECODERS = {"LlavaLlamaForCausalLM": "llama", "LlavaMistralForCausalLM": "mistral"}

# The tower of all the published checkpoints. It is also transformers' default for LLaVA.
_USUAL_TOWER = "clip-vit-large-patch14-336"
_USUAL_IMAGES = {"size": 336, "crop_size": 336}
_BICUBIC = 3


class _Config(Struct):
    """With the authors' defaults."""

    mm_vision_tower: str
    vocab_size: int
    mm_vision_select_layer: int
    mm_vision_select_feature: Literal["patch", "cls_patch"] = "patch"
    mm_projector_type: str = "linear"
    mm_patch_merge_type: str = "flat"
    mm_resampler_type: None = None
    mm_use_im_start_end: Literal[False] = False
    s2: Literal[False] = False
    image_aspect_ratio: Literal["square", "pad", "anyres"] = "square"
    image_grid_pinpoints: list[tuple[int, int]] = []
    image_token_index: int | None = None
    tie_word_embeddings: bool = False


def is_original(saved: Json) -> bool:
    return "mm_vision_tower" in saved and "text_config" not in saved


def convert_settings(saved: Json, folder: Path) -> tuple[Json, Json]:
    """The twin's config, and the settings of its image processor."""
    architecture = (saved.get("architectures") or [None])[0]
    if architecture not in DECODERS:
        raise StartupError(
            f"of the original LLaVA format only {' and '.join(DECODERS)} are supported, not "
            f"{architecture}; use its conversion for transformers (such as those of llava-hf)"
        )
    try:
        return _convert(saved, DECODERS[architecture], folder)
    except ValueError as error:
        raise StartupError(str(error)) from error


def fetch_tower_weights(saved: Json, folder: Path, files: tuple[str, ...]) -> tuple[str, ...]:
    """There are none if the checkpoint's own files hold the tower, which training may change."""
    if any(name.startswith("model.vision_tower.") for name in tensor_names(files)):
        return ()
    name = _locate(saved["mm_vision_tower"], folder)
    try:
        return fetch_weights(name, fetch(name))
    except StartupError as error:
        raise StartupError(
            f"the checkpoint holds no tower, and its mm_vision_tower cannot be loaded: {error}"
        ) from error


def _convert(saved: Json, decoder: str, folder: Path) -> tuple[Json, Json]:
    own = parse(saved, _Config, "the config")
    projector, merging, shape = (
        own.mm_projector_type,
        own.mm_patch_merge_type,
        own.image_aspect_ratio,
    )
    require(projector == "mlp2x_gelu", "mm_projector_type", projector, "it must be mlp2x_gelu")
    usual = "spatial_unpad" if shape == "anyres" else "flat"
    require(merging == usual, "mm_patch_merge_type", merging, f"with {shape} it must be {usual}")
    tower, images = _read_tower(_locate(own.mm_vision_tower, folder))
    config = {
        "model_type": "llava",
        "architectures": saved["architectures"],
        "text_config": saved | {"model_type": decoder},
        "vision_config": tower,
        # The authors have no id for the marker. The conversion gives it the first free one.
        "image_token_index": own.image_token_index or own.vocab_size,
        "vision_feature_layer": own.mm_vision_select_layer,
        "vision_feature_select_strategy": (
            "default" if own.mm_vision_select_feature == "patch" else "full"
        ),
        "tie_word_embeddings": own.tie_word_embeddings,
    }
    if shape != "anyres":
        return config, images | {"image_processor_type": "Llava", "do_pad": shape == "pad"}
    pinpoints = {"image_grid_pinpoints": _heights_first(own.image_grid_pinpoints)}
    images |= {"image_processor_type": "LlavaNext", "resample": _BICUBIC}
    return config | pinpoints | {"model_type": "llava_next"}, images | pinpoints


def _heights_first(pinpoints: list[tuple[int, int]]) -> list[list[int]]:
    """The authors put widths first. Conversions keep a symmetric list, whose order breaks ties."""
    turned = [(height, width) for width, height in pinpoints]
    return [list(each) for each in (pinpoints if set(turned) == set(pinpoints) else turned)]


def _locate(tower: str, folder: Path) -> str:
    return str(folder / tower) if (folder / tower).is_dir() else tower


def _read_tower(name: str) -> tuple[Json, Json]:
    if Path(name).name == _USUAL_TOWER and not Path(name).is_dir():
        return transformers.LlavaConfig().vision_config.to_dict(), dict(_USUAL_IMAGES)
    try:
        folder = fetch(name)
    except StartupError as error:
        raise StartupError(f"mm_vision_tower: {error}") from error
    config, images = (read_json(folder / f"{x}.json") for x in ("config", "preprocessor_config"))
    is_clip = config.get("model_type") in ("clip", "clip_vision_model")
    require(is_clip, "mm_vision_tower", name, "its config.json must be CLIP's")
    require(bool(images), "mm_vision_tower", name, "it has no preprocessor_config.json")
    return transformers.CLIPVisionConfig.from_pretrained(folder).to_dict(), images
