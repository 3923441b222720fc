"""The tiny models, by the names that tests are parametrised with."""

TILED_MODELS = ("llava", "llava-siglip", "llava-next", "llava-onevision", "idefics3", "smolvlm")
QWEN_MODELS = ("qwen2-vl", "qwen2.5-vl", "qwen3-vl")
VISION_MODELS = (*TILED_MODELS, *QWEN_MODELS)
TEXT_MODELS = ("llama", "llama-mqa-tied", "mistral-window", "qwen2", "qwen3")

CONTEXT = 2048
SPARE_ROWS = 5
"""Embedding rows past the tokenizer's last token."""
