"""Whatever befalls one rank, the group is replaced and nobody is lost."""

import os
import signal

import psutil
import pytest

from tests.runner.parallel.traffic import ONE_DEVICE, undisturbed
from tests.servers import serve
from tests.supervisor import rig
from tests.supervisor.caches import partly_scribbled_on

FLAGS = ("--tp-size=2", "--dtype=float32", "--max-total-tokens=4096", "--image-decoders=1")


@pytest.fixture(scope="module")
def group(checkpoint):
    """Injected faults strike only its last rank."""
    faults = [f"--inject-fault={kind}:{rig.POISON[kind]}" for kind in ("raise", "nan", "scribble")]
    flags = (*FLAGS, *faults, f"--watchdog-timeout={rig.WATCHDOG_SECONDS + 2}")
    with serve(checkpoint("llava"), *flags, device=ONE_DEVICE, standby=True) as server:
        yield server


@pytest.fixture
def server(group):
    rig.wait_for_standby(group)
    yield group
    group.assert_everything_came_back()


def test_the_ranks_listen_only_on_loopback(server):
    pids = server.info()["engine_pids"]
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections("inet")]
    assert len(pids) == 2
    assert sockets and {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("role", "rank", "number", "cause"),
    [
        ("engine_pids", 1, signal.SIGKILL, "died: rank 1: signal 9"),
        ("engine_pids", 0, signal.SIGKILL, "died: signal 9"),
        ("engine_pids", 1, signal.SIGSTOP, "died: no progress"),
        ("keeper_pids", 1, signal.SIGKILL, "died: the keeper died"),
    ],
)
def test_one_rank_is_lost_mid_stream(server, role, rank, number, cause):
    since, before = rig.Since(server), server.info()
    ranks = [psutil.Process(pid) for pid in before["engine_pids"]]
    with undisturbed(server):
        os.kill(before[role][rank], number)
        server.wait_for(lambda _: since.restarts)
    rig.assert_gone(ranks)
    assert (since.restarts, len(since.entries(cause))) == (1, 1)
    assert since.rise("quarantined_requests") == 0


def test_a_standby_with_a_rank_that_never_joins_is_replaced(server):
    since, before = rig.Since(server), server.info()
    with undisturbed(server):
        os.kill(before["spare_pids"][1], signal.SIGSTOP)
        os.kill(before["engine_pids"][0], signal.SIGKILL)
        server.wait_for(lambda _: since.entries("The standby died: no progress"))
    assert not set(rig.wait_for_standby(server)["standby_pids"]) & set(before["spare_pids"])
    assert since.restarts == 1


def test_an_exception_in_one_rank_convicts_its_request(server):
    since, poison = rig.Since(server), rig.poisoned("raise", "culprit")
    with undisturbed(server):
        assert "rank 1: RuntimeError: injected fault" in rig.error_of(server.post(poison), 422)
    assert "refused for now" in rig.error_of(server.post(poison), 422)
    assert since.restarts == 2


def test_what_one_rank_has_scribbled_on_is_dropped_by_all(server):
    since = rig.Since(server)
    with partly_scribbled_on(server), undisturbed(server):
        rig.error_of(server.post(rig.poisoned("scribble", "culprit")), 422)
    assert since.restarts == 2


def test_a_nan_in_one_rank_needs_no_restart(server):
    since = rig.Since(server)
    with undisturbed(server):
        assert "not finite" in rig.error_of(server.post(rig.poisoned("nan", "culprit")), 422)
    assert since.restarts == 0


def test_with_replicas_the_other_group_takes_over(checkpoint):
    flags = (*FLAGS, "--dp-size=2", "--image-cache-tiles=8", "--max-running-requests=8")
    with serve(checkpoint("llava"), *flags, device=ONE_DEVICE) as server, undisturbed(server):
        states = server.info()["internal_states"]
        assert [len(state["engine_pids"]) for state in states] == [2, 2]
        busy = max(states, key=lambda state: state["running_requests"])
        os.kill(busy["engine_pids"][1], signal.SIGKILL)
        server.wait_for(lambda info: info["engine_restarts"])
