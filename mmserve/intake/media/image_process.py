"""An image decoder: a small process, because a native codec can crash or hang."""

import os
import socket
import sys
from itertools import chain

from mmserve.allocator import reuse_freed_memory
from mmserve.faults import fail_in_decoder
from mmserve.intake.media.image_jobs import Contents, Count, Job, Need, Result
from mmserve.ipc.channel import Channel, take_file
from mmserve.ipc.memory_limit import limit_memory, memory_in_use
from mmserve_vision.cost import decoding_seconds, passes
from mmserve_vision.decode import BadImage, Postponed, decode, prepare_process, write_pixels
from mmserve_vision.formats import count_pages, recognise
from mmserve_vision.paging import select
from mmserve_vision.shrink import shrink

_MOST_SPARE_BYTES = 64 << 20
# The base has room for codecs' libraries, and for a stack on each core for those with threads.
_BASE_BYTES = (512 + 16 * (os.cpu_count() or 1)) << 20
_BYTES_PER_PIXEL, _FILE_COPIES = 48, 4  # JPEG 2000 needs the most


def main(sock: socket.socket) -> None:
    os.nice(5)  # a burst of photos must not slow the streams that are running
    prepare_process()
    reuse_freed_memory()
    channel = Channel(sock, Job)
    channel.send(Result())
    spare_bytes = 0
    while True:
        pixels = os.memfd_create("mmserve-pixels")
        # Fresh pages cost more than filling them does, so they are taken while nobody waits.
        # The next image is likely to be as large as the last.
        if 0 < spare_bytes <= _MOST_SPARE_BYTES:
            os.posix_fallocate(pixels, 0, spare_bytes)
        job, (file,) = channel.receive()
        result = _do(job, take_file(file), pixels)
        channel.send(result, [pixels] if result.has_pixels else [])
        os.close(pixels)
        spare_bytes = 3 * result.size[0] * result.size[1] if result.has_pixels else 0


def _do(job: Job, data: bytes, pixels: int) -> Result:
    base = memory_in_use() + _BASE_BYTES + _FILE_COPIES * len(data)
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
    os.ftruncate(pixels, 3 * image.width * image.height)
    write_pixels(image, pixels)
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
