"""What one draft may ask for: the operator's limits, and the room that the model has."""

from mmserve.errors import InvalidRequest, OverLimit
from mmserve.intake.draft import Draft
from mmserve.models.spec import ModelSpec
from mmserve.settings import Settings
from mmserve_vision.layout import Layout


def check_limits(draft: Draft, settings: Settings, spec: ModelSpec) -> None:
    """All that can be refused before any work is done."""

    def check(field: str, count: int, unit: str, option: str) -> None:
        if count > getattr(settings, option):
            raise OverLimit(field, f"{count} {unit}", settings, option)

    if draft.images and not spec.vision:
        raise InvalidRequest(draft.images[0].field, f"{settings.model_name} takes no images")
    check(draft.fields.images, len(draft.images), "images", "max_images_per_request")
    if draft.videos:
        check(draft.fields.videos, len(draft.videos), "videos", "max_videos_per_request")
        if not spec.video:
            raise InvalidRequest(draft.videos[0].field, f"{settings.model_name} takes no videos")

    prefix, stops = draft.fields.sampling_prefix, draft.sampling.stop_strings
    check(f"{prefix}n", draft.sampling.n, "choices", "max_choices")
    check(f"{prefix}stop", len(stops), "stop strings", "max_stop_strings")
    check(f"{prefix}stop", max(map(len, stops), default=0), "characters", "max_stop_length")
    if "" in stops:
        raise InvalidRequest(f"{prefix}stop", "a stop string must not be empty")

    if draft.constraint:
        field, grammar = draft.constraint
        check(field, len(grammar.text), "bytes", "max_grammar_bytes")
        if draft.sampling.ignore_eos or draft.min_tokens:
            rivals = f"ignore_eos or {draft.fields.min_tokens}"
            raise InvalidRequest(
                field, f"decides where the answer ends, so it cannot have {rivals}"
            )


def fit_answer(
    draft: Draft, prompt_tokens: int, layouts: list[Layout], context: int, cache_tokens: int
) -> int:
    """The most tokens to generate. Nothing is ever cut to fit."""
    room, max_tokens = min(context, cache_tokens) - prompt_tokens, draft.max_tokens
    asked_by = draft.fields.max_tokens
    if max_tokens is None:
        max_tokens = max(1, min(room, draft.default_max_tokens or room), draft.min_tokens)
        asked_by = draft.fields.min_tokens
    if max_tokens > room:
        image_tokens = sum(layout.tokens for layout in layouts)
        limit = f"the context holds {context} (--context-length)"
        if cache_tokens < context:
            limit = f"the KV cache holds {cache_tokens} (--max-total-tokens)"
        raise InvalidRequest(
            asked_by if room > 0 else draft.fields.prompt,
            f"the prompt has {prompt_tokens} tokens ({prompt_tokens - image_tokens} of text and "
            f"{image_tokens} of images) and the answer needs {max_tokens}, but {limit}",
        )
    if draft.min_tokens > max_tokens:
        raise InvalidRequest(
            draft.fields.min_tokens, f"is more than {draft.fields.max_tokens}, {max_tokens}"
        )
    return max_tokens
