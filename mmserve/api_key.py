"""Where a server's API key comes from."""

import os
import re

from mmserve.errors import StartupError
from mmserve.settings import KEY_VARIABLE


def take_key(given: str | None) -> str | None:
    inherited = os.environ.pop(KEY_VARIABLE, None)  # the children have no use for it
    key = inherited if given is None else given
    # An empty key is a secret that failed to arrive, and must not leave the server open.
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise StartupError(
            f"the API key (--api-key or ${KEY_VARIABLE}) is empty, or holds a space, "
            "a line break or a non-ASCII character"
        )
    return key
