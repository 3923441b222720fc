"""Carries one HTTP exchange between Ray's event loop and the service's."""

import asyncio
from functools import partial

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmserve.library.host import Host


class Relay(Response):
    def __init__(self, host: Host, app: ASGIApp) -> None:
        super().__init__()
        self._host, self._app = host, app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ray cancels this when the client leaves, and that aborts the request."""
        rays_loop = asyncio.get_running_loop()
        # Ray's `send` only queues, so waiting for it would cost each token a hop and bound nothing.
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()

        def post(message: Message | None) -> None:
            rays_loop.call_soon_threadsafe(outbox.put_nowait, message)

        async def receive_here() -> Message:
            return await receive()

        async def receive_there() -> Message:
            arrival = asyncio.run_coroutine_threadsafe(receive_here(), rays_loop)
            return await asyncio.wrap_future(arrival)

        async def send_there(message: Message) -> None:
            post(message)

        exchange = self._host.submit(partial(self._app, scope, receive_there, send_there))
        exchange.add_done_callback(lambda _: post(None))
        try:
            while message := await outbox.get():
                if message["type"] == "http.response.start":  # Ray's proxy adds this id itself
                    message["headers"] = [h for h in message["headers"] if h[0] != b"x-request-id"]
                await send(message)
            exchange.result()
        finally:
            exchange.cancel()
