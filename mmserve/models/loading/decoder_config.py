"""From transformers' config of a language model to a `DecoderSpec`: one reader for each family."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from mmserve.errors import StartupError
from mmserve.models.decoder_spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    PerLayerSpec,
)
from mmserve.models.loading.checks import require_among
from mmserve.models.loading.rope_config import read_rope
from mmserve_vision.families.registry import LANGUAGE_MODELS

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_decoder(text: Any, tied: bool) -> DecoderSpec:
    require_among(text.model_type, _READERS, "the language model")
    if not getattr(text, "is_causal", True):
        raise StartupError("is_causal = False is not supported")
    decoder = replace(_READERS[text.model_type](text), tied_embeddings=tied)
    if not decoder.attention:
        raise StartupError("a language model with no attention layer is not supported")
    return decoder


def _llama(text: Any) -> DecoderSpec:
    attention = _attention(text, qkv_bias=text.attention_bias, output_bias=text.attention_bias)
    layer = LayerSpec(attention, MlpSpec(text.intermediate_size, text.mlp_bias))
    return _decoder(text, [layer] * text.num_hidden_layers)


def _like_llama(text: Any) -> DecoderSpec:
    own = LANGUAGE_MODELS[text.model_type]
    bias = bool(own.bias_setting and getattr(text, own.bias_setting))
    layer = LayerSpec(
        _attention(text, qkv_bias=bias, output_bias=bias, pairs_neighbours=own.pairs_neighbours),
        MlpSpec(text.intermediate_size, bias, own.has_fused_mlp),
    )
    return _decoder(
        text,
        [layer] * text.num_hidden_layers,
        norm_names=own.norm_names,
        prediction_layers=getattr(text, "num_nextn_predict_layers", None) or 0,
    )


def _mistral(text: Any) -> DecoderSpec:
    layer = LayerSpec(_attention(text, window=text.sliding_window), MlpSpec(text.intermediate_size))
    return _decoder(text, [layer] * text.num_hidden_layers)


def _qwen2(text: Any) -> DecoderSpec:
    return _qwen(text, _attention(text, qkv_bias=True))


def _qwen3(text: Any) -> DecoderSpec:
    return _qwen(text, _normalised_attention(text))


def _qwen(text: Any, attention: AttentionSpec) -> DecoderSpec:
    mlp, window = MlpSpec(text.intermediate_size), getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or [None] * text.num_hidden_layers
    windows = (window if kind == "sliding_attention" else None for kind in kinds)
    return _decoder(text, (LayerSpec(replace(attention, window=each), mlp) for each in windows))


def _qwen3_moe(text: Any) -> DecoderSpec:
    has_images = text.model_type != "qwen3_moe"  # those have no window, and always renormalise
    attention = _normalised_attention(text, window=None if has_images else text.sliding_window)
    experts = replace(_qwen_experts(text), renormalises=has_images or text.norm_topk_prob)
    layers = (
        LayerSpec(attention, MlpSpec(text.intermediate_size))
        if index in text.mlp_only_layers or (index + 1) % text.decoder_sparse_step
        else LayerSpec(attention, None, experts)
        for index in range(text.num_hidden_layers)
    )
    return _decoder(text, layers)


def _qwen3_5(text: Any) -> DecoderSpec:
    require_among(text.hidden_act, ("silu", "swish"), "hidden_act")
    _refuse_unless(text, attn_output_gate=True, output_gate_type="swish")
    mixers: dict[str, AttentionSpec | DeltaNetSpec] = {
        "full_attention": _normalised_attention(text, has_gate=True),
        "linear_attention": DeltaNetSpec(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_size=text.linear_key_head_dim,
            value_size=text.linear_value_head_dim,
            conv_size=text.linear_conv_kernel_dim,
        ),
    }
    experts = _qwen_experts(text) if text.model_type == "qwen3_5_moe_text" else None
    mlp = MlpSpec(text.shared_expert_intermediate_size if experts else text.intermediate_size)
    layers = (LayerSpec(mixers[kind], mlp, experts) for kind in _layer_types(text, mixers))
    heads = getattr(text, "mtp_num_hidden_layers", None) or 0
    return _decoder(text, layers, norms_add_one=True, prediction_layers=heads)


def _qwen_experts(text: Any) -> ExpertsSpec:
    count, active = text.num_experts, text.num_experts_per_tok
    return ExpertsSpec(count=count, active=active, size=text.moe_intermediate_size)


def _gemma3(text: Any) -> DecoderSpec:
    _refuse_unless(
        text,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        use_bidirectional_attention=False,
    )
    scale, mlp = text.query_pre_attn_scalar**-0.5, MlpSpec(text.intermediate_size)
    mixers = {
        kind: _gemma_attention(text, kind, scale=scale, bidirectional=True)
        for kind in set(text.layer_types)
    }
    layers = (LayerSpec(mixers[kind], mlp) for kind in text.layer_types)
    return _gemma(text, layers, norms_add_one=True)


def _gemma4(text: Any) -> DecoderSpec:
    kinds = _layer_types(text, ("sliding_attention", "full_attention"))
    owners = len(kinds) - text.num_kv_shared_layers
    sources = {kind: index for index, kind in enumerate(kinds[:owners])}
    if len(sources) < len(set(kinds)):
        raise StartupError("num_kv_shared_layers leaves some layers no keys and values to share")
    experts = None
    if text.enable_moe_block:
        count, active, size = text.num_experts, text.top_k_experts, text.moe_intermediate_size
        experts = ExpertsSpec(count=count, active=active, size=size, has_own_norms=True)
    layers = []
    for index, kind in enumerate(kinds):
        shares, slides = index >= owners, kind == "sliding_attention"
        attention = _gemma_attention(
            text.per_layer_config[index],
            kind,
            scale=1.0,
            bidirectional=slides and text.use_bidirectional_attention == "vision",
            has_value_norm=True,
            values_are_keys=text.attention_k_eq_v and not slides,
            kv_source=sources[kind] if shares else None,
        )
        width = text.intermediate_size * (2 if shares and text.use_double_wide_mlp else 1)
        layers.append(LayerSpec(attention, MlpSpec(width), experts))
    per_layer = None
    if text.hidden_size_per_layer_input:
        _refuse_unless(text, vocab_size_per_layer_input=text.vocab_size)
        per_layer = PerLayerSpec(text.hidden_size_per_layer_input, text.pad_token_id or 0)
    cap = text.final_logit_softcapping
    return _gemma(text, layers, per_layer=per_layer, has_layer_scalars=True, logit_cap=cap)


def _gemma_attention(text: Any, kind: str, **fields: Any) -> AttentionSpec:
    window = text.sliding_window if kind == "sliding_attention" else None
    return _normalised_attention(text, layer_type=kind, window=window, **fields)


def _gemma(text: Any, layers: Iterable[LayerSpec], **fields: Any) -> DecoderSpec:
    return _decoder(
        text,
        layers,
        activation="hidden_activation",
        embedding_scale=text.hidden_size**0.5,
        norm_names=(
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ),
        overflows_float16=True,
        **fields,
    )


def _decoder(
    text: Any, layers: Iterable[LayerSpec], activation: str = "hidden_act", **fields: Any
) -> DecoderSpec:
    require_among(getattr(text, activation), _ACTIVATIONS, activation)
    return DecoderSpec(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        layers=tuple(layers),
        norm_eps=text.rms_norm_eps,
        activation=_ACTIVATIONS[getattr(text, activation)],
        **fields,
    )


def _normalised_attention(text: Any, **fields: Any) -> AttentionSpec:
    bias = text.attention_bias
    return _attention(text, qkv_bias=bias, output_bias=bias, has_qk_norm=True, **fields)


def _attention(text: Any, layer_type: str | None = None, **fields: Any) -> AttentionSpec:
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return AttentionSpec(
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=head_size,
        rope=read_rope(text, head_size, layer_type),
        **{"scale": head_size**-0.5} | fields,
    )


def _layer_types(text: Any, supported: Iterable[str]) -> list[str]:
    for kind in text.layer_types:
        require_among(kind, supported, "the layer type")
    return list(text.layer_types)


def _refuse_unless(text: Any, **supported: Any) -> None:
    """A setting that is absent or None counts as the supported one."""
    for name, wanted in supported.items():
        if (value := getattr(text, name, None)) not in (None, wanted):
            raise StartupError(f"{name} = {value!r} is not supported")


_TEXT_MODELS: dict[str, Callable[[Any], DecoderSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5,
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
}
_READERS = _TEXT_MODELS | {
    "qwen2_vl_text": _qwen2,
    "qwen2_5_vl_text": _qwen2,
    "qwen3_vl_text": _qwen3,
    "qwen3_vl_moe_text": _qwen3_moe,
    **dict.fromkeys(LANGUAGE_MODELS, _like_llama),
}
DECODER_TYPES = tuple(_TEXT_MODELS)
"""Those that are served without a tower too."""
