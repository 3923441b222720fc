"""The process that turns calls into OpenTelemetry's spans. The SDK reads the OTEL_ variables."""

import importlib
import logging
import os
import socket
import time

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mmserve import __version__
from mmserve.ipc.channel import Channel
from mmserve.observability.call_log import Fields, is_our_fault
from mmserve.observability.traces import Batch, Briefing, Taken, Trace

_CONVENTIONS = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "id": "mmserve.request_id",
}
_PERSONAL = ("user", "address")  # a collector is often another company's


def main(sock: socket.socket) -> None:
    os.nice(10)  # on a busy machine, it is the traces that wait
    channel = Channel(sock, Briefing | Batch)
    briefing, _ = channel.receive()
    logging.getLogger("opentelemetry.util.re").addFilter(_without_header)
    exporter = _Exporter(briefing)
    logging.getLogger("opentelemetry.trace.span").disabled = True  # it quotes a bad tracestate
    while True:
        channel.send(Taken())
        batch, _ = channel.receive()
        exporter.export(batch)


def _without_header(record: logging.LogRecord) -> bool:
    """The SDK would quote one that it cannot read, and most are credentials."""
    record.msg, record.args = "One of OTLP's headers is not NAME=VALUE, and is left out.", ()
    return True


class _FrontsIds(RandomIdGenerator):
    """The front has chosen a trace's id, and has logged it."""

    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id


class _Exporter:
    def __init__(self, briefing: Briefing) -> None:
        self._model_name, self._ids = briefing.model_name, _FrontsIds()
        ours = Resource.create({"service.name": "mmserve", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, id_generator=self._ids)
        otlp = importlib.import_module(f"{briefing.collector.exporter}.trace_exporter")
        exporter = otlp.OTLPSpanExporter(briefing.collector.url)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("mmserve", __version__)

    def export(self, batch: Batch) -> None:
        epoch = time.time_ns() - time.monotonic_ns()
        for trace in batch.traces:
            self._add(trace, epoch)
        if batch.is_last:
            self._provider.shutdown()

    def _add(self, trace: Trace, epoch: int) -> None:
        def at(seconds: float) -> int:
            return epoch + int(seconds * 1e9)

        self._ids.trace_id, fields = int(trace.id, 16), trace.fields
        name = f"{fields['method']} {fields['route']}"
        caller = TraceContextTextMapPropagator().extract(trace.headers)
        attributes = _attributes(fields) | {"gen_ai.request.model": self._model_name}
        call = self._tracer.start_span(
            name, caller, SpanKind.SERVER, attributes, start_time=at(trace.start)
        )
        if not call.is_recording():
            return
        if is_our_fault(fields):
            call.set_status(StatusCode.ERROR)
        within = set_span_in_context(call)
        for span in trace.spans:
            own = {f"mmserve.{name}": value for name, value in span.attributes.items()}
            stage = self._tracer.start_span(
                span.stage, within, attributes=own, start_time=at(span.start)
            )
            stage.end(at(span.end))
        call.end(at(trace.end))


def _attributes(fields: Fields) -> Fields:
    return {
        _CONVENTIONS.get(name, f"mmserve.{name}"): value
        for name, value in fields.items()
        if name not in _PERSONAL
    }
