"""Blocks of memory that several processes map, each named by a file descriptor.

The CUDA side calls the driver's virtual memory functions. PyTorch shares tensors only by pickling
them, and counts their users in files that a killed process leaves behind.
"""

import ctypes
import mmap
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_CUDA_PAGE_BYTES = 2 << 20
# From cuda.h
_OUT_OF_MEMORY = 2
_PINNED = _FILE_DESCRIPTOR = _ON_DEVICE = _READ = 1
_READ_WRITE = 3
_NONE = c_uint64(0)


class SharingRefused(Exception):
    pass


def allocate(size: int, device: torch.device) -> int:
    """The memory lives for as long as the descriptor, or any mapping of it."""
    if device.type != "cuda":
        return allocate_host(size, "mmserve-store")
    torch.cuda.synchronize(device)  # makes PyTorch's context the current one
    properties = (c_int * 8)(_PINNED, _FILE_DESCRIPTOR, _ON_DEVICE, device.index)
    handle, exported = c_uint64(), c_int()
    _call("cuMemCreate", byref(handle), _whole_pages(size), properties, _NONE)
    _call("cuMemExportToShareableHandle", byref(exported), handle, _FILE_DESCRIPTOR, _NONE)
    return exported.value


def allocate_host(size: int, name: str) -> int:
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, size)
    return descriptor


def map_host(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def map_block(descriptor: int, size: int, device: torch.device, writable: bool = True) -> Tensor:
    """On a GPU, a stray write to a block that is not writable faults instead of landing."""
    if device.type != "cuda":
        return map_host(descriptor)
    torch.cuda.synchronize(device)
    handle, address, mapped = c_uint64(), c_uint64(), _whole_pages(size)
    access = (c_int * 3)(_ON_DEVICE, device.index, _READ_WRITE if writable else _READ)
    _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _FILE_DESCRIPTOR)
    _call("cuMemAddressReserve", byref(address), mapped, _NONE, _NONE, _NONE)
    _call("cuMemMap", address, mapped, _NONE, handle, _NONE)
    _call("cuMemSetAccess", address, mapped, access, c_size_t(1))
    interface = {"data": (address.value, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _whole_pages(size: int) -> c_size_t:
    # An H100 read a shared block of any other size at 1.7 TB/s, and one of whole pages at 2.7.
    return c_size_t(size + -size % _CUDA_PAGE_BYTES)


def _call(function: str, *arguments: Any) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA is out of memory in {function}")
    if status:
        raise SharingRefused(f"CUDA error {status} in {function}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
