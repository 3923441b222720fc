"""More adapters than slots: everyone gets a turn, and never somebody else's weights."""

import random

import pytest

from mmserve.engine.adapters import AdapterSlots
from mmserve.engine.sequence import Sequence
from mmserve.request import Request, Sampling


def request_for(adapter):
    return Sequence(
        0, Request(prompt=bytes(4), sampling=Sampling(max_new_tokens=1), adapter=adapter)
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_stream_of_arrivals_starves_nobody(seed):
    chance = random.Random(seed)
    slots, content, loading = AdapterSlots(chance.randint(1, 3)), {}, {}
    adapters = [bytes([n]) for n in range(1, 6)]
    arrived, ends = {}, {}
    for now in range(600):
        # The first adapters are so popular that their slots would never fall idle.
        for adapter in chance.choices(adapters, [30, 30, 30, 1, 1], k=2 * (now < 400)):
            sequence = request_for(adapter)
            slots.add(sequence)
            arrived[sequence] = now
        for sequence in [s for s in arrived if chance.random() < 0.02]:
            assert slots.remove(sequence)
            del arrived[sequence]
        for sequence in slots.admit():
            del arrived[sequence]
            ends[sequence] = now + chance.randint(1, 10)
        for number, digest in slots.take_loads():
            assert number not in loading
            content[number], loading[number] = None, digest
        for number in [n for n in loading if chance.random() < 0.7]:
            content[number] = loading.pop(number)
            slots.loaded(number)

        assert all(content[s.adapter_slot] == s.request.adapter for s in ends)
        assert slots.waiting == len(arrived)
        assert now - min(arrived.values(), default=now) < 20 * len(adapters)
        for sequence in [s for s, end in ends.items() if end == now]:
            assert not slots.remove(sequence)
            del ends[sequence]
    assert not arrived and not ends


def test_an_adapter_that_is_still_in_its_slot_is_not_loaded_again():
    slots, loads = AdapterSlots(2), []
    for adapter in (b"a", b"b", b"a", b"c", b"a"):
        sequence = request_for(adapter)
        slots.add(sequence)
        while not slots.admit():
            ((number, digest),) = slots.take_loads()
            loads.append(digest)
            slots.loaded(number)
        slots.remove(sequence)
    assert loads == [b"a", b"b", b"c"]
