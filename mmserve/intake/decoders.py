"""The pool of image decoders."""

import os

from mmserve.intake.decoder_process import Job, Result
from mmserve.intake.pool import BadInput, Pool, Trade
from mmserve.settings import Settings
from mmserve_vision.layout import Size


class DecoderPool(Pool):
    def __init__(self, settings: Settings) -> None:
        trade = Trade(
            "mmserve.intake.decoder_process",
            Result,
            "image decoder",
            settings.image_timeout,
            on_crash="the image crashed its decoder",
            on_hang=f"decoding the image took over {settings.image_timeout:g} s (--image-timeout)",
        )
        cores = len(os.sched_getaffinity(0))
        super().__init__(trade, settings.image_decoders or min(max(2, cores), 16))
        self._job = Job(settings.max_image_pixels, settings.inject_fault)

    async def decode(self, data: bytes, request: str) -> tuple[Size, int]:
        """The image's size, and the descriptor of its pixels."""
        result, descriptors = await self.ask(lambda _: (self._job, data), request)
        if result.refusal:
            raise BadInput(result.refusal)
        return result.size, descriptors[0]
