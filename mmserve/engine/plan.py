"""One step's work, and the runner that does it."""

from array import array
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec import Struct

from mmserve.callers import Share
from mmserve.engine.cache.features import Features
from mmserve.engine.drafts import Proposal
from mmserve.engine.sequence import Sequence
from mmserve.ipc.messages import Score, TopLogprobs

NO_STATE = -1
MAX_SNAPSHOTS = 4


class StateWork(Struct, frozen=True, gc=False):
    """The slots of a chunk's recurrent state. In a step, no other chunk reads what it writes."""

    source: int
    """The state before the chunk, or NO_STATE for zeros. Untouched, unless it is the target."""
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()
    """(position, slot), ascending: the state after `position` tokens. None for a single token."""


class Chunk(Struct, frozen=True, gc=False):
    """Positions of one sequence. It has none if it only encodes an image, or only draws."""

    sequence: Sequence
    attempt: int
    start: int
    end: int
    draws: bool
    through: int
    """Like `end`, but including the images that the step encodes for it, and all drafts."""
    state: StateWork | None = None
    slack: int = 0
    """The drafts of its sequence in the step before. The device moves the chunk on by as many as
    were accepted, and so does the host when it has read that step."""
    drafts: int = 0
    """Tokens after `end`, each with a draw of its own. The device takes them from `proposal`."""
    proposal: Proposal | None = None
    uses_mtp: bool = False
    """Then the drafts are the MTP head's, and the proposal is only scored."""

    @property
    def width(self) -> int:
        """Its tokens in the step, where a padding token stands for a chunk that only draws."""
        return self.end - self.start + self.drafts or int(self.draws)

    def masks(self) -> list[bytes]:
        """The front's bits for its draws, as far as they are known. Empty ones leave a draw free.

        Where they depend on the drafts, the step before has been read, and so those are known.
        """
        sequence, index = self.sequence, self.end - self.sequence.prompt_length
        if not ((mask := sequence.mask) and (mask.bits or mask.meanwhile)) or self.is_void:
            return [b""] * (1 + self.drafts)
        before, drafts = sequence.tokens, array("i")
        if self.drafts and self.proposal:
            before = before[-len(mask.path) - 1 :]
            drafts = self.proposal.drafts(self.start, before[-1], self.drafts)
        masks: list[bytes] = []
        while (bits := mask.at(index + len(masks), before)) is not None:
            masks.append(bits)
            if len(masks) > len(drafts):
                break
            before.append(drafts[len(masks) - 1])
        return masks

    @property
    def is_void(self) -> bool:
        return self.attempt != self.sequence.attempt


class Encode(NamedTuple):
    """Some of the stages of one image in the tower."""

    features: Features
    start: int
    end: int
    adapter_slot: int = 0


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)
    cost: int = 0
    """In tokens; a stage of the tower counts as the tokens that take as long."""
    prompt_costs: Counter[Share] = field(default_factory=Counter)
    is_slow: bool = False
    """Far into a long prompt. No step is queued behind it, which a newcomer would wait for too."""
    defers_draws: bool = False
    """Some depend on the step before, so their masks are worked out during the forward pass."""


NOT_FINITE = -1
REJECTED = -2


class Outcome(NamedTuple):
    """Holds one token and logprob for each chunk that has a width, and for each of its drafts."""

    tokens: list[int]
    """NOT_FINITE where the chunk's logits were not, whether or not it drew. REJECTED after a draft
    that is not the token before it."""
    logprobs: list[float]
    top: dict[int, TopLogprobs]
    """Like `labels`, by the index in `tokens`."""
    scores: dict[int, list[Score]]
    """Like `pooled`, by the sequence's id."""
    labels: dict[int, bytes]
    pooled: dict[int, bytes]
    tower_seconds: float = 0.0


class Launched(Protocol):
    def is_done(self) -> bool: ...

    def is_idle(self) -> bool:
        """Whether the device has done what was launched so far. Ranks may differ in this."""

    def wait(self) -> Outcome: ...


class Runner(Protocol):
    def launch(self, plan: Plan) -> Launched:
        """Raises MemoryError if the step did not fit."""

    def prepare_draws(self, chunks: list[Chunk]) -> None:
        """Does the host's part of `draw` for those that have their masks, while others wait."""

    def draw(self, plan: Plan, late: Collection[Sequence]) -> None:
        """Launches the rest of the last step, which deferred its draws. Raises as `launch` does.

        The late ones are parked: their last position is kept for a chunk that only draws.
        """

    def recover(self) -> None:
        """Cleans up after a failed launch. Raises if the device is beyond use."""

    def run_canary(self, with_image: bool) -> None:
        """Raises unless a tiny built-in request gives finite logits."""
