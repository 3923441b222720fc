"""The adapters' slots on the device, and the requests that wait for one.

A request reaches the scheduler only once its adapter is in a slot, and keeps that slot until it
ends. So nobody else ever waits behind it.
"""

from dataclasses import dataclass, field

from mmserve.engine.sequence import Sequence


@dataclass(eq=False)
class _Slot:
    number: int
    digest: bytes = b""
    is_loading: bool = False
    users: set[Sequence] = field(default_factory=set)


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._slots = [_Slot(number) for number in range(1, count + 1)]  # least recently used first
        self._queues: dict[bytes, dict[Sequence, None]] = {}  # longest wait first
        self._closing: _Slot | None = None
        self._to_load: list[tuple[int, bytes]] = []

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.request.adapter, {})[sequence] = None

    def remove(self, sequence: Sequence) -> bool:
        """True if it was still waiting."""
        if sequence.adapter_slot:
            self._numbered(sequence.adapter_slot).users.remove(sequence)
        elif digest := sequence.request.adapter:
            del self._queues[digest][sequence]
            if not self._queues[digest]:
                del self._queues[digest]
            return True
        return False

    def admit(self) -> list[Sequence]:
        """Hands out slots, and returns the sequences that can now run."""
        admitted: list[Sequence] = []
        was_closing, self._closing = self._closing, None
        for digest in list(self._queues):
            slot = next((s for s in self._slots if s.digest == digest), None) or self._take(digest)
            if slot is None:
                self._closing = self._closing or self._pick_closing(was_closing)
            elif not slot.is_loading and slot is not self._closing:
                admitted += self._let_in(slot)
        return admitted

    def take_loads(self) -> list[tuple[int, bytes]]:
        """The slots to fill, each with its adapter's digest. Answer each with `loaded`."""
        loads, self._to_load = self._to_load, []
        return loads

    def loaded(self, number: int) -> None:
        self._numbered(number).is_loading = False

    def _take(self, digest: bytes) -> _Slot | None:
        """Those who have waited longer have been let in by now, so an unused slot is free."""
        unused = [slot for slot in self._slots if not slot.users and not slot.is_loading]
        if not unused:
            return None
        slot = min(unused, key=lambda slot: slot.digest in self._queues)
        slot.digest, slot.is_loading = digest, True
        self._to_load.append((slot.number, digest))
        return slot

    def _pick_closing(self, previous: _Slot | None) -> _Slot | None:
        """One slot takes no newcomers until it is empty, or busy adapters would keep them all."""
        busy = [slot for slot in self._slots if slot.users]
        if previous in busy:
            return previous
        return min(busy, key=lambda slot: len(slot.users), default=None)

    def _let_in(self, slot: _Slot) -> list[Sequence]:
        sequences = list(self._queues.pop(slot.digest))
        for sequence in sequences:
            sequence.adapter_slot = slot.number
        slot.users.update(sequences)
        self._slots.remove(slot)
        self._slots.append(slot)
        return sequences

    def _numbered(self, number: int) -> _Slot:
        return next(slot for slot in self._slots if slot.number == number)
