"""Keeps a server busy with a job's rows, within bounded memory."""

import asyncio
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from mmserve.batch.output import Error, Response, Result
from mmserve.batch.replies import blames_a_field, ending, first_text, is_an_error, model_of
from mmserve.batch.rows import Row
from mmserve.batch.weights import Weights
from mmserve.client.client import Client
from mmserve.client.replies import CallFailed, error_reason

_BYTES_IN_FLIGHT = 256 << 20
_PAUSES = (0.5, 1, 2, 4, 8, 16)
_NOT_THE_ROWS_FAULT = (408, 429, 502, 503, 504)
_NO_ACCESS = (401, 403)


class _Setback(NamedTuple):
    """A failure that may pass."""

    reason: str
    status: int | None = None
    server_is_well: bool = False


class Sender:
    """A row gets a line only for what is final. Otherwise it is left for the next run."""

    def __init__(
        self,
        rows: Iterator[Row],
        connect: Callable[[], Client],
        weights: Weights,
        record: Callable[[Result], None],
    ) -> None:
        self._rows, self._connect, self._weights, self._record = rows, connect, weights, record
        self._reading, self._freed = asyncio.Lock(), asyncio.Event()
        self._bytes = self._replies = self._awaited = 0
        self._postponed: str | None = None
        self._replies_when_postponed: int | None = None

    async def run(self, concurrency: int) -> None:
        """Raises CallFailed if a row is left without a line."""
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(self._work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if self._postponed:
            raise CallFailed(self._postponed)

    async def _work(self) -> None:
        async with self._connect() as client:  # one each: httpx's pool slows as it grows
            while await self._do_next(client):
                self._freed.set()

    async def _do_next(self, client: Client) -> bool:
        async with self._reading:
            while self._bytes >= _BYTES_IN_FLIGHT:
                self._freed.clear()
                await self._freed.wait()
            if not (row := await asyncio.to_thread(next, self._rows, None)):
                return False
            self._bytes += len(row.body)
        if result := Result.unsent(row) if row.problem else await self._send(client, row):
            self._record(replace(result, **row.place._asdict()))
        self._bytes -= len(row.body)
        return True

    async def _send(self, client: Client, row: Row) -> Result | None:
        failures, replies_at_first = 0, self._replies
        while True:
            self._awaited += 1
            try:
                outcome = await self._try(client, row)
            finally:
                self._awaited -= 1
            if isinstance(outcome, Result):
                self._replies += 1
                return outcome
            if outcome.status == 429 and self._awaited:  # our own rows may be what fills the server
                await asyncio.sleep(_PAUSES[1] * random.uniform(0.5, 1.5))
                continue
            self._replies += outcome.server_is_well
            is_spent = failures == len(_PAUSES)
            # It takes two rows to show that the server is at fault, or one could block the rest.
            is_silent = self._replies == replies_at_first == self._replies_when_postponed
            if outcome.status in _NO_ACCESS or (is_spent and is_silent):
                raise CallFailed(outcome.reason)
            if is_spent:
                self._postponed = f"{row.custom_id!r}: {outcome.reason}"
                self._replies_when_postponed = self._replies
                return None
            await asyncio.sleep(_PAUSES[failures])
            failures += 1

    async def _try(self, client: Client, row: Row) -> Result | _Setback:
        try:
            await self._weights.confirm(client)
            response = await client.post(row.route, row.body)
        except CallFailed as error:
            self._weights.doubt()
            return _Setback(str(error))
        status, body = response.status_code, _json(response.content)
        if status in _NOT_THE_ROWS_FAULT + _NO_ACCESS:
            self._weights.doubt()
            reason = f"{error_reason(response.content)} (HTTP {status})"
            return _Setback(reason, status, server_is_well=blames_a_field(body))
        if response.is_success and ending(body) == "abort":
            return _Setback("the server aborted the answer", server_is_well=True)
        reply = Response(status, response.headers.get("x-request-id"), body)
        if response.is_success and not is_an_error(body):
            weights = self._weights.of(model_of(body))
            return Result(row.id, row.custom_id, first_text(body), None, reply, None, weights)
        code = "refused" if response.is_client_error else "server_error"
        reason = error_reason(response.content) or response.reason_phrase
        return Result(row.id, row.custom_id, None, Error(code, reason), reply)


def _json(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
