"""An adapter's tensors, by layer. Every one is applied, known to be idle, or refused."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mmserve.errors import StartupError
from mmserve.models.loading.checks import FLOATS, check_dtype
from mmserve.models.loading.extras import is_extra
from mmserve.models.loading.tensors import read_tensors
from mmserve.models.lora.peft_config import CONFIG_FILE, NO_EXPERTS
from mmserve.models.model import Model
from mmserve.models.spec import EMBEDDING, HEAD

_WEIGHTS_FILE = "adapter_model.safetensors"
_PROJECTOR_FILE = "non_lora_trainables.safetensors"  # the LLaVA authors save it apart
_PICKLED_PROJECTOR = "non_lora_trainables.bin"
FILES = [CONFIG_FILE, _WEIGHTS_FILE, _PROJECTOR_FILE, _PICKLED_PROJECTOR]

MAGNITUDE = "lora_magnitude_vector"
LARGEST = torch.finfo(torch.float16).max  # whichever type the model runs in

_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\."
    rf"((?:lora_A\.|lora_B\.|modules_to_save\.|original_module\.)?weight|bias|{MAGNITUDE})"
)
_EXPERTS = re.compile(r"layers\.\d+\.(mlp\.)?experts\.")


class SavedLayer(NamedTuple):
    module: str
    """Its name in the file."""
    tensors: dict[str, Tensor]

    def exactly(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Tensor]:
        """The tensors of these kinds, which must be all that it has."""
        module, tensors = self
        if kind := min(tensors.keys() ^ shapes.keys(), default=None):
            raise StartupError(
                f"{module}.{kind} {'is missing' if kind in shapes else 'would go unused'}"
            )
        for kind, shape in shapes.items():
            if tensors[kind].shape != shape:
                raise StartupError(
                    f"{module}.{kind} has the shape {list(tensors[kind].shape)}, but this model "
                    f"and {CONFIG_FILE} imply {list(shape)}"
                )
        return [tensors[kind] for kind in shapes]


def read_layers(folder: Path, model: Model) -> dict[str, SavedLayer]:
    """By canonical name: the model's sites, its embedding and its head."""
    layers: dict[str, SavedLayer] = {}
    for module, tensors in _read_modules(folder, model).items():
        name = model.canonical_name(module)
        if is_extra(f"{name}.", model.decoder.spec) or (
            model.tower and model.tower.is_unused(name)
        ):
            continue
        if _EXPERTS.match(f"{name}."):
            raise StartupError(f"it changes {module}, but {NO_EXPERTS}")
        if name not in model.sites and name not in (EMBEDDING, HEAD):
            raise StartupError(f"{module} is not one of this model's layers that can be adapted")
        if name in layers:
            raise StartupError(f"{module} and {layers[name].module} are the same layer")
        layers[name] = SavedLayer(module, tensors)
    return layers


def _read_modules(folder: Path, model: Model) -> dict[str, dict[str, Tensor]]:
    has_projector = any((folder / f).exists() for f in (_PROJECTOR_FILE, _PICKLED_PROJECTOR))
    files = [_WEIGHTS_FILE, _PROJECTOR_FILE] if has_projector else [_WEIGHTS_FILE]
    for file in files:
        if not (folder / file).is_file():
            raise StartupError(f"there is no {file}; pickles are never loaded")
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_tensors(tuple(str(folder / file) for file in files)):
        if model.tower:
            key, tensor = model.tower.as_layer(key, tensor)
        if not (match := _KEY.fullmatch(key.replace(f"{MAGNITUDE}.weight", MAGNITUDE))):
            raise StartupError(f"{key} would go unused: LoRA is applied only to linear layers")
        check_dtype(key, tensor, FLOATS)
        if tensor.numel() and not all(abs(float(end)) <= LARGEST for end in tensor.aminmax()):
            raise StartupError(f"{key} has a value that is not finite, or is over {LARGEST:g}")
        modules[match[1]][match[2]] = tensor
    return modules
