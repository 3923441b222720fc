"""What the page's script calls.

These are not Gradio events, because those tie a chat to one connection: when it breaks, Gradio
drops the answer, forgets the session and reloads the page.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse

from mmserve.client.replies import CallFailed
from mmserve.demo import SAMPLES, STATIC
from mmserve.demo.backend import Backend
from mmserve.demo.chat import Chat, Chats, Options, Turn
from mmserve.demo.examples import EXAMPLES
from mmserve.demo.files import File, Files
from mmserve.demo.snippets import snippets
from mmserve.demo.views import render

_FRAME_SECONDS = 0.05  # a GPU draws tokens faster than a browser can draw the page
_WATCH_SECONDS = 15
_STATUS_SECONDS = 10
_MOST_BYTES = 8 << 20
_MOST_FILES, _MOST_FILE_MB = 256, 256
_KEEP = {"cache-control": "private, max-age=3600"}


class Call(msgspec.Struct):
    chat: str
    has_begun: bool
    """Whether the page has shown turns of it."""
    version: int | None = None
    options: Options = Options()
    text: str = ""
    files: list[str] = []
    index: int = 0


def chat_routes(chats: Chats, files: Files, backend: Backend, url: str) -> APIRouter:
    router = APIRouter(prefix="/chat")

    async def read(request: Request) -> tuple[Call, Chat | None]:
        # Another site's page cannot send this type without asking first.
        if request.headers.get("content-type") != "application/json":
            raise HTTPException(415, "The page sends JSON.")
        if int(request.headers.get("content-length", _MOST_BYTES)) >= _MOST_BYTES:
            raise HTTPException(413, "That text is too long to send.")
        try:
            call = msgspec.json.decode(await request.body(), type=Call)
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise HTTPException(400, f"That cannot be sent: {error}") from None
        chat = chats.find(call.chat)
        if call.has_begun and not chat:
            raise HTTPException(410)  # or a question would be answered without its pictures
        return call, chat

    @router.get("/server")
    async def server() -> Any:
        with suppress(CallFailed, TimeoutError):
            served = await asyncio.wait_for(backend.served(), _STATUS_SECONDS)
            return {"header": render("server", served=served), "adapters": served.adapters}
        return {"header": render("server", served=None), "adapters": None}

    @router.post("/view")
    async def view(request: Request) -> Response:
        """While an answer is being written, this waits for more of it."""
        call, chat = await read(request)
        chat = chat or Chat(backend.answer)
        if chat.is_busy:
            await asyncio.sleep(_FRAME_SECONDS)
            await chat.wait_for_change(call.version, _WATCH_SECONDS)
        shown = {"version": chat.version, "is_busy": chat.is_busy, "has_begun": bool(chat.turns)}
        changes = {} if call.version == chat.version else _draw(chat, url)
        return Response(msgspec.json.encode(shown | changes), media_type="application/json")

    @router.post("/{action}", status_code=204)
    async def act(action: str, request: Request) -> None:
        call, chat = await read(request)
        if action in ("ask", "example"):
            address = _address(request)
            turn = await _new_turn(action, call, chat.turns if chat else [], files, address)
            await chats.open(call.chat, address).ask(turn, call.options)
        elif action == "forget":
            await chats.forget(call.chat)
        elif chat and action == "stop":
            await chat.stop()
        elif chat and action in ("retry", "skip"):
            await chat.retry(call.options, without_refused=action == "skip")
        elif chat and action == "edit" and call.index in range(len(chat.turns)):
            if not (call.text.strip() or chat.turns[call.index].files):
                raise HTTPException(400, "A question needs some words or a file.")
            await chat.edit(call.index, call.text.strip(), call.options)
        elif chat and action == "undo":
            await chat.undo_edit()
        elif action != "stop":
            raise HTTPException(404, "That turn is no longer in the chat.")

    return router


def file_routes(files: Files) -> APIRouter:
    router = APIRouter()

    def find(secret: str) -> File:
        if not (file := files.find(secret)):
            raise HTTPException(404)
        return file

    @router.get("/files/{secret}/{number:int}.jpg")
    async def preview(secret: str, number: int) -> Response:
        return await _preview(find(secret), number)

    @router.get("/files/{secret}/video")
    async def video(secret: str) -> Response:
        """A player goes by the content, and this type keeps it from being taken for a page."""
        return FileResponse(find(secret).path, media_type="video/mp4")

    @router.get("/gradio_api/file={path:path}")
    async def thumbnail(path: str, request: Request) -> Response:
        """In place of Gradio's route, which would give the message box the upload as it is."""
        try:
            return await _preview(await files.borrow_upload(Path(path), _address(request)), 0)
        except (OSError, ValueError):
            raise HTTPException(404) from None

    return router


async def _new_turn(
    action: str, call: Call, earlier: list[Turn], files: Files, address: str
) -> Turn:
    if action == "example":
        question, samples, schema = EXAMPLES[call.index % len(EXAMPLES)]
        turn = Turn(question, [], schema)
        take, paths = files.take, [SAMPLES / each for each in samples]
    else:
        turn = Turn(call.text.strip(), [])
        take, paths = files.take_upload, [Path(each) for each in call.files]
    _require_room([*earlier, turn])
    for path in paths:
        try:
            turn.files.append(await take(path, address))
        except (OSError, ValueError):
            raise HTTPException(404, f"{path.name} is no longer kept. Attach it again.") from None
        _require_room([*earlier, turn])
    return turn


def _require_room(turns: list[Turn]) -> None:
    """Each question puts all the files in memory, and each new word draws all the text."""
    sizes = [file.path.stat().st_size for turn in turns for file in turn.files]
    if len(sizes) > _MOST_FILES or sum(sizes) > _MOST_FILE_MB << 20:
        most = f"{_MOST_FILES} files, of {_MOST_FILE_MB} MB in all"
        raise HTTPException(413, f"A chat holds at most {most}. Attach fewer, or start a new chat.")
    if sum(len(turn.question) for turn in turns) > _MOST_BYTES:
        raise HTTPException(413, "This chat has no room for that text. Start a new chat.")


def _draw(chat: Chat, url: str) -> dict[str, Any]:
    drawn: dict[str, Any] = {name: render(name, chat=chat) for name in ("transcript", "seen")}
    if not chat.is_busy:
        body = chat.last_sent.body if chat.last_sent else None
        drawn["code"] = snippets(url, body) if body else ("", "")
    return drawn | {"options": chat.options}


async def _preview(file: File, number: int) -> Response:
    if path := await file.preview(number):
        return FileResponse(path, headers=_KEEP)
    return FileResponse(STATIC / "no-preview.svg")


def _address(request: Request) -> str:
    return request.client.host if request.client else ""
