"""The `mmserve` command."""

import argparse
import sys
from collections.abc import Sequence

from mmserve import __version__
from mmserve.cli import drill, serve
from mmserve.errors import StartupError

_COMMANDS = {"serve": serve, "drill": drill}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="mmserve", description="Serve vision-language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # No abbreviations: a new flag would break the scripts that rely on one.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    parsed = parser.parse_args(arguments)
    try:
        _COMMANDS[parsed.command].run(parsed)
    except StartupError as error:
        sys.exit(f"mmserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
