"""Serve a model over HTTP."""

import argparse
import logging
import resource
import signal
import socket

import uvloop

from mmserve.cli.flags import add_settings, read_settings
from mmserve.drills import parse_faults
from mmserve.errors import StartupError
from mmserve.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    parse_faults(settings.inject_fault)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("mmserve").setLevel(logging.INFO)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _claim_port(settings) as listener:
        uvloop.run(_serve(settings, listener))


def _claim_port(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {settings.host}:{settings.port} (see --host and --port): {error}"
        ) from error


async def _serve(settings: Settings, listener: socket.socket) -> None:
    # Imports take seconds here and in the children, so the children start first.
    from mmserve.supervisor.crew import Crew

    signal.signal(signal.SIGINT, signal.default_int_handler)  # Ctrl-C has to stop a download
    crew = Crew(settings)
    crew.spawn()
    try:
        from mmserve.intake.checkpoint import read_checkpoint
        from mmserve.server import serve
        from mmserve.service import Service

        await serve(Service(settings, read_checkpoint(settings), crew), listener)
    finally:
        await crew.dismiss()
