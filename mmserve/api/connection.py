"""A client's connection, bounded where the application cannot see it: between its requests."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 1 << 20


def connection_class(client_timeout: float) -> type[HttpToolsProtocol]:
    """For uvicorn's `http` option."""
    return type("Connection", (_Connection,), {"patience": client_timeout})


class _Connection(HttpToolsProtocol):
    """uvicorn would wait for ever for a request's head, and to flush what a client never reads."""

    patience: float
    _head_bytes: int | None = None
    _calls = 0  # the next may begin while the last is still clearing up

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = self._serve
        self._deadline = self.loop.call_later(self.patience, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._deadline.cancel()
        self.app = self.config.loaded_app  # leaves no cycle

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"The request's head is over {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    async def _serve(self, *asgi: Any) -> None:
        self._deadline.cancel()
        self._calls += 1
        cycle = self.cycle
        try:
            await self.config.loaded_app(*asgi)
            if not cycle.response_complete and self.flow.write_paused:
                cycle.disconnected = True  # the application has given up on a client that stalls
                self.transport.abort()
        finally:
            self._calls -= 1
            if not self._calls and self in self.connections:
                wait = self.timeout_keep_alive + self.patience
                self._deadline = self.loop.call_later(wait, self.transport.abort)
