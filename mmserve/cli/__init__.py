"""The `mmserve` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from mmserve import __version__
from mmserve.client.replies import CallFailed
from mmserve.errors import StartupError

_COMMANDS = ("serve", "ask", "batch", "demo", "bench", "drill", "check")
"""Each is a module here, with a docstring, `add_arguments` and `run`."""


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if read := self.get_default("read"):  # a command may read its words itself
            return read(self, args), []
        return super().parse_known_args(args, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:  # the words after it may be secrets
            self.error(f"unrecognized argument: {unknown[0]}")
        return parsed

    def error(self, message: str) -> NoReturn:
        """Without more, since a screenful of usage would bury it."""
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def build_parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mmserve", description="Serve vision-language models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        # No abbreviations: a new flag would break the scripts that rely on one.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        # Only the chosen command is imported, so that a server starts its children sooner.
        chosen = [name for name in _COMMANDS if name in arguments[:1]]
        parsed = build_parser(chosen or _COMMANDS).parse_args(arguments or ["--help"])
        parsed.run(parsed)
    except (StartupError, CallFailed) as error:
        sys.exit(f"mmserve: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as in `mmserve ask ... | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's last flush
        sys.exit(128 + signal.SIGPIPE)
