"""From PEFT's files to a packed adapter: a few flat sections, in one block of host memory."""

from functools import reduce
from hashlib import sha256

import msgspec
import torch
from torch import Tensor

from mmserve.errors import StartupError
from mmserve.models.loading.hub import fetch
from mmserve.models.lora.files import FILES, LARGEST, MAGNITUDE, SavedLayer, read_layers
from mmserve.models.lora.matrices import own_matrices
from mmserve.models.lora.peft_config import LoraConfig, read_lora_config
from mmserve.models.lora.slot import aligned, slot_layout
from mmserve.models.model import Model, Site
from mmserve.models.spec import DORA, EMBEDDING, HEAD, Block, PackedAdapter, Section


def slot_elements(model: Model, max_rank: int) -> int:
    return slot_layout(model, max_rank).elements


def read_adapter(path: str, model: Model, max_rank: int) -> tuple[PackedAdapter, list[Tensor]]:
    """With its bytes, in pieces. Raises StartupError, whose message says what is wrong."""
    folder = fetch(path, FILES)
    config, layers = read_lora_config(folder), read_layers(folder, model)
    blocks, sections = _pack_sites(layers, config, model, max_rank)
    matrices = own_matrices(layers, config, model)
    if not blocks and not matrices:
        raise StartupError("it changes no layer that this model runs")
    if HEAD in matrices and model.spec.task == "rerank":
        raise StartupError(f"it changes {HEAD}, but a reranker's scores use the model's own")
    ties_head = HEAD in matrices and matrices[HEAD] is matrices.get(EMBEDDING)
    sections |= {name: each for name, each in matrices.items() if name != HEAD or not ties_head}

    index, pieces, start = {}, [], 0
    for name, values in sections.items():
        raw = values.flatten().view(torch.uint8)
        index[name] = Section(str(values.dtype).removeprefix("torch."), start, start + len(raw))
        pieces += _padded([raw])
        start += aligned(len(raw))
    digest = sha256(msgspec.msgpack.encode((index, blocks, ties_head)))
    for piece in pieces:
        digest.update(piece.numpy().data)
    sees_images = any(block.site >= model.first_tower_site for block in blocks)
    return PackedAdapter(digest.digest(), index, tuple(blocks), sees_images, ties_head), pieces


def sections_of(packed: PackedAdapter, memory: Tensor) -> dict[str, Tensor]:
    return {
        name: memory[section.start : section.end].view(getattr(torch, section.dtype))
        for name, section in packed.sections.items()
    }


def factors_of(block: Block, values: Tensor, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    """A as [rank, inputs], and B as [rank, outputs]."""
    both = values[block.offset :][: block.rank * (inputs + outputs)]
    a, b = both.tensor_split([block.rank * inputs])
    return a.view(-1, inputs), b.view(-1, outputs)


def own_part(
    whole: tuple[Block, ...], values: Tensor, model: Model
) -> tuple[tuple[Block, ...], Tensor]:
    """Cuts the blocks of the whole model's layers down to one rank's, in its order."""
    shares, blocks, pieces, offset = model.shares(), [], [values[:0]], 0
    if all(share.is_as_saved for share in shares):
        return whole, values
    ends = [block.offset for block in whole[1:]] + [len(values)]
    for block, end in zip(whole, ends, strict=False):
        own = [values[block.offset : end]]
        if block.site < len(shares):
            share = shares[block.site]
            a, b = factors_of(block, values, *share.whole)
            own = [a[:, share.columns], b[:, share.rows]]
        blocks.append(msgspec.structs.replace(block, offset=offset))
        pieces += _padded(own)
        offset += aligned(sum(piece.numel() for piece in own))
    return tuple(blocks), _joined(pieces)


def _pack_sites(
    layers: dict[str, SavedLayer], config: LoraConfig, model: Model, max_rank: int
) -> tuple[list[Block], dict[str, Tensor]]:
    blocks, pieces, magnitudes, offset = [], [], [], 0
    for name, site in model.sites.items():
        if not (layer := layers.get(name)):
            continue
        if "weight" in layer.tensors or site.is_norm:
            blocks.append(Block(site.row, offset))
            own = _replacement(layer, site)
        else:
            rank, scale = config.rank(layer.module), config.scale(layer.module)
            blocks.append(Block(site.row, offset, rank, scale))
            a, b, *magnitude = _factors(layer, site, config, max_rank)
            own = [a, b.T]
            magnitudes += magnitude
        pieces += _padded(own)
        offset += aligned(sum(piece.numel() for piece in own))
    sections = {"blocks": _joined(pieces or [torch.empty(0)])}
    return blocks, sections | ({DORA: _joined(magnitudes)} if magnitudes else {})


def _factors(layer: SavedLayer, site: Site, config: LoraConfig, max_rank: int) -> list[Tensor]:
    """A and B, and with DoRA the magnitudes."""
    module = layer.module
    if (rank := config.rank(module)) > max_rank:
        raise StartupError(
            f"{module} has rank {rank}, but the limit is {max_rank} (--max-lora-rank)"
        )
    if not abs(config.scale(module)) <= LARGEST:
        raise StartupError(f"{module} has the scale {config.scale(module)}; check lora_alpha")
    shapes = {"lora_A.weight": (rank, site.inputs), "lora_B.weight": (site.outputs, rank)}
    return layer.exactly(shapes | ({MAGNITUDE: (site.outputs,)} if config.use_dora else {}))


def _replacement(layer: SavedLayer, site: Site) -> list[Tensor]:
    if not site.is_replaceable:
        raise StartupError(
            f"{layer.module} is saved whole, but modules_to_save may hold only a projector, "
            f"{EMBEDDING} and {HEAD}"
        )
    shapes = {"weight": (site.outputs,) if site.is_norm else (site.outputs, site.inputs)}
    return layer.exactly(shapes | ({"bias": (site.outputs,)} if site.has_bias else {}))


def _padded(pieces: list[Tensor]) -> list[Tensor]:
    size = sum(piece.numel() for piece in pieces)
    return [*pieces, pieces[0].new_zeros(aligned(size) - size)]


def _joined(pieces: list[Tensor]) -> Tensor:
    dtype = reduce(torch.promote_types, (piece.dtype for piece in pieces))
    return torch.cat([piece.flatten().to(dtype) for piece in pieces])
