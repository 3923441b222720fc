"""Deferred and parked draws on real models, whose answers must not show when the masks came."""

from collections import defaultdict
from random import Random

import numpy as np
import pytest

from mmserve.engine.scheduler import Scheduler
from mmserve.ipc.masks import Mask
from mmserve.ipc.messages import Submit
from mmserve.runner.outcome import PendingOutcome
from mmserve.runner.runner import ModelRunner
from tests.engine.device import mask_after, path_after
from tests.engine.rig import request, text
from tests.runner.graphs_on_cpu import use_graphs
from tests.runner.in_process import engine_on, load

ROWS, LENGTH = 4, 24
ALLOWED = frozenset(range(40, 90))
BITS = sum(1 << id for id in ALLOWED).to_bytes(12, "little")
SAMPLING = {"new": LENGTH, "temperature": 1, "frequency_penalty": 0.5}


@pytest.fixture(params=["qwen3.5-moe", "gemma4-e"])
def loaded(request, checkpoint, monkeypatch):
    use_graphs(monkeypatch)
    sizes = {"max_running_requests": ROWS, "max_total_tokens": 1024, "chunked_prefill_size": 64}
    with load(checkpoint(request.param), **sizes) as store_and_runner:
        yield store_and_runner


def answers(store, runner, requests, is_on_time, mask_of=lambda id, ids: Mask(id, len(ids), BITS)):
    tokens, masks, latest = defaultdict(list), {}, {}

    def ask(id):
        ids = [token for token, _ in tokens[id]]
        is_known = id in latest and latest[id].at(len(ids), ids)
        if requests[id - 1].awaits_masks and len(ids) < LENGTH and not is_known:
            masks[id] = latest[id] = mask_of(id, ids)

    def receive(progress):
        assert not progress.failures and not progress.load.step_retries + progress.load.not_finite
        for token in progress.tokens:
            tokens[token.request].append((token.id, token.logprob))
        for id in dict.fromkeys(token.request for token in progress.tokens):
            ask(id)

    engine = engine_on(store, runner, receive)
    for id, each in enumerate(requests, 1):
        engine.submit(Submit(id, each))
        ask(id)
    while engine.turn() or masks:
        for id in [id for id in masks if is_on_time()]:
            engine.set_mask(masks.pop(id))
    return tokens


def test_late_masks_change_no_token(loaded):
    def requests(*constraints):
        return [
            request(text(5 + 9 * seed, 20), seed=seed, **SAMPLING, **constraint)
            for seed, constraint in enumerate((*constraints, {}))
        ]

    expected = answers(*loaded, requests(*[{"allowed_token_ids": ALLOWED}] * 3), None)
    assert [len(each) for each in expected.values()] == [LENGTH] * 4
    random = Random(0)
    for rate in 1, 0.4:
        guided = requests(*[{"grammar": True}] * 3)
        found = answers(*loaded, guided, lambda rate=rate: random.random() < rate)
        for id, answer in expected.items():
            np.testing.assert_allclose(found[id], answer, rtol=0, atol=1e-3)


def test_draws_that_have_their_masks_are_packed_while_the_others_wait(loaded, monkeypatch):
    def requests(**constraint):
        return [
            request(text(9, 20), seed=n, logit_bias={41 + n: 3}, **SAMPLING, **own)
            for n, own in enumerate([constraint, {}, constraint])
        ]

    def noting_draw(runner, plan, late):
        packed_early.append(set(runner._inputs._gathered.draws))
        draw(runner, plan, late)

    expected = answers(*loaded, requests(allowed_token_ids=ALLOWED), None)
    draw, packed_early = ModelRunner.draw, []
    monkeypatch.setattr(ModelRunner, "draw", noting_draw)
    monkeypatch.setattr(PendingOutcome, "is_done", lambda _: False)
    found = answers(*loaded, requests(grammar=True), lambda: True)
    assert packed_early.count({2}) > LENGTH // 2
    for id, answer in expected.items():
        np.testing.assert_allclose(found[id], answer, rtol=0, atol=1e-3)


def test_drafts_under_a_grammar_change_no_token_however_late_the_masks(loaded, monkeypatch):
    requests = [request(text(9, 20), seed=seed, grammar=True, **SAMPLING) for seed in range(3)]
    random, parked = Random(0), []

    def with_path(id, answer):
        guess = [token for token, _ in expected[id][len(answer) :]]
        guess.insert(random.choice([0, 0, 3, 9]), 50)
        return plain(id, answer)._replace(path=path_after(answer, guess))

    def plain(id, answer):
        return Mask(id, len(answer), mask_after(answer))

    expected = answers(*loaded, requests, lambda: True, plain)
    park = Scheduler.park
    monkeypatch.setattr(Scheduler, "park", lambda *a: parked.append(a[1]) or park(*a))
    monkeypatch.setattr(PendingOutcome, "is_done", lambda _: False)
    monkeypatch.setattr("mmserve.worker.sizing._fixed_tokens", lambda _: 256)
    for rate in 1, 0.5, 0.3:
        found = answers(*loaded, requests, lambda rate=rate: random.random() < rate, with_path)
        for id, answer in expected.items():
            np.testing.assert_allclose(found[id], answer, rtol=0, atol=1e-3)
    assert any(chunk.drafts for chunk in parked)
