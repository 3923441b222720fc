"""A GPTQ model answered prompts of under 5 tokens, and aborted on longer ones."""

import pytest
import torch

from tests.checkpoints import Oracle
from tests.models.test_loading import change_config
from tests.parity.comparing import DEVICE, TOLERANCE
from tests.quantization.comparing import LENGTHS, ONE_STEP_EACH, errors, expected, served
from tests.quantized_checkpoints import quantize
from tests.servers import serve


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    folders = quantize(checkpoint("llama"), "gptq-act-order", tmp_path_factory.mktemp("gptq"))
    for folder in folders:
        change_config(folder, max_position_embeddings=4096)
    return folders


def test_gptq_is_right_at_every_token_count(folders):
    reference = Oracle(folders[1]).model
    with serve(folders[0], "--dtype=float32", *ONE_STEP_EACH, device=DEVICE) as server:
        for length in LENGTHS:
            tokens, logprobs = served(server, length)
            torch.testing.assert_close(
                logprobs, expected(reference, tokens), rtol=0, atol=TOLERANCE
            )
        server.assert_everything_came_back()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_our_rounding_error_is_like_that_of_transformers(folders, dtype):
    with serve(folders[0], f"--dtype={dtype}", *ONE_STEP_EACH, device="cuda") as server:
        answers = [served(server, length) for length in LENGTHS]
        assert "gives way" not in server.log
    exact, rounded = Oracle(folders[1]), Oracle(folders[1], getattr(torch, dtype), "cuda")
    for same_route in answers[:-1], answers[-1:]:
        ours, theirs = errors(same_route, exact.model, rounded.model)
        assert ours <= 1.5 * theirs
