"""What the interpreter cannot show: that the kernels compile for real GPUs, and fit them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests import CHECKOUT
from tests.kernels.ahead_of_time import GPUS

# The assembler still checks every instruction. Optimising them does not change shared memory.
QUICKLY = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1", "TRITON_INTERPRET": "0"}
STORE_VECTORS = (
    *("_embed_kernel", "_rms_norm_kernel", "_gated_activation_kernel", "_rope_and_store_kernel"),
    *("_prefill_kernel", "_decode_kernel", "_unpack_kernel"),
)


def run_compiler(module, *arguments):
    """Its JSON record. It needs a process of its own, since here kernels are interpreted."""
    printed = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=CHECKOUT,
        env=os.environ | QUICKLY,
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    return json.loads(printed.splitlines()[-1])


def test_every_shape_compiles_at_start_up_and_fits_each_gpu():
    compile_for = partial(run_compiler, "tests.kernels.ahead_of_time")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for capability, report in zip(GPUS, pool.map(compile_for, GPUS), strict=True):
            print(f"sm_{capability}")
            check(capability, report)


def check(capability, report):
    assert report["compiled_late"] == []
    for kernel in report["kernels"]:
        assert kernel["shared_memory"] <= GPUS[capability].shared_memory, kernel
        assert not kernel["skips_its_wait"], kernel

    # The first variant of each is the one for bf16.
    first = {kernel["name"]: kernel for kernel in reversed(report["kernels"])}
    for name in STORE_VECTORS:
        assert first[name]["stores_vectors"], name
    assert first["_decode_kernel"]["copies_ahead"]
    for name in (
        "_prefill_kernel",
        "_segment_kernel",
        "_int4_kernel",
        *["_fp8_kernel", "_fp8_block_kernel"] * (capability >= 89),
    ):
        assert first[name]["copies_ahead"], name
        assert first[name]["uses_wgmma"] == (capability == 90), name
