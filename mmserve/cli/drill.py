"""Start a server, set off each kind of fault under load, and report who got hurt."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

import httpx
import msgspec
from rich.console import Console
from rich.table import Table

from mmserve.cli.flags import add_settings, count, own_flags, read_settings
from mmserve.cli.output_files import writable_file, write_json
from mmserve.drills.drill import Result, run_drill
from mmserve.drills.neighbours import NEIGHBOURS, Neighbour
from mmserve.drills.scenarios import NAMES, Scenario, scenarios
from mmserve.drills.traffic import TOKENS_AROUND_A_FAULT, Streams
from mmserve.launcher import launch
from mmserve.sockets import allow_many_connections

_WATCHDOG_SECONDS = 5  # unless the flag is given: a hang costs two timeouts
_GPU_STREAMS, _CPU_STREAMS = 64, 4
_NAMES = (*NAMES, *(neighbour.name for neighbour in NEIGHBOURS))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--streams",
        type=count,
        metavar="N",
        help=f"streams beside a fault (default: {_GPU_STREAMS} on a GPU, {_CPU_STREAMS} on a CPU)",
    )
    parser.add_argument(
        "--prompt-tokens",
        type=count,
        metavar="N",
        help="fills each stream's prompt up to this length (default: a photo and a question)",
    )
    parser.add_argument(
        "--answer-tokens",
        type=count,
        default=TOKENS_AROUND_A_FAULT,
        metavar="N",
        help="how far into its answer each stream is, at least, when a fault strikes",
    )
    parser.add_argument(
        "--faults",
        nargs="+",
        choices=_NAMES,
        metavar="NAME",
        help="the faults and neighbours to run (default: all that can)",
    )
    parser.add_argument("--json", type=writable_file, metavar="FILE", help="a file for the results")
    add_settings(
        parser.add_argument_group("the server"), skip=("host", "port", "api_keys", "inject_fault")
    )


def run(arguments: argparse.Namespace) -> None:
    streams, settings = arguments.streams, read_settings(arguments)
    if streams is None:
        streams = _GPU_STREAMS if _uses_a_gpu(settings.device) else _CPU_STREAMS
    load = Streams(streams, arguments.prompt_tokens or 0, arguments.answer_tokens)
    allow_many_connections()
    chosen: list[Scenario | Neighbour] = []
    results: list[Result] = []
    breakdown: list[str] = []
    # The neighbours get a server of their own, since the faults' is rigged to fail large batches.
    for possible in scenarios(streams, settings.dp_size, settings.tp_size), NEIGHBOURS:
        if not (own := [each for each in possible if each.name in (arguments.faults or _NAMES)]):
            continue
        chosen += own
        injections = dict.fromkeys(each.injection for each in own if each.injection)
        flags = [f"--watchdog-timeout={_WATCHDOG_SECONDS}", *own_flags(arguments)]
        with launch([*flags, *(f"--inject-fault={each}" for each in injections)]) as server:
            breakdown += asyncio.run(_collect(server.url, own, load, results, arguments.json))
    Console().print(_table(results, streams))
    if any(result.takeovers for result in results):
        Console().print(_takeovers(results))
    problems = [f"{result.fault}: {problem}" for result in results for problem in result.problems]
    if arguments.faults and not breakdown:
        ran = {result.fault for result in results}
        problems += [f"{s.name}: not run; it needs {s.needs}" for s in chosen if s.name not in ran]
    if problems or breakdown:
        sys.exit("\n".join(["mmserve: the drill failed", *problems, *breakdown]))


def _uses_a_gpu(device: str) -> bool:
    if device != "auto":
        return device != "cpu"
    import torch

    return torch.cuda.device_count() > 0


async def _collect(
    url: str,
    chosen: Sequence[Scenario | Neighbour],
    streams: Streams,
    results: list[Result],
    file: Path | None,
) -> list[str]:
    """Reports each result as it comes, so that a drill that is cut short still tells something."""
    try:
        async for result in run_drill(url, chosen, streams):
            results.append(result)
            print(f"drill: {msgspec.json.encode(result).decode()}", file=sys.stderr)
            if file:
                await asyncio.to_thread(write_json, file, results)
    except (httpx.HTTPError, TimeoutError) as error:
        return [f"the server did not recover: {error!r}"]
    return []


def _table(results: list[Result], streams: int) -> Table:
    table = Table("Fault", title=f"Each fault beside {streams} stream(s), at its worst")
    for heading in ("Culprit got", "Bystanders lost", "Pause", "Wait", "Restarts"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(
            result.fault,
            str(result.culprit_status or "-"),
            str(result.bystanders_lost),
            f"{result.longest_pause_seconds:.2f} s",
            f"{result.longest_wait_seconds:.2f} s" if result.longest_wait_seconds else "-",
            str(result.worker_restarts),
            style="red" if result.problems else None,
        )
    return table


def _takeovers(results: list[Result]) -> Table:
    pauses = [(result.fault, pause) for result in results for pause in result.takeovers]
    table = Table("Fault", title="Where the seconds of each takeover went", collapse_padding=True)
    for heading in *pauses[0][1].seconds, "kept", "damaged":
        table.add_column(heading.capitalize(), justify="right")
    for fault, pause in pauses:
        seconds = (f"{each:.2f}" for each in pause.seconds.values())
        table.add_row(fault, *seconds, str(sum(pause.kept.values())), str(pause.damaged))
    return table
