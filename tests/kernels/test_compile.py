"""What the interpreter cannot show: that the kernels compile for real GPUs, and fit them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.ahead_of_time import GPUS


@pytest.mark.parametrize("capability", GPUS)
def test_kernels_compile_once_and_fit(capability):
    printed = subprocess.run(
        [sys.executable, "-m", "tests.kernels.ahead_of_time", str(capability)],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    launches = [json.loads(line) for line in printed.splitlines()]
    kernels = {launch["name"]: launch for launch in launches}

    assert len({launch["hash"] for launch in launches}) == len(kernels) == 6
    for name, kernel in kernels.items():
        assert kernel["shared_memory"] <= GPUS[capability].shared_memory, name
        assert kernel["stores_vectors"], name
    assert kernels["_decode_kernel"]["copies_ahead"]
    assert kernels["_prefill_kernel"]["copies_ahead"]
    assert kernels["_prefill_kernel"]["uses_wgmma"] == (capability == 90)
