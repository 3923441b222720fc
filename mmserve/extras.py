"""The libraries that only some commands and flags need."""

import sys
from contextlib import suppress
from importlib.util import find_spec

from mmserve.errors import StartupError


def require(module: str, extra: str, needed_by: str) -> None:
    """The module's package has the same name, with dashes for its dots."""
    with suppress(ModuleNotFoundError):  # not even its parent is there
        if find_spec(module):
            return
    package = module.replace(".", "-")
    raise StartupError(
        f"{needed_by} needs {package}, from mmserve's [{extra}] extra: "
        f"{sys.executable} -m pip install {package}"
    )
