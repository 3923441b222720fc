"""Blocks of zeroed memory that one process owns and others map: a memfd, or CUDA IPC.

The CUDA side calls the driver itself. PyTorch shares tensors only by pickling them, and counts
their users in files that a killed process leaves behind.
"""

import ctypes
import mmap
import os
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

_LAZY_PEER_ACCESS = 1


class SharingRefused(Exception):
    pass


class _CudaHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def share_host(size: int) -> tuple[Tensor, int]:
    descriptor = os.memfd_create("mmserve-store")
    os.ftruncate(descriptor, size)
    return map_host(descriptor), descriptor


def map_host(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def share_cuda(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    torch.cuda.synchronize(device)  # makes PyTorch's context the current one
    address, handle = ctypes.c_uint64(), _CudaHandle()
    if status := _driver().cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
        raise torch.OutOfMemoryError(f"cannot allocate {size} bytes: CUDA error {status}")
    if status := _driver().cuIpcGetMemHandle(ctypes.byref(handle), address):
        raise SharingRefused(f"CUDA error {status} on exporting memory")
    return _as_tensor(address.value, size, device).zero_(), bytes(handle)


def map_cuda(handle: bytes, size: int, device: torch.device) -> Tensor:
    torch.cuda.synchronize(device)
    address = ctypes.c_uint64()
    if status := _driver().cuIpcOpenMemHandle_v2(
        ctypes.byref(address), _CudaHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS
    ):
        raise SharingRefused(f"CUDA error {status} on mapping the keeper's memory")
    return _as_tensor(address.value, size, device)


def _as_tensor(address: int, size: int, device: torch.device) -> Tensor:
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
