"""From an untrusted video file to upright 8-bit RGB frames, or to a refusal that says why.

This runs in the video decoders, and is the only module that needs PyAV.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from av.stream import Disposition
from av.video import VideoFrame, VideoStream
from PIL import Image

from mmserve_vision.layout import Footage
from mmserve_vision.video.containers import BadVideo, identify

_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg")
_CODEC_NAMES = "H.264, H.265, VP8, VP9, AV1, MPEG-4 or Motion JPEG"
_MOST_THREADS = 4
_MOST_UNSHOWN = 0.1  # VP8 stores frames that are only referred to, and a cut may orphan a few
_UPRIGHT = {  # by the signs of the display matrix's upper left corner
    (1, 0, 0, 1): None,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


def probe(data: bytes, max_pixels: int) -> Footage:
    """Counts the frames, since a header may not, and decodes only the first."""
    with _opened(data, max_pixels) as (container, stream):
        times = [p.pts for p in container.demux(stream) if p.size and not p.is_discard]
        rate = _frame_rate(stream, times)
    (first,) = read_frames(data, [0], max_pixels)
    return Footage(first.size, len(times), rate)


def read_frames(data: bytes, wanted: Sequence[int], max_pixels: int) -> Iterator[Image.Image]:
    """The frames with these numbers, which never fall."""
    with _opened(data, max_pixels) as (container, stream):
        if wanted[-1]:
            stream.codec_context.thread_type = "AUTO"
        frames = container.decode(stream)
        if (frame := next(frames, None)) is None:
            raise BadVideo("the video has no frame that can be decoded")
        turn, decoded = _turn_to_upright(frame), 1
        for number in wanted:
            while decoded <= number and not frame.is_corrupt and (following := next(frames, None)):
                frame, decoded = following, decoded + 1
            if frame.is_corrupt or decoded < (1 - _MOST_UNSHOWN) * number:
                raise BadVideo(f"the video is corrupt at frame {decoded}")
            image = frame.to_image(threads=1)
            yield image if turn is None else image.transpose(turn)


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[tuple[InputContainer, VideoStream]]:
    kind = identify(data)
    # Opening a file already decodes a little of each stream, so it needs the same bounds.
    bounds = {
        "codec_whitelist": ",".join(_DECODERS),
        "max_pixels": str(2 * max_pixels + 2**16),  # it counts a frame with its padding
        "threads": str(min(_MOST_THREADS, len(os.sched_getaffinity(0)))),
    }
    options = bounds | {"protocol_whitelist": "none", "max_streams": "64"}
    try:
        with av.open(
            BytesIO(data), "r", kind.demuxer, options, metadata_errors="ignore"
        ) as container:
            stream = _video_stream(container, max_pixels)
            stream.codec_context.options = bounds
            stream.codec_context.thread_count = int(bounds["threads"])
            yield container, stream
    except BadVideo:
        raise
    except MemoryError as error:
        raise BadVideo("the video needs too much memory to decode") from error
    except Exception as error:  # FFmpeg's messages may quote the file.
        raise BadVideo(f"the {kind.name} file is truncated or corrupt") from error


def _video_stream(container: InputContainer, max_pixels: int) -> VideoStream:
    moving = (s for s in container.streams.video if not s.disposition & Disposition.attached_pic)
    if (stream := next(moving, None)) is None:
        raise BadVideo("the file has no video stream")
    codec = stream.codec_context
    if codec is None or codec.name not in _DECODERS:
        raise BadVideo(f"the video's codec is not supported; encode it as {_CODEC_NAMES}")
    if codec.width * codec.height > max_pixels:
        raise BadVideo(
            f"a frame has {codec.width}x{codec.height} pixels; "
            f"the limit is {max_pixels} (--max-video-pixels)"
        )
    return stream


def _frame_rate(stream: VideoStream, times: list[int | None]) -> float:
    """The stated rate, unless the frames' own times belie it, as in a browser's recording."""
    stated, known = float(stream.average_rate or 0), [time for time in times if time is not None]
    span = (max(known) - min(known)) * (stream.time_base or 0) if known else 0
    measured = float((len(known) - 1) / span) if span > 0 else 0
    if measured and not 0.9 < stated / measured < 1.1:
        return measured
    return stated if stated > 0 else 1.0


def _turn_to_upright(frame: VideoFrame) -> Image.Transpose | None:
    if (matrix := frame.side_data.get(SideData.DISPLAYMATRIX)) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs = tuple((value > 0) - (value < 0) for value in (a, b, c, d))
    if signs not in _UPRIGHT:
        raise BadVideo("the video asks to be shown at an angle that is no quarter turn")
    return _UPRIGHT[signs]
