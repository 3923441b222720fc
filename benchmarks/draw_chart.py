"""Draws assets/performance.svg from the first table of docs/performance.md.

python -m benchmarks.draw_chart
"""

from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "assets" / "performance.svg"

_TITLE = "Qwen3-VL-8B on one H100, in bf16"
_COLOURS = {"mmserve": "#2563eb", "vLLM 0.36": "#a8a29e"}
_COLUMNS = 4


class Row(NamedTuple):
    workload: str
    measure: str
    figures: list[str]
    """Each server's, as printed, so that the labels keep their digits."""


def read_table() -> list[Row]:
    text = PAGE.read_text()
    _, _, *lines = takewhile(bool, text[text.index("| Workload |") :].splitlines())
    plain = (line.replace("`", "").replace("*", "") for line in lines)
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in plain)
    return [Row(workload, measure, figures[:2]) for workload, measure, *figures in cells]


def _draw_row(panel: Axes, row: Row) -> None:
    values = list(map(float, row.figures))
    bars = panel.barh([1, 0], values, color=list(_COLOURS.values()), label=list(_COLOURS))
    panel.bar_label(bars, row.figures, padding=3)
    better = "lower" if row.measure.endswith(", ms") else "higher"
    panel.set_title(f"{row.workload}\n{row.measure} ({better} is better)", loc="left", fontsize=10)
    panel.set(xlim=(0, 1.25 * max(values)), xticks=[], yticks=[])
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    rows = read_table()
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    figure.suptitle(_TITLE)
    for place, row in enumerate(rows, start=1):
        _draw_row(figure.add_subplot(-(-len(rows) // _COLUMNS), _COLUMNS, place), row)
    bars, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(bars, names, loc="outside lower center", ncols=len(names), frameon=False)
    with rc_context({"svg.hashsalt": "mmserve", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
