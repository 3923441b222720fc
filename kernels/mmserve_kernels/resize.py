"""Resizing 8-bit RGB on the device, bit for bit as the installed Pillow does it.

Models were trained on Pillow's output, so its arithmetic is the specification: one pass for each
side that changes, weights in fixed point, and rounding to 8 bits after each pass.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import PIL
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor

from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.transfer import to_device

Size = tuple[int, int]  # width, height
Floats = NDArray[np.float64]

FRACTION_BITS = 22  # What an int32 has left after a sample's 8 bits, the sign and overshoot.
BLOCK = 512
_PILLOW_VERSION = tuple(int(part) for part in PIL.__version__.split(".")[:2])


def resize(pixels: Tensor, size: Size, resample: int) -> Tensor:
    """Resize uint8 [H, W, 3] to `size` with a Pillow filter. The result may be `pixels` itself."""
    if resample != Resampling.NEAREST and resample not in _FILTERS:
        raise ValueError(f"resampling filter {resample} is not supported")
    if min(size) < 1:
        raise ValueError(f"cannot resize to {size[0]}x{size[1]}")
    return kernel_or_twin(resize_triton, resize_pillow, pixels)(pixels, size, resample)


def resize_pillow(pixels: Tensor, size: Size, resample: int) -> Tensor:
    resized = Image.fromarray(pixels.cpu().numpy()).resize(size, resample)
    return torch.from_numpy(np.array(resized)).to(pixels.device)


def resize_triton(pixels: Tensor, size: Size, resample: int) -> Tensor:
    """Always call this on the same stream: nothing else orders the cached tables' lifetimes."""
    height, width, _ = pixels.shape
    pixels = pixels.contiguous()
    for axis in (0, 1) if _vertical_pass_first((width, height), size) else (1, 0):
        if pixels.shape[axis] != (length := size[1 - axis]):
            pixels = _resize_axis(pixels, axis, length, resample)
    return pixels


def _vertical_pass_first(old: Size, new: Size) -> bool:
    """The order of the passes shows in the rounding, and Pillow has changed it twice."""
    columns_lost, rows_lost = old[0] - new[0], old[1] - new[1]
    if rows_lost <= 0 or _PILLOW_VERSION < (12, 2):
        return False
    if _PILLOW_VERSION < (13, 0):
        return old[1] > 100 * old[0]
    return rows_lost > 2 * columns_lost


def _resize_axis(pixels: Tensor, axis: int, length: int, resample: int) -> Tensor:
    shape = list(pixels.shape)
    old_length, shape[axis] = shape[axis], length
    resized = pixels.new_empty(shape)
    table = _device_table(old_length, length, resample, pixels.device)
    step = 3 if axis == 1 else 3 * shape[1]
    count, taps = resized.numel(), len(table) - 1
    _resize_axis_kernel[(triton.cdiv(count, BLOCK),)](
        pixels, resized, table, count, old_length, length, step, taps, FRACTION_BITS, BLOCK
    )
    return resized


# Specialised on nothing, so that no image's size can set off a compilation while serving.
@triton.jit(
    do_not_specialize=["count", "old_length", "length", "step", "taps"],
    do_not_specialize_on_alignment=["source", "target", "table"],
)
def _resize_axis_kernel(
    source: tl.tensor,  # uint8 [lines, old_length, step]
    target: tl.tensor,  # uint8 [lines, length, step], `count` samples in all
    table: tl.tensor,  # int32 [1 + taps, length]
    count: tl.int64,
    old_length: tl.int32,
    length: tl.int32,
    step: tl.int32,
    taps: tl.int32,
    FRACTION_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Lanes past the end repeat the last sample, which spares the loop its masks.
    sample = tl.minimum(index, count - 1)
    line, position, offset = sample // step // length, sample // step % length, sample % step

    weights = table + position
    inputs = source + (line * old_length + tl.load(weights)) * step + offset
    total = tl.full([BLOCK], 1 << (FRACTION_BITS - 1), tl.int32)
    while taps > 0:  # Not range(taps), which Triton 3.6's interpreter cannot run on numpy 2.4.
        weights += length
        total += tl.load(inputs).to(tl.int32) * tl.load(weights)
        inputs += step
        taps -= 1
    level = tl.minimum(tl.maximum(total >> FRACTION_BITS, 0), 255)
    tl.store(target + index, level.to(tl.uint8), mask=index < count)


@lru_cache(maxsize=32)
def _device_table(old_length: int, length: int, resample: int, device: torch.device) -> Tensor:
    """A column for each output position: the first input that it reads, then each tap's weight."""
    if resample == Resampling.NEAREST:
        first, weights = _nearest_taps(old_length, length)
    else:
        first, weights = _filter_taps(old_length, length, resample)
    fixed_point = weights * (1 << FRACTION_BITS) + np.copysign(0.5, weights)
    table = np.vstack([first, fixed_point], dtype=np.int32, casting="unsafe")
    return to_device(torch.from_numpy(table), device)


def _nearest_taps(old_length: int, length: int) -> tuple[Floats, Floats]:
    # A running sum, not a product: Pillow's rounding errors decide the ties.
    strides = np.full(length, old_length / length)
    strides[0] /= 2
    return np.floor(strides.cumsum()), np.ones((1, length))


def _filter_taps(old_length: int, length: int, resample: int) -> tuple[Floats, Floats]:
    radius, response = _FILTERS[resample]
    scale = old_length / length
    stretch = max(scale, 1.0)  # Shrinking widens the filter, against aliasing.
    centre = (np.arange(length) + 0.5) * scale
    start = np.floor(centre - radius * stretch + 0.5).clip(min=0)
    stop = np.floor(centre + radius * stretch + 0.5).clip(max=old_length)

    # Every position gets the same number of taps, all inside the image; the spare ones weigh 0.
    taps = int((stop - start).max())
    first = start.clip(max=old_length - taps)
    inputs = first + np.arange(taps)[:, None]
    weights = response((inputs - centre + 0.5) * (1 / stretch))
    weights *= (start <= inputs) & (inputs < stop)
    total = weights.sum(axis=0)
    return first, weights / np.where(total == 0, 1, total)


def _box(x: Floats) -> Floats:
    return np.where((x > -0.5) & (x <= 0.5), 1.0, 0.0)


def _triangle(x: Floats) -> Floats:
    return (1 - np.abs(x)).clip(min=0)


def _hamming(x: Floats) -> Floats:
    # Pillow has these two constants in single precision.
    window = np.float32(0.54) + np.float32(0.46) * np.cos(np.pi * x)
    return np.where(x == 0, 1.0, np.sinc(x) * window * (np.abs(x) < 1))


def _cubic(x: Floats) -> Floats:
    x = np.abs(x)
    near = (1.5 * x - 2.5) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, near, far * (x < 2))


def _lanczos(x: Floats) -> Floats:
    return np.sinc(x) * np.sinc(x / 3) * (np.abs(x) < 3)


_FILTERS: dict[int, tuple[float, Callable[[Floats], Floats]]] = {  # radius, response
    Resampling.BOX: (0.5, _box),
    Resampling.BILINEAR: (1.0, _triangle),
    Resampling.HAMMING: (1.0, _hamming),
    Resampling.BICUBIC: (2.0, _cubic),
    Resampling.LANCZOS: (3.0, _lanczos),
}
