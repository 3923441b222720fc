"""transformers' processors, on Pillow and without torchvision."""

import importlib
import inspect
import re
from functools import cache, wraps
from unittest.mock import patch

import transformers


def load_processor(folder):
    """The checkpoint's processor, on Pillow even where torchvision is installed."""
    classes = {
        "gemma3": "Gemma3Processor",
        "llava": "LlavaProcessor",
        "llava_next": "LlavaNextProcessor",
        "llava_onevision": "LlavaOnevisionProcessor",
        "qwen2_vl": "Qwen2VLProcessor",
        "qwen2_5_vl": "Qwen2_5_VLProcessor",
        "qwen3_vl": "Qwen3VLProcessor",
    }
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    # SmolVLM's own processor needs torchvision for video. With images it equals Idefics3's.
    processor_class = processor_of_stills(classes.get(model_type, "Idefics3Processor"))
    saved, _ = pillow_processor("CLIP").get_image_processor_dict(folder)
    kind = saved["image_processor_type"].partition("ImageProcessor")[0]
    settings, _ = processor_class.get_processor_dict(folder)
    settings["image_processor"] = pillow_processor(kind).from_pretrained(folder)
    settings["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    accepted = inspect.signature(processor_class.__init__).parameters
    return processor_class(**{key: settings[key] for key in accepted if key in settings})


@cache
def processor_of_stills(name: str):
    """A processor's class that does without its video processor, which needs torchvision."""
    whole = getattr(transformers, name)
    parts = [part for part in whole.get_attributes() if part != "video_processor"]

    def initialise(self, *given, **options):
        # The class passes all its parts on, by position.
        base = transformers.ProcessorMixin.__init__
        with patch.object(transformers.ProcessorMixin, "__init__", autospec=True) as stand_in:
            stand_in.side_effect = lambda own, *a, **k: base(own, *a[: len(parts)], **k)
            whole.__init__(self, *given, **options)

    members = {"__init__": wraps(whole.__init__)(initialise), "__module__": whole.__module__}
    return type(name, (whole,), members | {"get_attributes": staticmethod(lambda: parts)})


def saved_settings(folder) -> tuple[dict, dict, dict]:
    """The arguments of `read_family`."""
    return (
        transformers.AutoConfig.from_pretrained(folder).to_dict(),
        pillow_processor("CLIP").get_image_processor_dict(folder)[0],
        transformers.ProcessorMixin.get_processor_dict(folder)[0],
    )


def pillow_processor(kind: str):
    """From its own module: at the top level, transformers 5.17 wants torchvision for some."""
    name = re.sub("(?<=llava)(?=.)|(?<=qwen2)", "_", kind.lower())
    module = importlib.import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    return getattr(module, f"{kind}ImageProcessorPil")
