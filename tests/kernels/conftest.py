import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

_DTYPES = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}


def convert_as_a_gpu(data, source, target, rounding):
    """The interpreter's own FP8 casts drop a rounding's carry, do not saturate, and lose NaN."""
    values = torch.from_numpy(np.array(data).reshape(-1)).view(_DTYPES[source]).float()
    if target.is_fp8():
        values = values.clamp(-448, 448)
    bits = values.to(_DTYPES[target]).view(getattr(torch, f"uint{target.primitive_bitwidth}"))
    return bits.numpy().reshape(data.shape)


@pytest.fixture
def faithful_fp8(monkeypatch):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    monkeypatch.setattr(interpreter, "_convert_float", convert_as_a_gpu)
