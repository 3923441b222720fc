"""Chat about pictures, PDFs and videos in the browser."""

import argparse
import asyncio
import os
from contextlib import ExitStack
from typing import Annotated

from msgspec import Meta

from mmserve.cli.connection import add_server_choice, own_server, running_server
from mmserve.cli.flags import reader
from mmserve.demo.backend import Backend
from mmserve.extras import require
from mmserve.sockets import claim_port, local_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        dest="page_host",
        default="127.0.0.1",
        metavar="TEXT",
        help="the page's address (default: 127.0.0.1)",
    )
    parser.add_argument(
        "--port",
        dest="page_port",
        type=reader(Annotated[int, Meta(ge=0, le=65535)]),
        default=7860,
        metavar="N",
        help="the page's port; 0 picks a free one (default: 7860)",
    )
    add_server_choice(parser)


def run(arguments: argparse.Namespace) -> None:
    require("gradio", extra="demo", needed_by="the demo")
    with ExitStack() as stack:
        listener = stack.enter_context(claim_port(arguments.page_host, arguments.page_port))
        connect = running_server(arguments) or stack.enter_context(own_server(arguments))
        backend = Backend(connect)
        served = asyncio.run(backend.served())

        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        from mmserve.demo.site import serve_page

        print(f"The demo is at {local_url(*listener.getsockname()[:2])}", flush=True)
        serve_page(backend, served, listener)
