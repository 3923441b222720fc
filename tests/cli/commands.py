"""Running mmserve's commands as a user does."""

import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from mmserve.cli import main
from mmserve.client.bodies import data_url, user_turn
from tests import CHECKOUT

HOUSE = CHECKOUT / "assets" / "house.png"
MMSERVE = [sys.executable, "-m", "mmserve"]


def run(*arguments):
    main([str(argument) for argument in arguments])


def refusal(*arguments):
    """The one line with which a command gives up."""
    with pytest.raises(SystemExit) as exit:
        run(*arguments)
    assert len(exit.value.code.splitlines()) == 1
    return exit.value.code


@contextmanager
def running(command, **options):
    """A process whose output can be read, and that is gone afterwards."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def survivors(processes):
    """Those that have not ended within a generous time. Nobody may be left to reap an orphan."""

    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        if not (processes := list(filter(lives, processes))):
            break
        psutil.wait_procs(processes, timeout=0.1)
    return processes


def printable(text):
    return "".join(c for c in text if c in "\t\n" or not (c < " " or "\x7f" <= c <= "\x9f"))


def plain_answer(server, images, question, max_tokens):
    """The server's own answer, unstreamed."""
    turn = user_turn([data_url(image.read_bytes(), image.name) for image in images], question)
    body = {"messages": [turn], "max_tokens": max_tokens, "temperature": 0}
    text = server.post(body, "/v1/chat/completions").json()["choices"][0]["message"]["content"]
    assert printable(text).strip()
    return text
