"""From the string that a client sent to an image file's bytes."""

import asyncio
import binascii
import re
from hashlib import sha256

import pybase64

from mmserve.errors import InvalidRequest
from mmserve.intake.draft import ImageInput

_INLINE_LENGTH = 1 << 19  # up to here, the work is quicker than handing it to a thread and back
_DATA_URL = re.compile(r"\s{0,20}data:([^,]{0,200}),", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s{0,20}[a-z][a-z0-9+.-]{0,20}://", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_EXPECTED = "send the image itself, as base64 or a data URL"


class MediaReader:
    """Serves one call. An image that all rows of a batch share is read once."""

    def __init__(self, decoders: int) -> None:
        self.decoding = asyncio.Semaphore(max(1, decoders // 2))
        """Leaves half of the decoders to other calls."""
        self._files: dict[str, tuple[bytes, bytes]] = {}  # by field, which is quick to hash
        self._one_thread = asyncio.Lock()

    async def read(self, image: ImageInput) -> tuple[bytes, bytes]:
        """The file's hash and its bytes."""
        async with self._one_thread:
            if image.field not in self._files:
                is_short = len(image.source) <= _INLINE_LENGTH
                file = _read(image) if is_short else await asyncio.to_thread(_read, image)
                self._files[image.field] = file
        return self._files[image.field]


def _read(image: ImageInput) -> tuple[bytes, bytes]:
    data = _decode(image.source, image.field)
    return sha256(data).digest(), data


def _decode(source: str, field: str) -> bytes:
    """The stated MIME type is ignored: the bytes say what they are."""
    if url := _DATA_URL.match(source):
        if not url[1].lower().rstrip().endswith("base64"):
            raise InvalidRequest(
                field, "a data URL must be base64, as in data:image/png;base64,..."
            )
        source = source[url.end() :]
    elif _OTHER_URL.match(source):
        raise InvalidRequest(field, f"this server does not fetch URLs; {_EXPECTED}")
    try:
        return pybase64.b64decode(source, validate=True)
    except ValueError:
        pass
    try:
        tidy = source.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n=")
        return pybase64.b64decode(tidy + b"=" * (-len(tidy) % 4), validate=True)
    except (binascii.Error, UnicodeEncodeError):
        raise InvalidRequest(
            field, f"is not valid base64, and paths are never opened; {_EXPECTED}"
        ) from None
