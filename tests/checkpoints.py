"""Tiny random checkpoints that transformers builds and saves, and transformers as their oracle."""

import importlib
import inspect
import zlib
from functools import cache, wraps
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

TILED_MODELS = ("llava", "llava-siglip", "llava-next", "idefics3", "smolvlm")
QWEN_MODELS = ("qwen2-vl", "qwen2.5-vl", "qwen3-vl")
VISION_MODELS = (*TILED_MODELS, *QWEN_MODELS)
TEXT_MODELS = ("llama", "llama-mqa-tied", "mistral-window", "qwen2", "qwen3")

CONTEXT = 2048
SPARE_ROWS = 5
"""Embedding rows past the tokenizer's last token."""

_WITH_BOS = {"llava", "llava-next", "llama", "llama-mqa-tied", "mistral-window"}
_MERGES = [("Ċ", "Ċ"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("Ġ", "a")]
_IDEFICS3_TOKENS = [
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_PLACEHOLDERS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), "".join(_QWEN_TOKENS[:3]))
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}{{ '<image>\n' }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_DECODERS = {
    "llava": {"model_type": "llama", "num_key_value_heads": 4},
    "llava-siglip": {"model_type": "qwen2"},
    "llava-next": {"model_type": "mistral", "sliding_window": None},
    "idefics3": {"model_type": "llama", "head_dim": 32},
    "smolvlm": {"model_type": "llama"},
    "qwen2-vl": {"rope_parameters": {"rope_theta": 1e3, "mrope_section": [2, 3, 3]}},
    "qwen2.5-vl": {"rope_parameters": {"rope_theta": 1e3, "mrope_section": [2, 3, 3]}},
    "qwen3-vl": {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "rope_parameters": {"rope_theta": 1e3, "mrope_section": [8, 4, 4]},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "attention_bias": True},
    "llama": {"model_type": "llama", "num_key_value_heads": 4},
    "llama-mqa-tied": {
        "model_type": "llama",
        "num_key_value_heads": 1,
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e4,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral-window": {
        "model_type": "mistral",
        "sliding_window": 24,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
    },
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": CONTEXT // 4,
        },
    },
}


def spelt(text: str, model_type: str) -> str:
    """The text with each <image> as this model writes it."""
    return text.replace("<image>", _PLACEHOLDERS.get(model_type, "<image>"))


def build(name: str, folder: Path) -> Path:
    """Save the named checkpoint in `folder`, and return that. It is the same every time."""
    folder = Path(folder)
    tokenizer = _tokenizer(name)
    decoder = {
        "vocab_size": len(tokenizer) + SPARE_ROWS,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **_DECODERS[name],
    }
    if name in TEXT_MODELS:
        # Text models write BOS in their template; processors leave it to the tokenizer.
        tokenizer.chat_template = "{{ bos_token }}" * (name in _WITH_BOS) + _CHAT_TEMPLATE
        tokenizer.save_pretrained(folder)
        config = transformers.AutoConfig.for_model(**decoder)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        config, processor = _VISION_PARTS[name](decoder, tokenizer)
        processor.chat_template = spelt(_CHAT_TEMPLATE, config.model_type)
        processor.save_pretrained(folder)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, seed=zlib.crc32(name.encode()))
    model.save_pretrained(folder, max_shard_size="150KB" if name == "qwen2" else "1GB")
    return folder


