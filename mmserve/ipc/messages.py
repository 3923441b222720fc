"""Every record that passes between the front and the keeper, a worker or the adapters' reader."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from mmserve.callers import Share
from mmserve.ipc.interning import Interned, Packed
from mmserve.ipc.masks import Mask, Meanwhile, PackedPath, pack_path, unpack_path
from mmserve.models.spec import ModelSpec, PackedAdapter
from mmserve.request import Request, Source
from mmserve.settings import Settings
from mmserve_vision.layout import Size


class Message(Struct, tag=True, array_like=True):
    pass


# Starting


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """Every size that the engine works with, and the memory that follows from them."""

    device: str
    device_name: str
    dtype: str
    rows: int
    step_tokens: int
    most_tokens: int
    """What a step has room for, since a span that cannot be split may overdraw its budget."""
    pages: int
    feature_tiles: int
    tower_tiles: int
    staging_bytes: int
    budget_bytes: int
    table: tuple[tuple[str, int], ...]
    fp8_cache: bool = False
    narrows_weights: bool = False
    window_pages: int = 0
    """In the pool of the layers that have a window, if they have a pool of their own."""
    state_slots: int = 0
    """For recurrent states, live ones and snapshots alike: none, or at least `rows` + 2."""
    draft_tokens: int = 0
    """The most in a step that has drafts. 0 if none may."""


class SharedStore(Struct, frozen=True):
    """What a worker needs to map the keeper's memory. Its descriptors come with it."""

    plan: MemoryPlan
    checksum: int


class Preload(Message):
    """Comes long before `Boot` to a spare worker that will use a GPU."""


class MemoryQuery(Message):
    """Comes before `Boot` to whoever will load the weights, if the server has several seats."""

    settings: Settings
    seat: int


class MemoryReport(Message):
    device: str
    sharers: int
    """The seats on this device."""
    allowed_bytes: int
    """To all of them together."""
    free_bytes: int


class Boot(Message):
    """To the keeper, or to a worker with its `Handed` descriptors."""

    settings: Settings
    spec: ModelSpec
    store: SharedStore | None = None
    """None tells a worker to load the weights itself."""
    budget_bytes: int | None = None
    """None is all that the settings allow."""
    on_nccl: bool = False


class Handed(NamedTuple):
    """The descriptors that come with a worker's `Boot`."""

    recorder: int
    store: Sequence[int]
    """The weights, the pool and its index, if a keeper has them."""
    ties: Sequence[int]
    """For a rank, its group's rendezvous and then its links for cues."""

    def flatten(self) -> list[int]:
        return [self.recorder, *self.store, *self.ties]

    @classmethod
    def of(cls, boot: Boot, descriptors: list[int]) -> "Handed":
        recorder, *rest = descriptors
        blocks = 3 if boot.store else 0
        return cls(recorder, rest[:blocks], rest[blocks:])


class Loading(Message):
    stage: str
    done: int
    total: int


class Stored(Message):
    store: SharedStore


class Ready(Message):
    """The worker could take over, though it may still be capturing graphs."""

    plan: MemoryPlan


class Warm(Message):
    """The worker has captured all its graphs."""


class Convict(Struct, frozen=True):
    """Who killed the last worker, if that is known. Nothing that they left in a cache is kept."""

    requests: list[int] = []
    images: list[bytes] = []


class Activate(Message):
    """No other worker can write any more. Check the weights and the caches, and serve."""

    batch_cap: int | None
    batch_cap_seconds: float
    """How often the cap doubles."""
    convict: Convict
    cache_epoch: int


class Active(Message):
    canary_seconds: float
    """With the check of the weights."""
    cache_seconds: float
    kept: dict[str, int]
    """The slots that verified, by pool."""
    damaged: int


class Fatal(Message):
    """Why a child is about to die."""

    reason: str
    remedy: Literal["restart", "reconfigure", "stop sharing"] = "restart"
    from_outside: bool = False


# Serving


class Pixels(Message):
    """Comes with the descriptor of a memfd that holds packed RGB rows."""

    digest: bytes
    size: Size


