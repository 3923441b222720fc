import pytest
import torch

from mmserve_kernels.deltanet.batch import NO_STATE
from mmserve_kernels.deltanet.operands import Scratch, Sizes, States
from mmserve_kernels.deltanet.rule import (
    absorb_torch,
    absorb_triton,
    gated_delta_rule,
    gated_delta_rule_torch,
    gated_delta_rule_triton,
    scratch_bytes,
)
from mmserve_kernels.deltanet.shapes import scan_shapes
from mmserve_kernels.device import device_limits
from tests.kernels.deltanet.steps import UNWRITTEN, Entry, expected_of, first_tokens, make_step
from tests.kernels.precision import DEVICE, SERVING_DTYPE, assert_identical, every_dtype, int32

both = pytest.mark.parametrize(
    "rule", [gated_delta_rule_torch, gated_delta_rule_triton], ids=["twin", "kernels"]
)

TINY = Sizes(key_heads=1, value_heads=2, key_size=16, value_size=32, conv_size=4)
MIXED = [
    Entry(1, 1),
    Entry(2, 2, (64, 5, 64, 30), {1: 3}),
    Entry(NO_STATE, 4),
    Entry(NO_STATE, 0, (1, 1, 17), {0: 5, 2: 6}),
    Entry(7, 8),
    Entry(7, 9, (2,)),
    Entry(10, 10, (1, 1), {0: 11}),
]
SHORT = [Entry(0, 0), Entry(1, 1, (1, 40), {0: 2})]


def assert_matches(step, expected):
    out, states = expected
    assert_identical(step.states.conv.float(), states.conv)
    written = (out != UNWRITTEN).any(1)
    assert_identical(step.out[~written].float(), out[~written])
    if step.out.dtype == torch.float32:
        actual, wanted = (step.out, step.states.recurrent), (out, states.recurrent)
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
        return
    # The norm magnifies a head whose terms nearly cancel, so no bound holds for each element.
    # Typical errors are half an epsilon.
    for actual, wanted in (
        (step.out[written], out[written]),
        *zip(step.states.recurrent, states.recurrent, strict=True),
    ):
        assert_identical(actual.isnan(), wanted.isnan())
        error, size = (actual - wanted).nan_to_num(0).norm(), wanted.nan_to_num(0).norm()
        assert error <= 2 * torch.finfo(step.out.dtype).eps * size


def check(rule, entries, step):
    expected = expected_of(entries, step)
    rule(*step)
    assert_matches(step, expected)


@both
@every_dtype
def test_a_mixed_step_matches_transformers(rule, dtype):
    check(rule, MIXED, make_step(MIXED, TINY, dtype))


@both
@pytest.mark.parametrize(
    "sizes",
    [Sizes(2, 6, 32, 16, 4), Sizes(1, 1, 24, 40, 5), Sizes(1, 1, 8, 8, 2)],
    ids=lambda sizes: "-".join(map(str, sizes)),
)
def test_other_sizes(rule, sizes):
    check(rule, SHORT, make_step(SHORT, sizes, SERVING_DTYPE))


@pytest.mark.parametrize(
    ("rule", "absorb"),
    [(gated_delta_rule_torch, absorb_torch), (gated_delta_rule_triton, absorb_triton)],
    ids=["twin", "kernels"],
)
@pytest.mark.parametrize(
    "sizes", [TINY, pytest.param(Sizes(16, 32, 128, 128, 4), marks=pytest.mark.gpu)]
)
@every_dtype
def test_a_state_takes_only_the_drafts_that_were_accepted(rule, absorb, sizes, dtype):
    entries = [Entry(0, 0, drafts=5), Entry(1, 2, drafts=5), Entry(3, 3), Entry(4, 4, drafts=2)]
    step = make_step(entries, sizes, dtype)
    out, _ = expected_of(entries, step)
    before = States(*(pool.to(torch.float32, copy=True) for pool in step.states))
    kept = [4, 1, 1, 3]
    _, after = expected_of(entries, step, kept)
    rule(*step)
    assert_matches(step, (out, before))
    step.batch.decodes[:4, 3] = int32(kept)
    absorb(step.qkvz[:, : sizes.channels], *step[1:-1])
    assert_matches(step, (out, after))


