"""A real engine and runner in the test's own process, with CUDA graphs where there is a GPU."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from mmserve.engine.engine import Engine
from mmserve.ipc.messages import Boot
from mmserve.ipc.recorder import Recorder
from mmserve.models.loading.config import read_spec
from mmserve.runner.runner import ModelRunner
from mmserve.runner.store import Store
from mmserve.settings import Settings
from mmserve.worker.sizing import build_scheduler
from tests.parity.comparing import DEVICE


@contextmanager
def load(folder, **sizes):
    settings = Settings(model_path=str(folder), device=DEVICE, dtype="float32", **sizes)
    stream = torch.cuda.Stream() if DEVICE == "cuda" else None
    with torch.inference_mode(), torch.cuda.stream(stream):
        store = Store.load(Boot(settings, read_spec(settings, folder)), SimpleNamespace(send=id))
        runner = ModelRunner(store)
        runner.warm_up(with_graphs=True)
        while runner.graphs_to_capture:
            runner.capture_graph()
        yield store, runner


def engine_on(store, runner, receive):
    recorder = Recorder(descriptor := Recorder.allocate(store.plan.rows))
    os.close(descriptor)
    return Engine(build_scheduler(store, False), runner, recorder, receive)
