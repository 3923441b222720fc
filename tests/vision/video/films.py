"""Videos to test with."""

import base64
import io
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.checkpoints import picture
from tests.servers import data_url

_PIXEL_FORMATS = {
    **dict.fromkeys(("png", "apng", "qtrle"), "rgb24"),
    **{"mjpeg": "yuvj420p", "gif": "rgb8", "prores": "yuv422p10le"},
}


def frames_of(width, height, count, seed=0):
    """A picture that slides, so that no two frames are alike."""
    pixels = np.asarray(picture(width, height, seed))
    return np.stack([np.roll(pixels, (number, 3 * number), (0, 1)) for number in range(count)])


def frame_urls(frames):
    return [data_url(Image.fromarray(frame)) for frame in frames]


def encode(frames, rate=10, container="mp4", codec="libx264", prepare=None, times=None, **options):
    """Skips the test without PyAV. `times` has each frame's start and then the end, in ms."""
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = _PIXEL_FORMATS.get(codec, "yuv420p")
        if prepare:
            prepare(stream)
        if codec == "libx264":  # with AVX-512, its macroblock tree varies from run to run
            stream.codec_context.options |= {"mbtree": "0"}
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        packets = []
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            if times:
                packet.duration = times[times.index(packet.pts) + 1] - packet.pts
            output.mux(packet)
    return file.getvalue()


def decode(data):
    """Every frame, as transformers' own loader reads them with PyAV."""
    with pytest.importorskip("av").open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def file_url(data):
    return "data:video/mp4;base64," + base64.b64encode(data).decode()
