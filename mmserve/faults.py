"""The faults that `--inject-fault` describes."""

import ctypes
import os
import re
import time
from collections.abc import Container
from typing import NamedTuple, NoReturn

from mmserve.errors import StartupError
from mmserve.settings import FAULT_FORMS

_KINDS = ("raise", "oom", "nan", "assert", "exit", "hang", "scribble")
_PLACES = ("sampler", "submit", "tower", "decoder", "upload", "adapter", "batch")
_ONLY_AT = {"nan": (None, "tower", "batch"), "scribble": (None, "sampler", "tower", "batch")}
_FORM = re.compile(rf"({'|'.join(_KINDS)}):(?:({'|'.join(_PLACES)}):)?(\d+)")


class Fault(NamedTuple):
    kind: str
    trigger: str
    """`token`, `sampler`: a step holds this id, and fails at its start or at its very end.
    `submit`: a prompt that the worker takes in holds it. `adapter`: one of this rank is loaded.
    `tower`, `decoder`, `upload`: an image is this wide. `batch`: a step holds more requests."""
    value: int


def parse_faults(descriptions: tuple[str, ...]) -> list[Fault]:
    faults = []
    for description in descriptions:
        match = _FORM.fullmatch(description)
        if not match or match[2] not in _ONLY_AT.get(match[1], (None, *_PLACES)):
            raise StartupError(
                f"--inject-fault {description}: expected {FAULT_FORMS}, where KIND is one of "
                f"{', '.join(_KINDS)} (nan is only for a token, the tower or a batch, and "
                "scribble for those and the sampler)"
            )
        faults.append(Fault(match[1], match[2] or "token", int(match[3])))
    return faults


def fail_in_decoder(descriptions: tuple[str, ...], width: int) -> None:
    fail_at(parse_faults(descriptions), "decoder", [width])


def fail_at(faults: list[Fault], trigger: str, values: Container[int]) -> None:
    for fault in faults:
        if fault.trigger == trigger and fault.value in values:
            fail_on_host(fault.kind)


def fail_on_host(kind: str) -> NoReturn:
    if kind == "oom":
        raise MemoryError("injected fault")
    if kind == "assert":
        os.abort()
    if kind == "exit":
        ctypes.string_at(0)
    while kind == "hang":
        time.sleep(3600)
    raise RuntimeError("injected fault")
