import json
import subprocess
import sys
import time

import pytest

from mmserve.drills.neighbours import NEIGHBOURS
from mmserve.drills.pauses import pause_after
from mmserve.drills.traffic import Bystander
from mmserve.errors import StartupError
from mmserve.faults import Fault, parse_faults
from tests.parity.comparing import DEVICE
from tests.supervisor.rig import ONE_THREAD

SMALL = (
    *("--load-format=dummy", "--max-total-tokens=8192"),
    *("--watchdog-timeout=60", "--image-decoders=2"),
)


@pytest.fixture
def drill(checkpoint, tmp_path):
    """Runs one that must pass, and gives its results and what it printed."""

    def run(*flags, model="llava"):
        file = tmp_path / "drill.json"
        command = [sys.executable, "-m", "mmserve", "drill", f"--model-path={checkpoint(model)}"]
        command += [f"--device={DEVICE}", f"--json={file}", *flags]
        done = subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD)
        assert done.returncode == 0, done.stderr
        return json.loads(file.read_text()), done.stdout

    return run


def test_the_drill_reports_each_fault(drill):
    statuses = {"raise": 422, "oom": 422, "nan": 422, "tower": 422, "decoder": 400, "batch": 200}
    statuses |= {"kill": None, "assert": 422, "scribble": 422}  # the other deaths have their tests
    streams = ("--streams=3", "--prompt-tokens=200", "--answer-tokens=40")
    results, printed = drill(*SMALL, *streams, "--faults", *statuses)

    assert {result["fault"]: result["culprit_status"] for result in results} == statuses
    for result in results:
        assert (result["bystanders"], result["bystanders_lost"]) == (3, 0)
        assert result["longest_pause_seconds"] > 0
        assert result["fault"] in printed
        assert (result["warm_up_pause_seconds"] is None) == (not result["worker_restarts"])
    assert "Bystanders lost" in printed
    (kill,) = next(result["takeovers"] for result in results if result["fault"] == "kill")
    assert kill["kept"]["full"] >= 3 * 200 // 16
    assert all(stage.capitalize() in printed for stage in kill["seconds"])


@pytest.mark.parametrize("flag", ["--answer-tokens=1", "--dp-size=2"])
def test_a_scribble_finds_a_lone_streams_pages(drill, flag):
    (result,), _ = drill(*SMALL, "--streams=1", "--faults=scribble", flag)
    assert result["takeovers"][0]["damaged"]


def test_a_server_that_caches_nothing_passes_a_scribble(drill):
    flags = ("--streams=1", "--faults=scribble", "--disable-radix-cache")
    (result,), _ = drill(*SMALL, *flags, model="llama")
    assert (result["worker_restarts"], result["takeovers"][0]["damaged"]) == (2, 0)


def test_the_drill_finds_everyone_served_beside_each_neighbour(drill):
    names = [neighbour.name for neighbour in NEIGHBOURS]
    sizes = ("--max-body-bytes=20000000", "--max-queued-bytes=300000000")  # to spare memory
    results, _ = drill("--watchdog-timeout=600", "--streams=2", *sizes, "--faults", *names)

    assert [result["fault"] for result in results] == names
    assert all(r["longest_wait_seconds"] > 0 and not r["bystanders_lost"] for r in results)


def test_the_warm_ups_pause_is_neither_a_takeover_nor_the_wait_for_a_new_answer():
    stages = {f"{name}_seconds": 100 for name in ("fence", "standby", "canary", "cache")}
    takeovers = [stages | {"noticed_at": time.time() + at} for at in (0, 2000)]
    stream, now = Bystander({}), time.monotonic()
    stream.arrivals = [now + at for at in (-1, 1000, 1900, 3000, 3030, 3040, 3500, 3510)]
    stream.beginnings = {now + 3500}
    assert pause_after(takeovers, [stream]) == 30


def test_each_trigger_is_parsed():
    assert parse_faults(("nan:7", "exit:tower:33", "hang:decoder:5", "oom:batch:8")) == [
        Fault("nan", "token", 7),
        Fault("exit", "tower", 33),
        Fault("hang", "decoder", 5),
        Fault("oom", "batch", 8),
    ]


@pytest.mark.parametrize(
    "fault", ["nan", "melt:3", "raise:-1", "raise:head:3", "nan:decoder:3", "scribble:upload:3"]
)
def test_a_malformed_fault_is_refused_with_the_forms_that_exist(fault):
    with pytest.raises(StartupError, match="KIND:TOKEN_ID"):
        parse_faults((fault,))
