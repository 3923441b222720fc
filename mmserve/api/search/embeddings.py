"""OpenAI's `/v1/embeddings`, with vLLM's `messages`."""

from base64 import b64encode
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from mmserve.api.fields.ending import Ending
from mmserve.api.fields.parts import FEW_PARTS, Media, Whole, read_parts
from mmserve.api.fields.schema import ListOf, Positive
from mmserve.api.http import wire
from mmserve.api.http.exchange import Reading
from mmserve.api.search.items import Content, Items, read_item, with_fields
from mmserve.api.search.options import Prompt, SearchOptions, SearchWriter, read_options
from mmserve.errors import InvalidRequest
from mmserve.service import Service
from mmserve.text.conversation import Turn
from mmserve.text.search_prompts import embedding_turns, instruction_turn

_LEAST_NORM = 1e-12

Ids = Annotated[ListOf[int], Field(min_length=1)]


class EmbeddedMessage(Whole):
    role: Literal["system", "user", "assistant"]
    content: Content


class EmbeddingRequest(SearchOptions, Ending):
    input: Items | Ids | Annotated[ListOf[Ids], Field(min_length=1)] | None = None
    messages: Annotated[ListOf[EmbeddedMessage], Field(min_length=1), FEW_PARTS] | None = None
    add_special_tokens: bool = True
    dimensions: Positive | None = None
    """Keeps this many leading numbers, before normalising."""
    normalize: bool = Field(True, validation_alias=AliasChoices("normalize", "use_activation"))
    """False returns the last token's hidden state as it is. By default, a vector has length 1."""
    encoding_format: Literal["float", "base64"] = "float"
    """base64 is of little-endian float32."""
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


def read_embeddings(service: Service, data: dict[str, Any]) -> Reading:
    body = read_options(EmbeddingRequest, "embed", service, data)
    if (body.input is None) == (body.messages is None):
        raise InvalidRequest("input", "give either input or messages")
    if (body.dimensions or 0) > (most := service.checkpoint.spec.pooled_size):
        raise InvalidRequest("dimensions", f"is {body.dimensions}, but the model has only {most}")
    if body.messages:
        prompts = [_of_messages(body, body.messages)]
    elif isinstance(body.input, list) and isinstance(body.input[0], int):
        prompts = [_of_input(service, body, body.input, "input")]
    else:
        entries = with_fields(body.input, "input", service.settings)
        prompts = [_of_input(service, body, *entry) for entry in entries]
    name = body.name("embd-")
    raws = body.raws(service, name, prompts, add_special_tokens=body.add_special_tokens)
    return raws, EmbeddingWriter(service, body, name)


def _of_messages(body: EmbeddingRequest, messages: list[EmbeddedMessage]) -> Prompt:
    media: Media = []
    turns = [
        Turn(message.role, read_parts(message.content, f"messages[{at}].content", media))
        for at, message in enumerate(messages)
    ]
    if turns[0].role != "system":
        turns.insert(0, instruction_turn(body.instruction))
    elif body.instruction:
        raise InvalidRequest("instruction", "give either it or a system message")
    return Prompt("messages", body.ended(turns), media)


def _of_input(service: Service, body: EmbeddingRequest, entry: Any, field: str) -> Prompt:
    if not isinstance(entry, list):
        _, parts, media = read_item(entry, field)
        return Prompt(field, body.ended(embedding_turns(body.instruction, parts)), media)
    if body.instruction:
        raise InvalidRequest("instruction", "cannot be added to ids, which are a whole prompt")
    # This also tells the model's own ids from tiktoken's, which LangChain sends by default.
    if (end := service.checkpoint.tokenizer.encode("", True)) and entry[-len(end) :] != end:
        raise InvalidRequest(
            field,
            f"ids are a whole prompt from this model's tokenizer, and so must end with {end}. "
            "Send text instead; in LangChain, set check_embedding_ctx_length=False",
        )
    return Prompt(field, entry, [])


class EmbeddingWriter(SearchWriter):
    def __init__(self, service: Service, body: EmbeddingRequest, name: str) -> None:
        super().__init__(service, body, name)
        self._dimensions, self._normalizes = body.dimensions, body.normalize
        self._is_base64 = body.encoding_format == "base64"

    async def _results(self, pooled: list[bytes]) -> dict[str, Any]:
        entries = (
            {"object": "embedding", "index": index, "embedding": self._written(values)}
            for index, values in enumerate(pooled)
        )
        return {"data": await wire.JsonList().extend(entries)}

    def _written(self, values: bytes) -> Any:
        """The models are trained so that a vector's beginning is an embedding too (Matryoshka)."""
        vector = np.frombuffer(values, np.float32)[: self._dimensions].astype(np.float64)
        if self._normalizes:
            vector /= max(np.sqrt(np.square(vector).sum()), _LEAST_NORM)
        rounded = vector.astype("<f4")
        return b64encode(rounded.tobytes()).decode() if self._is_base64 else rounded.tolist()
