"""A request inside the engine."""

from array import array
from hashlib import sha256

from mmserve.callers import Share
from mmserve.engine.cache.features import Features
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.drafts import Guesser
from mmserve.engine.ngrams import RepeatedNgrams
from mmserve.ipc.masks import Mask
from mmserve.request import Request

SCRATCH_ROW = 0
_QUICK_MASK_STEPS = 3  # between two draws, if the second is planned only once its mask has come


class Sequence:
    """Has tokens that are known and tokens that are computed. Steps close the gap."""

    def __init__(
        self, id: int, request: Request, output: list[int] | None = None, share: Share | None = None
    ) -> None:
        self.id, self.share = id, share or Share()
        self.request = request
        self.sampling = request.sampling
        self.prompt_length = request.prompt_length
        self.final_length = self.prompt_length + self.sampling.max_new_tokens
        self.tokens = array("i", request.prompt)
        self.tokens.extend(output or ())
        # An answer that has begun has its prompt's scores already.
        self.score_from = (not output and request.score_from) or self.prompt_length
        self.cached_tokens = 0

        self.known = len(self.tokens)
        """One more than `tokens` holds while a step in flight is drawing the next. Like `computed`,
        it leaves drafts out until they have been accepted."""
        self.computed = 0
        """Positions whose KV is written, or will be by a step in flight. As many as are known, if
        it is parked: its mask came too late for the step that computed them."""
        self.row = SCRATCH_ROW
        self.adapter_slot = 0
        self.pages = array("i")
        self.window_pages = array("i")
        """Indexed like `pages`, in the window layers' own pool. 0 where none is held."""
        self.reused_pages = 0
        """The prefix that it last took from the cache."""
        self.branch_point = 0
        """Where it parts from the longest prefix that the full layers have cached."""
        self.commit_at = 0
        """No cache has anything to do for a chunk that ends before this, as most decodes do."""
        self.features: dict[int, Features] = {}
        """What it holds, by the image's index."""
        self.mask = Mask(id, 0, b"") if request.awaits_masks else None
        size = self.sampling.no_repeat_ngram_size
        self.ngrams = RepeatedNgrams(size) if size else None
        self.is_guided = bool(self.mask or self.ngrams)
        """Then what it may draw depends on the token before, and so a draw may be deferred."""
        self.has_slow_masks = False
        """Then none is deferred, since the whole step would wait for a mask in vain."""
        self.attempt = 0
        """Rises when it gives up its pages, which voids its part in any step in flight."""
        self.last_step = 0

        self.guesser = Guesser(request)
        self.guess_at = 0
        """The position before which it has no drafts, and none are looked for."""
        self.unverified = 0
        """Its drafts in the steps in flight."""
        self.accepted = 0

        self.trial = 0
        """A suspect shares steps only with suspects of the same number, up to `trial_until`."""
        self.trial_until = 0
        self.trial_from = 0
        """Before this position it is only catching up, which it may do beside any other suspect."""
        self.cold = False
        """It neither reads nor feeds the prefix cache, since that is off or it `was_not_finite`."""
        self.was_not_finite = False
        self.page_keys: list[bytes] = []
        """As far as `page_key` has been asked for them."""

    def can_draw(self, position: int) -> bool:
        """Whether it is known by now which tokens may stand there."""
        mask, index = self.mask, position - self.prompt_length
        if position <= len(self.tokens):
            return not mask or mask.at(index, self.tokens) is not None
        if mask and (mask.meanwhile or index >= mask.output_index):
            return False  # that depends on the token in flight
        return not self.ngrams or position < self.ngrams.free_until(self.tokens)

    def note_mask_wait(self, steps: int) -> None:
        """Before its next draw. One along a path has waited for nothing, and so tells nothing."""
        if self.mask and self.known - self.prompt_length <= self.mask.output_index:
            self.has_slow_masks = steps > _QUICK_MASK_STEPS

    def free_until(self, position: int) -> int:
        """From this position to the one returned, draws follow one rule, whatever is drawn."""
        until = self.final_length
        if position < (may_stop_at := self.prompt_length + self.sampling.min_new_tokens):
            until = min(until, may_stop_at)
        if self.mask and not self.mask.bits:  # under a grammar, each draft has its own mask
            until = min(until, self.prompt_length + self.mask.output_index)
        return min(until, self.ngrams.free_until(self.tokens)) if self.ngrams else until

    @property
    def reusable_pages(self) -> int:
        """Leading pages that may come from the cache: none that holds a position needing logits."""
        wanted = self.score_from if self.score_from < self.prompt_length else len(self.tokens)
        return 0 if self.cold else (wanted - 1) // PAGE_SIZE

    def page_key(self, index: int) -> bytes:
        """Names the adapter, the salt, and all tokens and images up to the end of this page."""
        keys, request = self.page_keys, self.request
        while len(keys) <= index:
            start = len(keys) * PAGE_SIZE
            key = sha256(keys[-1] if keys else sha256(request.adapter + request.salt).digest())
            key.update(self.tokens[start : start + PAGE_SIZE])
            for image in request.images:
                if start <= image.start < start + PAGE_SIZE:
                    key.update(image.digest)
            keys.append(key.digest())
        return keys[index]
