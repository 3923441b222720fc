"""From an image as a client sent it to its layout, and to a file that is known to decode."""

from functools import partial

from mmserve.errors import InvalidRequest
from mmserve.intake.draft import Draft, ImageInput
from mmserve.intake.media import MediaReader
from mmserve.intake.parallel import in_parallel
from mmserve.intake.pictures import Picture, Pictures
from mmserve.intake.pool import BadInput
from mmserve_vision.families.base import BaseFamily
from mmserve_vision.layout import Layout


class Images:
    def __init__(self, family: BaseFamily, pictures: Pictures) -> None:
        self._family, self._pictures = family, pictures

    async def load(
        self, draft: Draft, salt: bytes, media: MediaReader
    ) -> list[tuple[Picture, Layout]]:
        return await in_parallel(
            partial(self._load, image, draft, salt, media) for image in draft.images
        )

    async def _load(
        self, image: ImageInput, draft: Draft, salt: bytes, media: MediaReader
    ) -> tuple[Picture, Layout]:
        content_hash, data = await media.read(image)
        # Salted from here on: even a skipped decoding would tell that someone sent this image.
        picture = self._pictures.hold(content_hash + salt, data)
        media.lease.callback(self._pictures.release, picture)
        try:
            async with media.decoding:
                size = await self._pictures.measure(picture, draft.name)
            sizing = draft.processing.sizing if draft.processing else None
            detail = self._family.detail_among(len(draft.images), image.detail)
            return picture, self._family.layout(size, detail, sizing)
        except (BadInput, ValueError) as error:
            error.__traceback__ = None  # it is in a cycle with the decoder's job, and holds images
            raise InvalidRequest(image.field, str(error)) from None
