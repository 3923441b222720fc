"""Finds a checkpoint's head for multi-token prediction. Its tensors go by GLM's names."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from mmserve.errors import StartupError
from mmserve.models.decoder_spec import DecoderSpec
from mmserve.models.loading.tensors import tensor_names
from mmserve.models.spec import DECODER_PREFIX

_QWENS = {
    "mtp.layers.0.": "",
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "shared_head.norm.",
}
_NEEDED = "eh_proj", "enorm", "hnorm", "shared_head.norm", "self_attn.o_proj"
_COPIES = "embed_tokens.", "shared_head.head."  # of the model's own


def with_mtp(decoder: DecoderSpec, files: tuple[str, ...]) -> DecoderSpec:
    """A fine-tuned checkpoint's config often names a head that its files no longer have."""
    if not decoder.prediction_layers:
        return decoder
    headed = replace(decoder, has_mtp=True)
    modules = {decoder_name(name, headed).rpartition(".")[0] for name in tensor_names(files)}
    is_saved = all(_prefix(decoder) + module in modules for module in _NEEDED)
    return headed if is_saved or not files else decoder


def decoder_name(saved: str, decoder: DecoderSpec) -> str:
    """Without a prefix. The head is the layer after the last."""
    name = DECODER_PREFIX.sub("", saved)
    for theirs, ours in _QWENS.items() if decoder.has_mtp else ():
        if name.startswith(theirs):
            return _prefix(decoder) + ours + name.removeprefix(theirs)
    return name


def is_of_head(name: str, decoder: DecoderSpec) -> bool:
    return decoder.has_mtp and name.startswith(_prefix(decoder))


def is_copy(name: str, decoder: DecoderSpec) -> bool:
    return name.startswith(tuple(_prefix(decoder) + each for each in _COPIES)) and decoder.has_mtp


@contextmanager
def naming_the_way_out(decoder: DecoderSpec) -> Iterator[None]:
    """The model itself may be sound, as when a tool has pruned or converted all but the head."""
    try:
        yield
    except StartupError as error:
        if not (decoder.has_mtp and ("mtp." in str(error) or _prefix(decoder) in str(error))):
            raise
        way_out = "--disable-speculation skips the head for multi-token prediction"
        raise StartupError(f"{error}. {way_out}") from None


def _prefix(decoder: DecoderSpec) -> str:
    return f"layers.{len(decoder.layers)}."
