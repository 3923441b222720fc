"""From the string that a client sent to an image file's bytes."""

import binascii
import re

import pybase64

from mmserve.errors import InvalidRequest

_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,20}://", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_EXPECTED = "send the image itself, as base64 or a data URL"


def read_media(source: str, field: str) -> bytes:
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
