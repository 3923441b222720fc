"""Prometheus's `/metrics`. The gauges are read when it is scraped, and cost nothing in between."""

import time
from collections.abc import Iterator

from fastapi import APIRouter
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.observability.log_writer import dropped_lines
from mmserve.service import Service

_TEXT_FORMAT = "text/plain; version=0.0.4"


def metrics_routes(service: Service) -> APIRouter:
    router, registry = APIRouter(), CollectorRegistry()
    counters = service.supervisor.metrics.registry
    registry.register(_OfModel(service.settings.model_name, counters, _Gauges(service)))
    ProcessCollector(registry=registry)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Latencies, the queue, the caches and faults, in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=_TEXT_FORMAT)

    return router


class _OfModel(Collector):
    """Gives every sample the label by which vLLM's dashboards and autoscalers select."""

    def __init__(self, name: str, *collectors: Collector) -> None:
        self._label, self._collectors = {"model_name": name}, collectors

    def collect(self) -> Iterator[Metric]:
        for collector in self._collectors:
            for metric in collector.collect():
                metric.samples = [s._replace(labels=s.labels | self._label) for s in metric.samples]
                yield metric


class _Gauges(Collector):
    """Those that gateways route by have the names that gateways look for."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, supervisor = self._service, self._service.supervisor
        load, replicas = supervisor.load, supervisor.replicas
        pages = sum(replica.plan.pages for replica in replicas if replica.plan)
        standbys = sum(
            bool(manager.standby and manager.standby.is_warm) for manager in service.fleet.managers
        )
        # The engine's own queue misses those whose images are being decoded, or whose worker died.
        waiting = max(0, service.quota.requests - load.running)
        usage = load.pages_in_use / pages if pages else 0
        for name, meaning, value in (
            ("vllm:num_requests_running", "Requests that the engine runs", load.running),
            ("vllm:num_requests_waiting", "Live requests that do not run", waiting),
            ("vllm:kv_cache_usage_perc", "The share of the KV cache in use, 0 to 1", usage),
            ("sglang:num_running_reqs", "The same as vllm:num_requests_running", load.running),
            ("sglang:num_queue_reqs", "The same as vllm:num_requests_waiting", waiting),
            ("sglang:token_usage", "The same as vllm:kv_cache_usage_perc", usage),
            ("mmserve_queued_bytes", "What counts against --max-queued-bytes", service.quota.bytes),
            ("mmserve_image_tiles_in_use", "Tiles that requests hold", load.feature_tiles_in_use),
            ("mmserve_quarantined_requests", "Requests now refused", len(supervisor.quarantine)),
            ("mmserve_worker_ready", "Replicas whose worker serves", len(supervisor.serving)),
            ("mmserve_standby_ready", "Replicas whose standby is warm", standbys),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        live = GaugeMetricFamily("mmserve_replica_requests", "Live requests", labels=["replica"])
        for replica in replicas:
            live.add_metric([str(replica.rank)], len(replica.live))
        yield live
        sizes = {"block_size": str(PAGE_SIZE), "num_gpu_blocks": str(pages)}
        yield _labelled("vllm:cache_config_info", "The KV cache's pages", sizes, 1)
        yield self._adapters()
        dropped = CounterMetricFamily("mmserve_dropped", "What found no room", labels=["kind"])
        dropped.add_metric(["log_line"], dropped_lines())
        dropped.add_metric(["trace"], service.tracer.dropped if service.tracer else 0)
        yield dropped

    def _adapters(self) -> GaugeMetricFamily:
        running: set[str] = set()
        waiting: set[str] = set()
        for generation in self._service.supervisor.live:
            if adapter := generation.prepared.adapter:
                (running if generation.tokens else waiting).add(adapter.name)
        labels = {
            "max_lora": str(self._service.settings.max_loras_per_batch),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        # Gateways take the series with the highest value for the newest.
        return _labelled("vllm:lora_requests_info", "The adapters in use", labels, time.time())


def _labelled(name: str, meaning: str, labels: dict[str, str], value: float) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, meaning)
    gauge.add_sample(name, labels, value)
    return gauge
