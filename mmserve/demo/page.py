"""The page: a picture and a question in, a streamed answer out.

Text from the model, the user or the server is shown in a text box or escaped. It never goes to
Markdown or to `gr.Error`, both of which render HTML.
"""

import asyncio
from collections.abc import AsyncIterator
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from mmserve.client import data_url, user_turn
from mmserve.demo import SAMPLES
from mmserve.demo.answers import Answer, Backend

_EXAMPLES = {
    "house.png": "Describe this picture.",
    "receipt.png": "What is the total on this receipt?",
    "shapes.png": "What colour is the triangle?",
}
_DETAILS = [("Low: one tile, quick", "low"), ("Full: the model's own tiling", "auto")]
_UPLOAD_SECONDS = 3600  # how long people's pictures stay on the disk


def build_page(backend: Backend) -> gr.Blocks:
    async def ask(
        upload: dict[str, Any] | None,
        question: str,
        detail: str,
        max_tokens: int,
        temperature: float,
    ) -> AsyncIterator[tuple[str, str]]:
        files = [Path(upload["path"] or "")] if upload else []
        if mistake := _mistake(question, files, uploads=Path(picture.GRADIO_CACHE)):
            yield _render(Answer(failure=mistake))
            return
        images = [data_url(await asyncio.to_thread(file.read_bytes), file.name) for file in files]
        messages, names = [user_turn(images, question, detail)], [file.name for file in files]
        async for answer in backend.answer(
            messages, names, max_tokens=max_tokens, temperature=temperature
        ):
            yield _render(answer)

    with gr.Blocks(
        title="mmserve", analytics_enabled=False, delete_cache=(_UPLOAD_SECONDS, _UPLOAD_SECONDS)
    ) as page:
        gr.HTML(_header(backend), elem_id="header")
        with gr.Row():
            with gr.Column():
                picture = gr.Image(
                    label="Picture", type="filepath", image_mode=None, height=400, buttons=[]
                )
                options = _options(backend)
            with gr.Column():
                question = gr.Textbox(
                    label="Question",
                    placeholder="What is in this picture?",
                    submit_btn="Ask",
                    stop_btn="Stop",
                    autofocus=True,
                    elem_id="question",
                )
                answer = gr.Textbox(
                    label="Answer", lines=9, interactive=False, buttons=["copy"], elem_id="answer"
                )
                status = gr.HTML(elem_id="status")
        gr.Examples(
            [[str(SAMPLES / name), text] for name, text in _EXAMPLES.items()],
            [picture, question],
            label="Or try one of these",
            elem_id="examples",
        )
        asking = question.submit(
            ask,
            [picture, question, *options],
            [answer, status],
            api_name="ask",
            show_progress="hidden",
            concurrency_limit=None,  # the server does the batching
            preprocess=False,  # Gradio would open the file here, and that is the server's job
        )
        question.stop(lambda: "", None, status, cancels=asking, api_visibility="private")
    return page


def _mistake(question: str | None, files: list[Path], uploads: Path) -> str | None:
    if not (question or "").strip():
        return "Type a question first."
    # The path comes from the browser, and Gradio checks only those that are marked as files.
    if not all(f.resolve().is_relative_to(uploads.resolve()) and f.is_file() for f in files):
        return "The picture is not among the uploads. Upload it again."
    return None


def _options(backend: Backend) -> list[gr.components.Component]:
    with gr.Accordion("Options", open=False):
        return [
            gr.Radio(_DETAILS, value="low" if backend.device == "cpu" else "auto", label="Detail"),
            gr.Slider(1, 1024, value=256, step=1, label="Most tokens in the answer"),
            gr.Slider(0, 2, value=0, step=0.05, label="Temperature"),
        ]


def _header(backend: Backend) -> str:
    facts = filter(None, (backend.model, backend.device))
    tags = "".join(f"<span>{escape(fact)}</span>" for fact in facts)
    return f'<div id="title"><h1>mmserve</h1><p>Ask about a picture</p>{tags}</div>'


def _render(answer: Answer) -> tuple[str, str]:
    if answer.failure:
        return answer.text, f'<p class="failure" role="alert">{escape(answer.failure)}</p>'
    return answer.text, f'<p class="note">{escape(answer.note)}</p>'
