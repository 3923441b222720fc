"""A decode that has drafts or follows some, as the 32-bit words that the kernels read."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

MAX_WIDTH = 16
MAX_GUESS = 64


class Stream(NamedTuple):
    token: int
    """The index of its first in the step. Its drafts are the next ones."""
    draw: int
    """The index of its first sampling row."""
    width: int
    """One more than it has drafts."""
    row: int
    follows_drafts: int
    """Then its positions assume that the row's last step accepted none."""
    attention_entry: int
    """Its first among the decodes of an `AttentionBatch`."""
    state_entry: int
    guess_start: int
    """In the heap: the last token that the host knows, and then those that it expects."""
    guess_length: int
    """1 if the guess is only a 0, which holds the places of drafts from the MTP head."""


STREAM_WORDS = len(Stream._fields)
TOKEN, DRAW, WIDTH, ROW, FOLLOWS_DRAFTS = map(tl.constexpr, range(5))
ATTENTION_ENTRY, STATE_ENTRY, GUESS_START, GUESS_LENGTH = map(tl.constexpr, range(5, 9))


class Streams(NamedTuple):
    entries: Tensor  # [capacity, STREAM_WORDS]
    live_count: Tensor  # later entries are never read
    last_tokens: Tensor  # by row: the newest token
    accepted: Tensor  # by row: how many drafts held, in its last step that had any

    def live(self) -> list[Stream]:
        return [Stream(*words) for words in self.entries[: int(self.live_count)].tolist()]
