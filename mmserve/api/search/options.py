"""What these routes read and write in the same way."""

import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeVar

from pydantic import AliasChoices, Field

from mmserve.api.fields.media import refuse_loose_media
from mmserve.api.fields.naming import Naming
from mmserve.api.fields.parts import Media, by_kind
from mmserve.api.fields.processing import ProcessorOptions
from mmserve.api.fields.schema import CacheSalt, joint_salt
from mmserve.api.fields.validation import UNSUPPORTED_EVERYWHERE, refuse_unsupported, validate
from mmserve.errors import InvalidRequest
from mmserve.intake.limits import check_task
from mmserve.intake.raw_request import FieldNames, RawRequest
from mmserve.models.spec import Task
from mmserve.service import Service
from mmserve.supervisor.journal import Generation
from mmserve.text.conversation import Chat

_UNSUPPORTED = (
    *UNSUPPORTED_EVERYWHERE,
    *("stream", "chat_template", "chat_template_kwargs", "rank_fields", "max_chunks_per_doc"),
)
_MAX_INSTRUCTION = 4096  # each input of the call gets a copy
_TRUNCATING = "truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc"


class Prompt(NamedTuple):
    field: str
    prompt: Chat | list[int]
    media: Media


class SearchOptions(Naming):
    instruction: str = Field(
        "", max_length=_MAX_INSTRUCTION, validation_alias=AliasChoices("instruction", "instruct")
    )
    """What is being searched for, in the place of the model's default."""
    cache_salt: CacheSalt | None = None
    extra_key: CacheSalt | None = None
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()

    def raws(
        self, service: Service, name: str, prompts: list[Prompt], **particular: Any
    ) -> list[RawRequest]:
        raws, adapter = [], self.adapter(service)
        processing = self.mm_processor_kwargs.processing()
        for row, (field, prompt, media) in enumerate(prompts):
            kinds, images, videos = by_kind(media)
            raw = RawRequest(
                name=f"{name}_{row}",
                batch=name,
                task=service.checkpoint.spec.task,
                fields=FieldNames(field, field, "", "", adapter=self.adapter_field, videos=field),
                prompt=prompt._replace(media=kinds) if isinstance(prompt, Chat) else prompt,
                images=images,
                videos=videos,
                processing=processing,
                adapter=adapter,
                cache_salt=joint_salt(self.cache_salt, self.extra_key),
                max_tokens=0,
                **particular,
            )
            raws.append(raw)
        return raws


S = TypeVar("S", bound=SearchOptions)


def read_options(schema: type[S], task: Task, service: Service, data: dict[str, Any]) -> S:
    check_task(task, service.settings, service.checkpoint.spec)
    refuse_unsupported(data, _UNSUPPORTED)
    refuse_loose_media(data)
    for name in _TRUNCATING:
        if data.get(name):
            raise InvalidRequest(name, "is not supported: an input is never cut to fit")
    return validate(schema, data)


class SearchWriter(ABC):
    stream = rows_fail_alone = False

    def __init__(self, service: Service, body: SearchOptions, name: str) -> None:
        model = body.adapter(service) or service.settings.model_name
        self._header = {"id": name, "object": "list", "created": int(time.time()), "model": model}

    async def reply(self, generations: list[Generation]) -> Any:
        if not all(generation.pooled for generation in generations):
            raise InvalidRequest("rid", "the call was aborted before all its results were ready")
        tokens = sum(len(generation.prompt) for generation in generations)
        cached = {"cached_tokens": sum(generation.cached_tokens for generation in generations)}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": cached}
        results = await self._results([generation.pooled for generation in generations])
        return self._header | results | {"usage": usage}

    async def events(self, generation: Generation) -> bytes:
        return b""

    def closing_events(self, generations: list[Generation]) -> bytes:
        return b""

    @abstractmethod
    async def _results(self, pooled: list[bytes]) -> dict[str, Any]:
        """The route's own fields of the reply."""
