"""The routes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mmserve import __version__
from mmserve.api.admin.adapters import LoadAdapter, UnloadAdapter, adapter_routes
from mmserve.api.admin.load import load_routes
from mmserve.api.admin.metrics import metrics_routes
from mmserve.api.admin.probes import probe_routes
from mmserve.api.admin.status import status_routes
from mmserve.api.anthropic.routes import ANTHROPIC_DIALECTS, ANTHROPIC_SCHEMAS, anthropic_routes
from mmserve.api.fields.parts import NO_STATE
from mmserve.api.http import wire
from mmserve.api.http.exchange import Exchange
from mmserve.api.http.middleware import add_middleware
from mmserve.api.http.openapi import describe, takes
from mmserve.api.http.turnstile import Entrance
from mmserve.api.http.uploads import Uploads
from mmserve.api.openai.chat import ChatRequest, read_chat
from mmserve.api.openai.completions import CompletionRequest, read_completion
from mmserve.api.openai.responses import ResponseRequest, read_response
from mmserve.api.openai.tokenize import DetokenizeRequest, TokenizeRequest, token_routes
from mmserve.api.search.routes import SEARCH_SCHEMAS, search_routes
from mmserve.api.sglang.control import AbortRequest, OnAbort, control_routes
from mmserve.api.sglang.generate import read_generate
from mmserve.api.sglang.schema import GenerateRequest
from mmserve.errors import InvalidRequest, RequestError
from mmserve.observability.call_log import CLIENT_LEFT
from mmserve.service import Service

_METHODS = ["GET", "POST", "DELETE"]
_SCHEMAS: list[type[BaseModel]] = [
    *(GenerateRequest, ChatRequest, CompletionRequest, ResponseRequest, TokenizeRequest),
    *(DetokenizeRequest, AbortRequest, LoadAdapter, UnloadAdapter),
    *SEARCH_SCHEMAS,
    *ANTHROPIC_SCHEMAS,
]


def build_app(service: Service, on_abort: OnAbort = lambda *_: None) -> FastAPI:
    app = FastAPI(title="mmserve", version=__version__, redoc_url=None)
    app.exception_handler(RequestError)(_refuse)
    app.exception_handler(ClientDisconnect)(_client_left)
    app.exception_handler(HTTPException)(_no_such_route)
    app.state.large_bodies, app.state.entrance = asyncio.Lock(), Entrance()
    app.state.uploads, app.state.dialects = Uploads(service.settings), ANTHROPIC_DIALECTS
    # For large bodies, which would otherwise take the threads that every call's images need.
    app.state.interpreters = ThreadPoolExecutor(2)

    @app.post("/generate", **takes(GenerateRequest))
    @app.put("/generate", include_in_schema=False)
    async def generate() -> Response:
        """Continues raw prompts, in which `<image>` marks each image."""
        return Exchange(service, read_generate, "highest first")

    @app.post("/v1/chat/completions", **takes(ChatRequest))
    async def chat_completions() -> Response:
        """Answers a conversation, as OpenAI's route of this name does."""
        return Exchange(service, read_chat)

    @app.post("/v1/completions", **takes(CompletionRequest))
    async def completions() -> Response:
        """Continues raw prompts, as OpenAI's route of this name does."""
        return Exchange(service, read_completion)

    @app.post("/v1/responses", **takes(ResponseRequest))
    async def responses() -> Response:
        """Answers a conversation, as OpenAI's route of this name does when it stores nothing."""
        return Exchange(service, read_response)

    @app.api_route("/v1/responses/{id:path}", methods=_METHODS, include_in_schema=False)
    async def stored_response() -> Response:
        raise HTTPException(404, f"Not Found ({NO_STATE})")

    add_middleware(app, service)
    app.include_router(metrics_routes(service))
    app.include_router(probe_routes(service))
    app.include_router(status_routes(service))
    app.include_router(load_routes(service))
    app.include_router(adapter_routes(service))
    app.include_router(token_routes(service))
    app.include_router(anthropic_routes(service))
    app.include_router(search_routes(service))
    app.include_router(control_routes(service, on_abort))
    describe(app, _SCHEMAS)
    return app


async def _refuse(request: Request, error: RequestError) -> Response:
    error.drop_frames()
    return wire.error_response(error, request.scope)


async def _client_left(_: Request, __: ClientDisconnect) -> Response:
    return Response(status_code=CLIENT_LEFT)


async def _no_such_route(request: Request, failure: HTTPException) -> Response:
    error = RequestError(f"{failure.detail}: {request.method} {request.scope['path'][:200]}")
    error.status, error.kind = failure.status_code, InvalidRequest.kind
    response = wire.error_response(error, request.scope)
    response.headers.update(failure.headers or {})
    return response
