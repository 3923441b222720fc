"""Draws one page or frame of a visitor's file, with the server's own decoders.

It is a process of its own, because a native codec can crash or hang.
"""

import os
import socket
from pathlib import Path

from PIL import Image

from mmserve.demo.files import Ask, Contents
from mmserve.ipc.channel import Channel
from mmserve.ipc.memory_limit import limit_memory
from mmserve.settings import Settings
from mmserve_vision.decode import decode, prepare_process
from mmserve_vision.formats import BadImage, count_pages, recognise
from mmserve_vision.paging import Drawing
from mmserve_vision.video.containers import BadVideo, identify

_SIDE = 1600
_MAX_PIXELS = Settings().max_image_pixels
_MOST_BYTES = 3 << 30


def main(sock: socket.socket) -> None:
    limit_memory(_MOST_BYTES)
    prepare_process()
    channel = Channel(sock, Ask)
    ask, _ = channel.receive()
    data = Path(os.fsdecode(ask.file)).read_bytes()
    contents = Contents(_kind(data))
    try:
        image = _DRAW[contents.kind](data, ask.number, contents)
        image.thumbnail((_SIDE, _SIDE))
        image.save(os.fsdecode(ask.target), "JPEG", quality=90, subsampling=0)
    except (BadImage, BadVideo) as error:
        contents.refusal = str(error)
    finally:  # A library that is missing here may not be missing on the server.
        channel.send(contents)


def _kind(data: bytes) -> str:
    if format := recognise(data):
        return "pdf" if format == "PDF" else "image"
    try:
        identify(data)
    except BadVideo as error:
        return "video" if "truncated" in str(error) else "image"
    return "video"


def _draw_image(data: bytes, page: int, contents: Contents) -> Image.Image:
    contents.pages = count_pages(data)
    return decode(data, _MAX_PIXELS, page)


def _draw_pdf(data: bytes, page: int, contents: Contents) -> Image.Image:
    from mmserve_vision.pdf import Pdf

    with Pdf(data) as pdf:
        contents.pages = len(pdf)
        inches = pdf.inches(page)
        width, height = (max(1, round(side * _SIDE / max(inches))) for side in inches)
        return pdf.render(page, Drawing((width, height)))


def _draw_video(data: bytes, frame: int, _: Contents) -> Image.Image:
    from mmserve_vision.video.decode import probe, read_frames

    (image,) = read_frames(data, [frame], _MAX_PIXELS)
    return image.resize(probe(data, _MAX_PIXELS).size)  # its pixels may not be square


_DRAW = {"image": _draw_image, "pdf": _draw_pdf, "video": _draw_video}
