"""The body of `/v1/messages`, and the request that it makes."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from mmserve.api.anthropic.blocks import Message, SystemPrompt, system_turns
from mmserve.api.fields.constraints import TextFormat
from mmserve.api.fields.options import Options
from mmserve.api.fields.parts import FEW_PARTS
from mmserve.api.fields.schema import Count, ListOf, Schema
from mmserve.api.fields.sizes import refuse_large
from mmserve.api.fields.thinking import ThinkingOptions
from mmserve.api.fields.tool_set import FEW_TOOLS, Function, Parameters, Pick, ToolName, ToolSet
from mmserve.api.http import wire
from mmserve.errors import InvalidRequest
from mmserve.intake.raw_request import FieldNames, ImageInput, RawRequest
from mmserve.service import Service
from mmserve.text.conversation import Chat
from mmserve.text.reasoning import Effort

UNSUPPORTED = ("container", "mcp_servers", "response_format", "logprobs", "prompt_logprobs")
_FIELDS = FieldNames("messages", "messages", "max_tokens", "min_tokens", stop="stop_sequences")


class ToolType(Schema):
    type: Literal["custom"] = "custom"


class Tool(ToolType):
    """The type is checked first, which tells most about one of Anthropic's own tools."""

    name: ToolName
    description: str = ""
    input_schema: Parameters
    input_examples: ListOf[dict[str, Any]] = Field([])
    strict: bool = False

    def function(self) -> Function:
        refuse_large("tools", self.input_examples)
        examples = (f"Example: {wire.encode(each).decode()}" for each in self.input_examples)
        description = "\n".join(filter(None, (self.description, *examples)))
        written = {"name": self.name, "description": description, "parameters": self.input_schema}
        return Function.model_validate(written | {"strict": self.strict or None})


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def pick(self) -> Pick:
        if self.type != "tool":
            return Pick("required" if self.type == "any" else self.type)
        if self.name is None:
            raise InvalidRequest("tool_choice.name", "is required")
        return Pick("required", [self.name], is_single=True)


class OutputConfig(Schema):
    effort: Effort | None = None
    format: TextFormat = TextFormat(type="text")


class KeepThoughts(Schema):
    """The one edit that changes nothing. Claude Code sends it."""

    type: Annotated[str, Field(pattern="^clear_thinking_")]
    keep: Literal["all"]


class ContextManagement(Schema):
    edits: ListOf[KeepThoughts] = Field([])


class CountRequest(Options, ThinkingOptions):
    messages: Annotated[ListOf[Message], Field(min_length=1), FEW_PARTS]
    system: SystemPrompt = ""
    tools: Annotated[ListOf[Tool], FEW_TOOLS] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: TextFormat = TextFormat(type="text")
    context_management: ContextManagement | None = None
    stop: ListOf[str] = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    n: Literal[1] = 1

    @property
    def effort(self) -> Effort | None:
        """Anthropic's does not by itself start a thought."""
        return (self.thinking and self.output_config.effort) or super().effort

    def request(self, service: Service, most_tokens: int | None = None) -> RawRequest:
        functions, choice = [tool.function() for tool in self.tools], self.tool_choice
        tools = ToolSet(functions, choice.pick(), not choice.disable_parallel_tool_use)
        formats = self.formats(
            self.output_format.option("output_format"),
            self.output_config.format.option("output_config.format"),
        )
        constraint, calls = tools.constrain(formats, service.checkpoint.tool_format)
        images: list[ImageInput] = []
        chat = self._chat(images)._replace(tools=tools.definitions)
        # As at Anthropic, the context may end the answer sooner, so the limit is only a default.
        is_firm = most_tokens is not None and most_tokens < max(1, self.min_tokens)
        return self.raw(
            _FIELDS,
            calls,
            name=self.name("msg_"),
            prompt=chat,
            images=images,
            adapter=self.adapter(service),
            constraint=constraint,
            max_tokens=most_tokens if is_firm else None,
            default_max_tokens=most_tokens,
        )

    def _chat(self, images: list[ImageInput]) -> Chat:
        turns = list(system_turns(self.system))
        for at, message in enumerate(self.messages):
            turns += message.turns(f"messages[{at}]", images)
        if not turns:
            raise InvalidRequest("messages", "holds nothing to answer")
        is_begun = turns[-1].role == "assistant"
        if is_begun and (turns[-1].calls or turns[-1].parts[-1] is None):
            raise InvalidRequest("messages", "ends with the assistant's, which must end in text")
        variables = {"enable_thinking": False} | dict(self.variables())
        chat = Chat(turns, not is_begun, is_begun, tuple(variables.items()))
        return chat._replace(thought_budget=self.thought_budget())


class MessageRequest(CountRequest):
    max_tokens: Count
