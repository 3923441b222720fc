"""The ranks' tensors, on torch.distributed. Their one collective is the sum.

Whatever a single rank makes is shared as a sum too, to which the others add zeros.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

from mmserve.models.spec import Shard

_TIMEOUT = timedelta(hours=24)  # the front's watchdog judges hangs, and knows of slow steps
_LINGER_SECONDS = 10
_ONLY_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


def join(shard: Shard, device: torch.device, on_nccl: bool, rendezvous: int) -> None:
    """The ranks find each other through a memfd, which has no name and no port."""
    os.environ.update(_ONLY_LOOPBACK)
    store = distributed.FileStore(f"/proc/self/fd/{os.dup(rendezvous)}", shard.ranks)
    with peer_may_be_lost():
        distributed.init_process_group(
            "nccl" if on_nccl else "gloo",
            store=store,
            rank=shard.rank,
            world_size=shard.ranks,
            timeout=_TIMEOUT,
            device_id=device if on_nccl else None,
        )


def is_on_nccl() -> bool:
    return distributed.get_backend() == "nccl"


def all_reduce(tensor: Tensor) -> Tensor:
    """In place. NCCL does it in the order of the current stream, so the host does not wait."""
    if is_on_nccl():
        distributed.all_reduce(tensor)
        return tensor
    on_host = tensor.cpu()
    with peer_may_be_lost():
        distributed.all_reduce(on_host)
    return tensor.copy_(on_host) if tensor.is_cuda else tensor


class Sums:
    """`all_reduce` for the decoder, with a mode for passes over padding.

    A sum's kernel spins until every rank's has come, and a GPU runs one process at a time. So a
    standby's sum in every layer would keep taking the GPUs from the ranks that serve.
    """

    def __init__(self) -> None:
        self._rehearsed: set[int] | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._rehearsed is not None and not _is_captured(tensor):
            if tensor.nbytes in self._rehearsed:
                return tensor
            self._rehearsed.add(tensor.nbytes)
        return all_reduce(tensor)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Only the first sum of each size is made, which lets NCCL prepare for it."""
        self._rehearsed = set()
        try:
            yield
        finally:
            self._rehearsed = None


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def all_agree(number: int, device: torch.device) -> bool:
    return bool(all_alike(torch.tensor([number], device=device)))


def all_alike(numbers: Tensor) -> Tensor:
    """Which of them are the same on every rank."""
    by_rank = numbers.new_zeros(distributed.get_world_size(), len(numbers))
    by_rank[distributed.get_rank()] = numbers
    return (all_reduce(by_rank) == numbers).all(0)


@contextmanager
def peer_may_be_lost() -> Iterator[None]:
    """Keeps quiet for a while, so that the front hears first of the rank that really died.

    How that one died decides the blame. The front then ends this one.
    """
    try:
        yield
    except (RuntimeError, EOFError, ConnectionError) as error:
        time.sleep(_LINGER_SECONDS)
        raise RuntimeError(f"the ranks lost touch: {error!r}") from error
