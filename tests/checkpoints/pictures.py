"""Images to show the models."""

import numpy as np
from PIL import Image


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Colour that varies at every scale, so that no two tiles or resize filters look alike."""
    random = np.random.default_rng(seed)
    pixels = random.integers(-24, 25, (height, width, 3)).astype(np.float32) + 128
    for cells, strength in ((3, 0.8), (9, 0.5), (31, 0.3)):
        coarse = Image.fromarray(random.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        layer = coarse.resize((width, height), Image.Resampling.NEAREST)
        pixels += strength * (np.asarray(layer, dtype=np.float32) - 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
