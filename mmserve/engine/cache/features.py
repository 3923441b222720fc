"""The cache of image features: which tile slots hold which image, and how far it is encoded."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mmserve.engine.cache.index import Index
from mmserve.request import Image
from mmserve_vision.layout import Layout, Work

CANARY_SLOT = 0
_NO_LAYOUT = Layout((0, 0), (), ())  # only the tower needs one


@dataclass(slots=True, eq=False)
class Features:
    digest: bytes
    layout: Layout
    slots: list[int]
    stages: tuple[int, ...]
    """The operations of each part of the tower's work."""
    staged_bytes: int = 0
    pixels: object = None
    """Held for the runner, unread, from their arrival until the last stage is done."""
    encoded: int = 0
    """Stages that steps so far have done, those in flight included."""
    users: int = 0

    @property
    def complete(self) -> bool:
        return self.encoded == len(self.stages)


class FeatureCache:
    """Bounds both the features and the pixels that wait for the tower."""

    def __init__(self, tiles: int, staging_bytes: int, work_of: Callable[[Layout], Work]) -> None:
        self._tiles, self._staging_limit, self._work_of = tiles, staging_bytes, work_of
        self._free = list(range(tiles, CANARY_SLOT, -1))
        self._by_digest: dict[bytes, Features] = {}
        self._idle: OrderedDict[Features, None] = OrderedDict()  # least recently used first
        self._idle_tiles = 0
        self._staged_bytes = 0
        self._wanted: list[bytes] = []
        self._offered: dict[bytes, object] = {}
        self.awaited_video: Features | None = None
        """Frames may take a minute to decode anew, so only one video waits with room held."""
        self.hits = self.misses = 0
        self._index: Index | None = None

    def inherit(self, index: Index) -> None:
        """Starts from the whole images of a verified index, and keeps that up to date."""
        self._index = index
        found: dict[bytes, dict[int, int]] = defaultdict(dict)
        for slot, digest, place in zip(*index.entries(), strict=True):
            found[digest][place] = slot
        for digest, slot_at in found.items():
            if sorted(slot_at) == list(places := _places(len(slot_at))):
                slots = [slot_at[place] for place in places]
                features = self._by_digest[digest] = Features(digest, _NO_LAYOUT, slots, ())
                self._idle[features] = None
                self._idle_tiles += len(slots)
            else:
                for slot in slot_at.values():
                    index.remove(slot)
        taken = {slot for features in self._idle for slot in features.slots}
        self._free = [slot for slot in self._free if slot not in taken]

    @property
    def tiles_in_use(self) -> int:
        return self._tiles - len(self._free) - self._idle_tiles

    def hold(self, image: Image) -> Features | None:
        """Pins the image's features, or room for them. None if there is no room now."""
        self.hits += image.digest in self._by_digest
        features = self._by_digest.get(image.digest) or self._reserve(image)
        if features:
            features.users += 1
            self._wake(features)
        return features

    def release(self, features: Features) -> None:
        features.users -= 1
        if features.users:
            return
        if features.complete and self._by_digest.get(features.digest) is features:
            self._idle[features] = None
            self._idle_tiles += len(features.slots)
        else:
            self._discard(features)

    def take_wanted(self) -> list[bytes]:
        """The digests whose pixels the front should send."""
        wanted, self._wanted = self._wanted, []
        self._offered.clear()
        return wanted

    def offer(self, digest: bytes, pixels: object) -> None:
        """Pixels that nobody has asked for. They are dropped unless the next plan wants them."""
        self._offered[digest] = pixels

    def deliver(self, digest: bytes, pixels: object) -> None:
        features = self._by_digest.get(digest)
        if features and not features.complete and features.pixels is None:
            features.pixels = pixels
            self._stop_awaiting(features)

    def unstage(self, features: Features) -> None:
        """The step with its last stage has ended."""
        self._drop_pixels(features)
        if self._index and self._by_digest.get(features.digest) is features:
            for slot, place in zip(features.slots, _places(len(features.slots)), strict=True):
                self._index.add(slot, features.digest, author=0, place=place)

    def forget(self, digest: bytes) -> None:
        """Makes the next user encode the image again. Present users keep what they hold."""
        features = self._by_digest.get(digest)
        if features and features.complete:
            self._unpublish(features)
            if not features.users:
                self._discard(features)

    def flush(self) -> None:
        for digest in list(self._by_digest):
            self.forget(digest)

    def _reserve(self, image: Image) -> Features | None:
        if image.layout.clip and self.awaited_video:
            return None
        tiles, stages, staged = self._work_of(image.layout)
        if self._staged_bytes and self._staged_bytes + staged > self._staging_limit:
            return None
        if tiles > len(self._free) + self._idle_tiles:
            return None
        while len(self._free) < tiles:
            self._discard(next(iter(self._idle)))
        slots = [self._free.pop() for _ in range(tiles)]
        features = self._by_digest[image.digest] = Features(
            image.digest, image.layout, slots, stages, staged
        )
        self._staged_bytes += staged
        features.pixels = self._offered.pop(image.digest, None)
        if features.pixels is None:
            self._wanted.append(image.digest)
            if image.layout.clip:
                self.awaited_video = features
        self.misses += 1
        return features

    def _stop_awaiting(self, features: Features) -> None:
        if features is self.awaited_video:
            self.awaited_video = None

    def _wake(self, features: Features) -> None:
        if features in self._idle:
            del self._idle[features]
            self._idle_tiles -= len(features.slots)

    def _discard(self, features: Features) -> None:
        self._wake(features)
        self._stop_awaiting(features)
        self._drop_pixels(features)
        self._free += features.slots
        if self._by_digest.get(features.digest) is features:
            self._unpublish(features)

    def _drop_pixels(self, features: Features) -> None:
        self._staged_bytes -= features.staged_bytes
        features.staged_bytes, features.pixels = 0, None

    def _unpublish(self, features: Features) -> None:
        del self._by_digest[features.digest]
        if self._index:
            for slot in features.slots:
                self._index.remove(slot)


def _places(tiles: int) -> range:
    """Numbers an image's tiles in such a way that a part of them is no smaller image's."""
    return range(tiles, 2 * tiles)
