"""Every code block of the README and docs/ runs here, against a tiny model, or is listed below.

A page's blocks run in order, in one folder and one Python namespace.
"""

import json
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
import yaml
from markdown_it import MarkdownIt

from mmserve.cli import build_parser
from mmserve.cli.flags import read_settings
from mmserve.faults import parse_faults
from mmserve.settings import DEFAULT_MODEL, Settings
from tests import CHECKOUT
from tests.cli.commands import HOUSE
from tests.models.lora.making import make_adapter
from tests.servers import serve

NOT_RUN = {
    ("README.md", "pip install"): "tests/cli/test_install.py installs from a clone and from git",
    ("docs/batch.md", "mmserve batch"): "tests/batch/test_manual.py runs them",
    ("docs/deploy.md", "docker "): "needs a Docker engine",
    ("docs/deploy.md", "kubectl "): "needs a cluster",
    ("docs/deploy.md", "launch_router"): "tests/deploy/test_routers.py runs it",
    ("docs/deploy.md", "pip install"): "the tests' own environment has this extra",
    ("docs/deploy.md", "serve run"): "tests/ray_serve/ deploys that file",
    ("docs/models.md", "save_file"): "tests/models/loading/test_original_llava.py runs it",
    ("docs/models.md", "DocumentConverter"): "tests/api/openai/test_docling.py sends its request",
    ("docs/operations.md", "pip install"): "the tests' own environment has this extra",
    ("docs/performance.md", "write_models"): "tests/bench/test_shapes.py runs it",
    ("docs/performance.md", "read_invoices"): "tests/grammar/test_matchers.py runs it",
    ("docs/performance.md", "read_pages"): "tests/intake/media/test_pdfs.py runs it",
    ("docs/performance.md", "time_drafts"): "needs a GPU",
    ("docs/performance.md", "vllm-env"): "needs vLLM and a GPU",
    ("docs/python.md", "engine"): "tests/library/test_scripts.py runs the page as a script",
    ("docs/search.md", "embeddings.create"): "tests/api/search/test_docs.py runs it",
    ("docs/search.md", "/v1/rerank"): "tests/api/search/test_docs.py runs it",
}
"""A page and some text: a shell command that holds it is left out, and so is any other block."""

PAGES = ["README.md", *sorted(str(p.relative_to(CHECKOUT)) for p in CHECKOUT.glob("docs/**/*.md"))]
ADDRESS = re.compile(r"http://(127\.0\.0\.1|localhost):30000")
HUB_MODEL = re.compile(r'(model"?(?:=|: )")[\w.-]+/[\w.-]+')
ROUTES = {"messages": "/v1/chat/completions", "sampling_params": "/generate"}
PROGRAMS = ("base64", "cat", "curl", "make")
"""A shell block finds no others, so that it can install or start nothing."""

# mmserve's commands are noted, and then run in this process, which has done their imports.
PRELUDE = r"""
set -euo pipefail
mmserve() { printf '%s\0' "$@" $'\n' >>.commands; }
make() { command make --dry-run --directory "$CHECKOUT" "$@" >>.recipes; }
curl() { command curl -sS --fail-with-body --noproxy '*' --connect-to "::$SERVER" "$@"; }
"""


def blocks(page):
    tokens = MarkdownIt().parse((CHECKOUT / page).read_text())
    return [token for token in tokens if token.type in ("fence", "code_block")]


