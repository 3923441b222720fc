"""What a request holds in the front, also if its client stops reading.

`max_tokens` is only a claim, so an answer's memory is reserved a stretch at a time, as it grows.
"""

from mmserve.models.spec import ModelSpec
from mmserve.request import Request

STRETCH_TOKENS = 256

_TOKEN_BYTES = 24
_LOGPROB_BYTES = 160
_ID_BYTES = 100  # in a dict or a set
_POOLED_BYTES = 28  # packed, and then written as JSON


def at_start(request: Request, max_tokens: int, spec: ModelSpec) -> int:
    scored = request.prompt_length - (request.score_from or request.prompt_length)
    prompt = 2 * len(request.prompt) + scored * (_LOGPROB_BYTES + _of_others(request))
    ids = len(request.sampling.logit_bias) + len(request.sampling.allowed_token_ids)
    pooled = spec.pooled_size * _POOLED_BYTES
    hint = 2 * len(request.hint.tokens) if request.hint else 0
    return prompt + hint + ids * _ID_BYTES + pooled + of_stretch(request, max_tokens)


def of_stretch(request: Request, tokens_left: int) -> int:
    return min(tokens_left, STRETCH_TOKENS) * (_TOKEN_BYTES + _of_others(request))


def _of_others(request: Request) -> int:
    """The logprobs that one place has beside that of its own token.

    A label's is packed in the journal, but is as large as any other once it is in the reply.
    """
    return (request.top_logprobs + len(request.sampling.logprob_token_ids)) * _LOGPROB_BYTES
