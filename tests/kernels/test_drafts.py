from types import SimpleNamespace

import pytest
import torch

from mmserve.engine import drafts, plan
from mmserve_kernels.drafts import stream
from mmserve_kernels.drafts.accept import REJECTED, accept_torch, accept_triton
from mmserve_kernels.drafts.place import StepInputs, place_torch, place_triton
from mmserve_kernels.drafts.stream import STREAM_WORDS, Stream, Streams
from mmserve_kernels.sampling.row import OUTPUT_INDEX_WORD, ROW_WORDS, pack_row
from mmserve_kernels.sampling.sampler import sample_torch, sample_triton
from tests.kernels.precision import DEVICE, int32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
places = pytest.mark.parametrize("place", [place_torch, place_triton], ids=["twin", "kernel"])

ROW, ON_DEVICE = 1, -2


def streams_of(*live, newest=0, accepted=0):
    entries = int32([*live, [1 << 30] * STREAM_WORDS])
    return Streams(entries, int32([len(live)]), int32([7, newest, 7]), int32([9, accepted, 9]))


def placed(place, guess, source=ON_DEVICE, **state):
    """A stream at position 13 with four drafts, between two other tokens. Entries hold three."""
    heap = int32([5, 8, 20, 30, *guess])
    other = [0, 1, 50, 0]
    decodes = tuple(int32([other, [1, 3, 16, at], [4, 2, 18, at], other]) for at in (0, 2))
    slots = tuple(
        int32([-1, *range(16 * a + 13, 16 * a + 16), 16 * b, 16 * b + 1, -1])
        for a, b in ((5, 8), (20, 30))
    )
    positions = int32([49, *range(13, 18), 49])[:, None].repeat(1, 3)
    sampling = torch.zeros(7, ROW_WORDS, dtype=torch.int32, device=DEVICE)
    inputs = StepInputs(
        int32([3, source, 0, 0, 0, 0, 3]), positions, slots, decodes, sampling, heap
    )
    stream = Stream(1, 1, 5, ROW, "accepted" in state, 1, 0, 4, len(guess))
    place(streams_of(stream, **state), inputs, 16, 3)
    return inputs


@places
def test_a_stream_moves_on_by_what_it_accepted(place):
    inputs = placed(place, [1] * 9, accepted=2)
    assert inputs.positions.T.tolist() == [[49, 15, 16, 17, 18, 19, 49]] * 3
    assert inputs.sampling[:, OUTPUT_INDEX_WORD].tolist() == [0, 2, 2, 2, 2, 2, 0]
    assert [each[:, 2].tolist() for each in inputs.decodes] == [[50, 18, 20, 50]] * 2
    assert [each.tolist() for each in inputs.slots] == [
        [-1, 95, 128, 129, 130, 131, -1],
        [-1, 335, 480, 481, 482, 483, -1],
    ]


@places
@pytest.mark.parametrize(
    ("state", "drafts"),
    [
        pytest.param({"source": 10, "newest": 13}, [11, 12, 13, 12], id="known to the host"),
        pytest.param({"newest": 11}, [12, 13, 12, 15], id="as expected"),
        pytest.param({"newest": 13, "accepted": 2}, [12, 15, 16, 17], id="after drafts"),
        pytest.param({"newest": 13}, [12, 15, 16, 17], id="two dropped"),
        pytest.param({"newest": 10, "accepted": 1}, [11, 12, 13, 12], id="two inserted"),
        pytest.param({"newest": 99}, [12, 13, 12, 15], id="changed"),
        pytest.param({"newest": 12, "accepted": 2}, [15, 16, 17, 17], id="a tie, and the end"),
    ],
)
def test_drafts_are_what_follows_the_newest_token_in_the_guess(place, state, drafts):
    inputs = placed(place, [10, 11, 12, 13, 12, 15, 16, 17], **state)
    assert inputs.sources.tolist() == [3, state.get("source", ON_DEVICE), *drafts, 3]


@pytest.mark.parametrize("accept", [accept_torch, accept_triton], ids=["twin", "kernel"])
@pytest.mark.parametrize(
    ("drawn", "drawing", "kept"),
    [
        ([4, 4, 5, 6], 4, [4, 4, 5, 6]),
        ([4, 4, 2, 6], 4, [4, 4, 2]),
        ([1, 4, 5, 6], 4, [1]),
        ([4, -1, 5, 6], 4, [4, -1]),
        ([4, 4, 0, 0], 2, [4, 4]),
    ],
)
def test_drafts_hold_until_one_is_not_what_was_drawn(accept, drawn, drawing, kept):
    streams = streams_of(Stream(1, 1, 4, ROW, 0, 0, 1, 0, 0), accepted=9)
    out = int32([3, *drawn, 3])[:, None].repeat(1, 2)
    history, states = int32([[0] * 8] * 3), int32([[0, 0, 0, 1], [1, 0, 0, 4]])
    sampling = int32([[0 if at <= drawing else -1] * ROW_WORDS for at in range(6)])
    step = StepInputs(int32([3, ON_DEVICE, 4, 4, 5, 6]), None, (), (), sampling, None)
    accept(streams, step, out, history, states)
    assert out[:, 0].tolist() == [3, *kept, *[REJECTED] * (4 - len(kept)), 3]
    tokens = [max(token, 0) for token in kept]
    assert streams.last_tokens.tolist() == [7, tokens[-1], 7]
    assert streams.accepted.tolist() == [9, len(kept) - 1, 9]
    assert history.tolist() == [[0] * 8, [2 * tokens[1:].count(id) for id in range(8)], [0] * 8]
    assert states[:, 3].tolist() == [1, len(kept)]


@pytest.mark.parametrize("sample", [sample_torch, sample_triton], ids=["twin", "kernel"])
def test_penalties_count_the_drafts_before_a_draw_but_remember_none(sample):
    sampling = SimpleNamespace(
        **dict.fromkeys(["seed", "temperature", "top_k", "min_p", "presence_penalty"], 0),
        **dict.fromkeys(["top_p", "repetition_penalty", "frequency_penalty"], 1),
    )
    rows = b"".join(
        pack_row(sampling, row=ROW, output_index=depth, bias_start=0, bias_count=0, depth=depth)
        for depth in range(4)
    )
    rows = torch.frombuffer(bytearray(rows), dtype=torch.int32).to(DEVICE).view(4, ROW_WORDS)
    logits = torch.tensor([[0.0, 1.5, 0.2] + [-9] * 13] * 4, device=DEVICE)
    history, last_tokens, out = int32([[0] * 16] * 2), int32([0, 0]), int32([[0, 0]] * 4)
    has_token = torch.ones(16, dtype=torch.bool, device=DEVICE)
    sample(logits, rows, int32([0]), history, has_token, int32([9, 1, 1, 2]), last_tokens, out)
    assert out[:, 0].tolist() == [1, 1, 2, 0]
    assert (last_tokens[ROW], history[ROW].tolist()) == (1, [0, 2] + [0] * 14)


def test_the_engine_which_may_import_no_tensors_has_the_kernels_numbers():
    engines = plan.REJECTED, drafts.MAX_GUESS, 1 + drafts.MAX_DRAFTS
    assert engines == (REJECTED, stream.MAX_GUESS, stream.MAX_WIDTH)
