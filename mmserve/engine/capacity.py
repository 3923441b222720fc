"""The sizes that the scheduler works within, and what it needs to know of the model."""

from typing import NamedTuple


class Capacity(NamedTuple):
    rows: int
    step_tokens: int
    token_flops: int = 1
    reuse_prefixes: bool = True
    whole_spans: bool = False
    """A span's tokens see each other, so a chunk may begin inside one but never end there."""
    attention_span: int = 0
    """The context at which a token's attention costs as much as the rest of it. 0 is never."""
    window: int = 0
    """The positions that a token sees in a window layer, itself included."""
    window_pages: int = 0
    """0 if no layers have a pool of their own for their window."""
    state_slots: int = 0
    """0 if no layers have a recurrent state."""
    draft_tokens: int = 0
    """The most in a step that has drafts. 0 if none may."""
    fixed_tokens: int = 256
    """What any step costs, mainly for reading the weights, as the tokens that take as long."""
    mtp_cost: float = 0.0
    """A pass of the MTP head, which drafts one token, as a share of that. 0 if there is none."""
