"""Each supported family of models, as a plain record: no tensors, and no import of torch."""

from collections.abc import Callable

from mmserve_vision.families.gemma3 import Gemma3, read_gemma3
from mmserve_vision.families.idefics3 import Idefics3, read_idefics3
from mmserve_vision.families.llava import Llava, read_llava
from mmserve_vision.families.llava_next import LlavaNext, read_llava_next
from mmserve_vision.families.llava_onevision import LlavaOnevision, read_llava_onevision
from mmserve_vision.families.qwen import Qwen
from mmserve_vision.families.qwen_settings import read_qwen
from mmserve_vision.families.settings import Json

__all__ = [
    "MODEL_TYPES",
    "Family",
    "Gemma3",
    "Idefics3",
    "Llava",
    "LlavaNext",
    "LlavaOnevision",
    "Qwen",
    "read_family",
]

Family = Llava | LlavaNext | LlavaOnevision | Idefics3 | Qwen | Gemma3

_READERS: dict[str, Callable[[Json, Json, Json], Family]] = {
    "llava": read_llava,
    "llava_next": read_llava_next,
    "llava_onevision": read_llava_onevision,
    "idefics3": read_idefics3,
    "smolvlm": read_idefics3,
    "qwen2_vl": read_qwen,
    "qwen2_5_vl": read_qwen,
    "qwen3_vl": read_qwen,
    "gemma3": read_gemma3,
}
MODEL_TYPES = tuple(_READERS)


def read_family(config: Json, preprocessor: Json, processor: Json) -> Family:
    """Describe a checkpoint, or raise a ValueError that names the setting we cannot honour.

    `config` has its defaults filled in. `preprocessor` and `processor` are the settings of the
    image processor and of the processor, as saved.
    """
    model_type = config.get("model_type")
    if model_type not in _READERS:
        raise ValueError(f"model_type {model_type!r} is not one of {', '.join(MODEL_TYPES)}")
    return _READERS[model_type](config, preprocessor, processor)
