"""Why there is no answer, in words for a person."""

import re
from typing import NamedTuple

from mmserve.client.replies import CallFailed


class Failure(NamedTuple):
    advice: str
    details: tuple[str, ...] = ()
    would_recur: bool = False
    """Whether the turn itself is the trouble, and would fail every later question too."""
    needs_new_chat: bool = False
    can_skip: bool = False
    """Whether there is something to ask without the files that were refused."""


OUR_FAULT = "The demo itself failed. Its log has the cause."

_TOO_MUCH = (
    r"context.length|context holds|context's|KV cache holds|--max-\w+-per-request|\(HTTP 413\)"
)
_ADVICE = {
    r"^cannot connect": "The model's server cannot be reached. Retry once it is back.",
    r"\(HTTP (429|503)\)": "The server is too busy for this just now. Retry in a moment.",
    r"^the (connection|stream)|\(during the stream\)|was silent": "The answer broke off.",
    r"^response_format": "The server cannot use this JSON schema. Change it under Settings.",
    r"^(max_tokens|temperature|top_p|model)\b": "The server refused one of the Settings.",
}


def explain(error: CallFailed, is_first: bool) -> Failure:
    said = str(error)
    if re.search(r"\(HTTP 40[13]\)$", said):  # Some servers quote the key that they refuse.
        return Failure("The server refused the demo's API key. Tell whoever runs the demo.")
    if re.search(_TOO_MUCH, said):
        advice = (
            "This is more than the model can take at once. "
            "Try Low detail, fewer pages or files, or a lower Most tokens."
            if is_first
            else "This chat has outgrown what the model can take at once. Start a new chat."
        )
        return Failure(advice, (said,), would_recur=True, needs_new_chat=not is_first)
    advices = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, said))
    advice = next(advices, "The server could not answer this.")
    return Failure(advice, (said,), would_recur=said.endswith("(HTTP 422)"))


def unreadable(reasons: list[str], can_skip: bool) -> Failure:
    count = "One file" if len(reasons) == 1 else f"{len(reasons)} files"
    return Failure(
        f"{count} cannot be used, so nothing was asked yet.", tuple(reasons), can_skip=can_skip
    )
