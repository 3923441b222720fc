"""An image decoder: a small process, because a native codec can crash or hang."""

import os
import socket

from msgspec import Struct

from mmserve.drills import fail_on_host, parse_faults
from mmserve.ipc.channel import Channel
from mmserve_vision.decode import BadImage, decode, prepare_process, write_pixels
from mmserve_vision.layout import Size


class Job(Struct, array_like=True):
    data: bytes
    max_pixels: int
    faults: tuple[str, ...]


class Result(Struct, array_like=True):
    """Comes with a memfd of packed RGB rows, unless it is a refusal or the greeting at start."""

    size: Size = (0, 0)
    refusal: str | None = None


def main(sock: socket.socket) -> None:
    os.nice(5)  # a burst of photos must not slow the streams that are running
    prepare_process()
    channel = Channel(sock, Job)
    channel.send(Result())
    while True:
        _do(channel.receive()[0], channel)


def _do(job: Job, channel: Channel) -> None:
    try:
        image = decode(job.data, job.max_pixels)
    except BadImage as error:
        channel.send(Result(refusal=str(error)))
        return
    for kind, trigger, width in parse_faults(job.faults):
        if trigger == "decoder" and image.width == width:
            fail_on_host(kind)
    pixels = os.memfd_create("mmserve-pixels")
    write_pixels(image, pixels)
    channel.send(Result(image.size), [pixels])
    os.close(pixels)
