"""A language model as plain data: each layer has a mixer of tokens, and an MLP, experts or both."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

CacheGroup = Literal["full", "window", "state"]
"""What a layer remembers of a sequence: every token, the last few, or one recurrent state."""


class Rope(Struct, frozen=True):
    """The fields of the kernels' `Rotary`, which the front may not import."""

    frequencies: tuple[float, ...]
    """Fewer than half a head, if only its first elements turn."""
    axes: tuple[int, ...] = ()
    """If a position is a time, a row and a column: the one that goes with each frequency."""
    scale: float = 1.0


class AttentionSpec(Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None
    bidirectional: bool = False
    """An image's tokens see each other."""
    qkv_bias: bool = False
    output_bias: bool = False
    has_qk_norm: bool = False
    has_value_norm: bool = False
    has_gate: bool = False
    """Each head's query is followed by a gate for its output."""
    pairs_neighbours: bool = False
    """In the checkpoint, RoPE turns each even element of a head with the next one."""
    values_are_keys: bool = False
    """Both come from one projection."""
    kv_source: int | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""
    kv_copies: int = 1
    """The ranks that hold each KV head."""
    cache_scales: tuple[float, float] = (1.0, 1.0)
    """What keys and values are divided by in an FP8 cache. They are powers of two."""

    @property
    def group(self) -> CacheGroup:
        return "window" if self.window else "full"

    @property
    def has_biased_keys(self) -> bool:
        """Qwen2's biases dwarf what tells its keys apart, so FP8 would round that away."""
        return self.qkv_bias and not self.has_qk_norm

    @property
    def output_size(self) -> int:
        return self.heads * self.head_size

    @property
    def input_parts(self) -> dict[str, int]:
        parts = {"q_proj": self.output_size * (1 + self.has_gate)}
        if self.kv_source is None:
            names = ("k_proj",) if self.values_are_keys else ("k_proj", "v_proj")
            parts |= dict.fromkeys(names, self.kv_heads * self.head_size)
        return parts


class DeltaNetSpec(Struct, frozen=True, kw_only=True, tag=True):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def group(self) -> CacheGroup:
        return "state"

    @property
    def output_size(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Those of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.output_size

    @property
    def held_size(self) -> int:
        """What the state needs of a token: the convolution's input, and each head's two gates."""
        return self.channels + 2 * self.value_heads

    @property
    def input_parts(self) -> dict[str, int]:
        return {"in_proj_qkv": self.channels, "in_proj_z": self.output_size}


class MlpSpec(Struct, frozen=True):
    size: int
    bias: bool = False
    is_fused: bool = False
    """The checkpoint has one layer for the gate and up."""


class ExpertsSpec(Struct, frozen=True, kw_only=True):
    count: int
    active: int
    size: int
    renormalises: bool = True
    """The chosen experts' weights add up to 1."""
    has_own_norms: bool = False
    """They are a branch beside the layer's MLP, which is otherwise a gated, shared expert."""


class LayerSpec(Struct, frozen=True):
    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None

    @property
    def active_width(self) -> int:
        """The weights that a token is multiplied with, for each hidden element."""
        width = sum(self.mixer.input_parts.values()) + self.mixer.output_size
        if self.mlp:
            width += 3 * self.mlp.size
        return width + (3 * self.experts.active * self.experts.size if self.experts else 0)


class PerLayerSpec(Struct, frozen=True):
    """A small embedding of each token for each layer."""

    size: int
    image_token: int
    """The one whose embeddings an image's tokens get."""


class DecoderSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: Literal["silu", "gelu_tanh"]
    tied_embeddings: bool = False
    embedding_scale: float | None = None
    """Of tokens' embeddings, and not of images' features."""
    per_layer: PerLayerSpec | None = None
    norm_names: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    """A layer's norms as they run: one before the mixer and the MLP, or also one after each."""
    has_layer_scalars: bool = False
    """Each layer ends by scaling the residual."""
    norms_add_one: bool = False
    """A norm's gain is 1 + its weight."""
    logit_cap: float | None = None
    overflows_float16: bool = False
    prediction_layers: int = 0
    """Those for multi-token prediction that the config names."""
    has_mtp: bool = False
    """The first of them is loaded, as a head that drafts."""

    @property
    def mtp_layer(self) -> LayerSpec:
        return next(layer for layer in reversed(self.layers) if layer.mixer.group == "full")

    @property
    def mtp_share(self) -> float:
        """The weights that a draft reads, as a share of those that a token does."""
        own = self.mtp_layer.active_width + 2 * self.hidden_size + self.vocab_size
        return own / (sum(layer.active_width for layer in self.layers) + self.vocab_size)

    @property
    def cached_layers(self) -> tuple[LayerSpec, ...]:
        return (*self.layers, self.mtp_layer) if self.has_mtp else self.layers

    @property
    def attention(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def page_groups(self) -> dict[CacheGroup, AttentionSpec]:
        """A layer of each group that has pages. The others have its window, RoPE and mask."""
        return {each.group: each for each in self.attention}

    @property
    def window(self) -> int | None:
        return next((each.window for each in self.attention if each.window), None)

    @property
    def has_states(self) -> bool:
        return any(layer.mixer.group == "state" for layer in self.layers)

    @property
    def has_position_axes(self) -> bool:
        return any(each.rope.axes for each in self.attention)

    @property
    def token_flops(self) -> int:
        return 2 * self.hidden_size * sum(layer.active_width for layer in self.layers)

    @property
    def attention_flops(self) -> int:
        """For one token and one position before it, in the layers that have no window."""
        return 4 * sum(each.output_size for each in self.attention if not each.window)

    def with_attention(
        self, change: Callable[[int, AttentionSpec], AttentionSpec]
    ) -> "DecoderSpec":
        """`change` is given each layer that has attention, with its index."""
        layers = list(self.layers)
        for index, layer in enumerate(layers):
            if isinstance(layer.mixer, AttentionSpec):
                layers[index] = replace(layer, mixer=change(index, layer.mixer))
        return replace(self, layers=tuple(layers))
