"""Holds long answers in mid-stream, so that no test has to race a server.

A tiny model can finish any answer before a busy test has made its next call. So every worker that
the tests start reads a file before each step, and leaves out the requests that the file describes.
All else goes on as usual.
"""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.brake.sitecustomize import VARIABLE

FOLDER = Path(__file__).parent


def connect():
    """Gives this process a brake of its own, which acts on the servers that it starts."""
    os.environ[VARIABLE] = f"{tempfile.gettempdir()}/mmserve-brake-{os.getpid()}"
    paths = [os.environ.get("PYTHONPATH"), str(FOLDER)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    release()


def hold(after=16, asking=100):
    """Requests that ask for at least `asking` tokens stand still once they have `after`."""
    orders = Path(os.environ[VARIABLE] + ".new")
    orders.write_text(f"{after} {asking}")
    orders.replace(os.environ[VARIABLE])


def release():
    Path(os.environ[VARIABLE]).unlink(missing_ok=True)


@contextmanager
def held(**orders):
    """Also a decorator."""
    hold(**orders)
    try:
        yield
    finally:
        release()
