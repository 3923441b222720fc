"""Servers whose processes are forked from one that has done the imports.

Imports are nine tenths of what a tiny model's server costs. The command line, the processes and the
port are the real ones. Tests of signals to the front, or of what children inherit, do without.
"""

import gc
import importlib
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from mmserve.errors import StartupError
from mmserve.launcher import READY, TETHER, Launched
from tests.brake import sitecustomize as brake

_IMPORTS = [
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    "transformers.tokenization_utils_tokenizers",
    "mmserve.cli.serve",
    "mmserve.server",
    "mmserve.intake.adapter_process",
    "mmserve.grammar.matcher_process",
    "mmserve.grammar.shared_matcher_process",
    "mmserve.worker.keeper",
    "mmserve.worker.ranks",
    "mmserve.worker.worker",
    __name__,
]


@contextmanager
def launch_forked(flags, log, env=None):
    # Or an import that only asks whether there is a GPU would start CUDA, which no fork can use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    (stdin, tether), (printed, stdout) = context.Pipe(duplex=False), context.Pipe(duplex=False)
    arguments = ["serve", "--port=0", TETHER, *flags]
    front = context.Process(
        target=_be_front, args=(arguments, dict(env or os.environ), stdin, stdout, log.name)
    )
    with stdin, stdout:
        front.start()
    with tether, printed, open(printed.fileno(), closefd=False) as lines:
        try:
            for line in lines:
                if line.startswith(READY):
                    yield Launched(line.removeprefix(READY).strip(), front)
                    return
            raise StartupError("the server ended before it was ready")
        finally:
            front.kill()
            front.join()


def _be_front(arguments, env, stdin, stdout, log_path):
    from mmserve import cli
    from mmserve.ipc import child, recorder

    os.environ.update(env)
    os.dup2(stdin.fileno(), 0)
    os.dup2(stdout.fileno(), 1)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), 2)
    child.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _ForkedChild})
    recorder.mmap = SimpleNamespace(mmap=_map_for_this_process_only)
    cli.main(arguments)


def _map_for_this_process_only(*arguments):
    mapping = mmap.mmap(*arguments)
    mapping.madvise(mmap.MADV_DONTFORK)
    return mapping


class _ForkedChild:
    """As much of `Popen` as the front uses."""

    def __init__(self, command, stdin, stderr, pass_fds):
        self.returncode = None
        printed, printing = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.dup2(printing, 2)
                _be_child(command[-3], *map(int, command[-2:]))
            finally:
                os._exit(1)
        os.close(printing)
        self.stderr = os.fdopen(printed, "rb")

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _be_child(module, descriptor, front):
    gc.freeze()  # or one of the front's files might be collected, and close a reused number
    signal.set_wakeup_fd(-1)
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))
    brake.fit([module])
    importlib.import_module("mmserve.ipc.bootstrap").main(module, descriptor, front)
