from tests.kernels.deltanet.ahead_of_time import TARGETS
from tests.kernels.test_compile import run_compiler

DECODES = ["decode"] * 3  # of one token, of drafts, and of those that were accepted
NAMES = [f"_delta_{name}_kernel" for name in ("conv", "solve", "scan", "finish", *DECODES)]


def test_each_kernel_compiles_once_and_fits_each_gpu():
    reports = run_compiler("tests.kernels.deltanet.ahead_of_time")
    for (_, kilobytes, dtype), kernels in zip(TARGETS, reports, strict=True):
        assert [kernel["name"] for kernel in kernels] == NAMES
        for kernel in kernels:
            assert kernel["shared_memory"] <= kilobytes * 1024, kernel
            assert not kernel["skips_its_wait"], kernel
        _, solve, scan, *_, of_drafts, _ = kernels
        # That one stores no state, and its output is a value for each thread.
        assert all(kernel["stores_vectors"] for kernel in kernels if kernel is not of_drafts)
        assert scan["copies_ahead"] == (dtype == "bfloat16")
        if kilobytes == 227:
            assert solve["uses_wgmma"] and scan["uses_wgmma"]
