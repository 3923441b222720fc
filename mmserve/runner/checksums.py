"""The checksums of a store's pages, states and tiles, taken on the device between steps."""

from collections.abc import Callable

import numpy as np
import torch

from mmserve.runner.parallel import group
from mmserve.runner.store import Store
from mmserve_kernels.checksum import Pieces, checksum
from mmserve_kernels.fallback import trial
from mmserve_kernels.transfer import to_device, to_host


class StoreChecksums:
    def __init__(self, store: Store) -> None:
        self._device, self._has_ranks = store.device, bool(store.spec.shard)
        self._pieces = {name: Pieces.of(store.pool, parts) for name, parts in store.units.items()}
        with trial(self._device):
            for name in self._pieces:
                self.start(name, np.zeros(1, np.int64))()

    def start(self, pool: str, slots: np.ndarray) -> Callable[[], np.ndarray]:
        units = to_device(torch.from_numpy(slots), self._device)
        sums = to_host(checksum(self._pieces[pool], units))
        arrival = torch.cuda.current_stream().record_event() if units.is_cuda else None

        def wait() -> np.ndarray:
            if arrival:
                arrival.synchronize()
            return sums.numpy()

        return wait

    def all_alike(self, numbers: np.ndarray) -> np.ndarray:
        if not self._has_ranks:
            return np.ones(len(numbers), bool)
        return group.all_alike(torch.from_numpy(numbers).to(self._device)).cpu().numpy()
