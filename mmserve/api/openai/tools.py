"""Tools and calls, as chat and responses write them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mmserve.api.fields.schema import ListOf, Schema
from mmserve.api.fields.tool_set import FEW_TOOLS, Function, Mode, Pick, ToolSet
from mmserve.text.tool_calls import ToolCall


def written_call(call: ToolCall, arguments: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


# Chat's forms


class ChatTool(Schema):
    type: Literal["function"]
    function: Function


class FunctionName(Schema):
    name: str


class ChatNamedTool(Schema):
    type: Literal["function"]
    function: FunctionName

    def pick(self) -> Pick:
        return Pick("required", [self.function.name], is_single=True)


class ChatToolList(Schema):
    mode: Literal["auto", "required"]
    tools: Annotated[ListOf[ChatNamedTool], FEW_TOOLS]


class ChatAllowedTools(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: ChatToolList

    def pick(self) -> Pick:
        allowed = self.allowed_tools
        return Pick(allowed.mode, [tool.function.name for tool in allowed.tools])


class ChatTools(Schema):
    tools: Annotated[ListOf[ChatTool], FEW_TOOLS] = Field([])
    tool_choice: Mode | Annotated[ChatNamedTool | ChatAllowedTools, Field(discriminator="type")] = (
        "auto"
    )
    parallel_tool_calls: bool = True

    def tool_set(self) -> ToolSet:
        functions = [tool.function for tool in self.tools]
        return ToolSet(functions, _pick(self.tool_choice), self.parallel_tool_calls)


# Those of responses


class ToolType(Schema):
    type: Literal["function"]


class FunctionTool(Function, ToolType):
    """The type is checked first, which tells most about a tool of another one."""


class NamedTool(ToolType, FunctionName):
    def pick(self) -> Pick:
        return Pick("required", [self.name], is_single=True)


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[ListOf[NamedTool], FEW_TOOLS]

    def pick(self) -> Pick:
        return Pick(self.mode, [tool.name for tool in self.tools])


class ResponseTools(Schema):
    tools: Annotated[ListOf[FunctionTool], FEW_TOOLS] = Field([])
    tool_choice: Mode | Annotated[NamedTool | AllowedTools, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True

    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools, _pick(self.tool_choice), self.parallel_tool_calls)


def _pick(choice: Mode | ChatNamedTool | ChatAllowedTools | NamedTool | AllowedTools) -> Pick:
    return Pick(choice) if isinstance(choice, str) else choice.pick()
