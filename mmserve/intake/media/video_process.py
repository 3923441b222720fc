"""A video decoder. It resizes the frames too, since at their own size they would take gigabytes."""

import os
import socket
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import accumulate
from types import ModuleType

from msgspec import Struct
from PIL.Image import Image

from mmserve.faults import fail_in_decoder
from mmserve.ipc.channel import Channel, take_file
from mmserve.ipc.memory_limit import limit_memory
from mmserve_vision.decode import BadImage, decode
from mmserve_vision.formats import count_pages
from mmserve_vision.layout import Clip, Footage
from mmserve_vision.video.containers import BadVideo


class VideoJob(Struct, frozen=True):
    """Comes with a memfd that holds the file, or the files of its frames one after another."""

    max_pixels: int
    memory: int
    faults: tuple[str, ...]
    frame_lengths: tuple[int, ...]
    """In bytes; none for a video file."""
    clip: Clip | None = None
    """None asks only what the video is."""
    frame_pixels: int = 0
    frames: int = 0
    """Of the video as it was sent. With `frame_pixels`, it tells what a clip costs."""


class VideoResult(Struct):
    """For a clip, it comes with a memfd of packed RGB rows, frame below frame."""

    footage: Footage | None = None
    refusal: str | None = None


def main(sock: socket.socket) -> None:
    os.nice(10)  # below the image decoders
    channel = Channel(sock, VideoJob)
    channel.send(VideoResult())
    while True:
        job, (file,) = channel.receive()
        limit_memory(job.memory)
        try:
            _answer(channel, job, take_file(file))
        except BadVideo as error:
            channel.send(VideoResult(refusal=str(error)))


def _answer(channel: Channel, job: VideoJob, data: bytes) -> None:
    if not (clip := job.clip):
        channel.send(VideoResult(_probe(job, data)))
        return
    if job.frame_lengths:
        frames = _listed_frames(job, data, clip.frames)
    else:
        frames = _files().read_frames(data, clip.frames, job.max_pixels)
    with os.fdopen(os.memfd_create("mmserve-pixels"), "wb") as pixels:
        for frame in frames:
            fail_in_decoder(job.faults, frame.width)
            scaled = frame.resize(clip.via, clip.resample) if clip.via else frame
            pixels.write(scaled.resize(clip.size, clip.resample).tobytes())
        pixels.flush()
        channel.send(VideoResult(), [pixels.fileno()])


def _probe(job: VideoJob, data: bytes) -> Footage:
    if not job.frame_lengths:
        return _files().probe(data, job.max_pixels)
    (first,) = _listed_frames(job, data, (0,))
    return Footage(first.size, len(job.frame_lengths), rate=0)


def _listed_frames(job: VideoJob, data: bytes, wanted: tuple[int, ...]) -> Iterator[Image]:
    starts, first = [0, *accumulate(job.frame_lengths)], None
    for number in wanted:
        file = data[starts[number] : starts[number + 1]]
        try:
            frame = decode(file, job.max_pixels)
        except BadImage as error:
            raise BadVideo(f"frame {number}: {error}") from None
        if (pages := count_pages(file)) > 1:
            raise BadVideo(
                f"frame {number} is a file of {pages} pages; send each page as a frame of its own, "
                "or the file as an image"
            )
        first = first or frame.size
        if frame.size != first:
            sizes = (f"{width}x{height}" for width, height in (frame.size, first))
            raise BadVideo("frame {} is {}, but the first is {}".format(number, *sizes))
        yield frame


def _files() -> ModuleType:
    if not find_spec("av"):
        raise BadVideo(
            "this server cannot read video files: it lacks PyAV, from mmserve's [video] extra. "
            "Send a list of frames instead"
        )
    from mmserve_vision.video import decode

    return decode
