import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.supervisor import rig
from tests.supervisor.streams import BYSTANDERS


@pytest.fixture(scope="package")
def rigged_server(checkpoint):
    faults = [f"{kind}:{token}" for kind, token in rig.POISON.items()]
    faults += [f"{kind}:sampler:{token}" for kind, token in rig.SAMPLER_POISON.items()]
    faults += [f"{kind}:tower:{width}" for kind, width in rig.TOWER_WIDTH.items()]
    faults += [f"{kind}:decoder:{width}" for kind, width in rig.DECODER_WIDTH.items()]
    faults += [f"{kind}:upload:{width}" for kind, width in rig.UPLOAD_WIDTH.items()]
    faults += [f"{kind}:submit:{token}" for kind, token in rig.SUBMIT_POISON.items()]
    with rig.serve_with_standby(
        checkpoint("llava"),
        f"--watchdog-timeout={rig.WATCHDOG_SECONDS}",
        f"--image-timeout={rig.IMAGE_SECONDS}",
        f"--quarantine-seconds={rig.QUARANTINE_SECONDS}",
        *("--inject-fault", *faults),
    ) as server:
        yield server


@pytest.fixture(scope="package")
def undisturbed(rigged_server):
    """The bystanders' whole answers, from before the first fault."""
    with ThreadPoolExecutor() as pool:
        return [response.json() for response in pool.map(rigged_server.post, BYSTANDERS)]


@pytest.fixture
def server(rigged_server, undisturbed):
    """Each test finds a standby ready, and must leave nothing behind."""
    server = rigged_server
    rig.wait_for_standby(server)
    before, logged = rig.holdings_at_rest(server), len(server.log)
    yield server
    print(server.log[logged:])
    server.assert_everything_came_back()
    rig.wait_for_standby(server)
    deadline = time.monotonic() + 120
    while (after := rig.holdings(server)) != before and time.monotonic() < deadline:
        time.sleep(0.05)
    assert after == before
    assert rig.SECRET not in server.log


@pytest.fixture
def since(server):
    return rig.Since(server)
