"""transformers' answers and settings, in the forms that tests compare with."""

from typing import NamedTuple

import pytest
import torch
import transformers
from packaging.version import Version

from mmserve.check import oracle
from mmserve.check.processors import pillow_processor
from tests.checkpoints.tokenizer import spelt

_ALIGNS_PADDLES_CORNERS = Version(transformers.__version__) < Version("5.27")  # as 5.17 does


class Reference(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    """Of each output token, over every row of the head."""
    prompt_logprobs: list[float | None]
    """Of each prompt token; the first has none."""


class Oracle(oracle.Oracle):
    def inputs(self, text, images=()):
        if self.config.model_type == "paddleocr_vl" and _ALIGNS_PADDLES_CORNERS:
            pytest.skip("this transformers stretches PaddleOCR-VL's positions wrongly")
        return super().inputs(spelt(text, self.config.model_type), images)

    @torch.inference_mode()
    def generate(self, text: str, images=(), max_new_tokens: int = 8) -> Reference:
        """Decode greedily, through EOS, among the ids that have a token."""
        inputs = self.inputs(text, images)
        prompt = inputs["input_ids"][0]
        step = self._stepper()
        scores = step(**inputs)
        prompt_logprobs = [None, *scores[:-1].gather(1, prompt[1:, None])[:, 0].tolist()]
        output_ids, logprobs = [], []
        for _ in range(max_new_tokens):
            token = scores[-1, : len(self.tokenizer)].argmax()
            output_ids.append(token.item())
            logprobs.append(scores[-1, token].item())
            scores = step(input_ids=token.view(1, 1))
        return Reference(prompt.tolist(), output_ids, logprobs, prompt_logprobs)


def saved_settings(folder) -> tuple[dict, dict, dict]:
    """The arguments of `read_family`."""
    return (
        transformers.AutoConfig.from_pretrained(folder).to_dict(),
        pillow_processor("CLIP").get_image_processor_dict(folder)[0],
        transformers.ProcessorMixin.get_processor_dict(folder)[0],
    )
