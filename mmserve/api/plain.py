"""The routes that take a body but generate nothing."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from mmserve.api.body import read_body
from mmserve.errors import InvalidRequest, RequestError
from mmserve.intake.quota import Lease
from mmserve.settings import Settings

B = TypeVar("B")
T = TypeVar("T")


async def attempt(
    request: Request,
    settings: Settings,
    open_lease: Callable[[], Lease],
    read: Callable[[dict[str, Any]], B],
    act: Callable[[B, Lease], Awaitable[T]],
) -> T | RequestError:
    try:
        with open_lease() as lease:
            return await act(await read_body(request, lease, settings, read), lease)
    except RequestError as error:
        error.drop_frames()
        return error
    except ClientDisconnect:
        return InvalidRequest("body", "the client left")
