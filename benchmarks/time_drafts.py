"""Times steps that verify drafts against plain ones, on an engine in this process.

    python -m benchmarks.time_drafts MODEL [STREAMSxDRAFTS ...]

Weights are random, and a bias makes every draft right. With 0 drafts the answers are noise, which
shows what looking for drafts in vain costs. The host's work is in the time.
"""

import os
import sys
import time
from array import array
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from mmserve.engine import drafts
from mmserve.engine.drafter import Drafter
from mmserve.engine.engine import Engine
from mmserve.engine.lookup import Guess
from mmserve.ipc.messages import Boot, Progress, Submit
from mmserve.ipc.recorder import Recorder
from mmserve.models.loading.config import read_spec
from mmserve.request import Request, Sampling, Source
from mmserve.runner.runner import ModelRunner
from mmserve.runner.store import Store
from mmserve.settings import Settings
from mmserve.worker.sizing import build_scheduler

CONTEXT, TOKEN = 1000, 5
CASES = ["1x0", "1x4", "1x15", "16x3", "16x15", "64x0"]

Loaded = tuple[Store, ModelRunner]


def load(model: str) -> Loaded:
    settings = Settings(model_path=model, load_format="dummy", max_total_tokens=131072)
    store = Store.load(Boot(settings, read_spec(settings, Path(model))), SimpleNamespace(send=id))
    runner = ModelRunner(store)
    runner.warm_up(with_graphs=True)
    while runner.graphs_to_capture:
        runner.capture_graph()
    return store, runner


def step_times(
    loaded: Loaded, streams: int, tokens_each: int, steps: int, **sampling: Any
) -> list[float]:
    """The seconds between steps in which every stream gained so many tokens."""
    (store, runner), times = loaded, []

    def receive(progress: Progress) -> None:
        assert not (progress.failures or progress.load.step_retries or progress.load.not_finite)
        if len(progress.tokens) == streams * tokens_each:
            times.append(time.perf_counter())

    recorder = Recorder(descriptor := Recorder.allocate(store.plan.rows))
    os.close(descriptor)
    engine = Engine(build_scheduler(store, reuse_prefixes=False), runner, recorder, receive)
    prompt = array("i", range(CONTEXT)).tobytes()
    for id in range(1, streams + 1):
        own = Sampling(max_new_tokens=CONTEXT, seed=id, **sampling)
        engine.submit(Submit(id, Request(prompt=prompt, sampling=own)))
    while len(times) <= steps and engine.turn():
        pass
    engine.settle()
    return [later - earlier for earlier, later in pairwise(times)]


def with_right_drafts(loaded: Loaded, streams: int, count: int) -> float:
    guess = Guess(array("i", [TOKEN] * (drafts.MAX_GUESS - 1)), Source.NGRAM, 0)
    with (
        patch.object(drafts.Lookup, "guess", lambda *_: guess),
        patch.object(drafts.Odds, "chances", lambda _, least, most: [1.0] * min(count, most)),
    ):
        return median(step_times(loaded, streams, 1 + count, 24, logit_bias={TOKEN: 100}))


def with_none(loaded: Loaded, streams: int) -> float:
    return mean(step_times(loaded, streams, 1, 100, temperature=100))


@torch.inference_mode()
def main(model: str, *cases: str) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())
    loaded = load(model)
    for case in cases or CASES:
        streams, count = map(int, case.split("x"))
        with patch.object(Drafter, "extend", lambda *_: None):
            plain = with_right_drafts(loaded, streams, 0) if count else with_none(loaded, streams)
        seconds = with_right_drafts(loaded, streams, count) if count else with_none(loaded, streams)
        print(f"{case}: {1000 * seconds:.2f} ms, {seconds / plain:.3f} of {1000 * plain:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
