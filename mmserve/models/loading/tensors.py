"""Reading safetensors files. One that cannot be read is a StartupError that names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmserve.errors import StartupError


@contextmanager
def open_tensors(path: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def tensor_names(files: tuple[str, ...]) -> Iterator[str]:
    for path in files:
        with open_tensors(path) as file:
            yield from file.offset_keys()


def read_tensors(files: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        with open_tensors(path) as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)
