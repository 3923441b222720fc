"""The crews of all replicas. The server lives for as long as one of them can start a worker."""

import asyncio
import logging

from mmserve.errors import StartupError
from mmserve.models.spec import ModelSpec
from mmserve.settings import Settings
from mmserve.supervisor.crew import Crew
from mmserve.supervisor.handles import OnLoading
from mmserve.supervisor.reports import Listener

_RETRY_SECONDS = 60

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, settings: Settings) -> None:
        surveyed = asyncio.Barrier(settings.dp_size)
        self.crews = [Crew(settings, rank, surveyed) for rank in range(settings.dp_size)]

    @property
    def is_failing(self) -> bool:
        return all(crew.failed_starts for crew in self.crews)

    def spawn(self) -> None:
        for crew in self.crews:
            crew.spawn()

    async def run(self, spec: ModelSpec, listener: Listener, on_loading: OnLoading) -> None:
        """Raises StartupError if a replica cannot start at first, or if later none can."""
        tasks = [
            asyncio.create_task(self._keep_running(crew, spec, listener, on_loading))
            for crew in self.crews
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def dismiss(self) -> None:
        await asyncio.gather(*(crew.dismiss() for crew in self.crews))

    async def _keep_running(
        self, crew: Crew, spec: ModelSpec, listener: Listener, on_loading: OnLoading
    ) -> None:
        while True:
            try:
                # One replica's progress stands for all.
                await crew.run(spec, listener, on_loading if crew.rank == 0 else None)
            except StartupError as error:
                if self.is_failing or not all(each.has_served for each in self.crews):
                    raise
                log.error(
                    "Replica %d is out of service, and is tried again in %d s: %s",
                    *(crew.rank, _RETRY_SECONDS, error),
                )
            await asyncio.sleep(_RETRY_SECONDS)
