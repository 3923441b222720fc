from random import Random

from mmserve.ipc.interning import Interned


def test_both_ends_agree_long_after_the_ring_has_filled():
    random, sender, receiver = Random(0), Interned(), Interned()
    values = [bytes(random.randrange(400)) for _ in range(5000)]
    packed = list(map(sender.pack, values))
    assert list(map(receiver.unpack, packed)) == values
    assert sum(isinstance(each, int) for each in packed) > 2500
