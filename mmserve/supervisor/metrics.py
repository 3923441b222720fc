"""Counters and histograms. Each is touched once a request, a step or a fault, never a token."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from mmserve.ipc.messages import Load, Progress, Token
from mmserve.request import Source
from mmserve.supervisor.journal import Generation

_SECONDS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2, 3.5, 5, 10, 20, 60, 180, 600)
_TOKEN_SECONDS = (0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 1)
_OUTCOMES = ("stop", "length", "repetition", "abort")
_FAULTS = (
    *("worker_death", "step_error", "out_of_memory", "not_finite"),
    *("decoder_crash", "decoder_hang"),
)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter, histogram = self._counter, self._histogram
        self.responses = counter("http_responses", "HTTP responses", "route", "status")
        self._outcomes = counter("requests", "Answers that have ended", "outcome")
        self._prompt = counter("prompt_tokens", "Prompt tokens, those of images included")
        self._cached = counter("cached_prompt_tokens", "Prompt tokens found in the prefix cache")
        self._generated = counter("generated_tokens", "Generated tokens")
        drafts = counter("draft_tokens", "Drafts that were verified", "source", "result")
        self._drafts = {
            source: [drafts.labels(source.name.lower(), each) for each in ("accepted", "rejected")]
            for source in Source
        }
        self._image_lookups = counter("image_cache_lookups", "Image features sought", "result")
        self._preemptions = counter("preemptions", "Times that a request gave up its KV pages")
        self.faults = counter("faults", "Faults, also those that no client noticed", "kind")
        self.convictions = counter("convictions", "Requests that failed even when they ran alone")
        self.replays = counter("replayed_requests", "Requests that a new worker took over")
        self._first_token = histogram("time_to_first_token", "From arrival to the first token")
        self._per_token = histogram(
            "time_per_output_token", "An answer's mean time between tokens", _TOKEN_SECONDS
        )
        self._duration = histogram("request_duration", "From arrival to the last token")
        self.recovery = histogram("recovery", "From a worker's death until the next one serves")
        # A series that first appears at 1 shows no increase, so all begin at 0.
        for family, labels in (
            (self._outcomes, _OUTCOMES),
            (self.faults, _FAULTS),
            (self._image_lookups, ("hit", "miss")),
        ):
            for label in labels:
                family.labels(label)
        self._worker_counters = (  # in the order of `_totals`
            self._preemptions,
            counter("late_masks", "Draws that were put off because their grammar was too slow"),
            *map(self.faults.labels, ("step_error", "out_of_memory", "not_finite")),
            *map(self._image_lookups.labels, ("hit", "miss")),
        )

    def on_step(self, progress: Progress, before: Load) -> None:
        self._generated.inc(sum(token.id is not None for token in progress.tokens))
        for source, *counts in (token.drafts for token in progress.tokens if token.drafts):
            for counter, count in zip(self._drafts[source], counts, strict=True):
                counter.inc(count)
        if (totals := _totals(progress.load)) != (counted := _totals(before)):
            for counter, now, was in zip(self._worker_counters, totals, counted, strict=True):
                counter.inc(now - was)

    def on_first_token(self, generation: Generation, token: Token) -> None:
        generation.first_token_at = time.monotonic()
        self._first_token.observe(generation.first_token_at - generation.origin.arrived_at)
        self._prompt.inc(len(generation.prompt))
        self._cached.inc(token.cached_tokens)

    def on_finish(self, generation: Generation) -> None:
        assert generation.finish
        self._outcomes.labels(generation.finish.reason).inc()
        if generation.finish.error:
            return
        now, gaps = time.monotonic(), len(generation.tokens) - 1
        self._duration.observe(now - generation.origin.arrived_at)
        if gaps > 0:
            self._per_token.observe((now - generation.first_token_at) / gaps)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"mmserve_{name}", meaning, labels, registry=self.registry)

    def _histogram(
        self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS
    ) -> Histogram:
        name = f"mmserve_{name}_seconds"
        return Histogram(name, meaning, buckets=buckets, registry=self.registry)


def _totals(load: Load) -> tuple[int, ...]:
    """What a worker has counted since it started."""
    return (
        load.preemptions,
        load.late_masks,
        load.step_retries - load.out_of_memory_retries,
        load.out_of_memory_retries,
        load.not_finite,
        load.feature_hits,
        load.feature_misses,
    )
