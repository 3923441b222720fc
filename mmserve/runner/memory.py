"""The memory plan: everything else is counted first, and the caches of sequences get the rest.

Where that would be too little, the plan gives things up in the order of `_concessions`.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterator

import torch
from msgspec.structs import replace

from mmserve.engine.cache.pages import PAGE_SIZE, pages_for
from mmserve.errors import NoStandby, StartupError
from mmserve.ipc.messages import MemoryPlan
from mmserve.models.model import Model
from mmserve.models.spec import ModelSpec
from mmserve.runner.caches import unit_bytes
from mmserve.runner.device import measure_memory, select_device
from mmserve.runner.division import Demand, divide
from mmserve.runner.footprint import NARROWED, Footprint, Sizes
from mmserve.runner.precision import require_fp8, select_dtype
from mmserve.settings import MIB, Settings

log = logging.getLogger(__name__)

WANTED_TOKENS = 16384
"""Of KV, which a photo or a long conversation needs. Other things are given up to reach it."""

_STEP_FLOPS = 60e12  # about 100 ms on an H100, which bounds the gap between a stream's tokens
_TOWER_TILES, _TOWER_PATCHES = 16, 16384  # in one pass, which bounds its memory
_CACHED_TILES, _STAGING_BYTES = 256, 512 * MIB
_CPU_STEP_TOKENS, _CPU_CACHE_TOKENS = 512, 65536
_LARGER_SHARE, _FEW_CACHED_TILES = 0.95, 32
_SMALLER_STEPS = (2048, 64, 8), (1024, 32, 4)  # tokens, rows and tiles


def plan_memory(
    settings: Settings, spec: ModelSpec, model: Model, budget: int | None = None
) -> MemoryPlan:
    """Raises NoStandby if it is time to give up the standby, which takes a new start."""
    planner = _Planner(settings, spec, model, budget)
    wanted = min(pages_for(min(WANTED_TOKENS, spec.context_length)), planner.useful_pages)
    sizes, given_up = planner.usual_sizes(), {}
    concessions = _concessions(settings, sizes)
    if planner.plan(sizes).pages < wanted and planner.take_larger_share():
        given_up["share"] = f"takes {_LARGER_SHARE} of the GPU (--mem-fraction-static)"
    while planner.plan(sizes).pages < wanted and (concession := next(concessions, None)):
        what, given_up[what], sizes = concession
    if (plan := planner.plan(sizes)).pages < wanted:
        plan = planner.longest_plan(sizes)
    if plan.pages < 1:
        raise StartupError(_explain_shortfall(plan, settings.seats))
    if plan.pages < wanted:
        given_up["context"] = f"serves at most {plan.pages * PAGE_SIZE:,} tokens a request"
    if not (sizes.has_standby or settings.no_standby):
        raise NoStandby(f"Memory is too short for {wanted * PAGE_SIZE:,} tokens of KV beside it")
    if given_up:
        log.warning("Memory is short, so the server %s.", "; ".join(given_up.values()))
    if plan.rows < sizes.rows:
        log.info("The recurrent states have room for %d running requests.", plan.rows)
    if plan.fp8_cache and any(each.has_biased_keys for each in spec.decoder.attention):
        log.info("This model's keys have a bias, which FP8 would spoil: only values are in FP8.")
    return plan


def _concessions(settings: Settings, sizes: Sizes) -> Iterator[tuple[str, str, Sizes]]:
    """Each is on top of those before. What a flag has set is left alone."""
    if sizes.cached_tiles:
        tiles = settings.image_cache_tiles or _FEW_CACHED_TILES
        sizes = sizes._replace(cached_tiles=tiles, staging_bytes=0)
        yield "caches", "keeps fewer images (--image-cache-tiles)", sizes
    chose_rows = settings.max_running_requests != Settings().max_running_requests
    for tokens, rows, tiles in _SMALLER_STEPS:
        sizes = sizes._replace(
            step_tokens=settings.chunked_prefill_size or min(sizes.step_tokens, tokens),
            rows=sizes.rows if chose_rows else rows,
            tower_tiles=min(sizes.tower_tiles, tiles),
        )
        how = (
            f"takes steps of {sizes.step_tokens:,} tokens (--chunked-prefill-size) and "
            f"{sizes.rows} requests (--max-running-requests)"
        )
        yield "steps", how, sizes
    if sizes.has_standby:
        yield "standby", "has no standby", sizes._replace(has_standby=False)


class _Planner:
    def __init__(
        self, settings: Settings, spec: ModelSpec, model: Model, budget: int | None
    ) -> None:
        self._settings, self._spec = settings, spec
        self._device = device = select_device(settings.device)
        self._on_gpu, self._fp8_cache = device.type == "cuda", settings.kv_cache_dtype != "auto"
        self._dtype_name = select_dtype(settings.dtype, spec, self._on_gpu)
        if self._on_gpu:
            require_fp8(spec, self._fp8_cache, device)
        dtype = getattr(torch, self._dtype_name)
        self._footprint = Footprint(settings, spec, model, dtype, self._on_gpu)
        self._units = unit_bytes(spec.decoder, dtype, self._fp8_cache)
        self._may_take_more = self._on_gpu and budget is None and not settings.mem_fraction_static
        # Never what another process holds.
        self._budget = min(measure_memory(settings, device)) if budget is None else budget

    @property
    def useful_pages(self) -> int:
        settings, context = self._settings, self._spec.context_length
        if settings.max_total_tokens:
            return pages_for(settings.max_total_tokens)
        if self._on_gpu:
            return settings.max_running_requests * pages_for(context)
        return pages_for(max(context, _CPU_CACHE_TOKENS))

    def usual_sizes(self) -> Sizes:
        settings, spec, vision = self._settings, self._spec, self._spec.vision
        rows, step_tokens, tower_tiles = settings.max_running_requests, _CPU_STEP_TOKENS, 1
        if self._on_gpu:
            affordable = int(_STEP_FLOPS / spec.decoder.token_flops) // 1024 * 1024
            step_tokens = max(min(affordable, 16384), 2048, 2 * rows)
            patches = vision.tile_patches if vision else 1
            tower_tiles = max(1, min(_TOWER_TILES, _TOWER_PATCHES // patches))
        return Sizes(
            rows=rows,
            step_tokens=settings.chunked_prefill_size or step_tokens,
            tower_tiles=tower_tiles,
            cached_tiles=(settings.image_cache_tiles or _CACHED_TILES) if vision else 0,
            staging_bytes=_STAGING_BYTES,
            has_standby=not settings.no_standby,
            tokens=min(spec.context_length, self.useful_pages * PAGE_SIZE),
        )

    def take_larger_share(self) -> bool:
        """Returns whether that gave it more."""
        before, larger = self._budget, replace(self._settings, mem_fraction_static=_LARGER_SHARE)
        if self._may_take_more:
            self._budget = min(measure_memory(larger, self._device))
        return self._budget > before

    def longest_plan(self, sizes: Sizes) -> MemoryPlan:
        """The shorter the sequences, the smaller are the images that the tower needs room for."""

        def plan(pages: int) -> MemoryPlan:
            return self.plan(sizes._replace(tokens=max(pages, 1) * PAGE_SIZE), max(pages, 1))

        too_many = bisect_left(
            range(pages_for(sizes.tokens) + 1), True, key=lambda n: plan(n).pages < n
        )
        return plan(too_many - 1)

    def plan(self, sizes: Sizes, most_pages: int | None = None) -> MemoryPlan:
        spec, footprint, table = self._spec, self._footprint, self._footprint.table(sizes)
        most_tokens = sizes.step_tokens + spec.bidirectional_rows
        pages = most_pages or self.useful_pages
        demand = Demand(sizes.rows, pages, spec.context_length, spec.decoder.window, most_tokens)
        division = divide(self._budget - sum(table.values()), self._units, demand)
        if division.rows < sizes.rows:
            return self.plan(sizes._replace(rows=division.rows), most_pages)
        return MemoryPlan(
            device=str(self._device),
            device_name=torch.cuda.get_device_name(self._device) if self._on_gpu else "CPU",
            dtype=self._dtype_name,
            rows=division.rows,
            step_tokens=sizes.step_tokens,
            most_tokens=most_tokens,
            pages=division.pages,
            window_pages=division.window_pages,
            state_slots=division.state_slots,
            draft_tokens=footprint.draft_tokens(sizes),
            feature_tiles=footprint.feature_tiles(sizes),
            tower_tiles=sizes.tower_tiles,
            staging_bytes=footprint.staging_bytes(sizes),
            budget_bytes=self._budget,
            table=tuple(row for row in (table | division.table(self._units)).items() if row[1]),
            fp8_cache=self._fp8_cache,
            narrows_weights=bool(table[NARROWED]),
        )


def _explain_shortfall(plan: MemoryPlan, seats: int) -> str:
    table, budget = dict(plan.table), plan.budget_bytes
    parts = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in table.items())
    who = "the server" if seats == 1 else f"each of the {seats} workers"
    return (
        f"{who} needs {sum(table.values()) / 2**30:.2f} GiB before any KV cache ({parts}), "
        f"but may use only {budget / 2**30:.2f} GiB. Raise --mem-fraction-static or free the "
        "memory that other processes hold; or lower --chunked-prefill-size, "
        "--max-running-requests, --image-cache-tiles, --max-pixels, --max-video-tokens or "
        "--max-loras-per-batch; or serve a quantised checkpoint"
    )
