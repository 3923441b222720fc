"""The package as users get it, in an environment that cannot see the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

from tests import CHECKOUT
from tests.cli.commands import HOUSE, plain_answer, printable

SOURCES = ("mmserve", "vision", "kernels", "assets", "pyproject.toml", "README.md", "LICENSE")
PACKAGES = ("mmserve", "vision/mmserve_vision", "kernels/mmserve_kernels")
WHERE = """
import importlib.util, json
names = "mmserve", "mmserve_vision", "mmserve_kernels"
print(json.dumps([spec and spec.origin for spec in map(importlib.util.find_spec, names)]))
"""


def call(*command, cwd):
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=env, text=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("source")
    call("cp", "--archive", *SOURCES, ".gitignore", folder, cwd=CHECKOUT)
    call("git", "init", "--quiet", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    call("git", *author, "commit", "--quiet", "--no-gpg-sign", "--message=Everything", cwd=folder)
    (folder / "keys.toml").write_text("")
    return folder


def wheel(source, folder):
    """Built from the source distribution, which is thereby tested too."""
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source)
    return next(folder.glob("*.whl"))


def git_url(source, folder):
    """As the README spells it. After a name, an older pip takes only a URL that has a host."""
    spelling = re.search(r'pip install "(.* @ git\+URL)"', (CHECKOUT / "README.md").read_text())[1]
    return spelling.replace("URL", f"file://localhost{source}")


def files_in(package):
    found = (file for file in package.rglob("*") if "__pycache__" not in file.parts)
    return {file.relative_to(package): file.read_bytes() for file in found if file.is_file()}


def test_a_source_distribution_has_nothing_else_that_lies_in_the_clone(source, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--sdist", "-o", tmp_path, cwd=source)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        tops = {Path(name).parts[1] for name in archive.getnames()}
    assert tops == {*SOURCES, ".gitignore", "PKG-INFO"}


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_install_serves_an_image(requirement, source, server, checkpoint, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    # This lends our dependencies. Python reads no .pth file in a folder that is added so, and
    # our editable install is one.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    install = ["pip", "install", "--quiet", "--no-compile", *offline]
    call(python, "-m", *install, requirement(source, tmp_path), cwd=tmp_path)

    installed = [packages / Path(package).name for package in PACKAGES]
    origins = json.loads(call(python, "-c", WHERE, cwd=tmp_path))
    assert origins == [str(folder / "__init__.py") for folder in installed]
    for package, folder in zip(PACKAGES, installed, strict=True):
        assert files_in(folder) == files_in(source / package)

    sample = packages / "mmserve" / "demo" / "samples" / HOUSE.name
    assert not sample.is_symlink()
    flags = ["--model", checkpoint("llava"), "--device=cpu", "--max-tokens=12", "--api-key=a"]
    shown = call(home / "bin" / "mmserve", "ask", sample, "What?", *flags, cwd=tmp_path)
    assert shown.strip() == printable(plain_answer(server, [HOUSE], "What?", 12)).strip()
