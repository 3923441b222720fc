"""What the validator adds to a request's sampling record."""

from hashlib import sha256

from msgspec.structs import replace

from mmserve.errors import InvalidRequest
from mmserve.intake.prompt import out_of_range
from mmserve.intake.raw_request import RawRequest
from mmserve.ipc.masks import allowing, allows
from mmserve.models.spec import ModelSpec
from mmserve.request import Sampling
from mmserve.text.reasoning import Thought


def fit_to_model(raw: RawRequest, spec: ModelSpec, eos_ids: frozenset[int]) -> Sampling:
    """With every id in range, and the model's own stop tokens."""
    sampling, prefix = raw.sampling, raw.fields.sampling_prefix
    vocab_size = spec.decoder.vocab_size
    for field, ids in (
        (f"{prefix}logit_bias", sampling.logit_bias),
        (f"{prefix}stop_token_ids", sampling.stop_token_ids),
        (_allowed_field(raw), sampling.allowed_token_ids),
        (raw.fields.labels, sampling.logprob_token_ids),
    ):
        for id in ids:
            if not 0 <= id < vocab_size:
                raise InvalidRequest(field, out_of_range(id, vocab_size))
    stops = sampling.stop_token_ids | (frozenset() if raw.ignore_eos else eos_ids)
    if allowed := sampling.allowed_token_ids:
        if spare := allowed.intersection(spec.spare_rows):
            raise InvalidRequest(_allowed_field(raw), f"the tokenizer has no token {min(spare)}")
        if sampling.min_new_tokens and allowed <= stops:
            reason = f"holds only stop tokens, which {raw.fields.min_tokens} bars"
            raise InvalidRequest(_allowed_field(raw), reason)
    return replace(
        sampling,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        stop_token_ids=stops,
    )


def check_thought_can_end(raw: RawRequest, thought: Thought | None) -> None:
    """Or the allowed tokens would all land in the thought, and the answer be empty."""
    allowed = raw.sampling.allowed_token_ids
    if not (allowed and thought and thought.is_open) or thought.budget is not None:
        return
    if not allowed.issuperset(thought.format.end_ids):
        reason = "cannot end the thought that this answer begins with; set enable_thinking to false"
        raise InvalidRequest(_allowed_field(raw), reason)


def within_allowed(mask: bytes, sampling: Sampling, prefix: str = "") -> bytes:
    """A grammar's mask, narrowed. If that leaves nothing, the answer ends where the grammar may."""
    if not sampling.allowed_token_ids:
        return mask
    for ids in sampling.allowed_token_ids, sampling.stop_token_ids:
        if shared := [id for id in ids if allows(mask, id)]:
            return allowing(bytes(len(mask)), shared)
    raise InvalidRequest(
        f"{prefix}allowed_token_ids", "holds no token that the grammar allows next"
    )


def for_choice(sampling: Sampling, max_tokens: int, seed: int, choice: int) -> Sampling:
    own_seed = int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8])
    return replace(sampling, max_new_tokens=max_tokens, seed=own_seed)


def _allowed_field(raw: RawRequest) -> str:
    return f"{raw.fields.sampling_prefix}allowed_token_ids"
