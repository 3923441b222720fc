"""The body of SGLang's `/generate`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from mmserve.api.fields.batches import is_batch, refuse_long_batch
from mmserve.api.fields.constraints import GrammarFields, one_constraint
from mmserve.api.fields.media import VideoUrl
from mmserve.api.fields.processing import DetailName, ProcessorOptions
from mmserve.api.fields.sampling import SamplingFields
from mmserve.api.fields.schema import (
    CacheSalt,
    Count,
    Labels,
    ListOf,
    RequestName,
    Schema,
    Seed,
    TopLogprobCount,
)
from mmserve.api.fields.validation import UNSUPPORTED_EVERYWHERE, refuse_unsupported, validate
from mmserve.errors import OverLimit
from mmserve.intake.raw_request import Constraint
from mmserve.settings import Settings

_UNSUPPORTED = (
    *UNSUPPORTED_EVERYWHERE,
    *("input_embeds", "positional_embed_overrides", "bidir_prefix_len"),
    *("audio_data", "image_max_dynamic_patch", "token_ids_logprob_rows"),
    *("return_entropy", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
    "max_thinking_tokens",
)
_UNSUPPORTED_SAMPLING = ("stop_regex", "custom_params", "watermark")
_OF_ONE_PROMPT = ("input_ids", "image_data", "video_data")

Position = Annotated[int, Field(ge=-1, lt=2**31)]


class SamplingParams(SamplingFields, GrammarFields):
    model_config = ConfigDict(extra="forbid")

    max_new_tokens: Count | None = None
    """128 by default."""
    min_new_tokens: Count = 0
    sampling_seed: Seed | None = None
    no_stop_trim: bool = False
    use_remaining_context: bool = False
    """Without `max_new_tokens`, the answer may have all the tokens that fit."""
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
Images = ImageItem | ListOf[ImageItem | ListOf[ImageItem]]
Videos = VideoUrl | ListOf[VideoUrl | ListOf[VideoUrl] | None] | None


class GenerateRequest(Schema):
    text: str | ListOf[str] | None = None
    input_ids: ListOf[int] | ListOf[ListOf[int]] | None = None
    """With one marker for each image, not yet expanded. SmolVLM2 has no token for `<video>`, so
    write the id after the tokenizer's last, 49280 for the 256M model. The words around its frames
    are then tokenised apart from these ids, so a token at either end may differ from a text
    prompt's."""
    image_data: Images = None
    """In a batch, one image is shared by all prompts, and a list has an entry for each prompt: an
    image, a list of images, or null."""
    video_data: Videos = None
    mm_processor_kwargs: ProcessorOptions | ListOf[ProcessorOptions | None] | None = None
    sampling_params: SamplingParams | ListOf[SamplingParams] = SamplingParams()
    """In a batch, all prompts must have the same `n`."""
    stream: bool = False
    rid: RequestName | ListOf[RequestName] | None = None
    """In a batch, one name gives `RID_0`, `RID_1` and so on."""
    lora_path: str | ListOf[str | None] | None = None
    cache_salt: CacheSalt | ListOf[CacheSalt | None] | None = None
    extra_key: CacheSalt | ListOf[CacheSalt | None] | None = None
    return_prompt_token_ids: bool = False
    """Adds `prompt_token_ids` to a finished answer."""
    return_logprob: bool | ListOf[bool] = False
    logprob_start_len: Position | ListOf[Position] = -1
    """The position, after images are expanded, from which the prompt's logprobs are returned."""
    top_logprobs_num: TopLogprobCount | ListOf[TopLogprobCount] = 0
    """With `return_logprob`, the number of alternatives at each position."""
    token_ids_logprob: Labels | ListOf[Labels | None] | None = None
    """With `return_logprob`, adds the logprobs of these tokens at each position, in this order."""
    return_text_in_logprobs: bool = False
    """Adds each token's text to its logprob."""


def read_request(data: dict[str, Any], settings: Settings) -> GenerateRequest:
    _refuse_long_lists(data, settings)
    _refuse_unsupported(data)
    return validate(GenerateRequest, data)


def _refuse_long_lists(data: dict[str, Any], settings: Settings) -> None:
    has_rows = is_batch(data.get("text")) or is_batch(data.get("input_ids"))
    for name in GenerateRequest.model_fields:
        value = data.get(name)
        if name == "token_ids_logprob" and not is_batch(value):
            continue
        if isinstance(value, list) and (has_rows or name not in _OF_ONE_PROMPT):
            refuse_long_batch(name, value, settings)
    # Validating a million would take seconds. The validator has the limit for one prompt.
    for name, kind in ("image_data", "images"), ("video_data", "videos"):
        rows, option = data.get(name), f"max_{kind}_per_request"
        if isinstance(rows, list):
            count = sum(len(row) if isinstance(row, list) else 1 for row in rows)
            if count > settings.max_batch_size * max(1, getattr(settings, option)):
                raise OverLimit(name, f"{count} {kind}", settings, option)


def _refuse_unsupported(data: dict[str, Any]) -> None:
    refuse_unsupported(data, _UNSUPPORTED)
    all_params = data.get("sampling_params")
    for params in all_params if isinstance(all_params, list) else [all_params]:
        if isinstance(params, dict):
            refuse_unsupported(params, _UNSUPPORTED_SAMPLING, "sampling_params.")
            for name in _UNSUPPORTED_SAMPLING:
                params.pop(name, None)
