"""How a server ends: on request, or because no worker can start."""

import shutil
from signal import SIGKILL, SIGTERM

from tests import brake
from tests.servers import generate_body
from tests.supervisor.rig import assert_gone, children_of, error_of, send_signal, serve_with_standby
from tests.supervisor.streams import LENGTH, frozen_streams


def probes(server):
    paths = ("/health", "/ready", "/health_generate")
    return [server.http.get(path).status_code for path in paths]


def test_sigterm_drains_the_running_requests_even_through_a_recovery(checkpoint, undisturbed):
    with serve_with_standby(checkpoint("llava"), "--drain-timeout=300", forked=False) as server:
        assert probes(server) == [200, 200, 200]
        streams, children = frozen_streams(server), children_of(server)
        for process in (server.process, *children):  # as a service manager does
            process.send_signal(SIGTERM)
        server.wait_for(lambda info: info["state"] == "draining")
        assert probes(server) == [200, 503, 503]
        assert "shutting down" in error_of(server.post(generate_body("Hi")), 503)

        with brake.held():  # or the server might be gone before it is asked
            send_signal(server, "engine", SIGKILL)
            server.wait_for(lambda info: info["engine_restarts"] and info["engine_pids"])
            children += children_of(server)
        for stream, answer in zip(streams, undisturbed, strict=True):
            stream.wait_for_end().assert_follows(answer)
            assert len(stream.ids) == LENGTH
        assert server.process.wait(60) == 0
        assert_gone(children)


def test_requests_that_outlast_the_drain_get_a_503(checkpoint):
    with serve_with_standby(
        checkpoint("llava"), "--drain-timeout=0.5", standby=False, forked=False
    ) as server:
        streams, children = frozen_streams(server), children_of(server)
        server.process.send_signal(SIGTERM)
        assert [stream.wait_for_end().error["code"] for stream in streams] == [503] * 4
        assert server.process.wait(60) == 0
        assert_gone(children)


def test_when_no_worker_can_start_the_server_says_so_and_exits(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("llava"), tmp_path / "model")
    with serve_with_standby(model, forked=False) as server:
        streams, children = frozen_streams(server), children_of(server)
        (model / "model.safetensors").unlink()
        send_signal(server, "keeper", SIGKILL)

        server.wait_for(lambda info: info["state"] == "failing", seconds=180)
        assert probes(server) == [503, 503, 503]
        assert "no engine worker can start" in error_of(server.post(generate_body("Hi")), 503)
        assert [stream.wait_for_end().error["code"] for stream in streams] == [503] * 4
        assert server.process.wait(60) == 1
        report_fatal = server.log.splitlines()[-1]
        assert "in 3 tries" in report_fatal
        assert "model.safetensors" in report_fatal
        assert_gone(children)
