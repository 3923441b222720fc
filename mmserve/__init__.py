"""A vision-language model server in which no request can hurt another."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmserve.errors import (
        Convicted,
        InvalidRequest,
        Overloaded,
        RequestError,
        StartupError,
        Unavailable,
    )
    from mmserve.library.answers import Answer, Logprob, Stream
    from mmserve.library.engine import Engine

__version__ = "0.2.0"
__all__ = [
    "Answer",
    "Convicted",
    "Engine",
    "InvalidRequest",
    "Logprob",
    "Overloaded",
    "RequestError",
    "StartupError",
    "Stream",
    "Unavailable",
    "__version__",
]


def __getattr__(name: str) -> object:
    """Every child process imports this package, so a name is imported only when it is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = dict.fromkeys(("Answer", "Logprob", "Stream"), "library.answers")
    homes["Engine"] = "library.engine"
    return getattr(importlib.import_module(f"{__name__}.{homes.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
