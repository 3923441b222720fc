"""In 16 bits and through the CUDA graphs, we are about as near to fp32 as transformers is."""

import pytest
import torch

from tests.checkpoints import VISION_MODELS, Oracle, picture
from tests.parity.comparing import Case, ask
from tests.servers import serve

pytestmark = pytest.mark.gpu

DECODERS = "llama-mqa-tied", "qwen2", "qwen3", "gemma3-text"
MODELS = [(name, "bfloat16") for name in (*VISION_MODELS, *DECODERS)]


@pytest.mark.parametrize(("name", "dtype"), [*MODELS, ("llava-next", "float16")])
def test_our_rounding_error_is_like_that_of_transformers(checkpoint, name, dtype):
    folder, sizes = checkpoint(name), [(70, 84), (333, 97), (700, 840), (120, 90)] * 3
    cases = [
        Case(f"{n}: <image>\nWhat is this?", (picture(*size, n),))
        if name in VISION_MODELS
        else Case(f"{n}: " + "What is this? " * n)
        for n, size in enumerate(sizes)
    ]
    flags = (f"--dtype={dtype}", "--max-total-tokens=8192", "--max-running-requests=16")
    with serve(folder, *flags, device="cuda", standby=True) as server:
        answers = ask(server, cases[:1], 24, top_logprobs_num=20)
        answers += ask(server, cases[1:], 24, top_logprobs_num=20)

    exact, rounded = Oracle(folder), Oracle(folder, getattr(torch, dtype), "cuda")
    our_errors, their_errors = [], []
    for case, answer in zip(cases, answers, strict=True):
        top = answer["meta_info"]["output_top_logprobs"]
        ours = torch.tensor([[entry[0] for entry in entries] for entries in top])
        ids = torch.tensor([[entry[1] for entry in entries] for entries in top])
        truth = exact.logprobs_along(*case, answer["output_ids"]).gather(1, ids)
        theirs = rounded.logprobs_along(*case, answer["output_ids"]).gather(1, ids)
        our_errors.append(ours - truth)
        their_errors.append(theirs - truth)
    ours, theirs = (
        torch.cat(errors).square().mean().sqrt() for errors in (our_errors, their_errors)
    )
    print(f"RMS logprob error of {name} in {dtype}: ours {ours:.5f}, transformers {theirs:.5f}")
    assert ours <= 1.3 * theirs
