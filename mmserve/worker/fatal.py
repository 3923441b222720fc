"""Tells the front why a process is about to die."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from os import _exit

from mmserve.errors import NoStandby, StartupError
from mmserve.ipc.channel import Channel
from mmserve.ipc.messages import Fatal
from mmserve.runner.shared_memory import SharingRefused

log = logging.getLogger(__name__)


@contextmanager
def report_fatal(channel: Channel) -> Iterator[None]:
    """Ends the process on any exception, on whichever thread: it is never alive but deaf."""
    try:
        yield
        return
    except (EOFError, ConnectionError):
        _exit(0)
    except StartupError as error:
        fatal = Fatal(str(error), "reconfigure")
    except SharingRefused as error:
        fatal = Fatal(f"CUDA IPC is refused here ({error})", "stop sharing")
    except NoStandby as error:
        fatal = Fatal(str(error), "stop sharing")
    except Exception as error:
        log.debug("fatal error", exc_info=True)
        fatal = Fatal(f"{type(error).__name__}: {error}".splitlines()[0])
    try:
        channel.send(fatal)
    finally:
        _exit(1)
