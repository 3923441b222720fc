"""An adapter's own embedding and head, from `modules_to_save` or `save_embedding_layers`."""

import torch
from torch import Tensor

from mmserve.errors import StartupError
from mmserve.models.loading.tensors import open_tensors
from mmserve.models.lora.files import SavedLayer
from mmserve.models.lora.peft_config import CONFIG_FILE, LoraConfig
from mmserve.models.model import Model
from mmserve.models.spec import EMBEDDING, HEAD

# With both options, PEFT also saves its wrapper's insides: `weight` again, and what that replaces.
_WRAPPERS_COPIES = "modules_to_save.weight", "original_module.weight"
_ROWS_AT_ONCE = 1024


def own_matrices(
    layers: dict[str, SavedLayer], config: LoraConfig, model: Model
) -> dict[str, Tensor]:
    """Those that differ from the base model's. Where the two are tied, they are one tensor."""
    own = {name: _matrix(layers[name], model) for name in (EMBEDDING, HEAD) if name in layers}
    is_tied = model.decoder.spec.tied_embeddings
    if own and is_tied:
        first, *others = own.values()
        # PEFT gives a module that it saves a weight of its own, and loads others in place.
        stay_tied = config.ensure_weight_tying or not any(map(config.saves, own))
        are_equal = all(_are_equal(first, other) for other in others)
        if stay_tied and not are_equal:
            raise StartupError(
                f"{HEAD} differs from {EMBEDDING}, but the model ties them, and {CONFIG_FILE} "
                "does not untie them with modules_to_save"
            )
        if stay_tied or (others and are_equal):
            own = {EMBEDDING: first, HEAD: first}
    return {
        name: matrix
        for name, matrix in own.items()
        if not _is_in_checkpoint(matrix, (EMBEDDING, HEAD) if is_tied else (name,), model)
    }


def _matrix(layer: SavedLayer, model: Model) -> Tensor:
    module, spec = layer.module, model.decoder.spec
    tensors = {kind: each for kind, each in layer.tensors.items() if kind not in _WRAPPERS_COPIES}
    if "lora_A.weight" in tensors:
        raise StartupError(f"{module} has LoRA's factors, but can only be in modules_to_save")
    weight = tensors.get("weight", torch.empty(0))
    if weight.shape[1:] == (spec.hidden_size,) and len(weight) != spec.vocab_size:
        raise StartupError(
            f"its vocabulary was resized: {module} has {len(weight)} rows, but this model has "
            f"{spec.vocab_size}. Merge it into the model, and serve that"
        )
    return SavedLayer(module, tensors).exactly({"weight": (spec.vocab_size, spec.hidden_size)})[0]


def _is_in_checkpoint(matrix: Tensor, modules: tuple[str, ...], model: Model) -> bool:
    """Whether it equals the checkpoint's weight, which is saved as any of these modules'."""
    names = {f"{module}.weight" for module in modules}
    for path in model.spec.weight_files:
        with open_tensors(path) as file:
            for key in file.offset_keys():
                if model.canonical_name(key) in names:
                    return _are_equal(matrix, file.get_tensor(key))
    return False


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Whatever their dtypes. Files are mapped, so nothing is read past the first difference."""
    parts = zip(one.split(_ROWS_AT_ONCE), other.split(_ROWS_AT_ONCE), strict=True)
    return one.shape == other.shape and all(torch.equal(a.float(), b.float()) for a, b in parts)
