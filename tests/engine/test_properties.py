"""Random traffic on engines of random, mostly tiny, sizes. A failure names its seed."""

import os
from functools import partial
from random import Random

import pytest

from mmserve.callers import Share
from mmserve.engine import drafts, siblings
from mmserve.engine.cache import indexer, state
from mmserve.engine.cache.pages import PAGE_SIZE, pages_for
from mmserve.engine.cache.window import least_window_pages
from tests.engine.device import VOCABULARY, FakeRunner, Fault, Oracle, undisturbed
from tests.engine.rig import TILE_BYTES, picture, request, text
from tests.engine.survival import SurvivingRig

SEEDS = int(os.environ.get("MMSERVE_TEST_SEEDS", 100))
KINDS = ["raise", "oom", "nan"]
MOST_TILES = 4
POISON = 999
LONGEST_SPAN = 24
GROUPS = ["", "window", "state", "window state"]


class CheckedRunner(FakeRunner):
    """Checks each plan against the limits at the moment of its launch."""

    rig = None

    def launch(self, plan):
        try:
            self._check(plan, self.rig.scheduler, self.rig.capacity)
        except AssertionError as error:
            pytest.fail(str(error))  # which the engine cannot take for a failed step
        return super().launch(plan)

    def _check(self, plan, scheduler, capacity):
        lengths = [chunk.end - chunk.start for chunk in plan.chunks]
        tiles = sum(encode.end - encode.start for encode in plan.encodes)
        assert (
            plan.cost == sum(chunk.width for chunk in plan.chunks) + tiles * self.rig.tile_cost > 0
        )
        overdraft = self.rig.tile_cost - 1 if tiles == 1 else 0
        for chunk, length in zip(plan.chunks, lengths, strict=True):
            spans = [*chunk.sequence.request.spans()] if capacity.whole_spans and length else []
            assert not any(span.start < chunk.end < span.stop for span in spans)
            is_one_span = any(chunk.start in span and chunk.end == span.stop for span in spans)
            if length:
                self._check_writes(chunk, scheduler.caches)
            if is_one_span and chunk is plan.chunks[-1] and not tiles:
                overdraft = length - 1
        assert plan.cost <= scheduler.budget.limit + overdraft
        if any(chunk.drafts for chunk in plan.chunks):
            assert plan.cost <= capacity.draft_tokens and max(lengths) == 1
        assert len({c.sequence.row for c in plan.chunks}) == len(lengths)
        assert len(lengths) <= scheduler.batch_cap.limit
        catch_up = all(c.sequence.trial and c.start < c.sequence.trial_from for c in plan.chunks)
        (trial,) = {catch_up or chunk.sequence.trial for chunk in plan.chunks}
        assert len(self.unread) <= (0 if trial else 1)
        staged = [f.staged_bytes for f in scheduler.features._by_digest.values() if f.staged_bytes]
        assert len(staged) == 1 or sum(staged) <= scheduler.features._staging_limit

    def _check_writes(self, chunk, caches):
        """Nothing is written that another holds, or could take from the prefix cache."""
        sequence, work = chunk.sequence, chunk.state
        indices = slice(chunk.start // PAGE_SIZE, pages_for(chunk.end + chunk.slack + chunk.drafts))
        written = {
            caches.full: sequence.pages[indices],
            caches.window: sequence.window_pages[indices],
            caches.state: [work.target, *(slot for _, slot in work.snapshots)] if work else [],
        }
        for group, pages in written.items():
            assert all(group.pool._users[p] == 1 and p not in group.pool._key_of for p in pages)


class Scenario:
    most_requests, answer_lengths = 24, (0, 1, 2, 12, 40)
    draft_tokens, grammar_shares = (0, 8, 64, 64), (0, 0.3, 1)

    def __init__(self, seed, triggers, groups):
        self.random = random = Random(seed)
        self.pictures = [
            picture(
                name * 32,
                random.randint(1, MOST_TILES),
                random.randint(4, LONGEST_SPAN),
                random.randint(1, 2),
            )
            for name in "abcdef"
        ]
        self.faults = [fault for trigger in triggers for fault in self._faults(trigger)]
        self.pages = random.choice([6, 12, 24, 100])
        rows, whole_spans = random.choice([1, 3, 8, 32]), random.random() < 0.4
        sizes = {}
        if "window" in groups:
            sizes["window"] = window = random.choice([1, 5, 16, 17, 18, 40, 64])
            least = least_window_pages(window, LONGEST_SPAN if whole_spans else 1)
            sizes["window_pages"] = least + random.choice([0, 0, 1, 4, 12, 100])
        if "state" in groups:
            sizes["state_slots"] = rows + random.choice([2, 2, 4, 50])
        self.guess_errors = random.choice([0, 0.1, 0.3])
        self.rig = SurvivingRig(
            draft_tokens=random.choice(self.draft_tokens),
            pages=self.pages,
            tiles=random.choice([MOST_TILES, MOST_TILES + 2, 32]),
            staging_bytes=random.choice([1, 5, 100]) * TILE_BYTES,
            rows=rows,
            step_tokens=random.choice([3, 7, 16, 50, 400]),
            tile_cost=random.choice([1, 8, 30]),
            reuse_prefixes=random.random() < 0.9,
            whole_spans=whole_spans,
            **sizes,
        )
        self.adapters = random.choice([[b""], [b"", b"x", b"y", b"z", b"w"]])
        self.grammars = random.choice(self.grammar_shares)
        self.callers = Random(seed)
        self.crowd = self.callers.randint(1, 3)
        self.aborted = set()
        self._replace_worker()

    def run(self, clock):
        random, rig = self.random, self.rig
        rate, delivery_rate = random.choice([0.1, 0.7]), random.choice([0.1, 0.9])
        for _ in range(100):
            while len(rig.requests) < self.most_requests and random.random() < rate:
                rig.submit(self._request(), self._share())
            if rig.live and random.random() < 0.04:
                self.aborted.add(id := random.choice(list(rig.live)))
                rig.abort(id)
            while rig.wanted and random.random() < delivery_rate:
                rig.deliver(random.randrange(len(rig.wanted)))
            while rig.masks and random.random() < delivery_rate:
                rig.send_mask(random.randrange(len(rig.masks)))
            if random.random() < 0.02:
                self._replace_worker()
            if random.random() < 0.01:
                rig.scheduler.caches.flush()
            clock.now += random.choice([0, 0, 0, 4])
            while rig.filling and random.random() < delivery_rate:
                rig.finish_filling()
            rig.turn_and_ask()
        rig.finish()

    def is_guilty(self, request):
        fed = [*memoryview(request.prompt).cast("i"), *undisturbed(request)[0][:-1]]
        held = {"token": fed, "tower": [image.digest for image in request.images]}
        return any(value in held.get(trigger, ()) for _, trigger, value in self.faults)

    def _replace_worker(self):
        share = self.random.choice([0, 0, 0.3, 1])
        runner = CheckedRunner(self.faults, lambda: self.random.random() < share)
        runner.rig = self.rig
        if self.random.random() < 0.5:
            self.rig.scribble_at_random(self.random)
        self.rig.replace_worker(runner)

    def _faults(self, trigger):
        random = self.random
        values = {
            "token": [POISON, *random.sample(range(VOCABULARY), 3)],
            "tower": [self.pictures[0][0]],
            "batch": [random.randint(1, 4)],
            "cost": [random.randint(PAGE_SIZE + 30, 100)],
            "step": random.sample(range(100), 8),
            "draw": random.sample(range(100), 16),
        }[trigger]
        kinds = ["oom"] if trigger == "cost" else KINDS
        return [Fault(random.choice(kinds), trigger, value) for value in values]

    def _share(self):
        return Share(*(self.callers.randrange(self.crowd) for _ in Share._fields))

    def _request(self):
        random = self.random
        parts = [text(random.choice([0, 5, 32, 40]))]  # so that many share a prefix
        for _ in range(random.choice([0, 1, 1, 2, 3])):
            parts += [random.choice(self.pictures), text(random.choice([0, 0, 3]))]
        parts.append(text(random.choice([0, 1, 16, 21]), random.choice([2000, 3000])))
        parts.append([POISON, 1] * (random.random() < 0.1))
        new = request(
            *parts,
            new=random.choice(self.answer_lengths),
            score_from=random.choice([None, None, None, 1, 20]),
            adapter=random.choice(self.adapters),
            grammar=random.random() < self.grammars,
            seed=random.randrange(3),
            stop_token_ids=frozenset(range(random.choice([0, 20]))),
        )
        fits = pages_for(new.prompt_length + new.sampling.max_new_tokens) <= self.pages
        return new if new.prompt and fits else self._request()


class LongAnswers(Scenario):
    """Most of its steps are of streams, and so have drafts."""

    most_requests, answer_lengths = 6, (60, 150)
    draft_tokens, grammar_shares = (16, 64), (0, 0.3, 1)


class ManyAnswers(Scenario):
    """Most of its requests repeat the one before, in the same call, and so may wait for it."""

    _last, _last_share = None, None

    def _request(self):
        if not self._last or self.random.random() < 0.25:
            self._last, self._last_share = super()._request(), super()._share()
        return self._last

    def _share(self):
        return self._last_share


@pytest.mark.parametrize(
    "triggers",
    ["", "token", "tower", "batch", "cost", "step", "draw", "token tower batch cost step draw"],
    ids=lambda triggers: triggers.replace(" ", "+") or "healthy",
)
def test_only_the_guilty_fail_and_all_others_get_their_undisturbed_answers(
    triggers, clock, monkeypatch
):
    run_scenarios(Scenario, triggers, clock, monkeypatch)


@pytest.mark.parametrize("triggers", ["", "step draw"], ids=["healthy", "step+draw"])
def test_drafts_change_no_answer(triggers, clock, monkeypatch):
    accepted = run_scenarios(LongAnswers, triggers, clock, monkeypatch)
    assert accepted > 20 * SEEDS


def test_no_answer_waits_for_ever_for_its_sibling(clock, monkeypatch):
    monkeypatch.setattr(siblings, "_WORTH_A_WAIT", PAGE_SIZE)
    run_scenarios(ManyAnswers, "token tower step", clock, monkeypatch)


def run_scenarios(kind, triggers, clock, monkeypatch):
    """Returns how many drafts were accepted."""
    accepted = 0
    monkeypatch.setattr(state, "SNAPSHOT_INTERVAL", 2 * PAGE_SIZE)
    monkeypatch.setattr(state, "ROLLING_INTERVALS", (PAGE_SIZE, 2 * PAGE_SIZE))
    monkeypatch.setattr(indexer, "BATCH_STEPS", 3)
    for seed in range(SEEDS):
        scenario = kind(f"{triggers}{seed}", triggers.split(), GROUPS[seed % len(GROUPS)])
        monkeypatch.setattr(drafts, "Lookup", partial(Oracle, scenario.guess_errors))
        try:
            scenario.run(clock)
            check_verdicts(scenario, scenario.rig)
        except BaseException as error:
            error.add_note(f"seed {seed}, {scenario.rig.capacity}, {scenario.faults}")
            raise
        accepted += sum(drafted.accepted for drafted in scenario.rig.drafted)
    return accepted


def check_verdicts(scenario, rig):
    for id, submitted in rig.requests.items():
        answer = rig.answers[id]
        assert answer == undisturbed(submitted)[0][: len(answer)]
        if id in scenario.aborted:
            continue
        if scenario.is_guilty(submitted):
            assert rig.failures[id].convicted
        else:
            rig.assert_undisturbed(id)
