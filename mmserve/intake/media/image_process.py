"""An image decoder: a small process, because a native codec can crash or hang."""

import os
import socket
import sys
from contextlib import closing
from importlib import import_module
from itertools import chain

from mmserve.allocator import reuse_freed_memory
from mmserve.faults import fail_in_decoder
from mmserve.intake.media.image_jobs import Contents, Count, Job, Need, Result
from mmserve.intake.media.pixel_file import PixelFile
from mmserve.ipc.channel import Channel, take_file
from mmserve.ipc.memory_limit import limit_memory, memory_in_use
from mmserve_vision.cost import decoding_seconds, passes
from mmserve_vision.decode import BadImage, Postponed, decode, prepare_process
from mmserve_vision.formats import count_pages, recognise
from mmserve_vision.paging import select
from mmserve_vision.plain_jpeg import decode_plain_jpeg
from mmserve_vision.shrink import shrink

# The base has room for codecs' libraries, and for a stack on each core for those with threads.
_BASE_BYTES = (512 + 16 * (os.cpu_count() or 1)) << 20
_BYTES_PER_PIXEL, _FILE_COPIES = 48, 5  # JPEG 2000 needs the most


def main(sock: socket.socket) -> None:
    os.nice(5)  # a burst of photos must not slow the streams that are running
    prepare_process()
    import_module("simplejpeg")  # or the first image would wait for that
    reuse_freed_memory()
    channel = Channel(sock, Job)
    channel.send(result := Result())
    while True:
        # The next image is likely to be as large as the last.
        with closing(PixelFile(result.size if result.has_pixels else (0, 0))) as pixels:
            in_use = memory_in_use()
            job, (file,) = channel.receive()
            result = _do(job, take_file(file), pixels, in_use)
            channel.send(result, [pixels.descriptor] if result.has_pixels else [])


def _do(job: Job, data: bytes, pixels: PixelFile, in_use: int) -> Result:
    base = in_use + _BASE_BYTES + _FILE_COPIES * len(data)
    # Some images' readers allocate as they open.
    limit_memory(base + (0 if recognise(data) == "PDF" else _BYTES_PER_PIXEL * job.max_pixels))
    repeats = passes(data)

    def admit(count: int) -> None:
        need, allowance = Need(count, decoding_seconds(data, count * repeats)), job.allowance
        if allowance and (need.pixels > allowance.pixels or need.seconds > allowance.seconds):
            raise Postponed(need)
        limit_memory(base + _BYTES_PER_PIXEL * count)

    try:
        if job.count:
            return Result(contents=_contents(data, job.count))
        assert job.page
        most = min(job.max_pixels, job.max_whole_pixels)
        if size := decode_plain_jpeg(data, most, admit, pixels.room_for):
            fail_in_decoder(job.faults, size[0])
            return Result(size, has_pixels=True)
        image = decode(data, job.max_pixels, job.page.number, admit, job.page.drawing)
    except Postponed as postponed:
        return Result(need=postponed.args[0])
    except BadImage as error:
        return Result(refusal=str(error))
    finally:
        limit_memory(sys.maxsize)  # what follows is ours, and the next file may be large
    fail_in_decoder(job.faults, image.width)
    text = image.info["text"] if job.page.drawing else ""
    if shrinking := job.page.shrinking:
        image = shrink(image, shrinking.resizes, shrinking.resample)
    elif image.width * image.height > job.max_whole_pixels:
        return Result(image.size, text=text)
    pixels.write(image)
    return Result(image.size, has_pixels=True, text=text)


def _contents(data: bytes, count: Count) -> Contents:
    if recognise(data) != "PDF":
        return Contents(count_pages(data))
    from mmserve_vision.pdf import Pdf

    with Pdf(data) as document:
        chosen = select(count.spans, len(document))
        if sum(map(len, chosen)) > count.most:
            return Contents(len(document))
        return Contents(len(document), {page: document.inches(page) for page in chain(*chosen)})
