"""The files in which a long command leaves its results."""

import argparse
import os
from pathlib import Path

import msgspec


def writable_file(name: str) -> Path:
    """An argparse `type`, so that a mistake is found before the run and not after it."""
    file = Path(name)
    is_writable = os.access(file if file.exists() else file.parent, os.W_OK)
    if file.is_dir() or not file.parent.is_dir() or not is_writable:
        raise argparse.ArgumentTypeError(f"cannot write to {name}")
    return file


def write_json(file: Path, content: object) -> None:
    file.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
