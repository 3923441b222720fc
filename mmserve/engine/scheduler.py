"""Decides which requests run, and gives them their rows, caches and images.

There is one rule: a step spends one budget on the gaps between tokens known and tokens computed.
Chunked prefill, decoding, prefix hits, preemption and replay after a crash are all that rule.

Planning needs the number of tokens but never their values, so a step can be planned while the one
before it runs. After `plan` comes `complete`, or else `undo` and `restart` before any other plan.
"""

from collections.abc import Iterable, Iterator
from itertools import count

from msgspec.structs import replace

from mmserve.engine.admission import Admission
from mmserve.engine.batch_builder import BatchBuilder
from mmserve.engine.cache.features import FeatureCache
from mmserve.engine.cache.group import NEVER, PagedGroup
from mmserve.engine.cache.groups import CacheGroups
from mmserve.engine.cache.pages import PagePool
from mmserve.engine.capacity import Capacity
from mmserve.engine.drafter import Drafter
from mmserve.engine.plan import Chunk, Plan
from mmserve.engine.queue import Queue
from mmserve.engine.sequence import SCRATCH_ROW, Sequence
from mmserve.engine.siblings import Siblings
from mmserve.engine.throttle import Throttle
from mmserve.engine.turns import Turns

# After a death every stream is a suspect, and stands still until it has had its own short step.
_TRIAL_TURN_TOKENS, _LEAST_STEP_TOKENS = 256, 32
_STEPS_IN_FLIGHT = 2  # so many tokens long is the trial of a stream that had no drafts


