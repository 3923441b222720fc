"""What a pass of the decoder is given."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from mmserve.models.decoder_spec import CacheGroup
from mmserve_kernels.attention.paged import AttentionBatch
from mmserve_kernels.deltanet.batch import StateBatch
from mmserve_kernels.matmul.lora import Adapters
from mmserve_kernels.rope import Places

Cache = tuple[Tensor, Tensor]
"""One layer's keys and values, or the states of its convolution and its recurrence."""


class Rows(NamedTuple):
    """What a layer needs after its mixer. From there on, no token depends on another."""

    residual: Tensor
    mixed: Tensor
    """The mixer's result, which has yet to be projected."""
    embeddings: Tensor | None
    """The layer's own, in a model that has some for each."""
    adapters: Adapters | None = None
    slots: Tensor | None = None
    """Negative for padding."""


class ForwardBatch(NamedTuple):
    """The tokens of one step."""

    rows: Rows
    """A pass fills them in for its last layer."""
    pages: dict[CacheGroup, tuple[Places, AttentionBatch]]
    states: StateBatch | None
    sources: Tensor
    last_tokens: Tensor
    """Both as `embed` takes them."""
    deep_features: Tensor
    """[levels, rows, hidden]. After each of the first layers, images' tokens gain one level."""
    held: Mapping[nn.Module, Tensor]
    """Where each recurrent mixer keeps the inputs of a step with drafts, for `absorb`."""
