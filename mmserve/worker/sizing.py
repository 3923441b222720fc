"""Tells the scheduler, which has no tensors, how much a store holds and what its steps cost."""

from mmserve.engine.cache.features import FeatureCache
from mmserve.engine.cache.pages import PagePool
from mmserve.engine.capacity import Capacity
from mmserve.engine.scheduler import Scheduler
from mmserve.runner.store import Store
from mmserve_vision.layout import Layout, Work

_MTP_OVERHEAD = 0.03  # of a step, for the small kernels of one pass of the head


def build_scheduler(store: Store, reuse_prefixes: bool) -> Scheduler:
    plan, decoder, vision = store.plan, store.spec.decoder, store.spec.vision
    attention = 3 * decoder.attention_flops // 2  # whose kernel is slower than a matrix product
    capacity = Capacity(
        rows=plan.rows,
        step_tokens=plan.step_tokens,
        token_flops=decoder.token_flops,
        reuse_prefixes=reuse_prefixes,
        whole_spans=bool(store.spec.bidirectional_rows),
        attention_span=decoder.token_flops // attention if attention else 0,
        window=decoder.window or 0,
        window_pages=plan.window_pages,
        state_slots=plan.state_slots,
        draft_tokens=plan.draft_tokens,
        fixed_tokens=_fixed_tokens(store),
        mtp_cost=decoder.mtp_share + _MTP_OVERHEAD if decoder.has_mtp else 0,
    )

    def work_of(layout: Layout) -> Work:
        assert vision
        return vision.work(layout, store.dtype.itemsize)

    features = FeatureCache(plan.feature_tiles, plan.staging_bytes, work_of)
    return Scheduler(capacity, PagePool(plan.pages), features)


def _fixed_tokens(store: Store) -> int:
    if store.device.type != "cuda":
        return 16
    if any(layer.experts for layer in store.spec.decoder.layers):
        return 4  # each token of a small step reads experts of its own
    return 128 if store.spec.quantization else 256
