"""Processes that are killed, stopped or damaged through no fault of any request."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from signal import SIGABRT, SIGCONT, SIGHUP, SIGKILL, SIGSEGV, SIGSTOP
from unittest.mock import AsyncMock, MagicMock, Mock

import psutil
import pytest

from mmserve.ipc.messages import Fatal
from mmserve.supervisor import worker_manager
from mmserve.supervisor.blame import MAX_DEATHS
from mmserve.supervisor.handles import Died
from mmserve.supervisor.worker_manager import WorkerManager
from tests import brake
from tests.parity.comparing import DEVICE
from tests.servers import generate_body
from tests.supervisor.rig import (
    POISON,
    WATCHDOG_SECONDS,
    Since,
    error_of,
    open_files,
    poisoned,
    send_signal,
    serve_with_standby,
    wait_for_standby,
    wait_for_successor,
    wait_until,
)
from tests.supervisor.streams import unharmed


def is_asleep_in_a_step(pid):
    return "nanosleep" in Path(f"/proc/{pid}/wchan").read_text()


def test_the_standby_takes_over_from_a_killed_worker(server, undisturbed, since):
    before = server.info()
    with unharmed(server, undisturbed):
        after = wait_for_successor(server, send_signal(server, "engine", SIGKILL))
    assert after["engine_pids"] == before["standby_pids"]
    assert after["keeper_pids"] == before["keeper_pids"]
    assert since.restarts == 1
    (entry,) = since.entries()
    assert "signal 9" in entry


def test_labels_and_allowed_tokens_survive_a_replay(server, since):
    sampling = {"max_new_tokens": 100, "allowed_token_ids": list(range(60, 80))}
    fields = {"return_logprob": True, "token_ids_logprob": [5, 70], "logprob_start_len": 0}
    body = generate_body("Which one?", sampling=sampling, **fields)
    expected = server.post(body).json()
    with brake.held():
        events = server.events(body)
        next(events)
        wait_for_successor(server, send_signal(server, "engine", SIGKILL))
    *_, replayed = events
    assert since.restarts == 1
    assert replayed["output_ids"] == expected["output_ids"]
    for name, first in ("input_token_ids_logprobs", 1), ("output_token_ids_logprobs", 0):
        ours, theirs = (
            [entry[0] for place in reply["meta_info"][name][first:] for entry in place]
            for reply in (replayed, expected)
        )
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_lone_stream_is_not_convicted_of_deaths_from_outside(server, undisturbed, since):
    with unharmed(server, undisturbed, count=1) as (stream,):
        for number in (SIGSEGV, SIGKILL):
            wait_for_successor(server, send_signal(server, "engine", number))
            stream.wait_for_more()
    assert since.restarts == 2
    assert not since.entries("quarantined")


@pytest.mark.parametrize("number", [SIGSTOP, SIGSEGV, SIGABRT, SIGHUP], ids=lambda each: each.name)
def test_a_signal_in_the_middle_of_a_trial_convicts_nobody(checkpoint, number):
    """Its step hangs, so each signal finds it alone in one. The fourth death ends it, unblamed."""
    flags = f"--inject-fault=hang:{POISON['hang']}", f"--watchdog-timeout={WATCHDOG_SECONDS}"
    with serve_with_standby(checkpoint("llava"), *flags) as server, ThreadPoolExecutor() as pool:
        response = pool.submit(server.post, poisoned("hang", "lone"))
        for deaths in range(MAX_DEATHS):
            info = server.wait_for(
                lambda info, deaths=deaths: (
                    info["engine_restarts"] == deaths and info["engine_pids"]
                )
            )
            wait_until(partial(is_asleep_in_a_step, *info["engine_pids"]))
            send_signal(server, "engine", number)
        assert "died 4 times" in error_of(response.result(), 503)
        assert server.info()["quarantined_requests"] == 0


def test_the_pause_before_a_new_standby_does_not_grow_while_each_one_starts(monkeypatch):
    pauses, fates = [], iter("FFFWWFW")  # each fails to start, or dies once it is warm

    async def sleep(seconds):
        pauses.append(seconds)

    def new_worker():
        if not (fate := next(fates, None)):
            raise EOFError
        died = Died(Fatal("a fault"))
        start = AsyncMock(side_effect=died if fate == "F" else None)
        return Mock(become_ready=start, receive=AsyncMock(side_effect=died), dismiss=AsyncMock())

    manager = WorkerManager(Mock(), 0, None)
    monkeypatch.setattr(manager, "_new_worker", new_worker)
    monkeypatch.setattr(manager, "_keep_a_spare", Mock())
    monkeypatch.setattr(manager, "_watching", MagicMock())
    monkeypatch.setattr(worker_manager, "asyncio", Mock(sleep=sleep))
    with pytest.raises(EOFError):
        asyncio.run(manager._keep_a_standby(lambda: None, delay=9))
    assert pauses == [9, 0, 1, 3, 0, 0, 1, 0]


def test_a_stopped_worker_is_gone_before_its_successor_starts(server, undisturbed, since):
    with unharmed(server, undisturbed):
        worker = send_signal(server, "engine", SIGSTOP)
        wait_for_successor(server, worker)
        with pytest.raises(psutil.NoSuchProcess):
            worker.send_signal(SIGCONT)
    (entry,) = since.entries()
    assert "--watchdog-timeout" in entry


def test_a_worker_that_is_continued_in_time_goes_on(server, undisturbed, since):
    with unharmed(server, undisturbed):
        worker = send_signal(server, "engine", SIGSTOP)
        time.sleep(0.5)
        worker.send_signal(SIGCONT)
    assert since.restarts == 0


def test_probes_pass_and_new_requests_wait_during_a_recovery(checkpoint, undisturbed):
    with (
        serve_with_standby(checkpoint("llava"), "--watchdog-timeout=600") as server,
        unharmed(server, undisturbed),
        ThreadPoolExecutor() as pool,
    ):
        wait_for_standby(server)
        standby = send_signal(server, "standby", SIGSTOP)  # which draws the recovery out
        send_signal(server, "engine", SIGKILL)
        info = server.wait_for(lambda info: info["state"] == "recovering")
        assert info["engine_pids"] == []
        for probe in ("/health", "/ready"):
            assert server.http.get(probe).status_code == 200
        generating = pool.submit(server.http.get, "/health_generate")
        server.wait_for(lambda now: now["live_requests"] > info["live_requests"])
        assert not generating.done() and server.info()["state"] == "recovering"
        standby.send_signal(SIGCONT)
        assert generating.result().status_code == 200


def test_a_dead_standby_is_replaced_unnoticed(server, undisturbed, since):
    with unharmed(server, undisturbed):
        standby = send_signal(server, "standby", SIGKILL)
        server.wait_for(lambda info: info["standby_pids"] != [standby.pid])
    wait_for_standby(server)
    assert since.restarts == 0
    assert len(since.entries()) == 1


@pytest.mark.parametrize("kills", [1, 2], ids=["as the standby", "as the next worker"])
def test_a_spare_that_hangs_as_it_starts_is_replaced(server, undisturbed, since, kills):
    with unharmed(server, undisturbed):
        spare = send_signal(server, "spare", SIGSTOP)
        for _ in range(kills):
            wait_for_successor(server, send_signal(server, "engine", SIGKILL))
        wait_until(lambda: not spare.is_running())
    wait_for_standby(server)
    assert len(since.entries("--watchdog-timeout")) == 1


def test_when_the_keeper_dies_everything_is_reloaded(server, undisturbed, since):
    worker = psutil.Process(*server.info()["engine_pids"])
    with unharmed(server, undisturbed):
        keeper = send_signal(server, "keeper", SIGKILL)
        assert wait_for_successor(server, worker)["keeper_pids"] not in ([], [keeper.pid])
    (entry,) = since.entries()
    assert "keeper died" in entry


@pytest.mark.skipif(DEVICE != "cpu", reason="only a memfd can be written from outside")
def test_weights_that_a_dying_worker_damaged_are_reloaded(server, undisturbed, since):
    keeper = server.info()["keeper_pids"]
    blocks = [path for path, name in open_files(server.process.pid).items() if "-store" in name]
    weights = min(blocks, key=lambda path: path.stat().st_size)
    with unharmed(server, undisturbed):
        worker = send_signal(server, "engine", SIGSTOP)
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        with weights.open("r+b") as file:
            file.write(bytes(weights.stat().st_size // 2))
        worker.kill()
        assert wait_for_successor(server, worker)["keeper_pids"] != keeper
    assert len(since.entries("checksum")) == 1


def test_without_a_standby_a_new_worker_loads_and_replays(checkpoint, undisturbed):
    with serve_with_standby(checkpoint("llava"), standby=False) as server:
        since = Since(server)
        with unharmed(server, undisturbed):
            info = wait_for_successor(server, send_signal(server, "engine", SIGKILL))
        assert info["keeper_pids"] == info["standby_pids"] == []
        assert since.restarts == 1
        server.assert_everything_came_back()
