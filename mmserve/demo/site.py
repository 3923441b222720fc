"""Serves the page, from a port that is already ours.

Gradio's own `launch` is not used, so no environment variable can open a public link.
"""

import socket
from pathlib import Path

import gradio as gr
import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from mmserve.demo import SAMPLES
from mmserve.demo.backend import Backend
from mmserve.demo.page import SAMPLES_ROUTE, Page

_MAX_UPLOAD = "128mb"


def serve_page(backend: Backend, listener: socket.socket) -> None:
    """Returns only through a signal."""
    host, port = listener.getsockname()[:2]
    app = FastAPI(openapi_url=None)
    app.mount(f"/{SAMPLES_ROUTE}", StaticFiles(directory=SAMPLES, follow_symlink=True))
    gr.mount_gradio_app(
        app,
        Page(backend).blocks,
        path="",
        server_name=host,
        server_port=port,
        theme=_theme(),
        css_paths=Path(__file__).with_name("page.css"),
        footer_links=[],
        max_file_size=_MAX_UPLOAD,
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
    )
    # An open tab holds a connection for ever, so there is no waiting for those to end.
    config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0)
    uvicorn.Server(config).run([listener])


def _theme() -> gr.themes.Base:
    """With the system's fonts, since Gradio's own would be fetched from Google."""
    return gr.themes.Soft(
        primary_hue="indigo",
        neutral_hue="slate",
        radius_size="lg",
        font=["Inter", "system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    )
