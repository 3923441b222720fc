"""The libraries that only some commands need."""

import sys
from importlib.util import find_spec

from mmserve.errors import StartupError


def require(package: str, extra: str, needed_by: str) -> None:
    if not find_spec(package):
        raise StartupError(
            f"{needed_by} needs {package}, from mmserve's [{extra}] extra: "
            f"{sys.executable} -m pip install {package}"
        )