class Reader:
    """Follows one page."""

    def __init__(self, server, folder, left_out):
        self._server, self._folder, self._left_out = server, folder, left_out
        self._namespace = {"__name__": "__main__"}

    def follow(self, language, code):
        code = HUB_MODEL.sub(rf"\g<1>{DEFAULT_MODEL}", ADDRESS.sub(self._server.url, code))
        if language in ("sh", "bash"):
            self._shell("\n".join(filter(self._runs, code.replace("\\\n", "").splitlines())))
        elif self._runs(code):
            ways = {
                "python": self._python,
                "json": self._json,
                "yaml": lambda code: list(yaml.safe_load_all(code)),
                "toml": tomllib.loads,
                "text": str,  # output, or a diagram
            }
            assert language in ways, f"mark the block as sh or {list(ways)}, or list it in NOT_RUN"
            ways[language](code)

    def _runs(self, code):
        return not any(text in code for text in self._left_out)

    def _python(self, code):
        assert "://" not in code.replace(self._server.url, ""), "it would reach another host"
        exec(code, self._namespace)

    def _json(self, code):
        """One value, or one on each line. Those that are requests are sent."""
        for value in map(json.loads, re.split(r"\n(?=\{)", code)):
            for key in ROUTES.keys() & value:
                self._server.post(value, ROUTES[key]).raise_for_status()

    def _shell(self, code):
        commands, recipes = self._folder / ".commands", self._folder / ".recipes"
        commands.write_text("")
        recipes.write_text("")
        env = {
            "PATH": self._folder / "bin",
            "CHECKOUT": CHECKOUT,
            "SERVER": self._server.url.removeprefix("http://"),
        }
        script = PRELUDE + code.replace(".venv/bin/mmserve", "mmserve")
        done = subprocess.run(
            [shutil.which("bash"), "-c", script], env=env, input=b"", capture_output=True
        )
        assert done.returncode == 0 and b'"error":' not in done.stdout, (done.stdout, done.stderr)
        for command in commands.read_text().split("\0\n\0")[:-1]:
            self._mmserve(command.split("\0"))
        for command in re.findall(r"(?m)^\.venv/bin/mmserve (.*)", recipes.read_text()):
            self._mmserve(shlex.split(command))

    def _mmserve(self, words):
        arguments = build_parser().parse_args(words)
        parse_faults(read_settings(arguments).inject_fault)
        if words[0] in ("serve", "demo", "drill", "check"):
            return  # each would start a server, as their own tests do
        for name in vars(arguments).keys() & Settings.__struct_fields__:
            delattr(arguments, name)
        arguments.url = self._server.url
        if words[0] == "bench":
            vars(arguments).update(clients=[1], requests=1, output_tokens=2)
        elif words[0] == "ask":
            arguments.max_tokens = 8
        arguments.run(arguments)


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    model, adapters = checkpoint("llava"), tmp_path_factory.mktemp("adapters")
    make_adapter(model, adapters / "maps-lora")
    with serve(model, f"--served-model-name={DEFAULT_MODEL}", f"--lora-dir={adapters}") as server:
        yield server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the examples name."""
    shutil.copytree(CHECKOUT / "assets", tmp_path / "assets")
    for name in "before.jpg", "after.jpg", "photos/house.png", "holiday/house.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(HOUSE, tmp_path / name)
    (tmp_path / "key.txt").write_text("secret\n")
    (tmp_path / "bin").mkdir()
    for program in PROGRAMS:
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)))
def test_the_examples_run(page, server, folder):
    reader = Reader(server, folder, [text for where, text in NOT_RUN if where == page])
    for block in blocks(page):
        print(f"{page}:{block.map[0] + 1}")
        reader.follow(block.info, block.content)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sh", "mmserve serve --no-such-flag"),
        ("sh", "make serve ARGS=--port=high"),
        ("sh", "mmserve ask missing.png What"),
        ("sh", "curl http://127.0.0.1:30000/nowhere"),
        ("sh", "unknown-program"),
        ("python", "undefined"),
        ("json", '{"messages": []}'),
        ("", "anything"),
    ],
)
def test_a_wrong_example_would_fail(server, folder, language, code):
    with pytest.raises((Exception, SystemExit)):
        Reader(server, folder, []).follow(language, code)


def test_whatever_is_left_out_still_exists():
    for page, text in NOT_RUN:
        assert any(text in block.content for block in blocks(page)), (page, text)
