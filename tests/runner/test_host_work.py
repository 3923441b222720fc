"""What one call asks for must not slow the loop that makes everyone's tokens."""

import time
import timeit
from types import SimpleNamespace

import pytest
import torch

from mmserve.engine.plan import Chunk
from mmserve.engine.sequence import Sequence
from mmserve.models.loading.config import read_spec
from mmserve.request import MAX_LOGIT_BIASES
from mmserve.runner.buckets import Buckets
from mmserve.runner.inputs import Inputs
from mmserve.runner.outcome import PendingOutcome
from mmserve.runner.rows import RowStates
from mmserve.settings import Settings
from tests.engine.rig import request, text

ROWS = 128


def cost(work):
    """In this thread's own processor time, which other load does not change."""
    return min(timeit.repeat(work, timer=time.thread_time, repeat=5, number=10))


@pytest.mark.parametrize(
    "most",
    [
        {"logit_bias": dict.fromkeys(range(MAX_LOGIT_BIASES), 1.0)},
        {"allowed_token_ids": frozenset(range(256))},
    ],
    ids=min,
)
def test_long_lists_of_tokens_cost_a_step_little_more_than_none(checkpoint, most):
    folder = checkpoint("llama")
    store = SimpleNamespace(
        spec=read_spec(Settings(model_path=str(folder)), folder),
        plan=SimpleNamespace(rows=ROWS, most_tokens=ROWS),
        features=torch.empty(1, 1),
        device=torch.device("cpu"),
    )
    inputs = Inputs(store, Buckets(ROWS, ROWS, 1, False), RowStates())

    def cost_with(sampling):
        asked = request(text(1), **sampling)
        chunks = [Chunk(Sequence(id, asked), 0, 1, 2, True, 2) for id in range(ROWS)]
        for row, chunk in enumerate(chunks):
            chunk.sequence.row = row
            chunk.sequence.pages.append(1)
        return cost(lambda: inputs.upload(chunks, with_draws=True))

    assert cost_with(most) < 10 * cost_with({})


def test_a_prompts_scores_are_read_faster_than_a_tensor_is_indexed():
    outcome = PendingOutcome(torch.device("cpu"))
    logits, positions = torch.zeros(512, 4), list(range(512))
    outcome.add_scores(Sequence(1, request(text(1))), positions, torch.zeros(512).long(), logits)
    assert [score.position for score in outcome.wait().scores[1]] == positions
    assert cost(outcome.wait) < cost(lambda: [logits[at].tolist() for at in positions])
