"""The routes."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from mmserve import __version__
from mmserve.api import wire
from mmserve.api.chat import ChatCompletion, ChatRequest
from mmserve.api.exchange import Exchange
from mmserve.api.generate import Generate, GenerateRequest
from mmserve.api.status import status_routes
from mmserve.errors import RequestError
from mmserve.service import Service

_SCHEMAS = "#/components/schemas/{model}"
_FAILURES: dict[int | str, Any] = {
    400: {"description": "The request is invalid; the error names the field"},
    408: {"description": "The body stopped arriving"},
    413: {"description": "The body is too large"},
    422: {"description": "The request makes the engine fail; do not send it again"},
    429: {"description": "The server is full; see Retry-After"},
    503: {"description": "The server cannot answer now, through no fault of the request"},
}


def build_app(service: Service) -> FastAPI:
    app = FastAPI(title="mmserve", version=__version__, redoc_url=None)

    @app.post("/generate", **_takes(GenerateRequest))
    @app.put("/generate", include_in_schema=False)
    async def generate() -> Response:
        """Continues raw prompts, in which `<image>` marks each image."""
        return Exchange(service, Generate)

    @app.post("/v1/chat/completions", **_takes(ChatRequest))
    async def chat_completions() -> Response:
        """Answers a conversation, as OpenAI's route of this name does."""
        return Exchange(service, ChatCompletion)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, failure: HTTPException) -> Response:
        error = RequestError(f"{failure.detail}: {request.method} {request.scope['path'][:200]}")
        error.status, error.kind = failure.status_code, "invalid_request_error"
        response = wire.error_response(error)
        response.headers.update(failure.headers or {})
        return response

    app.include_router(status_routes(service))
    # The exchange reads bodies itself, so FastAPI has to be told what they hold.
    _, schemas = models_json_schema(
        [(GenerateRequest, "validation"), (ChatRequest, "validation")], ref_template=_SCHEMAS
    )
    app.openapi().setdefault("components", {})["schemas"] = schemas["$defs"]
    return app


def _takes(schema: type[BaseModel]) -> dict[str, Any]:
    content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=schema.__name__)}}}
    body = {"requestBody": {"required": True, "content": content}}
    return {"openapi_extra": body, "responses": _FAILURES}
