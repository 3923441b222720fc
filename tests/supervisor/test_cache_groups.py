"""A state cannot absorb a token twice, and a freed window page is gone: yet no fault shows."""

from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import pytest

from tests.checkpoints import spelt
from tests.supervisor import rig
from tests.supervisor.rig import POISON, SAMPLER_POISON, error_of, poisoned
from tests.supervisor.streams import BYSTANDERS, CONSTRAINED, HARMLESS, unharmed


@pytest.fixture(scope="module", params=["qwen3.5-moe", "gemma4-e", "mistral-window"])
def hybrid(request, checkpoint):
    """The server, its bystanders, and their answers from before the first fault."""
    faults = [f"{kind}:{token}" for kind, token in POISON.items()]
    faults += [f"{kind}:sampler:{token}" for kind, token in SAMPLER_POISON.items()]
    with rig.serve_with_standby(checkpoint(request.param), "--inject-fault", *faults) as server:
        bodies = []
        for body in [*BYSTANDERS, CONSTRAINED]:
            if body.get("text"):
                body = body | {"text": spelt(body["text"], server.model_type)}
            if server.model_type != "mistral" or not body.get("image_data"):
                bodies.append(
                    body | {"sampling_params": body["sampling_params"] | {"max_new_tokens": 150}}
                )
        with ThreadPoolExecutor() as pool:
            answers = [response.json() for response in pool.map(server.post, bodies)]
        yield server, bodies, answers


@pytest.mark.parametrize(
    ("kind", "poisons"),
    [
        *(("raise", SAMPLER_POISON), ("oom", SAMPLER_POISON)),
        *(("nan", POISON), ("exit", POISON), ("scribble", POISON)),
    ],
    ids=["exception", "out of memory", "NaN", "death", "scribble"],
)
def test_bystanders_tokens_are_unchanged(hybrid, kind, poisons):
    """The sampler's faults come when every layer has written its cache."""
    server, bodies, answers = hybrid
    since = rig.Since(server)
    with unharmed(server, answers, bodies=bodies):
        error_of(server.post(poisoned(kind, "culprit", poisons)), 422)
    assert since.restarts == (2 if kind in ("exit", "scribble") else 0)
    server.assert_everything_came_back()


def test_a_long_answers_latest_pages_and_snapshot_outlive_its_worker(hybrid):
    server, *_ = hybrid
    rig.wait_for_standby(server)
    long = HARMLESS | {"max_new_tokens": 560, "temperature": 1.0, "sampling_seed": 3}
    answer = server.generate(
        sampling=long | {"allowed_token_ids": list(range(60, 90))}, input_ids=[70]
    )["output_ids"]
    again = {"sampling": HARMLESS, "input_ids": [70, *answer]}
    cold = server.generate(**again, cache_salt="apart")
    rig.wait_for_successor(server, rig.send_signal(server, "engine", SIGKILL))
    warm = server.generate(**again)
    assert warm["meta_info"]["cached_tokens"] >= 512
    assert warm["output_ids"] == cold["output_ids"]


def test_a_nan_further_back_than_any_window_is_seen_and_never_shared(hybrid):
    server, *_ = hybrid
    shared = list(range(93, 53, -1))
    culprit, sharer = [*shared, POISON["nan"], *[70] * 300], [*shared, 60]
    error_of(server.post({"input_ids": culprit, "sampling_params": {"max_new_tokens": 1}}), 422)
    assert server.generate(sampling=HARMLESS, input_ids=sharer)["meta_info"]["cached_tokens"] == 0
