"""transformers' video processors, in a process of their own, since they need torchvision.

Where that is not installed, `make test` puts a copy in a folder that only this process sees. Its
compiled operators fit only one build of PyTorch, and are left out: resizing needs none of them.
Nothing here may import transformers before `start` has run.
"""

import re
import sys
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
from PIL import Image

from tests import CHECKOUT

_FOLDER = CHECKOUT / ".torchvision"


def is_possible():
    return bool(find_spec("torchvision")) or _FOLDER.is_dir()


def start():
    if not find_spec("torchvision"):
        sys.path.append(str(_FOLDER))
        for name in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
            sys.modules[name] = ModuleType(name)


def has_lanczos():
    from transformers.utils import is_torchvision_greater_or_equal

    return is_torchvision_greater_or_equal("0.27")


@cache
def _processor(folder):
    import transformers

    from tests.checkpoints import load_processor

    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = load_processor(folder).image_processor  # on Pillow
    return processor


def _resize_with_pillow(_, image, size, resample, **__):
    import torch

    frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(each).resize((size.width, size.height), resample) for each in frames]
    return torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3])


def _resize_to_sides(video, size, interpolation, **_):
    """Gemma 4's processor calls torchvision itself."""
    return _resize_with_pillow(
        None, video, SimpleNamespace(height=size[0], width=size[1]), interpolation
    )


def model_inputs(folder, text, images, videos, rate, options, with_pillow=True):
    """Each video is all its frames. Only the filter's arithmetic is replaced, by Pillow's."""
    from transformers.image_processing_backends import TorchvisionBackend

    metadata = [
        {"total_num_frames": len(each), "fps": rate, "frames_indices": list(range(len(each)))}
        | {"duration": len(each) / rate}
        for each in videos
    ]
    pillow = patch.object(TorchvisionBackend, "resize", _resize_with_pillow)
    direct = patch("torchvision.transforms.v2.functional.resize", _resize_to_sides)
    is_smolvlm = type(_processor(folder)).__name__ == "SmolVLMProcessor"
    with pillow if with_pillow else nullcontext(), direct if with_pillow else nullcontext():
        inputs = _processor(folder)(
            text=text,
            images=images or None,
            videos=[videos] if is_smolvlm else videos,  # in 5.17 it wants a list for each prompt
            videos_kwargs=options | {"video_metadata": metadata},
            return_tensors="pt",
        )
        if is_smolvlm and len(videos) + len(images) > 1:
            inputs["pixel_values"] = _tiles_in_order(folder, text, images, videos, rate, options)
            del inputs["pixel_attention_mask"]
    return {name: value.numpy() for name, value in inputs.items() if hasattr(value, "numpy")}


def _tiles_in_order(folder, text, images, videos, rate, options):
    """SmolVLM's processor returns both kinds under one name, and so loses the images."""
    import torch

    images, videos, tiles = iter(images), iter(videos), []
    for marker in re.findall("<image>|<video>", text):
        if marker == "<image>":
            alone = _processor(folder).image_processor([next(images)], return_tensors="np")
        else:
            alone = model_inputs(folder, marker, [], [next(videos)], rate, options)
        tiles.append(alone["pixel_values"])
    return torch.from_numpy(np.concatenate(tiles, axis=1))


def chat_text(folder, messages):
    return _processor(folder).apply_chat_template(messages, add_generation_prompt=True)


def chosen_frames(folder, cases):
    """For each frame count, rate and options."""
    from transformers.video_utils import VideoMetadata

    choose = _processor(folder).video_processor.sample_frames
    return [
        choose(VideoMetadata(count, rate, duration=count / rate), **options).tolist()
        for count, rate, options in cases
    ]


def frames_and_sizes(folder, cases):
    """For each width, height, frame count, rate and options: the chosen frames, and their size."""
    import torch
    from transformers import AutoVideoProcessor
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.video_utils import VideoMetadata

    processor, results = AutoVideoProcessor.from_pretrained(folder), []
    for width, height, count, rate, options in cases:
        chosen = processor.sample_frames(VideoMetadata(count, rate), **options).tolist()
        video = torch.empty(1, len(chosen), 3, height, width, device="meta")
        with patch.object(TorchvisionBackend, "resize", lambda _, image, size, **__: size):
            size = processor.resize(
                video,
                processor.size,
                processor.resample,
                factor=processor.patch_size * processor.merge_size,
                temporal_factor=processor.temporal_patch_size,
                cap_pixels_per_frame=processor.cap_pixels_per_frame,
            )
        results.append((chosen, (size.width, size.height)))
    return results
