"""Spends one step's budget on sequences that hold their pages and their images."""

from collections.abc import Container
from operator import attrgetter

from mmserve.callers import Share
from mmserve.engine.cache.features import Features
from mmserve.engine.cache.groups import CacheGroups
from mmserve.engine.capacity import Capacity
from mmserve.engine.plan import Chunk, Encode, Plan
from mmserve.engine.sequence import Sequence

_TOKEN_MULTIPLE = 256  # other row counts cost an H100 up to a tenth more in FP8
_WORTH_A_PASS = 256  # fewer tokens take hardly longer than reading the weights does
_CONTEXT_IN_BUDGET = 4096  # the attention that the budget allows for anyway
_SLOW_WEIGHT = 1.5
_BESIDE_A_FIRST_TOKEN = 4  # a long call fills only this part of a step that a short one waits for


class BatchBuilder:
    def __init__(self, capacity: Capacity, caches: CacheGroups) -> None:
        self._capacity, self._caches, self._steps = capacity, caches, 1

    def build(
        self,
        budget: int,
        cap: int,
        group: list[Sequence],
        prefilling: dict[Sequence, int],
        long_calls: Container[Share],
    ) -> Plan:
        """On at most `cap` of the group. `prefilling` has the prompts' turns, and no streams."""
        plan = Plan()
        chunks, states = plan.chunks, self._caches.state
        if len(group) > min(cap, budget):
            group.sort(key=attrgetter("last_step"))  # not all fit, so they take turns
        elif prefilling:
            group.sort(key=lambda each: prefilling.get(each, -1))  # streams go before prompts
        full_budget, has_short_call = budget, False
        for sequence in group:
            if has_short_call and sequence.share in long_calls:
                budget = full_budget // _BESIDE_A_FIRST_TOKEN
            if plan.cost >= budget or len(chunks) == cap:
                break
            if sequence in prefilling:
                cost, known = plan.cost, sequence.known
                self._add_prefill(plan, sequence, budget)
                plan.prompt_costs[sequence.share] += plan.cost - cost
                has_short_call |= sequence.known > known and sequence.share not in long_calls
            elif (end := sequence.known) < sequence.final_length:
                # Nearly every chunk is a stream's, whose gap is one token, or none if it is parked.
                start = sequence.computed
                is_deferred = sequence.is_guided and not sequence.can_draw(end)
                if is_deferred and (start == end or sequence.trial or sequence.has_slow_masks):
                    continue
                if sequence.mask and not is_deferred:
                    sequence.note_mask_wait(self._steps - sequence.last_step)
                state = states.reserve(sequence, start, end) if states and start < end else None
                if states and start < end and not state:
                    continue
                attempt, slack = sequence.attempt, sequence.unverified
                chunks.append(Chunk(sequence, attempt, start, end, True, end + slack, state, slack))
                plan.cost += 1
                plan.defers_draws |= is_deferred
                sequence.computed, sequence.known, sequence.last_step = end, end + 1, self._steps
        self._steps += bool(chunks)
        return plan

    def _add_prefill(self, plan: Plan, sequence: Sequence, budget: int) -> None:
        start, ready = sequence.computed, sequence.known
        if sequence.trial and ready > sequence.prompt_length:
            ready -= 1  # a suspect that was decoding must go through the decode kernels again
        elif sequence.trial and not sequence.can_draw(ready):
            ready -= 1  # nor does a trial without its draw prove anything
        weight, room = self._token_weight(start), budget - plan.cost
        room = min(room, max(_WORTH_A_PASS, int(room / weight)))
        end = min(ready, start + room, self._caches.reach(sequence))
        end, through = self._add_images(plan, sequence, end, budget)
        if end < ready and end - start == min(room, budget - plan.cost):
            end -= _ragged_tokens(plan, end - start)
        if self._capacity.whole_spans:
            end = _clear_of_spans(plan, sequence, end, ready)
        if end == start and not through:
            return
        draws = end == sequence.known < sequence.final_length
        state = self._caches.reserve(sequence, end) if end > start else None
        through = max(end, through)
        plan.chunks.append(Chunk(sequence, sequence.attempt, start, end, draws, through, state))
        plan.cost += int((end - start) * weight)
        plan.defers_draws |= draws and not sequence.can_draw(end)
        plan.is_slow |= weight > _SLOW_WEIGHT and end - start >= _WORTH_A_PASS
        sequence.computed, sequence.last_step = end, self._steps
        sequence.known += draws

    def _token_weight(self, position: int) -> float:
        """Without it, the steps at the end of a long prompt would take many times as long."""
        span = self._capacity.attention_span
        return 1 + max(0, position - _CONTEXT_IN_BUDGET) / span if span else 1

    def _add_images(self, plan: Plan, sequence: Sequence, end: int, budget: int) -> tuple[int, int]:
        """Encodes what the positions up to `end` need, as far as the budget goes.

        Returns where the chunk has to end, and the end of the last image that was worked on.
        """
        start, through = sequence.computed, 0
        for index, image in enumerate(sequence.request.images):
            if image.end <= start or image.start >= end:
                continue
            features = sequence.features.get(index)
            if features and self._add_stages(plan, features, sequence.adapter_slot, budget):
                through = image.end
            if features and features.complete:
                continue
            # A few tokens before an image that is on its way are not worth a pass of their own.
            can_wait = features and image.start - start < _WORTH_A_PASS
            end = start if can_wait else max(start, image.start)
        return min(end, start + max(budget - plan.cost, 0)), through

    def _add_stages(self, plan: Plan, features: Features, adapter_slot: int, budget: int) -> bool:
        first = features.encoded
        for flops in features.stages[first:] if features.pixels is not None else ():
            cost = max(1, flops // self._capacity.token_flops)
            # One stage may overdraw the budget, or a costly tower would never get its turn.
            if plan.cost + cost > budget and (plan.encodes or features.encoded > first):
                break
            plan.cost += cost
            features.encoded += 1
        if features.encoded > first:
            plan.encodes.append(Encode(features, first, features.encoded, adapter_slot))
        return features.encoded > first


def _clear_of_spans(plan: Plan, sequence: Sequence, end: int, ready: int) -> int:
    """Moves a chunk's end out of a span: back, unless the chunk would then be empty.

    Then the span overdraws the budget, or it might never get its turn.
    """
    start = sequence.computed
    for span in sequence.request.spans():
        if max(span.start, start) < end < span.stop:
            if start < span.start:
                return span.start
            return span.stop if span.stop <= ready and not plan.encodes else start
    return end


def _ragged_tokens(plan: Plan, more: int) -> int:
    """What to leave of a chunk that is cut anyway, so that a large step has a round size."""
    tokens = more + sum(chunk.end - chunk.start for chunk in plan.chunks)
    ragged = tokens % _TOKEN_MULTIPLE
    return ragged if ragged <= more and tokens >= 8 * _TOKEN_MULTIPLE else 0
