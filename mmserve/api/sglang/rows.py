"""From the body of `/generate` to a raw request for each of its prompts."""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from mmserve.api.fields.batches import is_batch
from mmserve.api.fields.processing import detail_of
from mmserve.api.fields.schema import joint_salt
from mmserve.api.sglang.schema import GenerateRequest, ImageObject, SamplingParams
from mmserve.errors import InvalidRequest
from mmserve.intake.raw_request import FieldNames, ImageInput, Processing, RawRequest, VideoInput

DEFAULT_MAX_NEW_TOKENS = 128

T = TypeVar("T")


class Rows:
    """Most options have either one value for all prompts, or a list with one for each."""

    def __init__(self, body: GenerateRequest) -> None:
        self._body = body
        self._prompt_field, prompt = _prompt(body)
        self.is_batch = is_batch(prompt)
        prompts = prompt if self.is_batch else [prompt]
        self._rows = len(prompts)
        self._batch = body.rid if self.is_batch and isinstance(body.rid, str) else None
        self._params = self._per_row("sampling_params", body.sampling_params)
        if len({params.n for params in self._params}) > 1:
            raise InvalidRequest("sampling_params", "n must be the same for every prompt")
        self.choices = self._params[0].n
        self._constraints = self._from_params(SamplingParams.constraint)
        self._samplings = self._from_params(lambda each, _: each.sampling(each.min_new_tokens))
        self._rules = self._from_params(lambda each, _: each.text_rules(each.no_stop_trim))
        self.wants_logprobs = self._per_row("return_logprob", body.return_logprob)
        self.logprob_starts = self._per_row("logprob_start_len", body.logprob_start_len)
        self._top_counts = self._per_row("top_logprobs_num", body.top_logprobs_num)
        self._labels = self._read_labels()
        self._adapters = self._per_row("lora_path", body.lora_path)
        self._processing = self._per_row("mm_processor_kwargs", body.mm_processor_kwargs)
        salts = self._per_row("cache_salt", body.cache_salt)
        self._salts = list(map(joint_salt, salts, self._per_row("extra_key", body.extra_key)))
        images = self._media("image_data", _image_input)
        videos = self._media("video_data", lambda field, video: VideoInput(field, video.url))
        rows = zip(prompts, self._names(), images, videos, strict=True)
        self.raws = [self._raw_request(index, *row) for index, row in enumerate(rows)]

    def _per_row(self, field: str, value: T | list[T]) -> list[T]:
        if not isinstance(value, list):
            return [value] * self._rows
        if len(value) != self._rows:
            raise InvalidRequest(field, f"has {len(value)} entries for {self._rows} prompt(s)")
        return value

    def _field(self, name: str, row: int) -> str:
        return f"{name}[{row}]" if isinstance(getattr(self._body, name), list) else name

    def _from_params(self, read: Callable[[SamplingParams, str], T]) -> list[T]:
        """What the rows share is read once, since each copy takes memory."""
        params = self._body.sampling_params
        if not isinstance(params, list):
            return [read(params, "sampling_params.")] * self._rows
        return [read(each, f"sampling_params[{row}].") for row, each in enumerate(params)]

    def _read_labels(self) -> list[tuple[int, ...]]:
        field = "token_ids_logprob"
        value: Any = self._body.token_ids_logprob
        rows: list[Any] = self._per_row(field, value) if is_batch(value) else [value] * self._rows
        pairs = zip(rows, self.wants_logprobs, strict=True)
        labels = [tuple(ids) if ids and wants_logprobs else () for ids, wants_logprobs in pairs]
        if any(rows) and not any(labels):
            raise InvalidRequest(field, "needs return_logprob to be true")
        return labels

    def _names(self) -> list[str]:
        if self._batch:
            return [f"{self._batch}_{index}" for index in range(self._rows)]
        if self._body.rid is None:
            return [uuid.uuid4().hex for _ in range(self._rows)]
        return self._per_row("rid", self._body.rid)

    def _media(self, field: str, read: Callable[[str, Any], T]) -> list[list[T]]:
        data = getattr(self._body, field)
        if not self.is_batch or not isinstance(data, list) or not data:
            return [_flatten(field, data, read)] * self._rows
        rows: list[Any] = self._per_row(field, data)
        return [_flatten(f"{field}[{index}]", row, read) for index, row in enumerate(rows)]

    def _raw_request(
        self, row: int, prompt: Any, name: str, images: list[ImageInput], videos: list[VideoInput]
    ) -> RawRequest:
        params, prefix = self._params[row], self._field("sampling_params", row) + "."
        options = self._processing[row]
        wants_logprobs, start = self.wants_logprobs[row], self.logprob_starts[row]
        return RawRequest(
            name=name,
            batch=self._batch,
            fields=FieldNames(
                prompt=self._prompt_field + (f"[{row}]" if self.is_batch else ""),
                images="image_data",
                videos="video_data",
                max_tokens=f"{prefix}max_new_tokens",
                min_tokens=f"{prefix}min_new_tokens",
                sampling_prefix=prefix,
                adapter=self._field("lora_path", row),
                labels="token_ids_logprob",
            ),
            prompt=prompt,
            images=images,
            videos=videos,
            processing=options.processing() if options else Processing(),
            adapter=self._adapters[row] or None,
            constraint=self._constraints[row],
            cache_salt=self._salts[row],
            sampling=replace(self._samplings[row], logprob_token_ids=self._labels[row]),
            choices=params.n,
            ignore_eos=params.ignore_eos,
            text_rules=self._rules[row],
            max_tokens=params.max_new_tokens,
            default_max_tokens=None if params.use_remaining_context else DEFAULT_MAX_NEW_TOKENS,
            seed=params.sampling_seed,
            top_logprobs=self._top_counts[row] if wants_logprobs else 0,
            score_from=start + 1 if wants_logprobs and start >= 0 else None,
        )


def _prompt(body: GenerateRequest) -> tuple[str, Any]:
    """The field that holds the prompt or the batch, and its value."""
    if (body.text is None) == (body.input_ids is None):
        raise InvalidRequest("text", "give either text or input_ids")
    field, value = ("input_ids", body.input_ids) if body.text is None else ("text", body.text)
    if not value:
        raise InvalidRequest(field, "must not be empty")
    return field, value


def _flatten(field: str, item: Any, read: Callable[[str, Any], T]) -> list[T]:
    if isinstance(item, list):
        nested = (_flatten(f"{field}[{index}]", each, read) for index, each in enumerate(item))
        return [one for several in nested for one in several]
    return [] if item is None else [read(field, item)]


def _image_input(field: str, item: str | ImageObject) -> ImageInput:
    if isinstance(item, ImageObject):
        return ImageInput(field, item.url, detail_of(item.detail))
    return ImageInput(field, item)
