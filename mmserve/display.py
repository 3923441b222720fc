"""What a person sees while the server starts."""

import json
import shlex
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table

from mmserve.engine.pages import PAGE_SIZE
from mmserve.ipc.messages import Loading, MemoryPlan
from mmserve.launcher import READY
from mmserve.models.spec import ModelSpec
from mmserve.settings import Settings


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        self._bars = Progress(*columns, console=self._console, redirect_stdout=False)
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bars()

    def show_progress(self, loading: Loading) -> None:
        if loading.stage not in self._tasks:
            self._tasks[loading.stage] = self._bars.add_task(loading.stage)
        self._bars.update(self._tasks[loading.stage], completed=loading.done, total=loading.total)

    def show_ready(
        self, settings: Settings, spec: ModelSpec, plan: MemoryPlan, host: str, port: int
    ) -> None:
        self._stop_bars()
        self._console.print(_memory_table(plan))
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        question = {"role": "user", "content": "What is the capital of France?"}
        body = json.dumps({"messages": [question], "max_tokens": 32})
        lines = [
            f"{READY}{url}",
            f"It serves {settings.model_name}. Try:",
            f"  curl {url}/v1/chat/completions -d {shlex.quote(body)}",
        ]
        if spec.vision:
            lines.append(f'  mmserve ask photo.jpg "What is in this picture?" --url {url}')
        print("\n".join(lines), flush=True)

    def _stop_bars(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()


def _memory_table(plan: MemoryPlan) -> Table:
    table = Table(
        title=f"Memory plan: {plan.device_name}, {plan.dtype}",
        caption=f"{plan.pages * PAGE_SIZE:,} tokens of KV; {plan.step_tokens:,} a step",
        min_width=48,
    )
    table.add_column("Use")
    table.add_column("GiB", justify="right")
    for name, size in plan.table:
        table.add_row(name, f"{size / 2**30:.2f}")
    table.add_section()
    table.add_row("planned", f"{sum(size for _, size in plan.table) / 2**30:.2f}")
    table.add_row("allowed", f"{plan.budget_bytes / 2**30:.2f}")
    return table
