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
from mmserve.bench.visits import Wording
from mmserve.bench.workloads import WORKLOADS, Workload
from mmserve.cli.connection import add_url, named_or_default
from mmserve.cli.flags import count, reader
from mmserve.cli.output_files import writable_file, write_json
from mmserve.client.bodies import valid_unicode
from mmserve.errors import StartupError
from mmserve.extras import require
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
        help=f"the traffic to send: {', '.join(WORKLOADS)} (default: single)",
    )
    add_url(parser, "any OpenAI-compatible server (default: {default})")
    add("--model", metavar="NAME", help="the model's name there (default: the first listed)")
    add(
        "--clients",
        nargs="+",
        type=count,
        metavar="N",
        help="how many ask at once; each count gets a run (default: the workload's)",
    )
    add(
        "--requests",
        type=count,
        metavar="N",
        help="requests in each run (default: the workload's, in proportion to the clients)",
    )
    add(
        "--output-tokens",
        type=count,
        metavar="N",
        help="tokens in each answer (default: the workload's)",
    )
    add(
        "--images",
        type=Path,
        metavar="FOLDER",
        help="a folder of your own images or PDFs, sent as they are (default: generated images)",
    )
    add(
        "--prompt",
        default=_PROMPT,
        metavar="TEXT",
        help=f"the question; a random number goes before it to defeat caches (default: {_PROMPT})",
    )
    add(
        "--detail",
        choices=("auto", "low", "high"),
        default="auto",
        help="the detail that each image asks for (default: auto)",
    )
    add(
        "--allow-eos",
        action="store_true",
        help="let answers end early, for a server that refuses ignore_eos",
    )
    add(
        "--new-connections",
        action="store_true",
        help="connect anew for each request, so that no client stays with one process of a server",
    )
    add(
        "--timeout",
        type=reader(Annotated[float, msgspec.Meta(gt=0, le=1e6)]),
        default=600,
        metavar="N",
        help="seconds of silence after which a request has failed (default: 600)",
    )
    add("--json", type=writable_file, metavar="FILE", help="write every figure to this file")
    add(
        "--plot",
        type=writable_file,
        metavar="FILE",
        help="draw latency against throughput in a .png, .svg or .pdf; needs the plot extra",
    )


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
    keep_alive = not arguments.new_connections
    # The port's owner is checked only now: 6 ms for each connection would show in the figures.
    server = named_or_default(arguments)
    connect = partial(server, arguments.timeout, keep_alive=keep_alive, must_be_ours=False)
    async with connect() as client:
        model = arguments.model or await client.model()
    wording = Wording(model, arguments.prompt, arguments.detail, ignore_eos=not arguments.allow_eos)
    bench = Bench(connect=connect, wording=wording, images=images, progress=_progress_bar())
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
        new_connections=arguments.new_connections,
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
