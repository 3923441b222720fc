"""A validated request, as the engine sees it. Every id is in range and every number finite."""

from collections.abc import Iterator
from enum import IntEnum

from msgspec import Struct

from mmserve_vision.layout import Layout

IMAGE_SLOT = -1
"""Stands in a prompt wherever a span does. It is never looked up."""

MAX_WHOLE_PIXELS = 50 << 20
"""A larger image is resized by its decoder, and not on the GPU."""
MAX_ALLOWED_TOKENS = 1024
MAX_LABELS = 128
MAX_LOGIT_BIASES = 1024
MAX_NGRAM_SIZE = 256
MAX_STOP_TOKENS = 256
MAX_TOP_LOGPROBS = 20

TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
"""The routes' names for `max_new_tokens`. In a chat, the first that is given counts."""


class Sampling(Struct, frozen=True, kw_only=True):
    """How one answer is drawn. A route builds it, and it travels as far as the sampler."""

    max_new_tokens: int = 0
    min_new_tokens: int = 0
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()
    allowed_token_ids: frozenset[int] = frozenset()
    """With none, every token is allowed."""
    logprob_token_ids: tuple[int, ...] = ()
    """The labels: tokens whose logprobs are wanted at each place, however unlikely they are."""

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class Image(Struct, frozen=True, array_like=True):
    digest: bytes
    """Covers the file's bytes, the salt, the layout, and an adapter that changes its features."""
    layout: Layout
    spans: tuple[tuple[int, int], ...]
    """Offset and length of each run of prompt positions that its feature rows fill, in order."""

    @property
    def start(self) -> int:
        return self.spans[0][0]

    @property
    def end(self) -> int:
        return sum(self.spans[-1])


class Source(IntEnum):
    """Where drafts come from."""

    NGRAM = 0
    PREDICTION = 1
    TEXT_LAYER = 2
    MTP = 3
    GRAMMAR = 4


class Hint(Struct, frozen=True, array_like=True):
    """Tokens that the answer is likely to repeat. They change only its speed."""

    source: Source
    tokens: bytes
    """Packed as int32."""


class Request(Struct, frozen=True, kw_only=True):
    prompt: bytes
    """Token ids, packed as int32."""
    sampling: Sampling
    images: tuple[Image, ...] = ()
    adapter: bytes = b""
    """The digest of its content, if there is one."""
    awaits_masks: bool = False
    """Then no token is drawn until a `Mask` allows it."""
    salt: bytes = b""
    """Of its key, and its `cache_salt` or user. No cache's entry is shared across two."""
    top_logprobs: int = 0
    score_from: int | None = None
    """The first prompt position whose logprob is wanted; at least 1."""
    hint: Hint | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) // 4

    def spans(self) -> Iterator[range]:
        return (range(at, at + length) for image in self.images for at, length in image.spans)
