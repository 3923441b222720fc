"""Without --url, only this user's server is called. The default address is a test's own port."""

import os
import socket

import pytest

from mmserve.batch import sending
from mmserve.cli import connection
from mmserve.client.port_owner import stranger_at
from tests.cli.commands import HOUSE, refusal, run
from tests.cli.peers import Refusal

COMMANDS = [
    ["ask", HOUSE, "What?"],
    ["batch", HOUSE.parent, "--prompt=What?", "--output=out.jsonl"],
    ["demo", "--port=0"],
    ["bench", "--model=theirs", "--requests=1"],
]


@pytest.fixture
def become_another(monkeypatch, tmp_path):
    """Only root could start a server as somebody else, so the command changes its user."""
    monkeypatch.chdir(tmp_path)
    other = os.geteuid() + 1
    return lambda: monkeypatch.setattr(os, "geteuid", lambda: other)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_not_a_byte_goes_to_another_users_server(command, become_another, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(connection, "DEFAULT_ADDRESS", listener.getsockname())
        become_another()
        message = refusal(*command, "--api-key=sesame")
        assert "is run by the user" in message
        assert f"--url 127.0.0.1:{listener.getsockname()[1]}" in message
        with listener.accept()[0] as caller:
            assert caller.recv(1) == b""


def test_a_server_that_is_named_may_be_anybodys(peer, become_another, monkeypatch, capsys):
    monkeypatch.setattr(connection, "DEFAULT_ADDRESS", peer.server_address)
    become_another()
    run(*COMMANDS[0], "--url", peer.url)
    assert capsys.readouterr().out == "A cat\n"


def test_a_port_that_changes_hands_gets_no_more_rows(peer, become_another, monkeypatch):
    monkeypatch.setattr(connection, "DEFAULT_ADDRESS", peer.server_address)
    monkeypatch.setattr(sending, "_PAUSES", (0.01,))
    peer.reply = lambda _: become_another() or Refusal(503, b"shutting down")
    assert "--url" in refusal(*COMMANDS[1], "--concurrency=1")
    assert len(peer.bodies) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_a_listener_is_found_by_its_address_in_either_family(host, become_another):
    options = {"family": socket.AF_INET6, "dualstack_ipv6": True} if ":" in host else {}
    if options and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    with socket.create_server((host, 0), **options) as listener:
        port = listener.getsockname()[1]
        assert stranger_at("127.0.0.1", port) is None
        assert stranger_at("127.0.0.2", port) == "an unknown user"
        become_another()
        assert stranger_at("127.0.0.1", port).startswith("the user ")


def test_a_benchmark_does_not_wait_for_whoever_takes_the_port(closed_url):
    assert f"cannot connect to {closed_url}" in refusal(*COMMANDS[3])
