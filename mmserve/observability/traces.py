"""What the front tells the process that exports traces, and where that sends them."""

import os
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from mmserve.call_record import Span
from mmserve.errors import StartupError
from mmserve.extras import require
from mmserve.observability.call_log import Fields

_HTTP_PORT, _HTTP_PATH = 4318, "/v1/traces"


class Collector(Struct, frozen=True):
    protocol: Literal["grpc", "http"]
    url: str

    @property
    def exporter(self) -> str:
        """The SDK's module for its protocol."""
        return f"opentelemetry.exporter.otlp.proto.{self.protocol}"


class Briefing(Struct, tag=True):
    collector: Collector
    model_name: str


class Trace(Struct, array_like=True):
    id: str
    headers: dict[str, str]
    """The caller's `traceparent` and `tracestate`."""
    start: float
    end: float
    fields: Fields
    spans: list[Span]


class Batch(Struct, tag=True):
    traces: list[Trace]
    is_last: bool


class Taken(Struct):
    """Answers the briefing and each batch."""


def find_collector(endpoint: str) -> Collector:
    """Raises StartupError if traces could not be sent there."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        is_for_http = url.port == _HTTP_PORT or bool(url.path.strip("/"))
        if not url.hostname or url.scheme not in ("http", "https", "grpc", "grpcs"):
            raise ValueError
    except ValueError:
        raise StartupError(
            "--otlp-traces-endpoint should be HOST:PORT, or a URL of http, https, grpc or grpcs"
        ) from None
    protocol = _variable("PROTOCOL") or ("http/protobuf" if is_for_http else "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise StartupError(f"OTLP's protocol should be grpc or http/protobuf, not {protocol}")
    wants_tls = _variable("CERTIFICATE") or _variable("INSECURE").lower() == "false"
    is_secure = url.scheme in ("https", "grpcs") or (url.scheme == "grpc" and wants_tls)
    url = url._replace(scheme="https" if is_secure else "http")
    if protocol == "grpc":
        if "@" in url.netloc:  # it would be taken for the host, and logged with each failure
            raise StartupError(
                "--otlp-traces-endpoint: for gRPC, put credentials in OTEL_EXPORTER_OTLP_HEADERS"
            )
        return _installed(Collector("grpc", url.geturl()))
    path = url.path if url.path.strip("/") else _HTTP_PATH
    return _installed(Collector("http", url._replace(path=path).geturl()))


def _installed(collector: Collector) -> Collector:
    require(collector.exporter, extra="otel", needed_by="--otlp-traces-endpoint")
    return collector


def _variable(name: str) -> str:
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, map(os.environ.get, names)), "").strip()