@torch.no_grad()
def randomize(model: torch.nn.Module, seed: int) -> None:
    """Draw weights under which every input matters; transformers' own are too small for that."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".norm.weight"):
            # Mixed signs before the head, or tied embeddings would predict their own input.
            parameter.copy_(noise.sign() + 0.1 * noise)
        elif name.endswith("bias"):
            parameter.copy_(0.1 * noise)
        elif parameter.ndim == 1:
            parameter.copy_(1 + 0.2 * noise if name.endswith("weight") else noise)
        else:
            gain = 3.0 if "embed_tokens" in name or "lm_head" in name else 1.0
            gain *= 1.6 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.copy_(gain * noise / parameter[0].numel() ** 0.5)


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Colour that varies at every scale, so that no two tiles or resize filters look alike."""
    random = np.random.default_rng(seed)
    pixels = random.integers(-24, 25, (height, width, 3)).astype(np.float32) + 128
    for cells, strength in ((3, 0.8), (9, 0.5), (31, 0.3)):
        coarse = Image.fromarray(random.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        layer = coarse.resize((width, height), Image.Resampling.NEAREST)
        pixels += strength * (np.asarray(layer, dtype=np.float32) - 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


class Reference(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    """Of each output token, over every row of the head."""
    prompt_logprobs: list[float | None]
    """Of each prompt token; the first has none."""


class Oracle:
    """What transformers makes of a checkpoint. `processor` is None for a text model."""

    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        if hasattr(config, "vision_config"):
            self.processor = load_processor(folder)
            self.tokenizer = self.processor.tokenizer
            loader = transformers.AutoModelForImageTextToText
        else:
            self.processor = None
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            loader = transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=dtype).to(device).eval()

    def inputs(self, text: str, images=()):
        """As in `apply_chat_template`, a text that starts with BOS does not get a second one."""
        text, bos = spelt(text, self.model.config.model_type), self.tokenizer.bos_token
        options = {"return_tensors": "pt", "add_special_tokens": not (bos and text.startswith(bos))}
        if not images:
            return self.tokenizer(text, **options).to(self.model.device)
        inputs = self.processor(text=text, images=list(images), **options)
        return inputs.to(device=self.model.device, dtype=self.model.dtype)

    @torch.inference_mode()
    def generate(self, text: str, images=(), max_new_tokens: int = 8) -> Reference:
        """Decode greedily, through EOS, among the ids that have a token."""
        inputs = self.inputs(text, images)
        prompt = inputs["input_ids"][0]
        step = self._stepper()
        scores = step(**inputs)
        prompt_logprobs = [None, *scores[:-1].gather(1, prompt[1:, None])[:, 0].tolist()]
        output_ids, logprobs = [], []
        for _ in range(max_new_tokens):
            token = scores[-1, : len(self.tokenizer)].argmax()
            output_ids.append(token.item())
            logprobs.append(scores[-1, token].item())
            # With no pixels beside it, a generated image marker is a token like any other.
            scores = step(input_ids=token.view(1, 1))
        return Reference(prompt.tolist(), output_ids, logprobs, prompt_logprobs)

    @torch.inference_mode()
    def logprobs_along(self, text: str, images, output_ids: list[int]) -> torch.Tensor:
        """The whole distribution before each token of a given answer."""
        step = self._stepper()
        rows = [step(**self.inputs(text, images))[-1:]]
        if len(output_ids) > 1:
            rows.append(step(input_ids=torch.tensor([output_ids[:-1]], device=self.model.device)))
        return torch.cat(rows).cpu()

    def _stepper(self):
        """A function from further inputs to their logprobs, which remembers the earlier ones."""
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None  # or a text would get the last image's
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        past = transformers.DynamicCache(config=self.model.config)
        state = {"cache" if renamed else "past_key_values": past, "use_cache": True}
        return lambda **inputs: self.model(**inputs, **state).logits[0].float().log_softmax(-1)


def load_processor(folder):
    """The checkpoint's processor, on Pillow even where torchvision is installed."""
    classes = {
        "llava": "LlavaProcessor",
        "llava_next": "LlavaNextProcessor",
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
    name = {"LlavaNext": "llava_next", "Qwen2VL": "qwen2_vl"}.get(kind, kind.lower())
    module = importlib.import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    return getattr(module, f"{kind}ImageProcessorPil")


def _tokenizer(name):
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in _MERGES]
    specials = ["<s>", "<pad>", "<|im_start|>", "<|im_end|>"]
    specials += _QWEN_TOKENS if name in QWEN_MODELS else ["<image>"] * (name in VISION_MODELS)
    specials += _IDEFICS3_TOKENS * (name in ("idefics3", "smolvlm"))
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in specials])
    if name in _WITH_BOS:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
        unk_token="<pad>",
    )


