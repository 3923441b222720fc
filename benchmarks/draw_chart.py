"""Draws assets/performance.svg from the first table of docs/performance.md.

python -m benchmarks.draw_chart
"""

from itertools import takewhile
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
COLOURS = {"mmserve": "#2563eb", "vLLM": "#a8a29e"}


def read_table() -> tuple[list[str], dict[str, dict[str, list[float]]]]:
    """The columns' names, and each model's figures by server."""
    text = (ROOT / "docs" / "performance.md").read_text()
    lines = takewhile(bool, text[text.index("| Model |") :].splitlines())
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    models: dict[str, dict[str, list[float]]] = {}
    for model, server, *figures in rows:
        if model:
            servers = models[model] = {}
        if server in COLOURS:
            servers[server] = list(map(float, figures))
    return header[2:], models


def main() -> None:
    columns, models = read_table()
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    grid = figure.subplots(len(models), len(columns))
    for panels, (model, servers) in zip(grid, models.items(), strict=True):
        panels[0].set_ylabel(model, rotation=0, ha="right", va="center")
        for column, panel in enumerate(panels):
            values = [figures[column] for figures in servers.values()]
            bars = panel.barh([1, 0], values, color=list(COLOURS.values()), label=list(COLOURS))
            panel.bar_label(bars, padding=3)
            panel.set(xlim=(0, 1.45 * max(values)), xticks=[], yticks=[])
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel, name in zip(grid[0], columns, strict=True):
        better = "higher" if "req/s" in name else "lower"
        panel.set_title(f"{name}\n({better} is better)", loc="left", fontsize=10)
    figure.legend(handles=list(bars), loc="outside lower center", ncols=2, frameon=False)
    with rc_context({"svg.hashsalt": "mmserve", "svg.fonttype": "none"}):
        figure.savefig(
            ROOT / "assets" / "performance.svg", metadata={"Date": None, "Creator": None}
        )


if __name__ == "__main__":
    main()
