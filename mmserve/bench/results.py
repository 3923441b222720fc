"""From the times of single requests to a run's figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import msgspec
import numpy as np

from mmserve.bench.workloads import Workload
from mmserve.client.replies import Usage


@dataclass
class Trace:
    """One request. Times are seconds since it was sent."""

    arrivals: list[float] = field(default_factory=list)
    """Of each piece of the answer."""
    usage: Usage | None = None
    failure: str | None = None


class Spread(msgspec.Struct):
    p50: float
    p90: float
    p99: float
    max: float


class Result(msgspec.Struct, kw_only=True):
    """Rates and times count only the requests that succeeded. None is a figure with no data."""

    workload: str
    clients: int
    succeeded: int
    failed: int
    failures: dict[str, int]
    seconds: float
    requests_per_second: float
    output_tokens_per_second: float | None
    max_output_tokens: int
    mean_output_tokens: float | None
    mean_prompt_tokens: float | None
    first_token_ms: Spread | None
    per_token_ms: Spread | None
    gap_ms: Spread | None
    latency_ms: Spread | None
    repeated_images: int
    client_cpu: float
    """The share of one core that sending and reading took."""


class Record(msgspec.Struct, kw_only=True):
    """The file of `--json`. Users store these: docs/cli.md is the contract."""

    version: str
    url: str
    model: str
    images: str | None
    prompt: str
    detail: str
    allow_eos: bool
    new_connections: bool = False
    results: list[Result]


def summarise(
    workload: Workload, traces: Sequence[Trace], seconds: float, cpu: float, repeated_images: int
) -> Result:
    good = [trace for trace in traces if trace.failure is None]
    usages = [trace.usage for trace in good if trace.usage]
    output_tokens = fmean(usage.completion_tokens for usage in usages) if usages else None
    per_token = [
        (trace.arrivals[-1] - trace.arrivals[0]) / (trace.usage.completion_tokens - 1)
        for trace in good
        if trace.usage and trace.usage.completion_tokens > 1 and len(trace.arrivals) > 1
    ]
    return Result(
        workload=workload.name,
        clients=workload.clients,
        succeeded=len(good),
        failed=len(traces) - len(good),
        failures=dict(Counter(t.failure for t in traces if t.failure is not None).most_common()),
        seconds=seconds,
        requests_per_second=len(good) / seconds,
        output_tokens_per_second=output_tokens and output_tokens * len(good) / seconds,
        max_output_tokens=workload.output_tokens,
        mean_output_tokens=output_tokens,
        mean_prompt_tokens=fmean(usage.prompt_tokens for usage in usages) if usages else None,
        first_token_ms=_spread([trace.arrivals[0] for trace in good]),
        per_token_ms=_spread(per_token),
        gap_ms=_spread([gap for trace in good for gap in np.diff(trace.arrivals)]),
        latency_ms=_spread([trace.arrivals[-1] for trace in good]),
        repeated_images=repeated_images,
        client_cpu=cpu / seconds,
    )


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    return Spread(*(np.percentile(seconds, [50, 90, 99, 100]) * 1000).tolist())
