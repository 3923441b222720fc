"""What an answer is expected to say: the client's prediction, or else the text of its PDFs."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from mmserve.errors import InvalidRequest
from mmserve.intake.checkpoint import Checkpoint
from mmserve.intake.media.cache import MediaFile
from mmserve.request import Hint, Source
from mmserve.text.token_strings import spell

_SHORT_ANSWER = 32  # tokens; up to here, drafts would not win back the time to tokenise a page
_CHARACTERS_A_TOKEN = 8  # twice the usual, since an answer may leave parts out
_MOST_CHARACTERS = 1 << 16  # of text layers, which every first token would wait for
_MOST_TOKENS = 1 << 15  # since each answer takes a copy through the loops that serve everyone


class Predicted(NamedTuple):
    """A prediction, which all the answers of a call share."""

    hint: Hint | None = None
    spelt: str = ""
    """All of it, as `PredictionCount` takes it."""


def read_prediction(text: str, checkpoint: Checkpoint) -> Predicted:
    context = checkpoint.spec.context_length
    if checkpoint.prompts.cannot_fit(text) or len(ids := _encode(text, checkpoint)) > context:
        limit = f"the context's {context} tokens (--context-length)"
        raise InvalidRequest("prediction", f"is longer than {limit}")
    return Predicted(Hint(Source.PREDICTION, ids[:_MOST_TOKENS].tobytes()), spell(ids))


def text_layers(files: Iterable[MediaFile], max_tokens: int) -> str:
    """As much of them as is worth tokenising."""
    if max_tokens <= _SHORT_ANSWER:
        return ""
    text = " ".join(file.text for file in files if file.text)
    return text[: min(max_tokens * _CHARACTERS_A_TOKEN, _MOST_CHARACTERS)]


def read_text_layers(text: str, checkpoint: Checkpoint) -> Hint:
    return Hint(Source.TEXT_LAYER, _encode(text, checkpoint)[:_MOST_TOKENS].tobytes())


def _encode(text: str, checkpoint: Checkpoint) -> "array[int]":
    """A token with no embedding is never drawn, and must not be drafted either."""
    ids = checkpoint.tokenizer.encode(text, add_special_tokens=False)
    vocab_size = checkpoint.spec.decoder.vocab_size
    return array("i", (id for id in ids if id < vocab_size))
