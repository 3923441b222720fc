"""The fields that steer a chat template and a model's thought, under every client's names."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from mmserve.api.fields.schema import Count, Schema, few_keys
from mmserve.text.conversation import Variable
from mmserve.text.reasoning import SWITCHES, Effort

# Open models have no dial for it, so a lower effort is a shorter thought.
_BUDGETS: dict[Effort | None, int] = {"minimal": 256, "low": 1024, "medium": 8192}


class Reasoning(Schema):
    """OpenAI's, with what OpenRouter adds."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    exclude: bool = False


class Thinking(Schema):
    """Anthropic's and DeepSeek's."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


def _read_switches(variables: dict[str, Variable]) -> dict[str, Variable]:
    """A template would take "false" for true. Null is the default, as everywhere."""
    given = {k: v for k, v in variables.items() if v is not None or k not in SWITCHES}
    for name in SWITCHES:
        if not isinstance(given.get(name, True), bool):
            raise ValueError(f"{name} should be true or false")
    return given


class ThinkingOptions(Schema):
    chat_template_kwargs: Annotated[
        dict[str, Variable], few_keys(64), AfterValidator(_read_switches)
    ] = Field({})
    """Variables for the template, other than lists and objects."""
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    thinking: Thinking | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: Count | Literal[-1] | None = None
    thinking_budget: Count | Literal[-1] | None = None

    @property
    def effort(self) -> Effort | None:
        ollamas = self.think if isinstance(self.think, str) else None
        return self.reasoning_effort or self.reasoning.effort or ollamas

    @property
    def shows_thought(self) -> bool:
        return not (
            self.reasoning.exclude or (self.thinking and self.thinking.display == "omitted")
        )

    def variables(self) -> tuple[tuple[str, Variable], ...]:
        """The more particular field overrides the more general one."""
        switches = (
            *map(self.chat_template_kwargs.get, SWITCHES),
            *(self.enable_thinking, self.think, self.reasoning.enabled),
            self.thinking and self.thinking.type != "disabled",
            self.effort and self.effort != "none",
        )
        variables: dict[str, Variable] = {"reasoning_effort": self.effort} if self.effort else {}
        if (switch := next((s for s in switches if isinstance(s, bool)), None)) is not None:
            variables["enable_thinking"] = switch
        return tuple((variables | self.chat_template_kwargs).items())

    def thought_budget(self) -> int | None:
        budgets = (
            *(self.thinking_token_budget, self.thinking_budget, self.reasoning.max_tokens),
            self.thinking.budget_tokens if self.thinking else None,
        )
        budget = next((each for each in budgets if each is not None), _BUDGETS.get(self.effort))
        return None if budget == -1 else budget
