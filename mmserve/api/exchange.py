"""One generating call, from its first byte to its last. Every endpoint that generates is one."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mmserve.api import wire
from mmserve.api.body import read_json
from mmserve.errors import RequestError
from mmserve.intake.draft import Draft
from mmserve.intake.quota import Lease
from mmserve.service import Service
from mmserve.supervisor.journal import Call, Generation

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Dialect(Protocol):
    """One protocol's reading of one call."""

    drafts: list[Draft]
    stream: bool
    rows_fail_alone: bool

    def reply(self, generations: list[Generation]) -> Any: ...

    def events(self, generation: Generation) -> bytes:
        """What is new in this generation, if anything."""

    def closing_events(self, generations: list[Generation]) -> bytes: ...


class Exchange(Response):
    def __init__(
        self, service: Service, read: Callable[[dict[str, Any], Service], Dialect]
    ) -> None:
        super().__init__()
        self._service, self._read = service, read
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        with suppress(ClientDisconnect, TimeoutError):
            try:
                with self._service.lease() as lease:
                    await self._serve(lease)
            except RequestError as error:
                if self._is_streaming:
                    await self._write(wire.event(wire.error_body(error)) + wire.DONE, last=True)
                else:
                    await self._respond(wire.error_response(error))

    async def _serve(self, lease: Lease) -> None:
        service, request = self._service, Request(self._scope, self._receive)
        dialect = self._read(await read_json(request, lease, service.settings), service)
        answer = asyncio.create_task(self._answer(dialect, lease))
        departure = asyncio.ensure_future(self._receive())  # all that can still come
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            answer.cancel()
            with suppress(asyncio.CancelledError):
                await answer

    async def _answer(self, dialect: Dialect, lease: Lease) -> None:
        call = await self._service.submit(dialect.drafts, lease)
        dialect.drafts.clear()  # they hold the images as base64
        await self._follow(call, dialect)
        if dialect.stream:
            await self._write(dialect.closing_events(call.generations) + wire.DONE, last=True)
        else:
            await self._respond(wire.json_response(dialect.reply(call.generations)))

    async def _follow(self, call: Call, dialect: Dialect) -> None:
        async for generation in call.updates():
            error = generation.finish and generation.finish.error
            if error and not dialect.rows_fail_alone:
                raise error
            if dialect.stream and (events := dialect.events(generation)):
                await self._write(events)

    async def _write(self, data: bytes, last: bool = False) -> None:
        # The 200 waits for the first event, so that an early failure still gets its own status.
        async with asyncio.timeout(self._service.settings.client_timeout):
            if not self._is_streaming:
                self._is_streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await self._send(start)
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _respond(self, response: Response) -> None:
        async with asyncio.timeout(self._service.settings.client_timeout):
            await response(self._scope, self._receive, self._send)
