"""As in transformers, a saved head that differs from the embedding unties them.

A config may not be able to say so: PaddleOCR-VL's `tie_word_embeddings: false` is read as true.
"""

import torch

from mmserve.models.loading.tensors import open_tensors
from mmserve.models.spec import DECODER_PREFIX, EMBEDDING, HEAD

_SAMPLE_ROWS = 16


def has_own_head(files: tuple[str, ...]) -> bool:
    """From a few rows. The loader compares the rest, and refuses a tied head that differs."""
    samples = []
    for path in files:
        with open_tensors(path) as file:
            for name in file.offset_keys():
                if DECODER_PREFIX.sub("", name) in (f"{EMBEDDING}.weight", f"{HEAD}.weight"):
                    matrix = file.get_slice(name)
                    middle = matrix.get_shape()[0] // 2  # the ends may be unused tokens, all zero
                    samples.append(matrix[middle : middle + _SAMPLE_ROWS].float())
    return len(samples) == 2 and not torch.equal(*samples)
