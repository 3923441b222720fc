"""A checkpoint's tensors that are no weights of ours: parts that do not run, and cache scales."""

import logging
import math
import re

from msgspec.structs import replace

from mmserve.errors import StartupError
from mmserve.models.decoder_spec import AttentionSpec, DecoderSpec
from mmserve.models.loading.mtp import decoder_name, is_copy, is_of_head
from mmserve.models.loading.tensors import open_tensors, tensor_names
from mmserve.models.spec import DECODER_PREFIX

log = logging.getLogger(__name__)

_PREDICTION = "multi-token prediction"
_SKIPPED = {
    "mtp.": _PREDICTION,
    "audio_tower.": "audio",
    "embed_audio.": "audio",
}
_CACHE_SCALE = re.compile(r"layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv|q|prob)_(scale|zero_point)")
_OWN_KV = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def skipped_part(saved_name: str, decoder: DecoderSpec) -> str | None:
    name, first = decoder_name(saved_name, decoder), len(decoder.layers)
    if is_of_head(name, decoder):
        return None
    layers = (f"layers.{first + n}." for n in range(decoder.prediction_layers))
    parts = _SKIPPED | dict.fromkeys(layers, _PREDICTION)
    return next((part for prefix, part in parts.items() if name.startswith(prefix)), None)


def is_extra(name: str, decoder: DecoderSpec) -> bool:
    """Whether the loader has no use for this tensor, by its canonical name."""
    if (own := _OWN_KV.match(name)) and int(own[1]) < len(decoder.layers):
        mixer = decoder.layers[int(own[1])].mixer
        if isinstance(mixer, AttentionSpec) and mixer.kv_source is not None:
            return True  # published files keep them, though the layer reads another's
    is_derived = _CACHE_SCALE.fullmatch(name) or name.endswith(".inv_freq")
    return bool(is_derived or is_copy(name, decoder) or skipped_part(name, decoder))


def report_skipped(files: tuple[str, ...], decoder: DecoderSpec) -> None:
    parts = {skipped_part(name, decoder) for name in tensor_names(files)}
    for part in sorted(filter(None, parts)):
        log.info("The checkpoint's tensors for %s are skipped, since that is not served.", part)


def with_cache_scales(decoder: DecoderSpec, files: tuple[str, ...]) -> DecoderSpec:
    """Each is rounded up to a power of two, which costs FP8 no precision and scales exactly."""
    saved = _read_cache_scales(files)

    def scaled(index: int, attention: AttentionSpec) -> AttentionSpec:
        layer = index if attention.kv_source is None else attention.kv_source
        both = saved.get((layer, "kv"), 1.0)
        scales = saved.get((layer, "k"), both), saved.get((layer, "v"), both)
        return replace(attention, cache_scales=scales)

    return decoder.with_attention(scaled)


def _read_cache_scales(files: tuple[str, ...]) -> dict[tuple[int, str], float]:
    scales = {}
    for path in files:
        with open_tensors(path) as file:
            for name in file.offset_keys():
                found = _CACHE_SCALE.fullmatch(DECODER_PREFIX.sub("", name))
                if found and found[3] == "scale" and found[2] in ("k", "v", "kv"):
                    largest = float(file.get_tensor(name).float().max())  # of a layer's heads
                    if not 0 < largest < math.inf:
                        raise StartupError(f"{name} is {largest}, which cannot scale an FP8 cache")
                    scales[int(found[1]), found[2]] = 2.0 ** math.ceil(math.log2(largest))
    return scales
