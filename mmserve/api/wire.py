"""What all protocols write in the same way."""

import math
from typing import Any

import msgspec
from starlette.responses import Response

from mmserve.errors import RequestError

DONE = b"data: [DONE]\n\n"

_LOWEST_LOGPROB = -9999.0

_encode = msgspec.json.Encoder().encode


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % _encode(content)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def finite(logprob: float) -> float:
    """JSON has no minus infinity."""
    return logprob if math.isfinite(logprob) else _LOWEST_LOGPROB


def error_body(error: RequestError) -> dict[str, Any]:
    """OpenAI's clients read `error`; SGLang's read that or the same fields at the top."""
    fields = {"message": str(error), "type": error.kind, "param": error.field, "code": error.status}
    return {"error": fields | {"retryable": error.is_retryable}, "object": "error", **fields}


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    if error.is_retryable:
        response.headers["retry-after"] = "1"
    return response
