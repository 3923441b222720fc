"""A standby makes as few sums as it can, since each takes the GPUs from the ranks that serve."""

from types import SimpleNamespace

import torch

from mmserve.ipc.messages import Boot
from mmserve.models.loading.config import read_spec
from mmserve.models.sharding import split_model
from mmserve.runner.parallel import group
from mmserve.runner.parallel.group_runner import GroupRunner
from mmserve.runner.store import Store
from mmserve.settings import Settings
from tests.parity.comparing import DEVICE
from tests.runner import graphs_on_cpu


def test_a_rehearsal_makes_one_sum_of_each_size_and_a_step_makes_all(monkeypatch):
    made, sums = [], group.Sums()
    monkeypatch.setattr(group, "all_reduce", lambda tensor: made.append(len(tensor)))
    with sums.rehearsing():
        for size in 4, 4, 8, 4:
            sums(torch.zeros(size))
    for size in 4, 4:
        sums(torch.zeros(size))
    assert made == [4, 8, 4, 4]


def test_a_rank_warms_up_with_one_sum_of_each_size_and_captures_all(checkpoint, monkeypatch):
    made, captured = [], []

    def note(tensor):
        (captured if graphs_on_cpu.is_capturing() else made).append(tensor.nbytes)
        return tensor

    def assert_none_was_made_twice():
        assert len(made) == len(set(made))
        made.clear()

    graphs_on_cpu.use_graphs(monkeypatch)
    monkeypatch.setattr(group, "all_reduce", note)
    monkeypatch.setattr(group, "_is_captured", lambda _: graphs_on_cpu.is_capturing())
    monkeypatch.setattr(group, "all_agree", lambda *_: True)
    monkeypatch.setattr(group, "is_on_nccl", lambda: True)
    folder = checkpoint("llama")
    sizes = {"max_total_tokens": 256, "max_running_requests": 2, "chunked_prefill_size": 16}
    settings = Settings(model_path=str(folder), device=DEVICE, dtype="float32", tp_size=2, **sizes)
    spec, _ = split_model(read_spec(settings, folder), 2)
    stream = torch.cuda.Stream() if DEVICE == "cuda" else None
    with torch.inference_mode(), torch.cuda.stream(stream):
        store = Store.load(Boot(settings, spec), SimpleNamespace(send=id))
        runner = GroupRunner(store)
        runner.warm_up(with_graphs=True)
        assert made
        assert_none_was_made_twice()
        runner.capture_graph()
        assert len(captured) > len(set(captured))
        assert_none_was_made_twice()
