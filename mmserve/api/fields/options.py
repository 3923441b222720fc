"""What OpenAI's and Anthropic's routes read in the same way."""

from collections.abc import Iterable
from typing import Any, TypeVar

from mmserve.api.fields.constraints import FormatFields
from mmserve.api.fields.media import refuse_loose_media
from mmserve.api.fields.naming import Naming
from mmserve.api.fields.prediction import Prediction, predicted_text
from mmserve.api.fields.processing import ProcessorOptions
from mmserve.api.fields.sampling import SamplingFields
from mmserve.api.fields.schema import CacheSalt, Count, Seed, joint_salt
from mmserve.api.fields.validation import UNSUPPORTED_EVERYWHERE, refuse_unsupported, validate
from mmserve.intake.raw_request import FieldNames, RawRequest
from mmserve.service import Service
from mmserve.text.tool_calls import CallPlace

_UNSUPPORTED = (
    *UNSUPPORTED_EVERYWHERE,
    *("functions", "stop_regex", "bad_words", "logits_processors"),
    *("custom_params", "vllm_xargs", "use_beam_search", "truncate_prompt_tokens", "input_ids"),
    "guided_whitespace_pattern",
)


class CoreOptions(SamplingFields):
    """Those that the Python API shares."""

    cache_salt: CacheSalt | None = None
    min_tokens: Count = 0
    """No stop token or stop string ends a shorter answer."""
    seed: Seed | None = None
    """Fixes the random draws. -1 asks for a random one."""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    prediction: Prediction | str = ""
    """Text that the answer is expected to repeat, no longer than the context. It changes only the
    speed."""

    def raw_request(self, labels: Iterable[int] = (), **particular: Any) -> RawRequest:
        return RawRequest(
            sampling=self.sampling(self.min_tokens, labels),
            choices=self.n,
            ignore_eos=self.ignore_eos,
            seed=None if self.seed == -1 else self.seed,
            processing=self.mm_processor_kwargs.processing(),
            cache_salt=self.salt(),
            prediction=predicted_text(self.prediction),
            **particular,
        )

    def salt(self) -> str | None:
        return self.cache_salt


class Options(CoreOptions, Naming, FormatFields):
    extra_key: CacheSalt | None = None
    stream: bool = False
    include_stop_str_in_output: bool = False
    """Keeps the stop string in the text, as `no_stop_trim` does."""
    no_stop_trim: bool = False

    def salt(self) -> str | None:
        return joint_salt(self.cache_salt, self.extra_key)

    def raw(
        self, fields: FieldNames, calls: CallPlace | None = None, **particular: Any
    ) -> RawRequest:
        return self.raw_request(
            fields=fields._replace(adapter=self.adapter_field),
            text_rules=self.text_rules(self.include_stop_str_in_output or self.no_stop_trim, calls),
            **particular,
        )


S = TypeVar("S", bound=CoreOptions)


def read_options(
    schema: type[S], service: Service, data: dict[str, Any], unsupported: tuple[str, ...] = ()
) -> S:
    """What is not given is as the checkpoint suggests."""
    refuse_unsupported(data, _UNSUPPORTED + unsupported)
    refuse_loose_media(data)
    given = {key: value for key, value in data.items() if value is not None}
    return validate(schema, service.checkpoint.suggested_sampling | given)
