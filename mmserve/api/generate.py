"""SGLang's native `/generate`: raw prompts, alone or in a batch."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field

from mmserve.api import wire
from mmserve.api.constraints import GrammarFields, one_constraint
from mmserve.api.media import VideoUrl
from mmserve.api.options import UNSUPPORTED_EVERYWHERE, RequestName, joint_salt
from mmserve.api.validation import refuse_unsupported, validate
from mmserve.errors import InvalidRequest, OverLimit
from mmserve.intake.draft import Constraint, Draft, FieldNames, ImageInput, VideoInput
from mmserve.intake.schema import (
    CacheSalt,
    Count,
    DetailName,
    ListOf,
    ProcessorOptions,
    SamplingFields,
    Schema,
    Seed,
    TopLogprobCount,
    detail_of,
)
from mmserve.ipc.messages import TopLogprobs
from mmserve.request import IMAGE_SLOT
from mmserve.service import Service
from mmserve.settings import Settings
from mmserve.supervisor.journal import Generation

DEFAULT_MAX_NEW_TOKENS = 128
_UNSUPPORTED = (
    *UNSUPPORTED_EVERYWHERE,
    *("input_embeds", "positional_embed_overrides", "bidir_prefix_len"),
    *("audio_data", "image_max_dynamic_patch", "token_ids_logprob", "token_ids_logprob_rows"),
    *("return_entropy", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
    "max_thinking_tokens",
)
_UNSUPPORTED_SAMPLING = ("stop_regex", "custom_params", "watermark")

T = TypeVar("T")
Position = Annotated[int, Field(ge=-1, lt=2**31)]


class SamplingParams(SamplingFields, GrammarFields):
    model_config = ConfigDict(extra="forbid")

    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    sampling_seed: Seed | None = None
    no_stop_trim: bool = False
    use_remaining_context: bool = False
    choice: ListOf[str] | None = None
    structural_tag: str | dict[str, Any] | None = None
    beam_width: Literal[1] = 1
    # Neither changes an answer.
    spaces_between_special_tokens: bool = True
    stream_interval: Count = 1

    def constraint(self, prefix: str) -> Constraint | None:
        return one_constraint(
            [
                *self.grammar_options(prefix),
                (f"{prefix}choice", "choice", self.choice or None),
                (f"{prefix}structural_tag", "structural_tag", self.structural_tag),
            ]
        )


class ImageObject(Schema):
    model_config = ConfigDict(extra="forbid")

    url: str
    detail: DetailName = "auto"


ImageItem = str | ImageObject | None


class GenerateRequest(Schema):
    text: str | ListOf[str] | None = None
    input_ids: ListOf[int] | ListOf[ListOf[int]] | None = None
    image_data: ImageItem | ListOf[ImageItem | ListOf[ImageItem]] = None
    video_data: VideoUrl | ListOf[VideoUrl | ListOf[VideoUrl] | None] | None = None
    mm_processor_kwargs: ProcessorOptions | ListOf[ProcessorOptions | None] | None = None
    sampling_params: SamplingParams | ListOf[SamplingParams] = SamplingParams()
    stream: bool = False
    rid: RequestName | ListOf[RequestName] | None = None
    lora_path: str | ListOf[str | None] | None = None
    cache_salt: CacheSalt | ListOf[CacheSalt | None] | None = None
    extra_key: CacheSalt | ListOf[CacheSalt | None] | None = None
    return_prompt_token_ids: bool = False
    return_logprob: bool | ListOf[bool] = False
    logprob_start_len: Position | ListOf[Position] = -1
    top_logprobs_num: TopLogprobCount | ListOf[TopLogprobCount] = 0
    return_text_in_logprobs: bool = False


class Generate:
    def __init__(self, service: Service, data: dict[str, Any]) -> None:
        self._tokenizer, self._started = service.checkpoint.tokenizer, time.monotonic()
        self._weight_version = service.settings.weight_version
        self._prompts = service.checkpoint.prompts
        _refuse_long_lists(data, service.settings)
        _refuse_unsupported(data)
        self._body = body = validate(GenerateRequest, data)
        self._prompt_field, prompts, self._is_batch = _prompts(body)
        self._rows = len(prompts)
        self._params = self._per_row("sampling_params", body.sampling_params)
        if len({params.n for params in self._params}) > 1:
            raise InvalidRequest("sampling_params", "n must be the same for every prompt")
        self._choices = self._params[0].n
        self._wants_logprobs = self._per_row("return_logprob", body.return_logprob)
        self._starts = self._per_row("logprob_start_len", body.logprob_start_len)
        self._top_counts = self._per_row("top_logprobs_num", body.top_logprobs_num)
        self._adapters = self._per_row("lora_path", body.lora_path)
        self._processing = self._per_row("mm_processor_kwargs", body.mm_processor_kwargs)
        salts = self._per_row("cache_salt", body.cache_salt)
        self._salts = list(map(joint_salt, salts, self._per_row("extra_key", body.extra_key)))
        images = self._media("image_data", _image_input)
        videos = self._media("video_data", lambda field, video: VideoInput(field, video.url))
        rows = zip(prompts, self._names(), images, videos, strict=True)
        self.drafts = [self._draft(index, *row) for index, row in enumerate(rows)]
        self.stream = body.stream
        self.rows_fail_alone = self._is_batch or self._choices > 1
        body.image_data = body.video_data = body.text = body.input_ids = (
            None  # the drafts have them
        )
        # Every event repeats all logprobs so far, but each is encoded only once.
        self._encoded: dict[int, defaultdict[str, wire.JsonList]] = {}

    async def reply(self, generations: list[Generation]) -> Any:
        if not self.rows_fail_alone:
            return await self._result(generations[0])
        results = wire.JsonList()
        for generation in generations:
            await results.append(await self._result(generation))
        return results.raw()

    async def events(self, generation: Generation) -> bytes:
        index = {"index": generation.index} if self.rows_fail_alone else {}
        return wire.event(await self._result(generation) | index)

    def closing_events(self, generations: list[Generation]) -> bytes:
        return b""

    # Reading

    def _per_row(self, field: str, value: T | list[T]) -> list[T]:
        if not isinstance(value, list):
            return [value] * self._rows
        if len(value) != self._rows:
            raise InvalidRequest(field, f"has {len(value)} entries for {self._rows} prompt(s)")
        return value

    def _names(self) -> list[str]:
        rid = self._body.rid
        if rid is None:
            return [uuid.uuid4().hex for _ in range(self._rows)]
        if isinstance(rid, str) and self._is_batch:
            return [f"{rid}_{index}" for index in range(self._rows)]
        return self._per_row("rid", rid)

    def _media(self, field: str, read: Callable[[str, Any], T]) -> list[list[T]]:
        data = getattr(self._body, field)
        if not self._is_batch or not isinstance(data, list) or not data:
            return [_flatten(field, data, read)] * self._rows
        rows: list[Any] = self._per_row(field, data)
        return [_flatten(f"{field}[{index}]", row, read) for index, row in enumerate(rows)]

    def _draft(
        self, row: int, prompt: Any, name: str, images: list[ImageInput], videos: list[VideoInput]
    ) -> Draft:
        params, wants_logprobs = self._params[row], self._wants_logprobs[row]
        at = f"[{row}]" if isinstance(self._body.sampling_params, list) else ""
        prefix = f"sampling_params{at}."
        return Draft(
            name=name,
            fields=FieldNames(
                prompt=self._prompt_field + (f"[{row}]" if self._is_batch else ""),
                images="image_data",
                videos="video_data",
                max_tokens=f"{prefix}max_new_tokens",
                min_tokens=f"{prefix}min_new_tokens",
                sampling_prefix=prefix,
                adapter="lora_path" + f"[{row}]" * isinstance(self._body.lora_path, list),
            ),
            prompt=prompt,
            images=images,
            videos=videos,
            processing=self._processing[row],
            adapter=self._adapters[row] or None,
            constraint=params.constraint(prefix),
            cache_salt=self._salts[row],
            sampling=params,
            max_tokens=params.max_new_tokens,
            default_max_tokens=None if params.use_remaining_context else DEFAULT_MAX_NEW_TOKENS,
            min_tokens=params.min_new_tokens,
            seed=params.sampling_seed,
            keep_stop=params.no_stop_trim,
            top_logprobs=self._top_counts[row] if wants_logprobs else 0,
            score_from=self._starts[row] + 1 if wants_logprobs and self._starts[row] >= 0 else None,
        )

    # Writing

    async def _result(self, generation: Generation) -> dict[str, Any]:
        row, choice = divmod(generation.index, self._choices)
        meta: dict[str, Any] = {
            "id": generation.order.name + (f"_{choice}" if self._choices > 1 else ""),
            "finish_reason": _finish_reason(generation),
            "prompt_tokens": len(generation.prompt),
            "completion_tokens": len(generation.tokens),
            "cached_tokens": generation.cached_tokens,
            "reasoning_tokens": 0,  # no part of an answer is set apart as reasoning
            "num_retractions": generation.preemptions,
            "weight_version": self._weight_version,
        }
        if generation.image_tokens:
            meta["image_tokens"] = generation.image_tokens
        if generation.finish:
            meta["e2e_latency"] = time.monotonic() - self._started
        text, ids = generation.text, generation.tokens.tolist()
        if self._wants_logprobs[row]:
            meta |= await self._logprobs(generation, self._starts[row])
        result = {"text": text, "output_ids": ids, "meta_info": meta}
        if self._body.return_prompt_token_ids and meta["finish_reason"]:
            result["prompt_token_ids"] = self._prompts.visible_ids(
                generation.prompt, generation.order.request.images
            )
        return result

    async def _logprobs(self, generation: Generation, start: int) -> dict[str, Any]:
        prompt, scores, count = generation.prompt, generation.scores, len(generation.tokens)
        lists = self._encoded.pop(generation.index, None) or defaultdict(wire.JsonList)
        # The prompt's scores are all there by the time of the first token.
        positions = range(start, len(prompt)) if start >= 0 and not lists else ()
        inputs = [at for at in positions if prompt[at] != IMAGE_SLOT]
        outputs = range(len(lists["output_token_logprobs"]), count)
        if not generation.finish:
            self._encoded[generation.index] = lists
        new: dict[str, Iterable[Any]] = {
            "input_token_logprobs": (
                self._entry(prompt[at], scores[at].logprob if at in scores else None)
                for at in inputs
            ),
            "output_token_logprobs": (
                self._entry(generation.tokens[at], generation.logprobs[at]) for at in outputs
            ),
        }
        if generation.order.request.top_logprobs:
            new["input_top_logprobs"] = (
                self._entries(scores[at].top if at in scores else None) for at in inputs
            )
            new["output_top_logprobs"] = (self._entries(generation.top[at]) for at in outputs)
        return {name: await lists[name].extend(entries) for name, entries in new.items()}

    def _entries(self, top: TopLogprobs | None) -> list[Any] | None:
        return top and [self._entry(id, logprob) for id, logprob in top]

    def _entry(self, id: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        text = self._tokenizer.token_text(id) if self._body.return_text_in_logprobs else None
        return logprob and wire.finite(logprob), id, text


def _refuse_long_lists(data: dict[str, Any], settings: Settings) -> None:
    """The door has the same limits, but a million rows are not worth validating first."""
    lists = {n: data[n] for n in GenerateRequest.model_fields if isinstance(data.get(n), list)}
    if lists.get("input_ids") and not isinstance(lists["input_ids"][0], list):
        del lists["input_ids"]
    is_batch = "text" in lists or "input_ids" in lists
    media = {
        kind: lists.get(f"{kind}_data", []) if is_batch else [lists.pop(f"{kind}_data", None)]
        for kind in ("image", "video")
    }
    for name, rows in lists.items():
        if len(rows) > settings.max_batch_size:
            raise OverLimit(name, f"{len(rows)} entries", settings, "max_batch_size")
    for kind, rows in media.items():
        option = f"max_{kind}s_per_request"
        for row in (row for row in rows if isinstance(row, list)):
            count = sum(len(item) if isinstance(item, list) else 1 for item in row)
            if count > max(getattr(settings, option), 1):  # [null] is none
                raise OverLimit(f"{kind}_data", f"{count} {kind}s", settings, option)


def _refuse_unsupported(data: dict[str, Any]) -> None:
    refuse_unsupported(data, _UNSUPPORTED)
    all_params = data.get("sampling_params")
    for params in all_params if isinstance(all_params, list) else [all_params]:
        if isinstance(params, dict):
            refuse_unsupported(params, _UNSUPPORTED_SAMPLING, "sampling_params.")
            for name in _UNSUPPORTED_SAMPLING:
                params.pop(name, None)


def _prompts(body: GenerateRequest) -> tuple[str, list[Any], bool]:
    """The field that holds the prompts, the prompts, and whether they came as a batch."""
    if (body.text is None) == (body.input_ids is None):
        raise InvalidRequest("text", "give either text or input_ids")
    field, value = ("input_ids", body.input_ids) if body.text is None else ("text", body.text)
    if not value:
        raise InvalidRequest(field, "must not be empty")
    if isinstance(value, list) and not isinstance(value[0], int):
        return field, value, True
    return field, [value], False


def _flatten(field: str, item: Any, read: Callable[[str, Any], T]) -> list[T]:
    if isinstance(item, list):
        nested = (_flatten(f"{field}[{index}]", each, read) for index, each in enumerate(item))
        return [one for several in nested for one in several]
    return [] if item is None else [read(field, item)]


def _image_input(field: str, item: str | ImageObject) -> ImageInput:
    if isinstance(item, ImageObject):
        return ImageInput(field, item.url, detail_of(item.detail))
    return ImageInput(field, item)


def _finish_reason(generation: Generation) -> dict[str, Any] | None:
    if (finish := generation.finish) is None:
        return None
    if error := finish.error:
        details = {"message": str(error), "status_code": error.status, "err_type": error.kind}
        return {"type": "abort", **details}
    if finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    if finish.reason == "length":
        return {"type": "length", "length": len(generation.tokens)}
    return {"type": "stop", "matched": finish.matched}
