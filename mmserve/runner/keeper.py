"""The keeper process: it owns the weights and the pools, so that workers can come and go."""

import socket

from mmserve.ipc.channel import Channel
from mmserve.ipc.messages import Stored, ToKeeper
from mmserve.runner.last_words import last_words
from mmserve.runner.placement import await_boot
from mmserve.runner.store import Store


def main(sock: socket.socket) -> None:
    channel = Channel(sock, ToKeeper)
    with last_words(channel):
        boot, _ = await_boot(channel)
        shared, descriptors = Store.load_shared(boot, channel)
        channel.send(Stored(shared), descriptors)
        channel.receive()
