"""What the interpreter cannot show: that the experts' kernels compile for real GPUs, and fit."""

import pytest

from tests.kernels.ahead_of_time import GPUS
from tests.kernels.test_compile import run_compiler


@pytest.mark.parametrize(
    ("capability", "formats"),
    [(86, "bf16 int4"), (89, "fp8 block_fp8"), (90, "bf16 int4 fp8 block_fp8")],
)
def test_every_variant_compiles_at_start_up_and_fits(capability, formats):
    reports = run_compiler("tests.kernels.experts.ahead_of_time", capability, *formats.split())
    for format, report in reports.items():
        assert report["compiled_late"] == [], format
        for kernel in report["kernels"]:
            assert kernel["shared_memory"] <= GPUS[capability].shared_memory, (format, kernel)
            assert not kernel["skips_its_wait"], (format, kernel)
            if kernel["name"] == "_product_kernel":
                assert kernel["copies_ahead"], format
                assert kernel["uses_wgmma"] == (capability == 90), format
