"""transformers as the judge of what a checkpoint should answer."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from mmserve.check.processors import load_processor


class Oracle:
    """`processor` is None for a text model. The weights are loaded when they are first needed."""

    def __init__(
        self, name: str | Path, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> None:
        self._name, self.dtype, self.device = name, dtype, device
        self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.processor = load_processor(name) if hasattr(self.config, "vision_config") else None
        self.tokenizer = (
            self.processor.tokenizer
            if self.processor
            else transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        )

    @cached_property
    def model(self) -> Any:
        loader = (
            transformers.AutoModelForImageTextToText
            if self.processor
            else transformers.AutoModelForCausalLM
        )
        model = loader.from_pretrained(
            self._name,
            dtype=self.dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # or it may fetch code from the Hub, and judge with that
        )
        return model.to(self.device).eval()

    def prompt(self, question: str, images: int) -> str:
        """One turn of a chat, if the model has a template."""
        writer, processor = self.processor or self.tokenizer, self.processor
        if not writer.chat_template:
            is_gemma3 = self.config.model_type == "gemma3"
            marker = processor and (processor.boi_token if is_gemma3 else processor.image_token)
            return f"{marker}\n" * images + question
        parts = [{"type": "image"}] * images + [{"type": "text", "text": question}]
        turn = {"role": "user", "content": parts if processor else question}
        return str(writer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False))

    def inputs(self, text: str, images: Sequence[Image] = ()) -> Any:
        """As in `apply_chat_template`, a text that starts with BOS does not get a second one."""
        bos = self.tokenizer.bos_token
        options = {"return_tensors": "pt", "add_special_tokens": not (bos and text.startswith(bos))}
        if not (images and self.processor):
            return self.tokenizer(text, **options).to(self.device)
        inputs = self.processor(text=text, images=[list(images)], **options)
        return inputs.to(device=self.device, dtype=self.dtype)

    def logprobs_along(self, text: str, images: Sequence[Image], output_ids: list[int]) -> Tensor:
        """The whole distribution before each token of a given answer."""
        return self.logprobs_after(self.inputs(text, images), output_ids)

    @torch.inference_mode()
    def logprobs_after(self, inputs: Any, output_ids: list[int]) -> Tensor:
        step = self._stepper()
        rows = [step(**inputs, logits_to_keep=1)]
        if len(output_ids) > 1:
            # With no pixels beside it, a generated image marker is a token like any other.
            rows.append(step(input_ids=torch.tensor([output_ids[:-1]], device=self.device)))
        return torch.cat(rows).cpu()

    def _stepper(self) -> Callable[..., Tensor]:
        """A function from further inputs to their logprobs, which remembers the earlier ones."""
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None  # or a text would get the last image's
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        past = transformers.DynamicCache(config=self.model.config)
        state = {"cache" if renamed else "past_key_values": past, "use_cache": True}
        return lambda **inputs: self.model(**inputs, **state).logits[0].float().log_softmax(-1)
