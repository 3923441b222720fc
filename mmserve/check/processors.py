"""transformers' processors, on Pillow and without torchvision."""

import importlib
import inspect
import re
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

# SmolVLM's own processor needs torchvision for video. With images it equals Idefics3's.
_PROCESSORS = {**PROCESSOR_MAPPING_NAMES, "smolvlm": "Idefics3Processor"}


def load_processor(model: str | Path) -> Any:
    """The checkpoint's processor, on Pillow even where torchvision is installed."""
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    processor_class = processor_of_stills(_PROCESSORS[config.model_type])
    saved, _ = pillow_processor("CLIP").get_image_processor_dict(model)
    name = saved.get("image_processor_type") or saved["feature_extractor_type"]
    kind = re.split("ImageProcessor|FeatureExtractor", name)[0].replace("2_5_", "2")
    settings, _ = processor_class.get_processor_dict(model)
    settings["image_processor"] = pillow_processor(kind).from_pretrained(model)
    settings["tokenizer"] = transformers.AutoTokenizer.from_pretrained(
        model, trust_remote_code=False
    )
    accepted = inspect.signature(processor_class.__init__).parameters
    return processor_class(**{key: settings[key] for key in accepted if key in settings})


@cache
def processor_of_stills(name: str) -> Any:
    """A processor's class that does without its video processor, which needs torchvision."""
    whole = getattr(transformers, name)
    parts = [part for part in whole.get_attributes() if part != "video_processor"]
    if parts == whole.get_attributes():
        return whole

    class WithoutVideo(transformers.ProcessorMixin):
        def __init__(self, *given: Any, **options: Any) -> None:
            super().__init__(*given[: len(parts)], **options)  # `whole` passes all, by position

    members = {"__module__": whole.__module__, "get_attributes": staticmethod(lambda: parts)}
    return type(name, (whole, WithoutVideo), members)


def pillow_processor(kind: str) -> Any:
    """From its own module: at the top level, transformers 5.17 wants torchvision for some."""
    name = re.sub("(?<=llava)(?=.)|(?<=qwen2)", "_", kind.lower())
    module = importlib.import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    return getattr(module, f"{kind}ImageProcessorPil")
