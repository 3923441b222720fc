import torch

from mmserve.runner.parallel import group


def test_a_rehearsal_makes_one_sum_of_each_size_and_a_step_makes_all(monkeypatch):
    made, sums = [], group.Sums()
    monkeypatch.setattr(group, "all_reduce", lambda tensor: made.append(len(tensor)))
    with sums.rehearsing():
        for size in 4, 4, 8, 4:
            sums(torch.zeros(size))
    for size in 4, 4:
        sums(torch.zeros(size))
    assert made == [4, 8, 4, 4]
