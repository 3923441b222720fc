"""Latency against throughput: a line for each workload, a point for each count of clients."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmserve.bench.results import Result

_PANELS = {"first_token_ms": "Time to the first token", "latency_ms": "Time to the whole answer"}


def save_plot(title: str, results: Sequence[Result], file: Path) -> None:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Lines are medians, and bands reach p99. Labels count clients.", size="small")
    answered = sorted((each for each in results if each.succeeded), key=lambda each: each.clients)
    for axes, (measure, heading) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for workload in dict.fromkeys(each.workload for each in answered):
            _draw_line(axes, measure, [each for each in answered if each.workload == workload])
        axes.set(title=heading, xlabel="requests a second", ylabel="ms")
        axes.margins(0.12)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if answered:
            axes.legend(frameon=False, loc="upper left")
    figure.savefig(file, dpi=150)


def _draw_line(axes: Axes, measure: str, results: list[Result]) -> None:
    rates = [result.requests_per_second for result in results]
    spreads = [getattr(result, measure) for result in results]
    medians, tails = [each.p50 for each in spreads], [each.p99 for each in spreads]
    (line,) = axes.plot(rates, medians, marker="o", label=results[0].workload)
    axes.fill_between(rates, medians, tails, color=line.get_color(), alpha=0.15, linewidth=0)
    for result, point in zip(results, zip(rates, medians, strict=True), strict=True):
        label = f"{result.clients}" + f" ({result.failed} failed)" * bool(result.failed)
        colour = "red" if result.failed else line.get_color()
        axes.annotate(label, point, xytext=(6, -10), textcoords="offset points", color=colour)
