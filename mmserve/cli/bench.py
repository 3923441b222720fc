"""Time any OpenAI-compatible server on questions about images."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mmserve import __version__
from mmserve.bench.images import DrawnImages, FolderImages
from mmserve.bench.report import print_report
from mmserve.bench.results import Record, Result
from mmserve.bench.runs import Bench
from mmserve.bench.workloads import WORKLOADS, Workload
from mmserve.cli.connection import add_url, default_url
from mmserve.cli.extras import require
from mmserve.cli.flags import count, reader
from mmserve.cli.output_files import writable_file, write_json
from mmserve.client import Client, valid_unicode
from mmserve.errors import StartupError
from mmserve.sockets import allow_many_connections

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_PROMPT = "Describe this picture in detail."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        type=_workload,
        default=[WORKLOADS["single"]],
        metavar="WORKLOAD",
        help=f"{', '.join(WORKLOADS)} (default: single)",
    )
    add_url(parser, "the server (default: {default})")
    add("--model", metavar="NAME", help="(default: the first that the server lists)")
    add("--clients", nargs="+", type=count, metavar="N", help="one run for each of these counts")
    add("--requests", type=count, metavar="N", help="in each run (default: several a client)")
    add("--output-tokens", type=count, metavar="N", help="in each answer (default: the workload's)")
    add("--images", type=Path, metavar="FOLDER", help="your own images, in place of drawn ones")
    add("--prompt", default=_PROMPT, metavar="TEXT", help=f"(default: {_PROMPT})")
    add("--detail", choices=("auto", "low", "high"), default="auto", help="(default: auto)")
    add("--allow-eos", action="store_true", help="let answers end early: send no ignore_eos")
    add(
        "--timeout",
        type=reader(Annotated[float, msgspec.Meta(gt=0, le=1e6)]),
        default=600,
        metavar="N",
        help="seconds of silence after which a request has failed (default: 600)",
    )
    add("--json", type=writable_file, metavar="FILE", help="write every figure here")
    add("--plot", type=writable_file, metavar="FILE", help="draw latency against throughput here")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        require("matplotlib", extra="plot", needed_by="--plot")
        if arguments.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise StartupError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    allow_many_connections()
    results = uvloop.run(_measure(arguments))
    if failed := sum(result.failed for result in results):
        sys.exit(f"mmserve: {failed} request(s) failed")


async def _measure(arguments: argparse.Namespace) -> list[Result]:
    images = FolderImages(arguments.images) if arguments.images else DrawnImages()
    url = arguments.url or default_url()
    connect = partial(Client, url, arguments.key, arguments.timeout)
    async with connect() as client:
        model = arguments.model or await client.model()
    bench = Bench(
        connect=connect,
        model=model,
        images=images,
        prompt=arguments.prompt,
        detail=arguments.detail,
        ignore_eos=not arguments.allow_eos,
        progress=_progress_bar(),
    )
    results = []
    try:
        with bench.progress:
            for workload in _runs(arguments):
                requests = arguments.requests or workload.default_requests()
                results.append(await bench.run(workload, requests))
    finally:
        if results:  # a sweep that is cut short keeps what it measured
            _publish(client.url, model, results, arguments)
    return results


def _runs(arguments: argparse.Namespace) -> list[Workload]:
    return [
        each._replace(clients=clients, output_tokens=arguments.output_tokens or each.output_tokens)
        for each in arguments.workloads
        for clients in arguments.clients or [each.clients]
    ]


def _publish(url: str, model: str, results: list[Result], arguments: argparse.Namespace) -> None:
    record = Record(
        version=__version__,
        url=url,
        model=model,
        images=arguments.images and valid_unicode(str(arguments.images)),
        prompt=valid_unicode(arguments.prompt),
        detail=arguments.detail,
        allow_eos=arguments.allow_eos,
        results=results,
    )
    title = f"{model} at {url}"
    try:
        print_report(title, results)
    finally:  # Ctrl-C also ends the other end of a pipe
        if arguments.json:
            write_json(arguments.json, record)
    if arguments.plot:
        from mmserve.bench.plot import save_plot

        save_plot(title, results, arguments.plot)


def _progress_bar() -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    return Progress(
        *columns,
        "[red]{task.fields[failed]}",
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )


def _workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    return WORKLOADS[name]
