"""Has a server answer some cases, and then measures how far transformers agrees."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
import torch

from mmserve.check.cases import Case
from mmserve.check.oracle import Oracle
from mmserve.client.replies import CallFailed, error_reason
from mmserve.errors import StartupError
from mmserve.launcher import launch
from mmserve.models.loading.hub import fetch, read_json
from mmserve.models.loading.original_llava import is_original

_LIKELIEST = 5


class Agreement(NamedTuple):
    case: str
    answer: str
    prompt_tokens: int
    expected_prompt_tokens: int
    same_tokens: int
    """Those of the answer that transformers would have chosen too, after the ones before."""
    mean_difference: float
    """Of the logprobs of the likeliest tokens, at each place of the answer."""
    largest_difference: float

    def holds(self, tolerance: float) -> bool:
        is_same_prompt = self.prompt_tokens == self.expected_prompt_tokens
        return is_same_prompt and self.mean_difference <= tolerance


def open_reference(name: str) -> Oracle:
    if is_original(read_json(fetch(name) / "config.json")):
        raise StartupError(
            f"transformers cannot run {name}, which is in the LLaVA authors' format. Check it "
            "against its conversion, as in: mmserve check liuhaotian/llava-v1.6-mistral-7b "
            "--reference llava-hf/llava-v1.6-mistral-7b-hf"
        )
    with _blaming_transformers():
        return Oracle(name)


def measure(
    flags: Sequence[str], oracle: Oracle, cases: Sequence[Case], tokens: int
) -> tuple[str, list[Agreement]]:
    """Returns the dtype that both ran in, too. The server ends before transformers loads."""
    with _blaming_transformers():
        prompts = [oracle.prompt(case.question, len(case.images)) for case in cases]
    with (
        launch(flags) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http,
    ):
        plan = http.get("/server_info").json()
        answers = [_ask(http, *each, tokens) for each in zip(cases, prompts, strict=True)]
    oracle.dtype, oracle.device = getattr(torch, plan["dtype"]), plan["device"]
    # Without cuDNN, whose convolutions would round float32 to ten bits.
    with _blaming_transformers(), torch.backends.cudnn.flags(enabled=False):
        found = [_compare(oracle, *each) for each in zip(cases, prompts, answers, strict=True)]
    return plan["dtype"], found


def _ask(http: httpx.Client, case: Case, prompt: str, tokens: int) -> dict[str, Any]:
    body = {
        "text": prompt,
        "image_data": case.data_urls(),
        "sampling_params": {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens},
        "return_logprob": True,
        "top_logprobs_num": _LIKELIEST,
    }
    try:
        response = http.post("/generate", json=body)
    except httpx.HTTPError as error:
        raise CallFailed(f"{case.name}: the server did not answer: {error!r}") from error
    if not response.is_success:
        raise CallFailed(f"{case.name}: {error_reason(response.content)}")
    return dict(response.json())


def _compare(oracle: Oracle, case: Case, prompt: str, answer: dict[str, Any]) -> Agreement:
    ids, meta = answer["output_ids"], answer["meta_info"]
    top = meta["output_top_logprobs"]
    ours, likeliest = (torch.tensor([[e[part] for e in place] for place in top]) for part in (0, 1))
    theirs = oracle.logprobs_along(prompt, case.images, ids)
    differences = (ours - theirs.gather(1, likeliest)).abs()
    chosen = theirs[:, : len(oracle.tokenizer)].argmax(1)
    return Agreement(
        case=case.name,
        answer=answer["text"],
        prompt_tokens=meta["prompt_tokens"],
        expected_prompt_tokens=oracle.inputs(prompt, case.images)["input_ids"].numel(),
        same_tokens=int((chosen == torch.tensor(ids)).sum()),
        mean_difference=float(differences.mean()),
        largest_difference=float(differences.max()),
    )


@contextmanager
def _blaming_transformers() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        raise StartupError(
            f"transformers cannot run the model, so nothing was compared ({reason}). "
            "--reference names another copy of it, such as one that is not quantised"
        ) from error
