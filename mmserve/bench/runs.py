"""One timed run. It is a closed loop: a client asks again as soon as it has its answer."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import repeat

from rich.progress import Progress

from mmserve.bench.images import DrawnImages, Images
from mmserve.bench.results import Result, Trace, summarise
from mmserve.bench.visits import Visit, Wording, write_visit
from mmserve.bench.workloads import Workload
from mmserve.client.client import Client
from mmserve.client.replies import CallFailed

_WARM_UP_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Bench:
    connect: Callable[[], Client]
    wording: Wording
    images: Images
    progress: Progress

    async def run(self, workload: Workload, requests: int) -> Result:
        """Every body is made before the clock starts. Raises CallFailed if no warm-up works."""
        repeats_before = self.images.repeats
        visits = await self._prepare(workload, requests, self.images)
        workload = workload._replace(clients=min(workload.clients, len(visits)))
        async with AsyncExitStack() as stack:
            # A pool each: the cost of a request in httpx grows with the size of its pool.
            clients = [
                await stack.enter_async_context(self.connect()) for _ in range(workload.clients)
            ]
            await self._warm_up(workload, clients)
            start, cpu_start = time.perf_counter(), time.thread_time()
            traces = await self._send(f"{workload.name} x{len(clients)}", clients, visits)
            seconds, cpu = time.perf_counter() - start, time.thread_time() - cpu_start
        return summarise(workload, traces, seconds, cpu, self.images.repeats - repeats_before)

    async def _warm_up(self, workload: Workload, clients: list[Client]) -> None:
        """On drawn images, so that the user's own stay new to the server."""
        # Each turn of a conversation that grows has another shape, which a server may compile for.
        questions = workload.questions if workload.keeps_history else 1
        short = workload._replace(output_tokens=_WARM_UP_TOKENS, questions=questions)
        clients = clients[: workload.warm_up_clients]
        visits = await self._prepare(short, len(clients) * questions, DrawnImages())
        traces = await self._send("warming up", clients, visits)
        if all(trace.failure for trace in traces):
            raise CallFailed(
                f"every warm-up request of '{workload.name}' failed: {traces[0].failure}"
            )

    async def _prepare(self, workload: Workload, requests: int, images: Images) -> list[Visit]:
        whole, rest = divmod(requests, workload.questions)
        sizes = [*repeat(workload.questions, whole), *filter(None, [rest])]
        task = self.progress.add_task("preparing requests", total=len(sizes), failed="")

        async def prepare(questions: int) -> Visit:
            visit = await asyncio.to_thread(write_visit, self.wording, workload, questions, images)
            self.progress.advance(task)
            return visit

        visits = await asyncio.gather(*map(prepare, sizes))
        self.progress.remove_task(task)
        return visits

    async def _send(self, title: str, clients: list[Client], visits: list[Visit]) -> list[Trace]:
        task = self.progress.add_task(title, total=sum(map(len, visits)), failed="")
        waiting, failed = deque(visits), 0
        traces: list[Trace] = []

        async def keep_asking(client: Client) -> None:
            nonlocal failed
            while waiting:
                for body in waiting.popleft():
                    traces.append(trace := await _trace(client, body))
                    failed += trace.failure is not None
                    self.progress.update(task, advance=1, failed=f"{failed} failed" * bool(failed))

        await asyncio.gather(*map(keep_asking, clients))
        self.progress.remove_task(task)
        return traces


async def _trace(client: Client, body: bytes) -> Trace:
    trace, start = Trace(), time.perf_counter()
    try:
        async for delta in client.chat(body):
            # Not the empty event that some servers send before they have done any work.
            if delta.text or delta.thought or delta.finish_reason:
                trace.arrivals.append(time.perf_counter() - start)
            trace.usage = delta.usage or trace.usage
    except CallFailed as error:
        trace.failure = str(error)
    return trace