class Submit(Message):
    id: int
    request: Request
    output: list[int] = []
    """Tokens that an earlier worker produced."""
    alone_until: int = 0
    """A suspect runs alone until it is computed up to this position."""
    pixels: Pixels | None = None
    """Of an image that the worker is likely to ask for at once."""
    share: Share = Share()
    alone_from: int = 0
    """Before this position, a suspect may share steps with other suspects."""


class Abort(Message):
    id: int


class FlushCaches(Message):
    epoch: int
    """No later worker trusts an earlier one's entries, even if this message is never read."""


class Masks(Message):
    masks: list[tuple[int, int, Packed, Meanwhile | None, PackedPath]]

    @classmethod
    def of(cls, masks: Iterable[Mask], sent: Interned) -> "Masks":
        return cls(
            [
                (id, index, sent.pack(bits), meanwhile, pack_path(path, sent))
                for id, index, bits, meanwhile, path in masks
            ]
        )

    def unpack(self, received: Interned) -> list[Mask]:
        return [
            Mask(id, index, received.unpack(bits), meanwhile, unpack_path(path, received))
            for id, index, bits, meanwhile, path in self.masks
        ]


class NeedPixels(Message):
    digests: list[bytes]


class AddAdapter(Message):
    """Comes with the descriptor of a memfd that holds its values, before any request names it."""

    adapter: PackedAdapter


class DropAdapter(Message):
    digest: bytes


TopLogprobs = list[tuple[int, float]]


class Drafted(NamedTuple):
    """What became of one request's drafts in one step."""

    source: Source
    accepted: int
    rejected: int


class Token(Struct, array_like=True, gc=False):
    request: int
    id: int | None
    """None if the request asked for no new token."""
    logprob: float
    top: TopLogprobs | None
    finish: Literal["stop", "length"] | None
    cached_tokens: int
    labels: bytes = b""
    """The logprobs of the request's `logprob_token_ids`, packed as float32."""
    drafts: Drafted | None = None
    """On the first of a step's tokens."""


class Score(Struct, array_like=True, gc=False):
    """The logprob of a prompt token."""

    request: int
    position: int
    logprob: float
    top: TopLogprobs | None
    labels: bytes = b""


class Failure(Struct, array_like=True):
    request: int
    convicted: bool
    cause: str


class Load(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    feature_tiles_in_use: int = 0
    preemptions: int = 0
    step_retries: int = 0
    out_of_memory_retries: int = 0
    not_finite: int = 0
    feature_hits: int = 0
    feature_misses: int = 0
    late_masks: int = 0


class PromptWork(Struct, array_like=True):
    """The requests whose prompts a step worked on, and its times by `time.monotonic`."""

    began: float
    tower_ended: float
    ended: float
    in_tower: list[int]
    in_prefill: list[int]


class Progress(Message):
    """One for each step. It acknowledges all steps up to `step`."""

    step: int
    load: Load
    tokens: list[Token]
    scores: list[Score]
    failures: list[Failure]
    preempted: list[int] = []
    cleared: list[int] = []
    """Suspects that have passed their trial."""
    aborted: list[int] = []
    """Answers each `Abort`, once no step holds that request."""
    pooled: dict[int, bytes] = {}
    """The embeddings or scores of the requests that end here, packed as float32."""
    prompt_work: PromptWork | None = None
    guesses: dict[int, list[int]] = {}
    """How answers under a grammar may go on, for their next masks' paths."""


class Retrying(Message):
    """A step failed, and will be run again in parts."""

    cause: str
    requests: int


class Cue(Message):
    """From the leader of a tensor-parallel group to the other ranks: what to do next."""

    action: Literal["turn", "message", "filled", "capture"]
    now: float


# Reading adapters


class ReadAdapter(Message):
    path: str
    spec: ModelSpec
    max_rank: int


class AdapterRead(Message):
    """Comes with the descriptor of the values, unless it is a refusal."""

    packed: PackedAdapter | None = None
    refusal: str | None = None


ToKeeper = MemoryQuery | Boot
ToWorker = (
    ToKeeper
    | Preload
    | Activate
    | Submit
    | Abort
    | Masks
    | Pixels
    | AddAdapter
    | DropAdapter
    | FlushCaches
)
FromWorker = (
    MemoryReport | Loading | Ready | Warm | Active | Fatal | NeedPixels | Progress | Retrying
)
FromKeeper = MemoryReport | Loading | Stored | Fatal
