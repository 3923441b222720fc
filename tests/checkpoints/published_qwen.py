"""The settings files of published Qwen-VL checkpoints, in the forms in which they were saved."""

import json

_IDS = {"image_token_id": 151655, "video_token_id": 151656, "vision_start_token_id": 151652}
_FLAT = _IDS | {
    "hidden_act": "silu",
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-06,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "rope_theta": 1000000.0,
    "sliding_window": 32768,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "vocab_size": 151936,
}
_TOWER = {"depth": 32, "in_chans": 3, "num_heads": 16, "patch_size": 14, "spatial_patch_size": 14}
_PATCHES = {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
_OLDER_IMAGES = _PATCHES | {
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "image_processor_type": "Qwen2VLImageProcessor",
}
_NEWER = _PATCHES | {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

PUBLISHED = {
    "Qwen2-VL-2B": {
        "config": _FLAT
        | {
            "model_type": "qwen2_vl",
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "max_position_embeddings": 32768,
            "num_attention_heads": 12,
            "num_hidden_layers": 28,
            "vision_config": _TOWER | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_size": 1536},
        },
        "preprocessor_config": _OLDER_IMAGES,
    },
    "Qwen2.5-VL-3B": {
        "config": _FLAT
        | {
            "model_type": "qwen2_5_vl",
            "hidden_size": 2048,
            "intermediate_size": 11008,
            "max_position_embeddings": 128000,
            "max_window_layers": 70,
            "num_attention_heads": 16,
            "num_hidden_layers": 36,
            "vision_config": _TOWER
            | {
                "hidden_act": "silu",
                "hidden_size": 1280,
                "intermediate_size": 3420,
                "out_hidden_size": 2048,
                "window_size": 112,
                "fullatt_block_indexes": [7, 15, 23, 31],
                "tokens_per_second": 2,
            },
        },
        "preprocessor_config": _OLDER_IMAGES,
    },
    "Qwen3-VL-4B": {
        "config": _IDS
        | {
            "model_type": "qwen3_vl",
            "tie_word_embeddings": True,
            "text_config": {
                "model_type": "qwen3_vl_text",
                "attention_bias": False,
                "dtype": "bfloat16",
                "head_dim": 128,
                "hidden_act": "silu",
                "hidden_size": 2560,
                "intermediate_size": 9728,
                "max_position_embeddings": 262144,
                "num_attention_heads": 32,
                "num_hidden_layers": 36,
                "num_key_value_heads": 8,
                "rms_norm_eps": 1e-06,
                "rope_scaling": {
                    "mrope_interleaved": True,
                    "mrope_section": [24, 20, 20],
                    "rope_type": "default",
                },
                "rope_theta": 5000000,
                "tie_word_embeddings": True,
                "vocab_size": 151936,
            },
            "vision_config": {
                "model_type": "qwen3_vl",
                "deepstack_visual_indexes": [5, 11, 17],
                "depth": 24,
                "hidden_act": "gelu_pytorch_tanh",
                "hidden_size": 1024,
                "in_channels": 3,
                "intermediate_size": 4096,
                "num_heads": 16,
                "num_position_embeddings": 2304,
                "out_hidden_size": 2560,
                "patch_size": 16,
                "spatial_merge_size": 2,
                "temporal_patch_size": 2,
            },
        },
        "preprocessor_config": _NEWER
        | {
            "size": {"longest_edge": 16777216, "shortest_edge": 65536},
            "image_processor_type": "Qwen2VLImageProcessorFast",
        },
        "video_preprocessor_config": _NEWER
        | {
            "size": {"longest_edge": 25165824, "shortest_edge": 4096},
            "video_processor_type": "Qwen3VLVideoProcessor",
        },
    },
}


def save_published(name, folder):
    for file, content in PUBLISHED[name].items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    return folder
