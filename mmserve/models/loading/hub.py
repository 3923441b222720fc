"""Finding a checkpoint's files, in a folder or on the hub."""

import fnmatch
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mmserve.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# transformers fetches only what it reads, so a cache may lack other files. Were one of these
# missing, we would take it for absent, and answer differently.
_DECISIVE_FILES = [
    *("config.json", "generation_config.json", "tokenizer_config.json"),
    *("*processor_config.json", "chat_template.*"),
]
_SINGLE_FILE = "model.safetensors"
_AUTO_GPTQ_FILES = "gptq_model*.safetensors"


def fetch(name: str, patterns: list[str] | None = None, revision: str | None = None) -> Path:
    """The folder of a model, holding at least its small files, or else those that match."""
    if _is_folder(name):
        return Path(name).expanduser()
    from mmserve.models.loading import download  # which workers never need, and is slow

    return download.download_snapshot(
        name, revision, patterns or _SMALL_FILES, needed=patterns or _DECISIVE_FILES
    )


def commit_of(name: str, folder: Path) -> str | None:
    """Of what `fetch` returned. A folder of the user's has none."""
    return None if _is_folder(name) else folder.name


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def read_json(path: Path) -> dict[str, Any]:
    """An optional file's content; empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def fetch_weights(name: str, folder: Path) -> tuple[str, ...]:
    """They are of the folder's commit, even if its branch has moved on since."""
    files = _choose_weights(folder, [path.name for path in folder.iterdir() if path.is_file()])
    if _missing(folder, files) and (commit := commit_of(name, folder)):
        from mmserve.models.loading import download

        sizes = download.list_files(name, commit)
        files = _choose_weights(folder, sizes)
        if sizes.keys() >= set(files):
            wanted = _missing(folder, files)
            download.download_weights(name, commit, wanted, sum(sizes[file] for file in wanted))
    if missing := _missing(folder, files):
        raise StartupError(
            f"{name} lacks {', '.join(missing)}. Only safetensors are loaded, never pickles; "
            "--load-format dummy runs without weights"
        )
    return tuple(str((folder / file).absolute()) for file in files)


def _choose_weights(folder: Path, present: Collection[str]) -> list[str]:
    """As in transformers, one file wins over an index: quantisers copy the original's along."""
    if _SINGLE_FILE in present:
        return [_SINGLE_FILE]
    index = read_json(folder / f"{_SINGLE_FILE}.index.json")
    shards = set(index.get("weight_map", {}).values())
    return sorted(shards or fnmatch.filter(present, _AUTO_GPTQ_FILES)) or [_SINGLE_FILE]


def _missing(folder: Path, files: list[str]) -> list[str]:
    return [file for file in files if not (folder / file).is_file()]
