"""Several ranks give transformers' greedy tokens, as one process does."""

import subprocess
import sys

import pytest

from tests.checkpoints import TEXT_MODELS, VISION_MODELS, Oracle, picture
from tests.checkpoints.quantized import quantize
from tests.models.lora.making import make_adapter, oracle_with
from tests.parity.comparing import Case, assert_matches
from tests.runner.parallel.traffic import ONE_DEVICE
from tests.servers import serve
from tests.supervisor.streams import CONSTRAINED

TEXT = Case("A question that is long enough to fill a few pages of the cache, and a window?")
IMAGES = (
    Case("Look: <image>\nWhat is it?", (picture(120, 90),)),
    Case("<image> or <image>?", (picture(60, 170, 1), picture(56, 56, 2))),
)


def serve_on_ranks(folder, *flags, ranks=2):
    """Its steps are so small that a tower's work takes several."""
    sizes = ("--max-total-tokens=4096", "--max-running-requests=8", "--chunked-prefill-size=48")
    flags = (f"--tp-size={ranks}", "--dtype=float32", "--image-decoders=1", *sizes, *flags)
    return serve(folder, *flags, device=ONE_DEVICE)


@pytest.mark.parametrize("family", [*VISION_MODELS, *TEXT_MODELS])
def test_every_family(checkpoint, family):
    cases = (TEXT, *IMAGES) if family in VISION_MODELS else (TEXT,)
    with serve_on_ranks(checkpoint(family)) as server:
        assert_matches(server, Oracle(checkpoint(family)), *cases, tokens=6)
        assert server.info()["engine_restarts"] == 0


def test_ranks_agree_on_when_masks_came(checkpoint):
    sampling = CONSTRAINED["sampling_params"] | {"n": 3, "max_new_tokens": 80}
    body = CONSTRAINED | {"sampling_params": sampling}
    with serve(checkpoint("qwen3.5"), "--dtype=float32", device=ONE_DEVICE) as server:
        expected = [answer["output_ids"] for answer in server.post(body).json()]
    with serve_on_ranks(checkpoint("qwen3.5")) as server:
        for _ in range(2):  # first while the matchers start, so that some masks are late
            assert [answer["output_ids"] for answer in server.post(body).json()] == expected
        assert server.info()["engine_restarts"] == 0


def test_four_ranks_with_two_kv_heads_and_awq(checkpoint, tmp_path):
    folder, reference = quantize(checkpoint("qwen2"), "awq", tmp_path)
    with serve_on_ranks(folder, ranks=4) as server:
        assert_matches(server, Oracle(reference), TEXT)


def test_adapters_take_turns_in_one_slot_on_int4_with_act_order(checkpoint, tmp_path):
    folder, reference = quantize(checkpoint("llava-next"), "gptq-act-order", tmp_path)
    everything = {"modules_to_save": ["multi_modal_projector", "lm_head"], "r": 3, "use_dora": True}
    adapters = [str(make_adapter(reference, tmp_path / "a"))]
    adapters.append(str(make_adapter(reference, tmp_path / "b", 1, **everything)))
    with serve_on_ranks(folder, "--max-loras-per-batch=1", "--lora-paths", *adapters) as server:
        for adapter in (*adapters, None):
            oracle = oracle_with(reference, adapter)
            assert_matches(server, oracle, TEXT, IMAGES[0], lora_path=adapter)


def test_an_adapter_follows_reordered_heads_and_a_fused_mlp(checkpoint, tmp_path):
    folder = checkpoint("glm-ocr")
    adapter = str(make_adapter(folder, tmp_path, use_dora=True))
    with serve_on_ranks(folder, "--lora-paths", adapter) as server:
        assert_matches(server, oracle_with(folder, adapter), TEXT, IMAGES[0], lora_path=adapter)


NCCL_ALONE = """
import os, torch
from mmserve.models.spec import Shard
from mmserve.runner.parallel import group
from mmserve.runner.graphs import Graphs

device = torch.device("cuda", 0)
torch.cuda.set_stream(torch.cuda.Stream())
group.join(Shard(0, 1), device, True, os.memfd_create("rendezvous"))
assert group.is_on_nccl() and group.all_agree(7, device)
x, graphs = torch.zeros(8, dtype=torch.bfloat16, device=device), Graphs()
stage = lambda _: group.all_reduce(x.add_(1))
graphs.pending.append((stage, 0))
graphs.capture_next()
graphs.run(stage, 0)
print(x.sum().item(), flush=True)
os._exit(0)
"""


@pytest.mark.gpu
def test_nccl_starts_and_sums_inside_a_graph_which_is_all_that_one_gpu_can_show():
    run = subprocess.run([sys.executable, "-c", NCCL_ALONE], capture_output=True, timeout=120)
    assert run.stdout.split()[-1:] == [b"16.0"], run.stderr.decode()
