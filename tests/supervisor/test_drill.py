import json
import subprocess
import sys

import pytest

from mmserve.drills.neighbours import NEIGHBOURS
from mmserve.errors import StartupError
from mmserve.faults import Fault, parse_faults
from tests.parity.comparing import DEVICE
from tests.supervisor.rig import ONE_THREAD


def test_the_drill_reports_each_fault(checkpoint, tmp_path):
    statuses = {"raise": 422, "oom": 422, "nan": 422, "tower": 422, "decoder": 400, "batch": 200}
    statuses |= {"kill": None, "assert": 422, "scribble": 422}  # the other deaths have their tests
    command = [sys.executable, "-m", "mmserve", "drill", f"--model-path={checkpoint('llava')}"]
    command += [f"--device={DEVICE}", "--load-format=dummy", "--max-total-tokens=8192"]
    command += ["--watchdog-timeout=60", "--image-decoders=2", "--streams=3"]
    command += ["--prompt-tokens=200", "--answer-tokens=40"]
    command += [f"--json={tmp_path / 'drill.json'}", "--faults", *statuses]
    drill = subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD)
    assert drill.returncode == 0, drill.stderr

    results = json.loads((tmp_path / "drill.json").read_text())
    assert {result["fault"]: result["culprit_status"] for result in results} == statuses
    for result in results:
        assert (result["bystanders"], result["bystanders_lost"]) == (3, 0)
        assert result["longest_pause_seconds"] > 0
        assert result["fault"] in drill.stdout
    assert "Bystanders lost" in drill.stdout
    (kill,) = next(result["takeovers"] for result in results if result["fault"] == "kill")
    assert kill["kept"]["full"] >= 3 * 200 // 16
    assert all(stage.capitalize() in drill.stdout for stage in kill["seconds"])


def test_the_drill_finds_everyone_served_beside_each_neighbour(checkpoint, tmp_path):
    names = [neighbour.name for neighbour in NEIGHBOURS]
    command = [sys.executable, "-m", "mmserve", "drill", f"--model-path={checkpoint('llava')}"]
    command += [f"--device={DEVICE}", "--watchdog-timeout=600", "--streams=2"]
    command += ["--max-body-bytes=20000000", "--max-queued-bytes=300000000"]  # to spare memory
    command += [f"--json={tmp_path / 'drill.json'}", "--faults", *names]
    drill = subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD)
    assert drill.returncode == 0, drill.stderr

    results = json.loads((tmp_path / "drill.json").read_text())
    assert [result["fault"] for result in results] == names
    assert all(r["longest_wait_seconds"] > 0 and not r["bystanders_lost"] for r in results)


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