def _encoder(image_size, patch_size, **more):
    return {
        "image_size": image_size,
        "patch_size": patch_size,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 3,
        **more,
    }


_CLIP = _encoder(56, 14, model_type="clip_vision_model")
_CLIP_IMAGES = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
_CLIP_ROWS = {
    "patch_size": 14,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}


def _llava(decoder, tokenizer):
    config = transformers.LlavaConfig(
        text_config=decoder,
        vision_config=dict(_CLIP),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = pillow_processor("CLIP")(**_CLIP_IMAGES)
    return config, transformers.LlavaProcessor(images, tokenizer, **_CLIP_ROWS)


def _llava_siglip(decoder, tokenizer):
    config = transformers.LlavaConfig(
        text_config=decoder,
        # Like SigLIP's real 384 and 14, these leave some pixels past the last patch.
        vision_config=_encoder(60, 14, model_type="siglip_vision_model"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=[-1, 1],
        vision_feature_select_strategy="full",
        multimodal_projector_bias=False,
    )
    images = pillow_processor("Siglip")(size={"height": 60, "width": 60})
    return config, transformers.LlavaProcessor(
        images, tokenizer, patch_size=14, vision_feature_select_strategy="full"
    )


def _llava_next(decoder, tokenizer):
    pinpoints = [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]
    config = transformers.LlavaNextConfig(
        text_config=decoder,
        vision_config=dict(_CLIP),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=pinpoints,
    )
    images = pillow_processor("LlavaNext")(**_CLIP_IMAGES, image_grid_pinpoints=pinpoints)
    return config, transformers.LlavaNextProcessor(images, tokenizer, **_CLIP_ROWS)


def _idefics3_style(prefix, tile, patch, merge, longest_edge):
    def parts(decoder, tokenizer):
        config = getattr(transformers, f"{prefix}Config")(
            text_config=decoder,
            vision_config=_encoder(tile, patch),
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=tokenizer.pad_token_id,
            scale_factor=merge,
        )
        images = pillow_processor(prefix)(
            size={"longest_edge": longest_edge}, max_image_size={"longest_edge": tile}
        )
        return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)

    return parts


def _qwen(prefix, patch_size, **vision):
    def parts(decoder, tokenizer):
        ids = map(tokenizer.convert_tokens_to_ids, _QWEN_TOKENS)
        names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
        config = getattr(transformers, f"{prefix}Config")(
            text_config=decoder,
            vision_config={"depth": 4, "num_heads": 2, "patch_size": patch_size, **vision},
            **dict(zip(names, ids, strict=True)),
        )
        square = (2 * patch_size) ** 2
        images = pillow_processor("Qwen2VL")(
            patch_size=patch_size, size={"shortest_edge": 4 * square, "longest_edge": 90 * square}
        )
        return config, processor_of_stills(f"{prefix}Processor")(images, tokenizer)

    return parts


_LATER_QWEN = {"hidden_size": 48, "intermediate_size": 84, "out_hidden_size": 64}
_VISION_PARTS = {
    "qwen2-vl": _qwen("Qwen2VL", 7, embed_dim=48, mlp_ratio=2, hidden_size=64),
    "qwen2.5-vl": _qwen("Qwen2_5_VL", 7, window_size=42, fullatt_block_indexes=[2], **_LATER_QWEN),
    "qwen3-vl": _qwen(
        "Qwen3VL", 8, num_position_embeddings=36, deepstack_visual_indexes=[0, 2], **_LATER_QWEN
    ),
    "llava": _llava,
    "llava-siglip": _llava_siglip,
    "llava-next": _llava_next,
    "idefics3": _idefics3_style("Idefics3", tile=64, patch=8, merge=2, longest_edge=192),
    "smolvlm": _idefics3_style("SmolVLM", tile=72, patch=6, merge=3, longest_edge=200),
}
