"""The front's handle on one child process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil
from msgspec import Struct

from mmserve.ipc.channel import AsyncChannel, in_memory
from mmserve.ipc.child_log import Relay


class Child:
    """Runs `module.main(socket)` in a new interpreter.

    Start it on the event loop's thread: the kernel kills a child when the thread that started it
    ends.
    """

    def __init__(self, module: str, incoming: Any) -> None:
        self._process, ours = spawn(module)
        self.pid = self._process.pid
        self.channel = AsyncChannel(ours, incoming)
        assert self._process.stderr
        self._stderr, self._loop = self._process.stderr, asyncio.get_running_loop()
        name = module.rpartition(".")[2].removesuffix("_process")
        self._relay = Relay(self._stderr.fileno(), name, self.pid)
        os.set_blocking(self._stderr.fileno(), False)
        self._loop.add_reader(self._stderr.fileno(), self._read_log)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def activity(self) -> tuple[float, bool]:
        """Its seconds of the CPU so far, and whether it wants more now."""
        with suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            return sum(process.cpu_times()[:2]), process.status() == psutil.STATUS_RUNNING
        return 0, False

    def brief(self, record: Struct, data: bytes) -> None:
        """Sends what it needs to start. If that fails it ends, as after any other failed start."""
        try:
            with in_memory(data) as file:
                self.channel.send(record, [file.fileno()])
        except OSError:
            self.channel.close()

    def kill(self) -> None:
        self._process.kill()

    async def end(self) -> int:
        """Kills and reaps the process, after which it can write nothing. Returns its status."""
        self.kill()
        self.channel.close()
        while self.alive:  # noqa: ASYNC110 (a waiting thread could queue behind busy ones)
            await asyncio.sleep(0.002)
        with suppress(BlockingIOError):  # a compiler that it started may have the pipe too
            while not self._stderr.closed and self._relay.read():
                pass
        self._close_log()
        return self._process.returncode

    def _read_log(self) -> None:
        with suppress(BlockingIOError):
            if not self._relay.read():
                self._close_log()

    def _close_log(self) -> None:
        if not self._stderr.closed:
            self._loop.remove_reader(self._stderr.fileno())
            self._stderr.close()


def spawn(module: str) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """The process, and our end of its socket. Its standard error needs a `Relay`."""
    ours, theirs = socket.socketpair()
    with theirs:
        arguments = [module, str(theirs.fileno()), str(os.getpid())]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mmserve.ipc.bootstrap", *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
        )
    return process, ours


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return f"signal {-status} ({signal.strsignal(-status)})"
