"""From a finished generation to its `Answer`."""

from typing import Any, cast

from mmserve.api.openai.choices import finish_reason
from mmserve.api.openai.tools import written_call
from mmserve.ipc.messages import TopLogprobs
from mmserve.library.answers import Answer, FinishReason, Logprob
from mmserve.supervisor.journal import Generation
from mmserve.text.tokenizer import Tokenizer


class Results:
    def __init__(
        self, tokenizer: Tokenizer, alternatives: int, prompt_alternatives: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self._alternatives, self._prompt_alternatives = alternatives, prompt_alternatives

    def answer(self, generation: Generation) -> Answer:
        count, drawn = self._alternatives, generation.top if self._alternatives else ()
        labels = map(generation.read_labels, generation.labels)
        return Answer(
            text=generation.text,
            reasoning=generation.reasoning,
            reasoning_tokens=generation.reasoning_tokens,
            tool_calls=[written_call(call, call.arguments) for call in generation.tool_calls],
            finish_reason=cast(FinishReason, finish_reason(generation)),  # nothing can abort it
            token_ids=generation.tokens.tolist(),
            logprobs=generation.logprobs.tolist(),
            top_logprobs=[self._named(top[:count]) for top in drawn],
            label_logprobs=list(map(self._named, labels)),
            prompt_tokens=len(generation.prompt),
            image_tokens=generation.image_tokens,
            cached_tokens=generation.cached_tokens,
            accepted_prediction_tokens=generation.prediction.accepted,
            rejected_prediction_tokens=generation.prediction.rejected,
            **self._about_the_prompt(generation),
        )

    def _about_the_prompt(self, generation: Generation) -> dict[str, Any]:
        if (count := self._prompt_alternatives) is None:
            return {}
        scores = [generation.scores.get(at) for at in range(len(generation.prompt))]
        own = zip(generation.prompt, scores, strict=True)
        tops = ((score and score.top) or [] for score in scores)
        return {
            "prompt_logprobs": [score and self._entry(id, score.logprob) for id, score in own],
            "prompt_top_logprobs": [self._named(top[:count]) for top in tops],
        }

    def _named(self, pairs: TopLogprobs) -> list[Logprob]:
        return [self._entry(*pair) for pair in pairs]

    def _entry(self, id: int, logprob: float) -> Logprob:
        return Logprob(id, self._tokenizer.token_text(id), logprob)
