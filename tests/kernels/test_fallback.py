"""A kernel that does not fit gives way at start-up. The device here refuses what it is told to."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources

from mmserve_kernels import device, fallback
from mmserve_kernels.attention import prefill
from mmserve_kernels.attention.paged import paged_attention
from mmserve_kernels.matmul import int4
from tests.kernels.attention.test_paged import assert_attends, make_step
from tests.kernels.matmul.test_int4 import INPUTS, product, random_weight
from tests.kernels.precision import DEVICE, assert_product_is_close, normal

HERE = torch.device(DEVICE)


@pytest.fixture(autouse=True)
def fresh_device(monkeypatch):
    monkeypatch.setattr(fallback, "_runs_kernels", lambda _: True)
    monkeypatch.setattr(fallback, "_failed_kernels", set())
    monkeypatch.setattr(fallback, "_failed_shapes", set())


@pytest.fixture
def refuse(monkeypatch):
    """Makes a kernel's launches fail if they meet a condition. Returns the list of all launches."""

    def refuse(kernel, condition, error=None):
        run, launches = kernel.run, []

        def run_unless(*args, **options):
            launches.append(options)
            if condition(options):
                raise error or OutOfResources(1 << 20, 99 << 10, "shared memory")
            return run(*args, **options)

        monkeypatch.setattr(kernel, "run", run_unless)
        return launches

    return refuse


def test_a_shape_gives_way_to_a_smaller_one_for_good(refuse, caplog):
    (weight, _), x = random_weight(32), normal(40, INPUTS, dtype=torch.float16)
    launches = refuse(int4._int4_kernel, lambda options: options["BLOCK_ROWS"] > 32)
    with fallback.trial(HERE):
        product(int4.int4_linear, x, weight)
    out = product(int4.int4_linear, x, weight)

    assert_product_is_close(out, product(int4.int4_linear_torch, x, weight))
    assert [launch["BLOCK_ROWS"] for launch in launches] == [64, 32, 32]
    assert len(caplog.messages) == 1 and "shared memory" in caplog.text
    assert not fallback.uses_twins()


def test_attention_is_right_in_its_smallest_shape(refuse, caplog):
    refuse(prefill._prefill_kernel, lambda options: options["num_stages"] > 1)
    step = make_step([(40, 50), (1, 20)])
    with fallback.trial(HERE):
        assert_attends(step.run(paged_attention), step.dense_reference())
    assert "prefill attention" in caplog.text and not fallback.uses_twins()


def test_a_kernel_with_no_shape_left_gives_way_to_its_twin(refuse, caplog):
    launches = refuse(prefill._prefill_kernel, lambda _: True)
    step = make_step([(40, 50), (1, 20)])
    with fallback.trial(HERE):
        step.run(paged_attention)
    assert_attends(step.run(paged_attention), step.dense_reference())
    assert len(launches) == 2
    assert fallback.uses_twins() and "its slower twin" in caplog.messages[-1]


def test_neither_a_failure_in_a_step_nor_a_lack_of_memory_is_forgiven(refuse):
    step = make_step([(4, 4)])
    refuse(prefill._prefill_kernel, lambda _: True)
    with pytest.raises(OutOfResources):
        step.run(paged_attention)
    refuse(prefill._prefill_kernel, lambda _: True, torch.OutOfMemoryError())
    with fallback.trial(HERE), pytest.raises(torch.OutOfMemoryError):
        step.run(paged_attention)
    assert not fallback.uses_twins()


def test_a_shape_that_launches_but_exceeds_the_limit_gives_way():
    limit, launched = device.device_limits(HERE).shared_memory, []

    def launch(shared):
        launched.append(shared)
        return SimpleNamespace(metadata=SimpleNamespace(shared=shared))

    with fallback.trial(HERE):
        fallback.launch_first("kernel", [limit + 1, limit, 0], launch, HERE)
    assert launched == [limit + 1, limit]


@pytest.mark.parametrize(("forced", "kilobytes"), [("", 227), ("99", 99), ("500", 227)])
def test_the_limit_can_be_lowered(monkeypatch, forced, kilobytes):
    properties = {"multiprocessor_count": 132, "max_shared_mem": 227 * 1024}
    utils = SimpleNamespace(get_device_properties=lambda _: properties)
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils))
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setenv(device.LIMIT_VARIABLE, forced)
    limits = device.device_limits.__wrapped__(torch.device("cuda", 0))
    assert limits.shared_memory == kilobytes * 1024
    assert limits.is_like_hopper == (kilobytes == 227)
