"""A server with drafts gives the answers of one without, whatever becomes of its workers."""

from itertools import product

import pytest
from transformers import AutoTokenizer

from tests.api.traffic import CHAT, user
from tests.models.lora.making import make_adapter
from tests.parity.comparing import DEVICE, TOLERANCE
from tests.runner.parallel.traffic import ONE_DEVICE
from tests.servers import serve

SIZES = "--dtype=float32", "--max-total-tokens=2048", "--max-running-requests=4"
NEVER_DRAWN = {"raise": "1", "nan": "2", "exit": "3"}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3.5")


@pytest.fixture(scope="module")
def ids(model):
    return AutoTokenizer.from_pretrained(model).convert_tokens_to_ids


@pytest.fixture(scope="module")
def flags(model, tmp_path_factory):
    adapter = make_adapter(model, tmp_path_factory.mktemp("adapter"))
    return *SIZES, "--lora-paths", f"tuned={adapter}"


@pytest.fixture(scope="module")
def ask(ids):
    """The tiny model may write only letters, so that its text gives the same tokens again."""
    body = {"messages": user("Hi"), "max_tokens": 60, "seed": 1, "frequency_penalty": 0.3}
    body |= {"allowed_token_ids": ids(list("abcdefghijklmnopqrstuvwxyz")), "logprobs": True}

    def ask(server, prediction=None, **fields):
        if prediction:
            fields["prediction"] = {"type": "content", "content": prediction}
        response = server.post({"model": "tuned"} | body | fields, CHAT)
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return choice["message"]["content"], logprobs

    return ask


def drafts(server, result):
    return server.metrics()["mmserve_draft_tokens_total", result, "prediction"]


@pytest.fixture(scope="module")
def plain(model, flags, ask):
    """The whole answer, and the same up to a stop string."""
    with serve(model, *flags, "--disable-speculation", device=DEVICE) as server:
        text, logprobs = ask(server)
        stopped, its_logprobs = ask(server, text, stop=text[40:44])
        assert drafts(server, "accepted") == drafts(server, "rejected") == 0
    return [
        (text, pytest.approx(logprobs, abs=TOLERANCE)),
        (stopped, pytest.approx(its_logprobs, abs=TOLERANCE)),
    ]


def test_two_ranks_with_an_adapter_and_a_stop_string(model, flags, ask, plain):
    text = plain[0][0]
    with serve(model, *flags, "--tp-size=2", device=ONE_DEVICE) as server:
        assert ask(server, text[:20] + "XY" + text[23:]) == plain[0]
        assert drafts(server, "accepted") > 30 and drafts(server, "rejected") > 0
        assert ask(server, text, stop=text[40:44]) == plain[1]
        assert server.info()["engine_restarts"] == 0
        server.assert_everything_came_back()


def test_a_fatal_token_that_is_only_a_draft_harms_nobody(model, flags, ask, plain, ids):
    text = plain[0][0]
    faults = [f"--inject-fault={kind}:{ids(digit)}" for kind, digit in NEVER_DRAWN.items()]
    with serve(model, *flags, *faults, device=DEVICE) as server:
        # A place at the start of a step is never drafted, and where steps start varies by device.
        for digit, at in product(NEVER_DRAWN.values(), (30, 33)):
            assert ask(server, text[:at] + digit + text[at + 1 :]) == plain[0]
        counts = server.metrics()
    for kind in "step_error", "not_finite", "worker_death":
        assert counts["mmserve_faults_total", kind] >= 1, kind
    assert counts["mmserve_convictions_total"] == 0
