"""transformers as the judge of what a checkpoint should answer."""

import inspect
from typing import NamedTuple

import torch
import transformers

from tests.checkpoints.processors import load_processor
from tests.checkpoints.tokenizer import spelt


class Reference(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    """Of each output token, over every row of the head."""
    prompt_logprobs: list[float | None]
    """Of each prompt token; the first has none."""


class Oracle:
    """What transformers makes of a checkpoint. `processor` is None for a text model."""

    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        if hasattr(config, "vision_config"):
            self.processor = load_processor(folder)
            self.tokenizer = self.processor.tokenizer
            loader = transformers.AutoModelForImageTextToText
        else:
            self.processor = None
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            loader = transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=dtype).to(device).eval()

    def inputs(self, text: str, images=()):
        """As in `apply_chat_template`, a text that starts with BOS does not get a second one."""
        text, bos = spelt(text, self.model.config.model_type), self.tokenizer.bos_token
        options = {"return_tensors": "pt", "add_special_tokens": not (bos and text.startswith(bos))}
        if not images:
            return self.tokenizer(text, **options).to(self.model.device)
        inputs = self.processor(text=text, images=[list(images)], **options)
        return inputs.to(device=self.model.device, dtype=self.model.dtype)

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
            # With no pixels beside it, a generated image marker is a token like any other.
            scores = step(input_ids=token.view(1, 1))
        return Reference(prompt.tolist(), output_ids, logprobs, prompt_logprobs)

    @torch.inference_mode()
    def logprobs_along(self, text: str, images, output_ids: list[int]) -> torch.Tensor:
        """The whole distribution before each token of a given answer."""
        step = self._stepper()
        rows = [step(**self.inputs(text, images))[-1:]]
        if len(output_ids) > 1:
            rows.append(step(input_ids=torch.tensor([output_ids[:-1]], device=self.model.device)))
        return torch.cat(rows).cpu()

    def _stepper(self):
        """A function from further inputs to their logprobs, which remembers the earlier ones."""
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None  # or a text would get the last image's
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        past = transformers.DynamicCache(config=self.model.config)
        state = {"cache" if renamed else "past_key_values": past, "use_cache": True}
        return lambda **inputs: self.model(**inputs, **state).logits[0].float().log_softmax(-1)
