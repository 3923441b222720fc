"""Filling a model's weights. Every tensor of a checkpoint is used, known to be idle, or refused."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from mmserve.errors import StartupError
from mmserve.models.loading.checks import FLOATS, checked
from mmserve.models.loading.extras import is_extra
from mmserve.models.loading.mtp import naming_the_way_out
from mmserve.models.loading.stacked_experts import unstack_experts
from mmserve.models.loading.tensors import read_tensors
from mmserve.models.model import Model
from mmserve.models.quantization.loader import PartLoader

_DUMMY_RANGE = 1e-3
_REPORTS = 1000  # a mixture has far more tensors than that
_CLIPS_OTHER_PARTS = "text_model.", "text_projection.", "visual_projection.", "logit_scale"

OnProgress = Callable[[int, int], None]


def load_weights(
    model: Model, files: tuple[str, ...], on_progress: OnProgress, tower_files: tuple[str, ...] = ()
) -> None:
    """With no files, the weights are random."""
    views = model.decoder.checkpoint_views()
    if model.tower:
        views |= model.tower.checkpoint_views()
    parts = PartLoader(model.decoder)
    total, done = sum(view.nbytes for view in views.values()) + parts.total_bytes, 0
    own = unstack_experts(
        read_tensors(files), model.decoder.spec.hidden_size, model.decoder.embedding.device
    )
    tensors = chain(own, _read_tower(tower_files))
    fills = _from_files(model, views, parts, tensors) if files else _at_random(views, parts)
    with naming_the_way_out(model.decoder.spec):
        for filled in fills:
            before, done = done, done + filled
            if done * _REPORTS // total > before * _REPORTS // total:
                on_progress(done, total)


def _at_random(views: dict[str, Tensor], parts: PartLoader) -> Iterator[int]:
    torch.manual_seed(0)  # a reload has to give the same model
    for view in views.values():
        yield view.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE).nbytes
    yield from parts.randomize(_DUMMY_RANGE)


def _from_files(
    model: Model, views: dict[str, Tensor], parts: PartLoader, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[int]:
    missing, unknown = set(views), []
    tied_head = None
    for saved_name, tensor in tensors:
        name = model.canonical_name(saved_name)
        if name in missing:
            missing.remove(name)
            yield _copy(saved_name, model.decoder.own_part(name, tensor), views[name])
        elif name in views:
            if not torch.equal(model.decoder.own_part(name, tensor).to(views[name]), views[name]):
                raise StartupError(f"the checkpoint has two tensors for {name}, and they differ")
        elif is_extra(name, model.decoder.spec):
            continue
        elif (filled := parts.take(name, tensor)) is not None:
            yield filled
        elif saved_name.endswith("lm_head.weight"):
            tied_head = tensor
        elif not (model.tower and model.tower.is_unused(name)):
            unknown.append(saved_name)
    if tied_head is not None:
        embedding = views["embed_tokens.weight"]
        if "embed_tokens.weight" in missing:
            missing.remove("embed_tokens.weight")
            yield _copy("lm_head.weight", tied_head, embedding)
        elif model.spec.task != "embed" and not torch.equal(tied_head.to(embedding), embedding):
            raise StartupError(
                "the config sets tie_word_embeddings, but lm_head.weight differs from the embedding"
            )
    if unknown:
        raise StartupError(f"the checkpoint has tensors that would go unused: {_some(unknown)}")
    if missing := missing | parts.missing:
        raise StartupError(f"the checkpoint lacks tensors: {_some(sorted(missing))}")


def _read_tower(files: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in read_tensors(files):
        if not name.startswith(_CLIPS_OTHER_PARTS):
            yield f"vision_tower.{name}", tensor


def _copy(name: str, tensor: Tensor, view: Tensor) -> int:
    return view.copy_(checked(name, tensor, FLOATS, view.shape)).nbytes


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
