"""Drafts change no token of real models, with steps overlapped as they are on a GPU."""

from array import array
from collections import defaultdict
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from mmserve.engine import drafts
from mmserve.engine.lookup import Guess
from mmserve.ipc.masks import Mask
from mmserve.ipc.messages import Submit
from mmserve.request import Source
from mmserve.runner import verifier
from mmserve.runner.outcome import PendingOutcome
from mmserve_kernels.drafts.accept import accept_triton
from mmserve_kernels.drafts.place import place_triton
from tests.engine.rig import request, text
from tests.runner.graphs_on_cpu import use_graphs
from tests.runner.in_process import engine_on, load

LENGTH = 60
FEW = frozenset(range(40, 48))
SAMPLINGS = [
    {},
    {"temperature": 1, "top_k": 20, "top_p": 0.9, "logprob_token_ids": (7, 50)},
    {"allowed_token_ids": FEW, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    {"stop_token_ids": frozenset([41]), "logit_bias": {41: 50}, "min_new_tokens": 40},
    {"temperature": 1, "logit_bias": {41: 50, 42: 48}, "no_repeat_ngram_size": 12},
    {"temperature": 1, "grammar": True},
]
REQUESTS = [
    replace(request(text(5 + 7 * seed, 20), new=LENGTH, seed=seed, **each), top_logprobs=seed % 3)
    for seed, each in enumerate(SAMPLINGS)
]


def answers(store, runner, requests, known, monkeypatch):
    """Guesses come from the `known` answers, with a token in eight dropped, doubled or changed."""

    class Lookup:
        def __init__(self, request):
            self._start, random = request.prompt_length, Random(0)
            answer = known.get(requests.index(request) + 1, ())
            self._slips = [random.choice([[t.id]] * 21 + [[], [t.id] * 2, [3]]) for t in answer]

        def guess(self, tokens, most):
            ids = [id for slip in self._slips[len(tokens) - self._start :] for id in slip]
            return Guess(array("i", ids[:most]), Source.NGRAM, 0) if ids else None

    monkeypatch.setattr(drafts, "Lookup", Lookup)
    monkeypatch.setattr(PendingOutcome, "is_done", lambda _: False)
    tokens, loads = defaultdict(list), []

    def receive(progress):
        assert not progress.failures and not progress.load.step_retries + progress.load.not_finite
        loads.append(progress.load)
        for token in progress.tokens:
            tokens[token.request].append(token)

    engine = engine_on(store, runner, receive)
    for id, each in enumerate(requests, 1):
        engine.submit(Submit(id, each))
    while True:
        for id in (id for id, each in enumerate(requests, 1) if each.awaits_masks):
            engine.set_mask(Mask(id, len(tokens[id]), b"\0\0\0\0\0\xff"))
        if not engine.turn():
            return tokens, loads[-1]


def assert_same(found, expected):
    assert [(t.id, t.finish) for t in found] == [(t.id, t.finish) for t in expected]
    for ours, theirs in zip(found, expected, strict=True):
        logprobs = [
            [t.logprob, *(value for _, value in t.top or ()), *array("f", t.labels)]
            for t in (ours, theirs)
        ]
        np.testing.assert_allclose(*logprobs, rtol=0, atol=1e-3)


def counts(answer):
    verified = [token.drafts for token in answer if token.drafts]
    return sum(each.accepted for each in verified), sum(each.rejected for each in verified)


@pytest.fixture(autouse=True)
def cheap_tokens(monkeypatch):
    monkeypatch.setattr("mmserve.worker.sizing._fixed_tokens", lambda _: 256)


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5-moe", "gemma3-text", "gemma4-e"])
def test_every_way_of_drawing_also_after_preemption(checkpoint, family, monkeypatch):
    use_graphs(monkeypatch)
    sizes = {"max_running_requests": 48, "max_total_tokens": 400, "chunked_prefill_size": 64}
    with load(checkpoint(family), **sizes) as loaded:
        expected, _ = answers(*loaded, REQUESTS, {}, monkeypatch)
        found, last_load = answers(*loaded, REQUESTS, expected, monkeypatch)
    assert last_load.preemptions
    for id, asked in enumerate(REQUESTS, 1):
        assert counts(expected[id]) == (0, 0)
        assert_same(found[id], expected[id])
        assert asked.awaits_masks or counts(found[id])[0]
    assert sum(counts(answer)[1] for answer in found.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3-text"])
def test_the_kernels_at_both_ends_of_a_step(checkpoint, family, monkeypatch):
    """The others have tests of their own, and are too slow in the interpreter."""
    monkeypatch.setattr(verifier, "place", place_triton)
    monkeypatch.setattr(verifier, "accept", accept_triton)
    with load(checkpoint(family), max_running_requests=2, max_total_tokens=400) as loaded:
        expected, _ = answers(*loaded, REQUESTS[1:3], {}, monkeypatch)
        found, _ = answers(*loaded, REQUESTS[1:3], expected, monkeypatch)
    for id, answer in expected.items():
        assert_same(found[id], answer)
        assert all(counts(found[id]))
