"""The results, for a terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mmserve.bench.results import Result, Spread

_HEADINGS = (
    *("Clients", "OK", "Failed", "Req/s", "Tok/s"),
    *("First\np50 ms", "First\np99 ms", "Token\np50 ms", "Whole\np50 ms"),
)
_FAILURES_SHOWN = 5
_BUSY_CLIENT = 0.8


def print_report(title: str, results: Sequence[Result]) -> None:
    # Wider than any row: in a narrow terminal, Rich would cut digits off.
    console = Console(highlight=False, markup=False, width=200)
    console.print(_table(title, results))
    for result in results:
        for remark in _remarks(result):
            console.print(f"{result.workload} x{result.clients}: {remark}", soft_wrap=True)


def _table(title: str, results: Sequence[Result]) -> Table:
    table = Table(
        "Workload", title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    for result in results:
        figures = (
            result.requests_per_second,
            result.output_tokens_per_second,
            _median(result.first_token_ms),
            result.first_token_ms.p99 if result.first_token_ms else None,
            _median(result.per_token_ms),
            _median(result.latency_ms),
        )
        table.add_row(
            result.workload,
            *map(str, (result.clients, result.succeeded, result.failed)),
            *map(_figure, figures),
            style="red" if result.failed else None,
        )
    return table


def _remarks(result: Result) -> Iterator[str]:
    """The failures, and whatever else makes a row mean less than it seems to."""
    failures = list(result.failures.items())
    for reason, count in failures[:_FAILURES_SHOWN]:
        yield f"{count} failed: {reason}"
    if others := sum(count for _, count in failures[_FAILURES_SHOWN:]):
        yield f"{others} failed for other reasons (see --json)"
    if (tokens := result.mean_output_tokens) is not None and tokens < result.max_output_tokens:
        yield f"answers had {tokens:.1f} tokens on average, not {result.max_output_tokens}"
    if result.repeated_images:
        yield f"{result.repeated_images} image(s) had been sent before, and may have been cached"
    if result.client_cpu > _BUSY_CLIENT:
        yield f"this client used {result.client_cpu:.0%} of a core, so the server may be faster"


def _median(spread: Spread | None) -> float | None:
    return spread.p50 if spread else None


def _figure(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f}"
