"""The connection to a server, and the routes that the commands call."""

import ipaddress
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any, Self, TypeVar

import httpx
import msgspec

from mmserve.api_key import is_sendable
from mmserve.client.port_owner import check_connection
from mmserve.client.replies import (
    CallFailed,
    Delta,
    ModelInfo,
    ModelList,
    ServerInfo,
    Sight,
    error_reason,
    event_data,
    read_delta,
)

ANSWER_TOKENS = 256
THINKING_TOKENS = 8192

_CONNECT_SECONDS = 10

Info = TypeVar("Info", bound=msgspec.Struct)

_tls = cache(httpx.create_ssl_context)  # reading the certificates is too slow to do per client


def api_root(url: str) -> httpx.URL:
    """Takes an address as people write it: with or without `http://`, `/v1` or the route."""
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise CallFailed(f"{url} is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise CallFailed(f"{url} is not an http or https URL")
    path = parsed.path.rstrip("/").removesuffix("/chat/completions")
    return parsed.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1")


class Client:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout: float = 600,
        *,
        keep_alive: bool = True,
        must_be_ours: bool = False,
        yields: bool = False,
    ) -> None:
        """`timeout` is the longest silence, in seconds. `must_be_ours` is for a local address.

        With `yields`, its calls wait for the same user's others.
        """
        self._extensions = {"trace": check_connection} if must_be_ours else {}
        self._root, self._timeout = api_root(url), timeout
        self.url = str(self._root.copy_with(userinfo=b"")).removesuffix("/v1")
        headers = {"content-type": "application/json"}
        if yields:
            headers["x-request-priority"] = "1"
        if not keep_alive:
            headers["connection"] = "close"
        if api_key:
            if not is_sendable(api_key):
                raise CallFailed("the API key holds a space, a line break or a non-ASCII character")
            headers["authorization"] = f"Bearer {api_key}"
        self._http = httpx.AsyncClient(
            base_url=self._root,
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            verify=_tls(),
            trust_env=not _is_loopback(self._root.host),  # a proxy's loopback is not ours
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def model(self) -> str:
        """The first model that the server lists."""
        return (await self.models())[0]

    async def models(self) -> list[str]:
        """The model under its first name, and then its adapters."""
        async with self._call("GET", "models") as response:
            with suppress(msgspec.MsgspecError):
                if listed := msgspec.json.decode(await response.aread(), type=ModelList).data:
                    model, *rest = listed
                    return [model.id, *(card.id for card in rest if not card.is_alias_of(model))]
        raise CallFailed(f"{self.url} lists no model; is it an OpenAI-compatible server?")

    async def model_info(self) -> ModelInfo:
        return await self._info("model_info", ModelInfo)

    async def server_info(self) -> ServerInfo:
        return await self._info("server_info", ServerInfo)

    async def default_max_tokens(self, is_long: bool = False) -> int | None:
        """Enough for an answer, and for a thought if the model thinks. None is all that fit."""
        thinks = (await self.model_info()).reasoning_parser
        if not (thinks or is_long):
            return ANSWER_TOKENS
        server = await self.server_info()
        # A server refuses a length that does not fit beside the prompt.
        limits = list(filter(None, (server.context_length, server.max_total_num_tokens)))
        has_room = min(limits) >= 4 * THINKING_TOKENS if limits else thinks
        return THINKING_TOKENS if has_room else None

    async def _info(self, route: str, kind: type[Info]) -> Info:
        with self._explained():
            address = self._root.join(route)  # beside /v1
            response = await self._http.get(address, extensions=self._extensions)
        with suppress(msgspec.MsgspecError, UnicodeDecodeError):
            return msgspec.json.decode(response.content, type=kind)
        return kind()

    async def sight(self, prompt: dict[str, Any]) -> Sight | None:
        """What the model sees of each image and video. None if the reply does not say."""
        body = msgspec.json.encode(prompt | {"return_image_regions": True})
        async with self._call("POST", str(self._root.join("tokenize")), body) as response:
            with suppress(msgspec.MsgspecError):
                return msgspec.json.decode(await response.aread(), type=Sight)
        return None

    async def chat(self, body: bytes) -> AsyncIterator[Delta]:
        """Ends without an exception only if the server has finished the answer."""
        finished = False
        async with self._call("POST", "chat/completions", body) as response:
            async for data in event_data(response):
                if data != b"[DONE]":
                    delta = read_delta(data)
                    finished |= bool(delta.finish_reason)
                    yield delta
        if not finished:
            raise CallFailed("the stream ended before the answer was finished")

    async def post(self, route: str, body: bytes) -> httpx.Response:
        """The whole reply, whatever its status."""
        with self._explained():
            return await self._http.post(route, content=body, extensions=self._extensions)

    @asynccontextmanager
    async def _call(
        self, method: str, route: str, body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        with self._explained():
            stream = self._http.stream(method, route, content=body, extensions=self._extensions)
            async with stream as response:
                if not response.is_success:
                    reason = error_reason(await response.aread()) or response.reason_phrase
                    raise CallFailed(f"{reason} (HTTP {response.status_code})")
                yield response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise CallFailed(f"cannot connect to {self.url}: {_describe(error)}") from error
        except httpx.TimeoutException as error:
            raise CallFailed(f"{self.url} was silent for {self._timeout:g} s") from error
        except httpx.HTTPError as error:
            raise CallFailed(f"the connection to {self.url} broke: {_describe(error)}") from error


Connect = Callable[..., Client]
"""Makes clients of one server. It takes the arguments that follow the key."""


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
