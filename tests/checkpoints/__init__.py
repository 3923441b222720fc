"""Tiny random checkpoints that transformers builds and saves, and transformers as their oracle."""

from mmserve.check.processors import load_processor, pillow_processor
from tests.checkpoints.building import build, randomize
from tests.checkpoints.names import (
    CONTEXT,
    QWEN_MODELS,
    SPARE_ROWS,
    TEXT_MODELS,
    TILED_MODELS,
    VISION_MODELS,
)
from tests.checkpoints.oracle import Oracle, saved_settings
from tests.checkpoints.pictures import picture
from tests.checkpoints.tokenizer import spelt

__all__ = [
    "CONTEXT",
    "QWEN_MODELS",
    "SPARE_ROWS",
    "TEXT_MODELS",
    "TILED_MODELS",
    "VISION_MODELS",
    "Oracle",
    "build",
    "load_processor",
    "picture",
    "pillow_processor",
    "randomize",
    "saved_settings",
    "spelt",
]
