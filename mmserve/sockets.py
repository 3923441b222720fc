"""Listening, for the server and the demo's page."""

import os
import resource
import socket

from mmserve.errors import StartupError


def claim_port(host: str, port: int) -> socket.socket:
    """Call this before anything slow, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        # Python's own message repeats the address. The resolver's errors have negative numbers.
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise StartupError(
            f"cannot listen on {host}:{port} (see --host and --port): {reason}"
        ) from error


def local_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a listener."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