class Scheduler:
    def __init__(self, capacity: Capacity, pages: PagePool, features: FeatureCache) -> None:
        self.capacity, self.caches, self.features = capacity, CacheGroups(capacity, pages), features
        self.batch_cap = Throttle(capacity.rows)
        self.budget = Throttle(capacity.step_tokens)
        self._queue = Queue()
        self.waiting, self.running = self._queue.waiting, self._queue.running
        self._admission = Admission(self._queue, self.caches, capacity.rows)
        self._turns = Turns(capacity.step_tokens, capacity.token_flops)
        self._siblings = Siblings()
        self.suspects: dict[Sequence, None] = {}
        self.preemptions = 0
        self.preempted: list[int] = []
        """The ids that have not been reported yet."""
        self._prefilling: dict[Sequence, None] = {}  # those running that are not just decoding
        self._free_rows = list(range(capacity.rows, SCRATCH_ROW, -1))
        self._trials = count(1)
        self._tried_tokens = 0  # since the others' last step
        self._builder = BatchBuilder(capacity, self.caches)
        self._drafter = Drafter(capacity, self.caches)

    def add(self, sequence: Sequence) -> None:
        sequence.cold |= not self.capacity.reuse_prefixes
        self._queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        self._queue.remove(sequence)
        self.suspects.pop(sequence, None)
        self._admission.lengths.learn(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Takes it out for a while, after which it is added again."""
        if sequence in self.running:
            self._preempt(sequence)
        self._queue.remove(sequence)
        self.suspects.pop(sequence, None)

    def put_on_trial(self, group: Iterable[tuple[Sequence, int]], start: int = 0) -> None:
        """Keeps these sequences apart from all others, each until it has passed a position."""
        trial = next(self._trials)
        for sequence, until in group:
            sequence.trial, sequence.trial_until = trial, max(until, sequence.trial_until)
            sequence.trial_from = start
            sequence.guess_at = NEVER  # a draft may be at fault, and it is no part of the request
            self.suspects[sequence] = None

    def distrust(self, sequence: Sequence) -> None:
        """Drops all that a running sequence computed or reused, and queues it to start cold."""
        self.caches.distrust(sequence)
        for image in sequence.request.images:
            self.features.forget(image.digest)
        sequence.cold = sequence.was_not_finite = True
        self._requeue(sequence)

    def plan(self) -> Plan | None:
        """None if there is nothing to do, or nothing until the step in flight is complete."""
        self._admission.begin_round()
        if not all(self._grow(group, group.outgrown(self.running)) for group in self.caches.paged):
            return None
        self._admit()
        for sequence in self._prefilling:
            self.caches.reuse_prefix(sequence)
        window = self.caches.window
        if window and not self._grow(window, window.stalled(self._prefilling)):
            return None
        resting = self._siblings.waiting(self._prefilling, self.running)
        turns = {sequence: turn for turn, sequence in enumerate(self._prepare_prompts(resting))}
        for group in self._groups():
            if resting:
                group = [sequence for sequence in group if sequence not in resting]
            budget, cap = self.budget.limit, self.batch_cap.limit
            plan = self._builder.build(budget, cap, group, turns, self._turns.long_calls)
            if plan.chunks:
                if self._allows_drafts(plan):
                    self._drafter.extend(plan, budget)
                self._turns.charge(plan.prompt_costs)
                tried = self._tried_tokens + max(plan.cost, _LEAST_STEP_TOKENS)
                self._tried_tokens = tried if plan.chunks[0].sequence.trial else 0
                return plan
        return None

    def guess_ahead(self, plan: Plan) -> None:
        """Does the lookups that the next plan will want, if it is like this one."""
        if self._allows_drafts(plan):
            self._drafter.guess_ahead(plan)

    def _allows_drafts(self, plan: Plan) -> bool:
        """A cap follows a failure with no culprit, which drafts may have caused as well."""
        return self.batch_cap.limit == self.capacity.rows and not plan.prompt_costs.total()

    def park(self, chunk: Chunk) -> Chunk:
        """Leaves its draw to a later step, and returns the rest of the chunk."""
        chunk.sequence.known -= 1
        return replace(chunk, draws=False)

    def verified(self, chunk: Chunk, accepted: int) -> Chunk:
        """Returns the chunk as it turned out, with the drafts that held among its positions."""
        sequence = chunk.sequence
        sequence.unverified -= chunk.drafts
        sequence.accepted += accepted
        sequence.computed += accepted
        sequence.known += accepted
        return replace(chunk, end=chunk.end + accepted, drafts=0)

    def catch_up(self, plan: Plan) -> None:
        """Moves its chunks to where the device has them, once the step before is `verified`."""
        for index, chunk in enumerate(plan.chunks):
            if chunk.slack and not chunk.is_void:
                end = chunk.sequence.computed
                plan.chunks[index] = replace(chunk, start=end - 1, end=end, slack=0)

    def undo(self, plan: Plan) -> list[Sequence]:
        """Returns those whose caches the step may have spoilt, which need a `restart`."""
        chunks = [chunk for chunk in plan.chunks if not chunk.is_void]
        for chunk in chunks:
            chunk.sequence.computed = chunk.start
            chunk.sequence.known -= chunk.draws
            chunk.sequence.unverified -= chunk.drafts
        for encode in plan.encodes:
            encode.features.encoded = encode.start
        written = [chunk for chunk in chunks if chunk.end > chunk.start]
        return [chunk.sequence for chunk in written if not self.caches.rewind(chunk)]

    def restart(self, sequences: list[Sequence]) -> None:
        """Queues them to go on from a cached prefix. That voids their part in a step in flight."""
        for sequence in reversed(sequences):  # each goes to the front
            if sequence in self.running:
                self._requeue(sequence)

    def complete(self, chunk: Chunk) -> None:
        """Notes that a chunk gave finite logits. Only now may others reuse its pages."""
        sequence = chunk.sequence
        if sequence.trial and chunk.end >= sequence.trial_until:
            sequence.trial = sequence.trial_until = 0
            del self.suspects[sequence]
        if chunk.end >= sequence.commit_at and chunk.end > chunk.start:
            self.caches.commit(chunk)

    # Pages and rows

    def _grow(self, group: PagedGroup, outgrown: list[Sequence]) -> bool:
        """Gives them pages to go on with, at the cost of the heaviest shares and the youngest.

        False if the step in flight will let go of some, which is better waited for.
        """
        for sequence in outgrown:
            while sequence in self.running and not group.grow(sequence):
                if group.awaits_pages():
                    return False
                self._preempt(self._admission.next_victim())
        return True

    def _admit(self) -> None:
        admission = self._admission
        if (starved := admission.starved) and starved in self.waiting:
            while not admission.fits(starved):
                self._preempt(admission.next_victim())
            self._start(starved)
        while any(self._try(each, not at) for at, each in enumerate(self._queue.heads())):
            pass
        for newcomer in self._queue.take_newcomers():
            self._try(newcomer, has_turn=False)

    def _try(self, sequence: Sequence, has_turn: bool) -> bool:
        if (victims := self._admission.victims_for(sequence, has_turn)) is None:
            return False
        for victim in victims:
            self._preempt(victim)
        # It may have counted on a prefix that only a victim was holding.
        if is_in := not victims or self._admission.fits(sequence):
            self._start(sequence)
        self._admission.note_start(sequence, victims)
        return is_in

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.preempted.append(sequence.id)
        self.preemptions += 1

    def _start(self, sequence: Sequence) -> None:
        self._queue.start(sequence)
        self._prefilling[sequence] = None
        sequence.row = self._free_rows.pop()
        self.caches.start(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        if sequence.known == sequence.prompt_length:
            sequence.cached_tokens = 0
        self._queue.requeue(sequence)

    def _release(self, sequence: Sequence) -> None:
        """The one place where a sequence gives back its row, caches and features."""
        self._prefilling.pop(sequence, None)
        self._free_rows.append(sequence.row)
        self.caches.release(sequence)
        while sequence.features:
            self.features.release(sequence.features.popitem()[1])
        sequence.known = len(sequence.tokens)
        sequence.computed = sequence.unverified = 0
        sequence.attempt += 1

    # Images

    def _prepare_prompts(self, resting: set[Sequence]) -> list[Sequence]:
        """Lets go of the images that sequences have passed, and holds those that come next.

        Each takes its images in order. So whoever holds any holds the one that it needs next, and
        can always go on and let go: a full cache never deadlocks. Returns them in their turns.
        """
        for sequence in list(self._prefilling):
            images = sequence.request.images
            for index in [i for i in sequence.features if images[i].end <= sequence.computed]:
                self.features.release(sequence.features.pop(index))
            if sequence.computed >= max(sequence.prompt_length, sequence.known - 1):
                del self._prefilling[sequence]
        prompts = self._turns.order(each for each in self._prefilling if each not in resting)
        for sequence in prompts:
            lacks_room = not self._hold_images(sequence) and not sequence.features
            # Or small images could starve a large one. But they do not queue for a video's decoder.
            if lacks_room and not self.features.awaited_video:
                break
        return prompts

    def _hold_images(self, sequence: Sequence) -> bool:
        for index, image in enumerate(sequence.request.images):
            if image.end > sequence.computed and index not in sequence.features:
                if (features := self.features.hold(image)) is None:
                    return False
                sequence.features[index] = features
        return True

    # Trials

    def _groups(self) -> Iterator[list[Sequence]]:
        """The sets of sequences that may share a step. Trials take turns with everyone else."""
        if not self.suspects:
            yield list(self.running)
            return
        trials: dict[int, list[Sequence]] = {0: []}
        for sequence in self.running:
            trials.setdefault(sequence.trial, []).append(sequence)
        innocent = trials.pop(0)
        if self._tried_tokens >= _TRIAL_TURN_TOKENS:
            yield innocent
        yield [each for each in self.running if each.trial and each.computed < each.trial_from]
        yield from sorted(trials.values(), key=lambda trial: _turns_had(trial[0]))
        yield innocent


def _turns_had(suspect: Sequence) -> int:
    """Drafts lengthen a stream's trial by a step each, which the next stream must not wait out."""
    tried = suspect.computed - suspect.trial_from if suspect.trial_from else 0
    return max(tried, 0) // _STEPS_IN_FLIGHT
