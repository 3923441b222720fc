"""Answer a folder of documents, Parquet files or an OpenAI batch file, into JSONL and a table."""

import argparse
import asyncio
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from mmserve.batch.output import Output, Result, open_output
from mmserve.batch.replies import CUTS
from mmserve.batch.resuming import Plan, check_weights, plan_run
from mmserve.batch.rows import Source
from mmserve.batch.sending import Sender
from mmserve.batch.tables.export import export, is_parquet
from mmserve.batch.tables.records import Table
from mmserve.batch.weights import Weights
from mmserve.cli.batch_input import Input, add_question, read_input
from mmserve.cli.connection import add_server_choice, own_server, running_server
from mmserve.cli.flags import count, read_settings, repeat_flags
from mmserve.cli.output_files import writable_file
from mmserve.client.client import Connect
from mmserve.client.replies import CallFailed
from mmserve.errors import StartupError
from mmserve.extras import require
from mmserve.sockets import allow_many_connections

_LONGEST_ANSWER_SECONDS = 3600  # nothing arrives until an answer is whole


class _Served(NamedTuple):
    name: str
    weights: Weights
    default_max_tokens: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help="a folder, a document, Parquet or JSONL")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the JSONL file to make or resume (default: the table's name, with .jsonl)",
    )
    add("--export", type=_table_file, metavar="FILE", help="a .csv or .parquet table to write")
    add("--concurrency", type=count, default=64, metavar="N", help="rows at once (default: 64)")
    add("--retry-errors", action="store_true", help="do the rows that have an error line again")
    add_question(parser)
    add_server_choice(parser)


def run(arguments: argparse.Namespace) -> None:
    _settle_outputs(arguments)
    with ExitStack() as stack:
        given = read_input(arguments, stack)
        for name, why in given.left_out.items():
            _say(f"leaving out {name!r}: {why}")
        allow_many_connections()
        output = stack.enter_context(open_output(arguments.output))
        source, total = _answer(given, output, arguments)
        tally = _tally(output, total, len(given.left_out))
        if output.endings.total() < total:
            sys.exit(f"mmserve: {arguments.input} changed while it was read. {tally}")
        if arguments.export:
            table = Table(source.keys, arguments.json_schema)
            records = table.records(output.results(source.in_order), given.left_out)
            export(arguments.export, table.columns, records)
            tally += f". The table is {arguments.export}"
            tally += f", with {table.invalid} invalid answer(s)" * bool(table.invalid)
    if output.endings[None] == total:
        sys.exit(f"mmserve: every row failed. {tally}")
    _say(tally)


def _table_file(name: str) -> Path:
    if Path(name).suffix.lower() not in (".csv", ".parquet"):
        raise argparse.ArgumentTypeError(f"{name} must end in .csv or .parquet")
    return writable_file(name)


def _settle_outputs(arguments: argparse.Namespace) -> None:
    if not (table := arguments.export):
        if not arguments.output:
            raise StartupError("give --export for a table, or --output for JSONL alone")
        return
    arguments.output = arguments.output or table.with_suffix(".jsonl")
    for role, other in {"the input": arguments.input, "--output": arguments.output}.items():
        if table.resolve() == other.resolve():
            raise StartupError(f"--export would replace {other}, which is {role}")
    if table.exists() and not table.is_file():
        raise StartupError(f"{table} is not a regular file")
    if is_parquet(table):
        require("pyarrow", "parquet", "writing Parquet")
        from mmserve.batch.tables.parquet import is_an_export

        is_inside = table.resolve().is_relative_to(arguments.input.resolve())
        if is_inside and table.exists() and not is_an_export(table):
            raise StartupError(f"--export would replace {table}, which is part of the input")


def _answer(given: Input, output: Output, arguments: argparse.Namespace) -> tuple[Source, int]:
    """Does the rows that are left. Returns how many the job has in all."""
    connect, served = running_server(arguments), None
    try:
        if connect:
            served = asyncio.run(_served_by(connect, arguments))
        elif not repeat_flags(arguments) and (finished := _finished(given, output, arguments)):
            return finished
    except CallFailed:
        if finished := _finished(given, output, arguments):
            return finished
        raise
    source = given.source_for(served.name if served else read_settings(arguments).model_name)
    plan = _plan(source, output, arguments)
    with ExitStack() as stack:
        # Only now, so that no mistake has to wait for a model to load.
        if not connect and (plan.rows_left or plan.knows_weights):
            connect = stack.enter_context(own_server(arguments))
            served = asyncio.run(_served_by(connect, arguments))
        if served:
            check_weights(plan, output, served.weights)
        _begin(plan, output)
        if connect and served and plan.rows_left:
            try:
                _send(source, plan, output, connect, served, arguments.concurrency)
            except CallFailed as error:
                tally = _tally(output, plan.total, len(given.left_out))
                raise CallFailed(f"{error}. {tally}; the same command does the rest") from None
    return source, plan.total


def _finished(
    given: Input, output: Output, arguments: argparse.Namespace
) -> tuple[Source, int] | None:
    """A job that has only its export left needs no server: its lines name the model."""
    if not arguments.export:
        return None
    for model in {line.model for line in output.done.values() if line.model}:
        with suppress(StartupError):  # the name may be an adapter's, or a gateway's own
            source = given.source_for(model)
            if not (plan := _plan(source, output, arguments)).rows_left:
                plan.notes.append(f"exporting what {model} answered, without a server")
                _begin(plan, output)
                return source, plan.total
    return None


def _plan(source: Source, output: Output, arguments: argparse.Namespace) -> Plan:
    return plan_run(source, output, arguments.retry_errors, bool(arguments.retry_cut_off))


def _begin(plan: Plan, output: Output) -> None:
    for note in plan.notes:
        _say(note)
    output.keep(plan.kept)


async def _served_by(connect: Connect, arguments: argparse.Namespace) -> _Served:
    async with connect() as client:
        models = await client.models()
        # A server without adapters would take any name for its base model.
        if arguments.adapter and arguments.adapter not in models[1:]:
            known = ", ".join(models[1:]) or "none"
            raise StartupError(f"the server has no adapter {arguments.adapter!r}; it has {known}")
        weights = Weights(await client.model_info())
        transcribes = bool(arguments.per_page) and not arguments.json_schema
        return _Served(models[0], weights, await client.default_max_tokens(transcribes))


def _send(
    source: Source, plan: Plan, output: Output, connect: Connect, served: _Served, concurrency: int
) -> None:
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=plan.total, completed=len(plan.kept))

        def record(result: Result) -> None:
            output.append(replace(result, job=source.job))
            if result.error and output.endings[None] == 1:  # all may be about to fail alike
                _say(f"the first row to fail is {result.custom_id!r}: {result.error.message}")
            bar.update(task, advance=1, description=f"{output.endings[None]} failed")

        rows = source.remaining(plan.kept, served.default_max_tokens)
        sender = Sender(
            rows, partial(connect, _LONGEST_ANSWER_SECONDS, yields=True), served.weights, record
        )
        asyncio.run(sender.run(min(concurrency, plan.rows_left)))


def _tally(output: Output, total: int, left_out: int) -> str:
    endings = output.endings
    counts = [f"{endings.total()} of {total} rows are in {output.path}"]
    counts.append(f"{endings[None]} as errors" + " (see --retry-errors)" * bool(endings[None]))
    counts += [f"{endings[ending]} {words}" for ending, words in CUTS.items() if endings[ending]]
    return ", ".join(counts) + f"; {left_out} file(s) left out" * bool(left_out)


def _say(text: str) -> None:
    print(f"mmserve: {text}", file=sys.stderr)
