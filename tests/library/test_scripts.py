"""The API from a user's own interpreter."""

import re
import subprocess
import sys

import psutil

import mmserve
from mmserve.settings import DEFAULT_MODEL
from tests import CHECKOUT
from tests.cli.commands import running

PAGE = (CHECKOUT / "docs" / "python.md").read_text()


def test_importing_the_package_imports_nothing_else():
    code = (
        "import sys, mmserve; print(*[m for m in sys.modules if 'mmserve' in m or 'msgspec' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["mmserve"]


def test_every_public_name_is_documented():
    for name in set(mmserve.__all__) - {"__version__"}:
        assert f"`{getattr(mmserve, name).__name__}`" in PAGE


def test_the_examples_run_unguarded_and_listen_nowhere_and_leave_nothing(checkpoint, tmp_path):
    code = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", PAGE))
    tiny = f"{str(checkpoint('llava'))!r}, device='cpu', no_standby=True, image_decoders=1"
    code = code.replace(f'"{DEFAULT_MODEL}"', tiny)
    # It pauses to be looked at, and then forgets to close.
    (script := tmp_path / "examples.py").write_text(
        code.replace("engine.close()", "input('END\\n')")
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    with running([sys.executable, script], cwd=CHECKOUT, **pipes) as process:
        printed = []
        while (line := process.stdout.readline()) != "END\n":
            assert line, process.stderr.read()
            printed.append(line)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        assert len(family) == 4  # with a worker, an image decoder and a grammar matcher
        assert not [s for member in family for s in member.net_connections("all") if s.laddr]
        _, complaints = process.communicate("\n", timeout=60)
    assert (process.returncode, printed[-1]) == (0, "images[0]\n")
    assert "Traceback" not in complaints
    assert not any(member.is_running() for member in family)
