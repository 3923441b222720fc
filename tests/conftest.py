import functools
import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Read when a kernel is defined, so it has to be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"

# Tiny models gain nothing from threads, whose spinning starves the other processes of a test.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny model by its name, and builds each only once."""
    from tests import checkpoints

    return functools.cache(lambda name: checkpoints.build(name, tmp_path_factory.mktemp(name)))
