"""How a conversation's prompt ends, in vLLM's words."""

from mmserve.api.fields.schema import Schema
from mmserve.errors import InvalidRequest
from mmserve.text.conversation import Chat, Turn


class Ending(Schema):
    add_generation_prompt: bool | None = None
    """The answer opens a new turn, which is the default."""
    continue_final_message: bool = False
    """The answer continues the last message."""

    def ended(self, turns: list[Turn]) -> Chat:
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues and opens:
            raise InvalidRequest("continue_final_message", "needs add_generation_prompt false")
        if continues and turns[-1].parts[-1] is None:
            raise InvalidRequest("continue_final_message", "needs the last message to end in text")
        return Chat(turns, not continues if opens is None else opens, continues)
