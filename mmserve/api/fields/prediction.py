"""OpenAI's `prediction`: text that much of the answer is expected to repeat."""

from typing import Annotated, Literal

from pydantic import Field

from mmserve.api.fields.parts import TextPart
from mmserve.api.fields.schema import ListOf, Schema

_MAX_PARTS = 1024


class Prediction(Schema):
    type: Literal["content"]
    content: str | Annotated[ListOf[TextPart], Field(max_length=_MAX_PARTS)]


def predicted_text(prediction: Prediction | str) -> str:
    content = prediction if isinstance(prediction, str) else prediction.content
    return content if isinstance(content, str) else "".join(part.text for part in content)
