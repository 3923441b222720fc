"""Two instances shared one GPU under load, and a failed cuBLAS call aborted the process."""

from signal import SIGSTOP

from tests.recovery.rig import assert_gone, children_of, send_signal, serve_with_standby
from tests.recovery.streams import start_streams, unharmed


def test_two_servers_on_one_device_lose_nothing_and_one_outlives_the_other(
    server, undisturbed, since, checkpoint
):
    with serve_with_standby(checkpoint("llava")) as other, unharmed(server, undisturbed):
        for stream, answer in zip(start_streams(other), undisturbed, strict=True):
            stream.wait_for_more(50)
            stream.assert_follows(answer)
        assert other.info()["engine_restarts"] == other.info()["step_retries"] == 0

        children = children_of(other)
        send_signal(other, "standby", SIGSTOP)  # it cannot notice anything, and must end too
        other.process.kill()
        assert_gone(children)
    assert since.restarts == since.rise("step_retries") == 0
    assert since.entries() == []