@pytest.mark.gpu
@pytest.mark.parametrize("value_heads", [32, 48])
def test_the_sizes_of_real_models(value_heads):
    entries = [*MIXED, Entry(12, 12, (64,) * 12 + (32,), {7: 13})]
    entries += [Entry(slot, slot) for slot in range(14, 50)]
    step = make_step(entries, Sizes(16, value_heads, 128, 128, 4), torch.bfloat16)
    check(gated_delta_rule_triton, entries, step)


@pytest.mark.parametrize("kilobytes", [0, 99, 227])
def test_the_scan_with_any_shared_memory(kilobytes, monkeypatch):
    sizes, dtype = Sizes(1, 1, 128, 128, 4), torch.float16
    if kilobytes * 1024 > device_limits(torch.device(DEVICE)).shared_memory and DEVICE == "cuda":
        pytest.skip("needs a larger GPU")
    shapes = scan_shapes(sizes, dtype, kilobytes * 1024)
    monkeypatch.setattr("mmserve_kernels.deltanet.rule.scan_shapes", lambda *_: shapes)
    entries = [Entry(0, 0, (64, 9), {0: 1})]
    check(gated_delta_rule_triton, entries, make_step(entries, sizes, dtype, spare=0))


@both
@every_dtype
def test_a_repeated_token_that_is_never_forgotten(rule, dtype):
    """As in a blank image. Equal keys, written in full, make the hardest system to solve."""
    entries = [Entry(0, 0, (64, 64))]
    step = make_step(entries, TINY, dtype)
    step.qkvz[1:-1] = step.qkvz[1].clone()
    step.ba[:, : TINY.value_heads], step.ba[:, TINY.value_heads :] = 6, -12
    check(rule, entries, step)


@both
def test_decays_too_strong_for_a_float(rule):
    step = make_step(SHORT, TINY, torch.float16)
    step.ba[::3, TINY.value_heads :] = 100
    check(rule, SHORT, step)


@both
@pytest.mark.parametrize("entries", [[Entry(0, 0)], [Entry(0, 0, (3,))]], ids=["decode", "run"])
def test_a_capacity_may_be_zero(rule, entries):
    check(rule, entries, make_step(entries, TINY, torch.float16, spare=0))


def test_more_decodes_than_the_twin_takes_at_once():
    entries = [Entry(slot, slot) for slot in range(11)]
    check(gated_delta_rule_torch, entries, make_step(entries, TINY, torch.float16))


@both
def test_with_counts_of_zero_nothing_is_written(rule):
    step = make_step(MIXED, TINY, SERVING_DTYPE)
    before = [tensor.clone() for tensor in (step.out, *step.states)]
    step.batch.counts.zero_()
    rule(*step)
    assert_identical([step.out, *step.states], before)


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_sequence_that_is_not_finite_harms_no_other(rule):
    entries = [Entry(0, 0, (3,)), Entry(1, 1, (9,)), Entry(2, 2, (2,)), Entry(3, 3), Entry(4, 4)]
    clean, poisoned = (make_step(entries, TINY, torch.float16) for _ in range(2))
    firsts = first_tokens(entries)
    rows, slots = [*range(firsts[1], firsts[1] + 9), firsts[3]], [1, 3]
    poisoned.qkvz[rows], poisoned.ba[rows] = torch.inf, torch.nan
    for pool in poisoned.states:
        pool[slots] = torch.nan

    rule(*clean)
    rule(*poisoned)

    assert poisoned.out[rows].isnan().all()
    poisoned.out[rows] = clean.out[rows]
    for pool, clean_pool in zip(poisoned.states, clean.states, strict=True):
        pool[slots] = clean_pool[slots]
    assert_identical((poisoned.out, poisoned.states), (clean.out, clean.states))


def test_strided_states_are_refused():
    step = make_step(SHORT, TINY, SERVING_DTYPE)
    states = step.states._replace(conv=step.states.conv[::2])
    with pytest.raises(ValueError, match="contiguous"):
        gated_delta_rule(*step._replace(states=states))


def test_scratch_bytes_is_what_a_call_allocates():
    scratch = Scratch.empty(torch.empty(100, 1, dtype=torch.float16), 7, TINY)
    assert scratch_bytes(100, 7, *TINY[:4], 2) == sum(tensor.nbytes for tensor in scratch)
    assert scratch_bytes(100, 0, *TINY[:4], 2) == 0
