"""Where a server's API keys come from. No error quotes one, nor anything that might be one."""

import os
import re
import tomllib
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from mmserve.callers import ANYBODY, Key
from mmserve.errors import StartupError
from mmserve.settings import KEY_VARIABLES, Settings

_NAME = re.compile(r"[\w.@-]{1,64}")
_UNUSABLE = "is empty, or holds a space, a line break or a non-ASCII character"


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    admin: bool = False


def is_sendable(key: str) -> bool:
    """Whether a header can carry it."""
    return bool(re.fullmatch(r"[!-~]+", key))


def inherited_key() -> str | None:
    return next((os.environ[name] for name in KEY_VARIABLES if name in os.environ), None)


def take_key(given: str | None) -> str | None:
    key = inherited_key() if given is None else given
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)  # the children have no use for it
    # An empty key is a secret that failed to arrive, and must not leave the server open.
    if key is not None and not is_sendable(key):
        raise StartupError(f"the API key (--api-key, ${' or $'.join(KEY_VARIABLES)}) {_UNUSABLE}")
    return key


class Keyring:
    """It holds digests, so the time that a look-up takes tells nothing about a key."""

    def __init__(self, settings: Settings) -> None:
        self._keys: dict[bytes, Key] = {}
        if settings.api_key:
            self._add(settings.api_key, ANYBODY)
        if settings.api_keys is None:
            return
        try:
            for number, (name, table) in enumerate(_read_tables(settings.api_keys).items(), 1):
                self._add_entry(f"entry {number}", name, table)
        except ValueError as error:
            raise StartupError(f"--api-keys {settings.api_keys}: {error}") from None

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, secret: bytes) -> Key | None:
        return self._keys.get(sha256(secret).digest())

    def _add(self, secret: str, key: Key) -> None:
        self._keys[sha256(secret.encode()).digest()] = key

    def _add_entry(self, place: str, name: str, table: Any) -> None:
        try:
            entry = msgspec.convert(table, _Entry)
        except msgspec.ValidationError:
            form = '[NAME], then key = "SECRET", and perhaps admin = true'
            raise ValueError(f"{place} should be {form}") from None
        if not _NAME.fullmatch(name):
            raise ValueError(f"the name of {place} should be 1 to 64 letters, digits or _.@-")
        if not is_sendable(entry.key):
            raise ValueError(f"the key of {place} {_UNUSABLE}")
        if self.find(entry.key.encode()):
            raise ValueError(f"the key of {place} is also that of an earlier one, or of --api-key")
        self._add(entry.key, Key(name, entry.admin))


def _read_tables(path: str) -> dict[str, Any]:
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except ValueError as error:
        place = re.search(r" \(at line \d+, column \d+\)$", str(error))
        raise ValueError(f"is not TOML, or has a name twice{place[0] if place else ''}") from None
    if not tables:
        raise ValueError("names no key")
    return tables
