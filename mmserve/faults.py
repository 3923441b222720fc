"""The faults that `--inject-fault` describes."""

import os
import re
import signal
import time
from typing import NamedTuple, NoReturn

from mmserve.errors import StartupError

_KINDS = ("raise", "oom", "nan", "assert", "exit", "hang")
_FORM = re.compile(rf"({'|'.join(_KINDS)}):(?:(sampler|tower|decoder|batch):)?(\d+)")


class Fault(NamedTuple):
    kind: str
    trigger: str
    """`token`, `sampler`: a step holds this id, and fails at its start or at its very end.
    `tower`, `decoder`: an image is this wide. `batch`: a step holds more requests than this."""
    value: int


def parse_faults(descriptions: tuple[str, ...]) -> list[Fault]:
    faults = []
    for description in descriptions:
        match = _FORM.fullmatch(description)
        if not match or (match[1], match[2]) in (("nan", "decoder"), ("nan", "sampler")):
            raise StartupError(
                f"--inject-fault {description}: expected KIND:TOKEN_ID, KIND:sampler:TOKEN_ID, "
                "KIND:tower:WIDTH, KIND:decoder:WIDTH or KIND:batch:ROWS, where KIND is one of "
                f"{', '.join(_KINDS)} (the sampler and the decoder have no nan)"
            )
        faults.append(Fault(match[1], match[2] or "token", int(match[3])))
    return faults


def fail_in_decoder(descriptions: tuple[str, ...], width: int) -> None:
    for fault in parse_faults(descriptions):
        if (fault.trigger, fault.value) == ("decoder", width):
            fail_on_host(fault.kind)


def fail_on_host(kind: str) -> NoReturn:
    if kind == "oom":
        raise MemoryError("injected fault")
    if kind == "assert":
        os.abort()
    if kind == "exit":
        signal.raise_signal(signal.SIGSEGV)
    while kind == "hang":
        time.sleep(3600)
    raise RuntimeError("injected fault")
