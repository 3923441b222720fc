"""How far each quantised mode is from fp32, on real weights, through the server.

python -m benchmarks.quantization_error [DEVICE]

The fp32 server answers some questions, sampling at temperature 1. Each mode then scores those
answers. The int4 checkpoints are rounded to nearest, with none of GPTQ's or AWQ's calibration.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mmserve.models.loading.hub import fetch, fetch_weights
from mmserve.settings import DEFAULT_MODEL
from tests.checkpoints.quantized import quantize
from tests.servers import Server, data_url, serve

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "tides", "bread", "sorting a list in Python", "the Roman Empire", "vaccines", "chess"
PICTURES = sorted((Path(__file__).parents[1] / "assets").glob("*.png"))
ANSWERS, TOKENS = 24, 96

Question = dict[str, Any]


def text_questions() -> list[Question]:
    template = "<|im_start|>user\nTell me about {}.<|im_end|>\n<|im_start|>assistant\n"
    return [{"text": template.format(topic)} for topic in TOPICS]


def image_questions() -> list[Question]:
    text = "<|im_start|>User:<image>Describe this picture in detail.<end_of_utterance>\nAssistant:"
    images = [{"url": data_url(Image.open(path)), "detail": "low"} for path in PICTURES]
    return [{"text": text, "image_data": [image]} for image in images]


def answer(server: Server, questions: list[Question]) -> list[Question]:
    """Each question with an answer, as a prompt whose answer is to be scored."""
    asked = questions * (ANSWERS // len(questions))
    batch = {field: [question[field] for question in asked] for field in asked[0]}
    sampling = {"temperature": 1, "min_new_tokens": 8, "max_new_tokens": TOKENS}
    seeded = [sampling | {"sampling_seed": seed} for seed in range(len(asked))]
    return [
        question
        | {"text": question["text"] + reply["text"]}
        | {"logprob_start_len": reply["meta_info"]["prompt_tokens"] - 1}
        for question, reply in zip(
            asked, server.generate(**batch, sampling_params=seeded), strict=True
        )
    ]


def score(server: Server, prompts: list[Question]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each answer token's logprob, and the likeliest token in its place."""
    options = {"sampling": {"max_new_tokens": 0}, "return_logprob": True, "top_logprobs_num": 1}
    metas = [server.generate(**prompt, **options)["meta_info"] for prompt in prompts]
    logprobs = [entry[0] for meta in metas for entry in meta["input_token_logprobs"][1:]]
    likeliest = [top[0][1] for meta in metas for top in meta["input_top_logprobs"][1:]]
    return torch.tensor(logprobs), torch.tensor(likeliest)


def modes(folder: Path, scratch: Path) -> Iterator[tuple[str, Path, list[str]]]:
    yield "FP8", folder, ["--quantization=fp8"]
    yield "FP8 cache", folder, ["--kv-cache-dtype=fp8"]
    yield "FP8 and FP8 cache", folder, ["--quantization=fp8", "--kv-cache-dtype=fp8"]
    gptq, _ = quantize(folder, "gptq", scratch / "gptq")
    yield "int4, GPTQ format, symmetric groups of 128", gptq, []
    awq, _ = quantize(folder, "awq", scratch / "awq")
    yield "int4, AWQ format, asymmetric groups of 32", awq, []


def measure(name: str, questions: list[Question], device: str) -> None:
    folder, small = fetch(name), "--max-total-tokens=8192"
    fetch_weights(name, folder)
    with serve(folder, small, "--dtype=float32", device=device) as server:
        prompts = answer(server, questions)
        exact, exact_likeliest = score(server, prompts)
    print(f"{name}: {len(exact)} tokens, perplexity {(-exact.mean()).exp():.2f}")
    with tempfile.TemporaryDirectory() as scratch:
        for mode, checkpoint, flags in modes(folder, Path(scratch)):
            with serve(checkpoint, small, *flags, device=device) as server:
                logprobs, likeliest = score(server, prompts)
            rms = (logprobs - exact).square().mean().sqrt()
            agreement = (likeliest == exact_likeliest).float().mean()
            perplexity = (-logprobs.mean()).exp()
            print(f"| {mode} | {rms:.3f} | {agreement:.1%} | {perplexity:.2f} |", flush=True)


def main(device: str = "cpu") -> None:
    measure(TEXT_MODEL, text_questions(), device)
    measure(DEFAULT_MODEL, image_questions(), device)


if __name__ == "__main__":
    main(*sys.argv[1:])
