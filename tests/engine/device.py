"""A model small enough to do in one's head, and a runner that keeps its state as a device does.

A KV slot holds a hash of its prefix, and a token follows from the sum of all slots before it. So a
wrong page, row or feature slot anywhere changes the answer, and a NaN spreads as a real one does.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from math import isnan, nan
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.lookup import Guess
from mmserve.engine.plan import NOT_FINITE, REJECTED, Outcome
from mmserve.ipc.masks import Ahead
from mmserve.ipc.messages import Score
from mmserve.request import IMAGE_SLOT, Source
from mmserve.runner.rows import RowStates

VOCABULARY = 211


def mix(*numbers):
    """A hash that is NaN if any of its inputs is."""
    return nan if isnan(sum(numbers)) else float(hash(numbers) % 1_000_003)


def pixels_of(digest):
    return int.from_bytes(digest, "little")


def feature_places(image):
    """Each prompt position that the image fills, and the tile that it takes its row from."""
    places = [at for start, length in image.spans for at in range(start, start + length)]
    return {at: row * image.layout.tiles // len(places) for row, at in enumerate(places)}


def draw(attended, seed, drawn_before):
    return int(mix(attended, seed, drawn_before)) % VOCABULARY


def mask_after(answer):
    """A grammar: it allows one token, or any, by all that came before."""
    chosen = hash(tuple(answer)) % (2 * VOCABULARY)
    bits = 1 << chosen if chosen < VOCABULARY else (1 << VOCABULARY) - 1
    return bits.to_bytes(-(-VOCABULARY // 8), "little")


def path_after(answer, guess):
    """As a matcher walks it: along the guess while that is allowed, and else what is forced."""
    path, answer = [], list(answer)
    while len(path) < 20:
        forced = within(mask := mask_after(answer), VOCABULARY)
        is_forced = int.from_bytes(mask, "little") == 1 << forced
        guess = guess if guess and within(mask, guess[0]) == guess[0] else []
        if not (guess or is_forced):
            break
        answer.append(guess.pop(0) if guess else forced)
        path.append(Ahead(answer[-1], is_forced, mask_after(answer)))
    return path


def within(mask, token):
    bits = int.from_bytes(mask, "little")
    return token if bits >> token & 1 else bits.bit_length() - 1


def undisturbed(request):
    """The answer, and the score of each prompt position, with no engine involved."""
    inputs, sampling = list(memoryview(request.prompt).cast("i")), request.sampling
    for image in request.images:
        for at, tile in feature_places(image).items():
            inputs[at] = mix(pixels_of(image.digest), tile)
    answer, scores, state, attended = [], {}, 0, 0
    adapter = pixels_of(request.adapter)
    for at, embedding in enumerate(inputs):
        if (request.score_from or len(inputs)) <= at:
            scores[at] = attended
        state = mix(state, embedding, adapter)
        attended += state
    while len(answer) < sampling.max_new_tokens:
        token = draw(attended, sampling.seed, len(answer))
        answer.append(within(mask_after(answer), token) if request.awaits_masks else token)
        if answer[-1] in sampling.stop_token_ids:
            break
        state = mix(state, answer[-1], adapter)
        attended += state
    return answer, scores


class Fault(NamedTuple):
    kind: str
    """raise, oom or nan."""
    trigger: str
    """A `token` id, a `tower` digest, more chunks than `batch`, more `cost`, or a `step` number.

    Or the number of a step whose deferred `draw` fails.
    """
    value: object


@dataclass
class Launched:
    runner: "FakeRunner"
    outcome: Outcome
    is_early: bool
    plan: object = None

    def is_done(self):
        return self.is_early

    def is_idle(self):
        return True

    def wait(self):
        assert self.runner.unread.pop(0) is self, "steps are read once each, in order"
        return self.outcome


class FakeRunner:
    """Steps run in the order of their launch, but the host learns of one only when it waits."""

    def __init__(self, faults=(), finishes_early=lambda: False):
        self.faults, self._finishes_early = list(faults), finishes_early
        self.kv = defaultdict(lambda: [nan] * PAGE_SIZE)
        self.layers = []
        """Those of other kinds, if the model has any."""
        self.features = defaultdict(lambda: nan)
        self._last_token, self._drawn_before = {}, {}  # by row
        self._parked, self._accepted = {}, {}  # by row
        self._states = RowStates()
        self.adapters = {0: 0}  # by slot
        self.plans, self.unread = [], []
        self.is_broken = False

    def launch(self, plan):
        self.plans.append(plan)
        self._errors = []
        is_trial = any(chunk.sequence.trial for chunk in plan.chunks)
        self._step_is_nan = self._strikes(
            batch=lambda most: len(plan.chunks) > most,
            cost=lambda most: plan.cost > most,
            # These stand for accidents, which do not happen again to the same request.
            step=lambda number: number == len(self.plans) and not is_trial,
        )
        outcome, self._prepared = Outcome([], [], {}, {}, {}, {}), {}
        self._placed = [self._place(chunk) for chunk in plan.chunks if chunk.width]
        for layers in self.layers:
            layers.check([chunk for chunk, _ in self._placed if chunk.end > chunk.start])
        for encode in plan.encodes:
            self._encode(encode.features, encode.start, encode.end)
        self._attended = [
            self._run(chunk, drafts, outcome)
            if chunk.end > chunk.start
            else self._parked[chunk.sequence.row]
            for chunk, drafts in self._placed
        ]
        if not plan.defers_draws:
            self._conclude(plan, outcome)
        if self._errors:
            raise self._errors[0]  # as late as can be, with pages and rows already written
        self.unread.append(Launched(self, outcome, self._finishes_early(), plan))
        return self.unread[-1]

    def prepare_draws(self, chunks):
        self._prepared = {chunk.sequence: chunk.masks() for chunk in chunks}

    def draw(self, plan, late):
        chunks = [chunk for chunk in plan.chunks if chunk.width]
        for chunk, attended in zip(chunks, self._attended, strict=True):
            if chunk.sequence in late:
                self._parked[chunk.sequence.row] = attended[:1]
        is_trial = any(chunk.sequence.trial for chunk in chunks)
        if self._strikes(draw=lambda number: number == len(self.plans) and not is_trial):
            self._attended = [[nan] * len(each) for each in self._attended]
        self._conclude(plan, self.unread[-1].outcome)
        if self._errors:
            self.unread.pop()
            raise self._errors[0]

    def _conclude(self, plan, outcome):
        chunks = [chunk for chunk in plan.chunks if chunk.width]
        for chunk, placed, attended in zip(chunks, self._placed, self._attended, strict=True):
            tokens = [NOT_FINITE if isnan(attended[0]) else 0]
            if chunk.draws and not chunk.is_void:
                tokens = self._verify(chunk, placed[1], attended)
            if chunk.drafts:
                self._accepted[chunk.sequence.row] = len(tokens) - 1
                for layers in self.layers:
                    layers.keep(placed[0], len(tokens))
            outcome.tokens.extend(tokens + [REJECTED] * (len(attended) - len(tokens)))
            outcome.logprobs.extend([0.0] * len(attended))

    def _place(self, chunk):
        """The chunk where the device has it, with its drafts among its positions, and those."""
        sequence, drafts = chunk.sequence, []
        shift = self._accepted[sequence.row] if chunk.slack else 0
        if chunk.drafts:
            is_known = chunk.start < len(sequence.tokens)
            newest = sequence.tokens[-1] if is_known else self._last_token[sequence.row]
            drafts = chunk.proposal.drafts(chunk.start + shift, newest, chunk.drafts).tolist()
        end = chunk.end + shift + chunk.drafts
        return replace(chunk, start=chunk.start + shift, end=end), drafts

    def _verify(self, chunk, drafts, attended):
        sequence, tokens = chunk.sequence, []
        state, steps = self._states.of(sequence), chunk.end - sequence.accepted
        if state.history_at != steps:
            self._drawn_before[sequence.row] = len(sequence.tokens) - sequence.prompt_length
        state.history_at = steps + 1
        masks = self._prepared.get(sequence) or chunk.masks()
        for own, mask in zip(attended, masks, strict=False):
            token = self._draw(sequence, mask, 0 if isnan(own) else own)
            tokens.append(NOT_FINITE if isnan(own) else token)
            if tokens != drafts[: len(tokens)]:
                break
        return tokens

    def start_filling(self, slot):
        in_flight = (chunk for step in self.unread for chunk in step.plan.chunks)
        assert all(chunk.sequence.adapter_slot != slot for chunk in in_flight)
        self.adapters[slot] = nan

    def recover(self):
        if not self._errors:
            raise AssertionError("the fake runner could not follow the plan")

    def run_canary(self, with_image):
        if self.is_broken:
            raise RuntimeError("the canary failed")

    def _strikes(self, **triggers):
        """Notes the errors that are due, and says whether a NaN is."""
        kinds = {
            kind
            for kind, trigger, value in self.faults
            if trigger in triggers and triggers[trigger](value)
        }
        if "raise" in kinds:
            self._errors.append(RuntimeError("injected"))
        if "oom" in kinds:
            self._errors.append(MemoryError())
        return "nan" in kinds

    def _encode(self, features, start, end):
        is_nan = self._strikes(tower=features.digest.__eq__)
        for tile in range(start, end):
            self.features[features.slots[tile]] = mix(nan if is_nan else features.pixels, tile)

    def _run(self, chunk, drafts, outcome):
        """Returns what each of its draws has attended to."""
        sequence, start = chunk.sequence, chunk.start
        pages = [self.kv[page] for page in sequence.pages]
        context = [state for page in pages for state in page][:start]
        embeddings = self._embed(chunk, drafts)
        reads_nan = [layers.reads_nan(chunk, context) for layers in self.layers]
        if self._step_is_nan or isnan(sum(embeddings)) or any(reads_nan):
            embeddings = [nan] * len(embeddings)  # it travels backwards too, as 0 x NaN
        state, attended = context[-1] if context else 0, sum(context)
        adapter, states, sums = self.adapters[sequence.adapter_slot], [], []
        for at, embedding in enumerate(embeddings, start):
            state = pages[at // PAGE_SIZE][at % PAGE_SIZE] = mix(state, embedding, adapter)
            attended += state
            states.append(state)
            sums.append(attended)
            if sequence.score_from <= at + 1 < sequence.prompt_length:
                score = Score(sequence.id, at + 1, attended, None)
                outcome.scores.setdefault(sequence.id, []).append(score)
        for layers in self.layers:
            layers.write(chunk, states)
        return sums[-1 - len(drafts) :]

    def _embed(self, chunk, drafts):
        sequence, end = chunk.sequence, chunk.end - len(drafts)
        tokens = sequence.tokens[chunk.start : end].tolist()
        if end > len(sequence.tokens):
            assert not tokens, "only a decode may take its token from the device"
            tokens = [self._last_token[sequence.row]]
        tokens += drafts
        is_nan = self._strikes(token=tokens.__contains__)
        if IMAGE_SLOT in tokens:
            for index, image in enumerate(sequence.request.images):
                for at, tile in feature_places(image).items():
                    if chunk.start <= at < chunk.end:
                        tokens[at - chunk.start] = self.features[
                            sequence.features[index].slots[tile]
                        ]
        return [nan] * len(tokens) if is_nan else tokens

    def _draw(self, sequence, mask, attended):
        row = sequence.row
        self._last_token[row] = draw(attended, sequence.sampling.seed, self._drawn_before[row])
        if mask:
            self._last_token[row] = within(mask, self._last_token[row])
        self._drawn_before[row] += 1
        return self._last_token[row]


class Oracle:
    """A lookup that knows the answer, and then changes, drops or inserts a share of its tokens."""

    def __init__(self, errors, request):
        self._random, self._errors = Random(request.prompt), errors
        self._answer, self._start = undisturbed(request)[0], request.prompt_length

    def guess(self, tokens, most):
        guess, random = array("i"), self._random
        for token in self._answer[len(tokens) - self._start :]:
            wrong = (token + random.randrange(1, VOCABULARY)) % VOCABULARY
            is_wrong = random.random() < self._errors
            guess.extend(random.choice([[wrong], [], [wrong, token]]) if is_wrong else [token])
        guess.extend(random.choices(range(VOCABULARY), k=random.choice([0, most])))
        return Guess(guess[:most], Source.NGRAM, 0) if guess else None


class HollowRunner:
    """Computes nothing and always draws token 1, for loads too large for `FakeRunner`."""

    def __init__(self):
        self.steps = self.tokens = 0
        self.unread = []

    def launch(self, plan):
        self.steps += 1
        self.tokens += plan.cost
        rows = len(plan.chunks)
        self.unread.append(Launched(self, Outcome([1] * rows, [0.0] * rows, {}, {}, {}, {}), False))
        return self.unread[-1]
