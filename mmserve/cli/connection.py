"""Which server a command talks to: one that is running, or one of its own."""

import argparse
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mmserve.api_key import inherited_key
from mmserve.cli.flags import add_settings, own_flags, repeat_flags
from mmserve.client.client import Client, Connect
from mmserve.client.port_owner import require_ours
from mmserve.errors import StartupError
from mmserve.launcher import launch
from mmserve.settings import KEY_VARIABLE, Settings
from mmserve.sockets import local_url

DEFAULT_ADDRESS = Settings().host, Settings().port


def default_url() -> str:
    return local_url(*DEFAULT_ADDRESS)


def add_url(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--url", help=help.format(default=default_url()))
    parser.add_argument(
        "--api-key",
        dest="key",
        default=inherited_key(),
        help=f"that server's key (default: ${KEY_VARIABLE})",
    )


def add_server_choice(parser: argparse.ArgumentParser) -> None:
    add_url(parser, "a running server (default: {default}, or else a new one)")
    own = parser.add_argument_group("a server of its own", "Any of these flags starts one.")
    add_settings(own, skip=("host", "port", "api_keys"))


def running_server(arguments: argparse.Namespace) -> Connect | None:
    """The server to join, if there is one."""
    if flags := repeat_flags(arguments):
        if arguments.url:
            flag = flags[0].partition("=")[0]
            raise StartupError(f"{flag} is for a new server, but --url names a running one")
        return None
    return named_or_default(arguments) if arguments.url or _default_listens() else None


def named_or_default(arguments: argparse.Namespace) -> Connect:
    """Only a server that the user names may be another user's."""
    if arguments.url:
        return partial(Client, arguments.url, arguments.key)
    if not _default_listens():
        raise StartupError(f"cannot connect to {default_url()}; start a server, or give --url")
    require_ours(*DEFAULT_ADDRESS)
    return partial(Client, default_url(), arguments.key, must_be_ours=True)


@contextmanager
def own_server(arguments: argparse.Namespace, more_flags: Sequence[str] = ()) -> Iterator[Connect]:
    with launch([*more_flags, *own_flags(arguments)], api_key=arguments.key) as server:
        yield partial(Client, server.url, arguments.key)


def _default_listens() -> bool:
    try:
        with socket.create_connection(DEFAULT_ADDRESS, timeout=1):
            return True
    except OSError:
        return False
