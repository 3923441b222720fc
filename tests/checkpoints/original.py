"""Turns a tiny LLaVA back into its authors' format, by undoing transformers' conversion."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

_TOWER = "model.vision_tower.vision_tower.vision_model."
_RENAMED = {
    r"(model\.)?vision_tower\.(vision_model\.)?": _TOWER,
    r"(model\.)?multi_modal_projector\.linear_1": "model.mm_projector.0",
    r"(model\.)?multi_modal_projector\.linear_2": "model.mm_projector.2",
    r"(model\.)?image_newline": "model.image_newline",
    r"(language_model\.)?lm_head": "lm_head",
    r"(model\.)?language_model\.(model\.)?": "model.",
}
_DECODER_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "hidden_act"),
    *("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"),
)
# As liuhaotian/llava-v1.5-7b has them, and what llava-v1.6-vicuna-7b adds.
_V1_5 = {
    "architectures": ["LlavaLlamaForCausalLM"],
    "model_type": "llava",
    "freeze_mm_mlp_adapter": False,
    "image_aspect_ratio": "pad",
    "max_length": 4096,
    "mm_projector_type": "mlp2x_gelu",
    "mm_resampler_type": None,
    "mm_use_im_patch_token": False,
    "mm_use_im_start_end": False,
    "mm_vision_select_feature": "patch",
    "mm_vision_select_layer": -2,
    "pretraining_tp": 1,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "use_mm_proj": True,
}
_V1_6 = {
    "image_aspect_ratio": "anyres",
    "image_crop_resolution": 224,
    "mm_patch_merge_type": "spatial_unpad",
    "rope_theta": 1e4,
    "tokenizer_model_max_length": 4096,
    "unfreeze_mm_vision_tower": True,
}
_MISTRAL = {
    "architectures": ["LlavaMistralForCausalLM"],
    "model_type": "llava_mistral",
    "sliding_window": None,
}


def original_name(name):
    old, new = next(rule for rule in _RENAMED.items() if re.match(rule[0], name))
    return re.sub(f"^{old}", new, name)


def as_original(twin, root):
    """Writes `model`, `tokenizer` and `tower`. Only a 1.6 holds its tower's tensors itself."""
    model, tokenizer, tower = (root / name for name in ("model", "tokenizer", "tower"))
    for folder in model, tokenizer, tower:
        folder.mkdir()
    config = transformers.AutoConfig.from_pretrained(twin)
    text, vision = config.text_config, config.vision_config
    flat = _V1_5 | {name: getattr(text, name) for name in _DECODER_FIELDS}
    flat |= {"mm_vision_tower": str(tower), "mm_hidden_size": vision.hidden_size}
    flat |= _MISTRAL if text.model_type == "mistral" else {}
    tensors = {original_name(k): v for k, v in load_file(twin / "model.safetensors").items()}
    if config.model_type == "llava_next":
        flat |= _V1_6 | {"image_grid_pinpoints": config.image_grid_pinpoints}
    else:
        own = [name for name in tensors if name.startswith(_TOWER)]
        clip = {"vision_model." + name.removeprefix(_TOWER): tensors.pop(name) for name in own}
        rest = "logit_scale", "visual_projection.weight", "text_model.final_layer_norm.weight"
        save_file(clip | {name: torch.ones(1) for name in rest}, tower / "model.safetensors")
    save_file(tensors, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(flat))

    side = vision.image_size
    images = {"feature_extractor_type": "CLIPFeatureExtractor", "size": side, "crop_size": side}
    (tower / "preprocessor_config.json").write_text(json.dumps(images))
    whole = {"model_type": "clip", "vision_config": vision.to_dict()}
    (tower / "config.json").write_text(json.dumps(whole))

    shutil.copy(twin / "tokenizer_config.json", tokenizer)
    saved = (twin / "tokenizer.json").read_text()
    (tokenizer / "tokenizer.json").write_text(saved.replace("<image>", "<unused>"))
    return model, tokenizer, tower
