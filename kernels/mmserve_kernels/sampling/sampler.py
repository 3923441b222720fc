"""Draw one token from each row of logits, every row by its own parameters.

Scores are the logits after bias, then repetition, frequency and presence penalties. Temperature,
top-k, top-p and min-p follow, each seeing what the one before left; ties at a threshold stay.
The token is the survivor with the highest log-weight plus Gumbel noise. That noise depends only on
seed, output index and token id, so a replayed or re-batched request draws the same numbers.
"""

from torch import Tensor

from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.sampling.kernel import sample_triton
from mmserve_kernels.sampling.row import NO_MASK, ROW_WORDS, pack_row
from mmserve_kernels.sampling.twin import sample_torch

__all__ = ["NO_MASK", "ROW_WORDS", "pack_row", "sample", "sample_torch", "sample_triton"]


def sample(
    logits: Tensor,
    rows: Tensor,
    heap: Tensor,
    history: Tensor,
    has_token: Tensor,
    drafts: Tensor,
    last_tokens: Tensor,
    out: Tensor,
) -> None:
    """Sample without a host sync, leaving `logits` as they are.

    logits: [S, V] floats.
    rows: int32 [S, ROW_WORDS], contiguous, from `pack_row`. A row of zeros is valid padding.
    heap: int32 [N], holding each row's (token id, fp32 bits of a bias) pairs, ids distinct, and its
        mask if it has one: a bit for each token, set if it may be drawn. At least one must be.
    history: int32 [R, V], twice the times a token was output, plus one if it is in the prompt.
        It is read and updated only for rows with a penalty.
    has_token: bool [V], False for spare embedding rows, which are never drawn.
    drafts: int32 [S], the token that each row with a `depth` was fed. Penalties count those of
        that many rows, up to its own.
    last_tokens: int32 [R], receives the token.
    out: int32 [S, 2], contiguous, receives the token and the fp32 bits of its raw logprob.

    Logits that hold a NaN or +inf, or only -inf, give -1 in `out` and 0 in `last_tokens`.
    """
    implementation = kernel_or_twin(sample_triton, sample_torch, logits)
    implementation(logits, rows, heap, history, has_token, drafts, last_tokens, out)
