"""What comes out of the validator."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import msgspec

from mmserve.grammar.kinds import Grammar
from mmserve.grammar.match import GrammarCost
from mmserve.intake.adapters import Adapter
from mmserve.intake.media.cache import MediaFile
from mmserve.request import Request
from mmserve.text.call_opening import CallOpening
from mmserve.text.output import TextRules


@dataclass
class PreparedRequest:
    """One answer to produce, with all that is needed to continue it on another worker."""

    name: str
    request: Request
    text_rules: TextRules
    media: dict[bytes, MediaFile]
    """By the digests in the request."""
    client_seed: int | None
    adapter: Adapter | None = None
    prediction: str = ""
    """As `PredictionCount` takes it."""
    grammar: Grammar | None = None
    first_mask: bytes = b""
    grammar_cost: GrammarCost = field(default_factory=GrammarCost)
    needs_check: bool = False
    """Whether the grammar enforces less than the schema says."""
    call_opening: CallOpening | None = None
    """If the grammar binds only from where a tool call begins."""

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal whenever a client sends the same request again, whatever seed it is then given."""
        biases = sorted(self.request.sampling.logit_bias.items())  # msgspec orders only str keys
        sampling = msgspec.structs.replace(self.request.sampling, seed=0, logit_bias={})
        request = msgspec.structs.replace(self.request, sampling=sampling)
        grammar = self.grammar and self.grammar.digest
        content = (request, biases, self.text_rules, self.client_seed, grammar)
        return sha256(msgspec.msgpack.encode(content, order="deterministic")).digest()
