"""Who listens on a port of this machine. Any user may take a free one."""

import ipaddress
import os
import pwd
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from mmserve.client.replies import CallFailed

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_LISTENING = "0A"


def require_ours(host: str, port: int) -> None:
    """Call it once connected, and before anything is sent."""
    if stranger := stranger_at(host, port):
        raise CallFailed(
            f"the server on port {port} is run by {stranger}, so nothing is sent to it; "
            f"if you trust it, name it with --url {host}:{port}"
        )


async def check_connection(event: str, details: dict[str, Any]) -> None:
    """httpx's `trace` hook. It checks each, since a port can change hands while a command runs."""
    if event == "connection.connect_tcp.complete":
        stream = details["return_value"]
        try:
            require_ours(*stream.get_extra_info("server_addr")[:2])
        except CallFailed:
            await stream.aclose()
            raise


def stranger_at(host: str, port: int) -> str | None:
    """Who runs the server that a connection to this address has reached, unless it is this user."""
    owners = set(_owners(host, port))
    if not owners:  # as when a firewall rule passes the port on to a container
        return "an unknown user"
    if not (others := owners - {os.geteuid()}):
        return None
    try:
        return f"the user {pwd.getpwuid(min(others)).pw_name}"
    except KeyError:
        return f"the user {min(others)}"


def _owners(host: str, port: int) -> Iterator[int]:
    # psutil names no owner for the sockets of another user's processes.
    for table in _TABLES:
        with suppress(OSError), table.open() as lines:
            for line in islice(lines, 1, None):
                _, local, _, state, _, _, _, uid, *_ = line.split()
                if state != _LISTENING:  # those come first, and the rest may be thousands
                    break
                address, _, its_port = local.partition(":")
                if int(its_port, 16) == port and _takes_calls_to(host, address):
                    yield int(uid)


def _takes_calls_to(host: str, written: str) -> bool:
    words = [int(written[i : i + 8], 16) for i in range(0, len(written), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_unspecified or address == ipaddress.ip_address(host)
