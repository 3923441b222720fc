"""Gives a model of write_models.py ordinary random weights, and so fewer layers.

python -m benchmarks.write_weights FOLDER --layers 12

Dummy weights send nearly all tokens to the same experts, which would flatter any server.
"""

import argparse
import json
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForImageTextToText

_DEVIATION = 0.02
_FP8 = torch.float8_e4m3fn


def write_weights(folder: Path, layers: int) -> None:
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = layers
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**deepcopy(config)))
    tensors = _random_tensors(model)
    if quantization := config.get("quantization_config"):
        tensors = _in_fp8(tensors, quantization["weight_block_size"][0])
        # vLLM needs each of them by its full name.
        quantization["modules_to_not_convert"] = [
            name.removesuffix(".weight")
            for name, weight in model.named_parameters()
            if weight.ndim == 2 and not _is_quantized(name)
        ]
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({name: tensor.cpu() for name, tensor in tensors}, folder / "model.safetensors")


def _random_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, like in model.named_parameters():
        # Qwen3-VL's stacked experts are published as [experts, inputs, outputs].
        shape = like.mT.shape if ".experts." in name else like.shape
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, _DEVIATION)
        yield name, tensor.add_(1) if tensor.ndim == 1 and name.endswith("weight") else tensor


def _in_fp8(tensors: Iterator[tuple[str, Tensor]], block: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if not _is_quantized(name):
            yield name, tensor
            continue
        blocks = tensor.float().unflatten(-1, (-1, block)).unflatten(-3, (-1, block))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / torch.finfo(_FP8).max
        yield name, (blocks / scales).to(_FP8).view(tensor.shape)
        yield f"{name}_scale_inv", scales.squeeze((-3, -1))


def _is_quantized(name: str) -> bool:
    """The decoder's projections and experts are."""
    return ".layers." in name and name.removesuffix(".weight").endswith("_proj")


def main() -> None:
    parser = argparse.ArgumentParser(description="Give a model random weights.")
    parser.add_argument("folder", type=Path, help="one model of write_models.py")
    parser.add_argument("--layers", type=int, required=True, help="of the language model")
    arguments = parser.parse_args()
    write_weights(arguments.folder, arguments.layers)


if __name__ == "__main__":
    main()
