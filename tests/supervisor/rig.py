"""A server that is rigged to fail, the requests that set it off, and ways to watch it."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.checkpoints import picture
from tests.parity.comparing import DEVICE
from tests.servers import generate_body, serve

KINDS = ("raise", "oom", "nan", "assert", "exit", "hang", "scribble")
POISON = {kind: 201 + index for index, kind in enumerate(KINDS)}
"""Token ids that no test's text holds."""
SAMPLER_POISON = {"raise": 211, "oom": 212}
TOWER_WIDTH = {kind: 101 + index for index, kind in enumerate(KINDS)}
UPLOAD_WIDTH = {"raise": 121, "oom": 122, "exit": 123, "hang": 124}
SUBMIT_POISON = {"oom": 213, "exit": 214}
DECODER_WIDTH = {"raise": 111, "exit": 112, "hang": 113}
SECRET = "xyzzy"
"""Every prompt holds it, and the log must not."""
SYSTEM_PROMPT = list(range(32, 72))  # two and a half pages
WATCHDOG_SECONDS = 3 if DEVICE == "cpu" else 8
LATE = 100
IMAGE_SECONDS = 2
QUARANTINE_SECONDS = 8
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
"""On a busy machine, a tiny model's threads would spend their time waiting for each other."""


def serve_with_standby(model, *flags, standby=True, forked=True):
    sizes = ("--dtype=float32", "--max-total-tokens=16384", "--max-running-requests=16")
    flags = (*sizes, "--image-decoders=2", *flags)
    return serve(model, *flags, device=DEVICE, standby=standby, env=ONE_THREAD, forked=forked)


def poisoned(kind, rid, poisons=POISON, **sampling):
    """The poison is in the prompt, after a system prompt that a bystander has too."""
    ids = [*SYSTEM_PROMPT, *(ord(letter) - ord("!") for letter in SECRET), poisons[kind], 70, 71]
    return generate_body(sampling=sampling, input_ids=ids, rid=rid)


def poisoned_late(kind, rid):
    """It draws the poison itself, once some `LATE` repeats have worn down its favourite token."""
    sampling = {"logit_bias": {70: 100, POISON[kind]: 50}, "frequency_penalty": 50 / LATE}
    return generate_body(SECRET, sampling=sampling | {"max_new_tokens": 2000}, rid=rid)


def with_image(width, rid):
    return generate_body(f"<image> {SECRET}", [picture(width, 50)], {"max_new_tokens": 1}, rid=rid)


def error_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def wait_for_standby(server):
    return server.wait_for(lambda info: info["standby_pids"], seconds=120)


def wait_for_successor(server, worker):
    return server.wait_for(lambda info: info["engine_pids"] not in ([], [worker.pid]), seconds=180)


def send_signal(server, role, number):
    """Returns the process that got it."""
    (pid,) = server.info()[f"{role}_pids"]
    process = psutil.Process(pid)
    process.send_signal(number)
    return process


def children_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def assert_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)), seconds=20)


def open_files(pid):
    """What each of a process's descriptors refers to, by its path under /proc."""
    files = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files[path] = os.fspath(path.readlink())
    return files


def shared_blocks(pid):
    """A name for each hold on one. Pixels count once, since a decoder may also map its spare."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    holds = [(int(inode), name) for inode, name in re.findall(r"(\d+) +(/memfd:mmserve.*)", maps)]
    files = open_files(pid).items()
    holds += [(path.stat().st_ino, name) for path, name in files if "memfd:mmserve" in name]
    pixels = {hold for hold in holds if "mmserve-pixels" in hold[1]}
    return [name for _, name in (*pixels, *(hold for hold in holds if hold not in pixels))]


def holdings(server):
    """Counts processes, the front's descriptors other than clients', and shared-memory blocks."""
    front, children = psutil.Process(server.process.pid), children_of(server)
    names = [re.sub(r"\[\d+\]", "", name) for name in open_files(front.pid).values()]
    for process in (front, *children):
        with suppress(FileNotFoundError, ProcessLookupError):
            names += shared_blocks(process.pid)
    counts = Counter(names, children=len(children))
    counts["socket:"] -= len(front.net_connections("inet"))
    return counts


def holdings_at_rest(server):
    """Once the last request's files are closed, and each decoder holds its one spare block."""
    readings = [None]

    def has_settled():
        readings.append(now := holdings(server))
        blocks = sum(count for name, count in now.items() if "mmserve-pixels" in name)
        return now == readings[-2] and blocks == len(server.info()["decoder_pids"])

    server.assert_everything_came_back()
    wait_until(has_settled)
    return readings[-1]


class Since:
    """What has happened to a server since this was made."""

    def __init__(self, server):
        self._server, self._info, self._logged = server, server.info(), len(server.log)

    def rise(self, counter):
        return self._server.info()[counter] - self._info[counter]

    @property
    def restarts(self):
        return self.rise("engine_restarts")

    def entries(self, containing=""):
        """The front's own, other than each call's line."""
        lines = self._server.log[self._logged :].splitlines()
        lines = [line for line in lines if not re.match(r"\S+ \S+ \w+ (call |\w+\[\d+\]:)", line)]
        return [line for line in lines if re.match(r"\d{4}-", line) and containing in line]
