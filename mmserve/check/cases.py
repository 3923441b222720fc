"""What a check asks the model."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from mmserve.client.bodies import data_url
from mmserve.demo import SAMPLES
from mmserve.errors import StartupError
from mmserve.settings import Settings
from mmserve_vision.decode import BadImage, decode


class Case(NamedTuple):
    name: str
    question: str
    images: tuple[Image.Image, ...] = ()

    def data_urls(self) -> list[str]:
        """Of the bare pixels, so that both sides start from the same ones."""
        files = [io.BytesIO() for _ in self.images]
        for image, file in zip(self.images, files, strict=True):
            image.save(file, "PNG", compress_level=1)
        return [data_url(file.getvalue(), "image.png") for file in files]


TEXT_CASE = Case("text alone", "Why is the sky blue? Answer in one sentence.")


def picture_cases(paths: Sequence[Path]) -> list[Case]:
    """Each picture alone, and the first two together, which some families treat otherwise."""
    paths = paths or sorted(SAMPLES.glob("*.png"))
    cases = [Case(path.name, "Describe this picture.", (_read(path),)) for path in paths]
    if len(cases) > 1:
        first, second = cases[:2]
        name = f"{first.name} + {second.name}"
        cases.append(Case(name, "How do these pictures differ?", first.images + second.images))
    return cases


def _read(path: Path) -> Image.Image:
    try:
        image = decode(path.read_bytes(), Settings().max_image_pixels)
    except (OSError, BadImage) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    image.info.clear()
    return image
