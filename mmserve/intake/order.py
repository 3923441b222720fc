"""What comes out of the door."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

import msgspec

from mmserve.intake.adapters import Adapter
from mmserve.intake.draft import CallPlace
from mmserve.intake.grammars import Grammar, Standing
from mmserve.intake.pictures import Picture
from mmserve.request import Request


class TextRules(NamedTuple):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    calls: CallPlace | None = None


@dataclass
class Order:
    """One answer to produce, with all that is needed to continue it on another worker."""

    name: str
    request: Request
    text_rules: TextRules
    pictures: dict[bytes, Picture]
    """By the digests in the request."""
    client_seed: int | None
    adapter: Adapter | None = None
    grammar: Grammar | None = None
    first_mask: bytes = b""
    standing: Standing = field(default_factory=Standing)

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal whenever a client sends the same request again, whatever seed it is then given."""
        biases = sorted(self.request.sampling.logit_bias.items())  # msgspec orders only str keys
        sampling = msgspec.structs.replace(self.request.sampling, seed=0, logit_bias={})
        request = msgspec.structs.replace(self.request, sampling=sampling)
        grammar = self.grammar and self.grammar.digest
        content = (request, biases, self.text_rules, self.client_seed, grammar)
        return sha256(msgspec.msgpack.encode(content, order="deterministic")).digest()
