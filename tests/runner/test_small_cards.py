"""Real models' shapes on GPUs that are only described, and a start that loses its standby."""

from collections import Counter

import pytest
import torch

from benchmarks.write_models import read_shape, write_model
from mmserve import container
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.errors import NoStandby
from mmserve.models.loading.config import read_spec
from mmserve.models.model import Model
from mmserve.runner.division import Demand, divide
from mmserve.runner.memory import plan_memory
from mmserve.runner.store import _block_sizes
from mmserve.settings import Settings
from tests.checkpoints import picture
from tests.servers import generate_body, serve

GIB = 1 << 30
PHOTO = (4032, 3024)
POOLS = "weights", "image features", "penalty history", "KV cache", "recurrent states"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")

    def folder_of(name):
        if not (root / name).exists():
            shape = read_shape(name.removesuffix("+mtp"))
            if name.endswith("+mtp"):
                shape.files["config"]["text_config"]["mtp_num_hidden_layers"] = 1
            write_model(shape, root / name)
        return root / name

    return folder_of


@pytest.fixture
def plan(folder_of, monkeypatch):
    """Starts again without a standby when told to, as the server does."""
    monkeypatch.setattr("mmserve.runner.memory.select_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")

    def plan(name, gib, **flags):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(gib * GIB),) * 2)
        settings = Settings(load_format="dummy", dtype="bfloat16", **flags)
        model = Model(spec := read_spec(settings, folder_of(name)))
        try:
            made = plan_memory(settings, spec, model)
        except NoStandby:
            return plan(name, gib, no_standby=True, **flags)
        table = dict(made.table)
        stored = sum(table.get(pool, 0) for pool in POOLS)
        assert sum(_block_sizes(spec, made, model)) == pytest.approx(stored, rel=1e-5)
        assert sum(table.values()) <= made.budget_bytes
        return made, spec

    return plan


def has_standby(plan):
    return "standby worker" in dict(plan.table)


@pytest.mark.parametrize(
    ("name", "gib", "keeps_standby"),
    [("qwen3-vl-8b", 24, False), ("qwen3.5-9b", 24, False), ("qwen3-vl-2b", 12, True)],
)
def test_a_model_fits_the_card_that_people_buy_for_it(plan, name, gib, keeps_standby):
    made, spec = plan(name, gib)
    assert made.pages * PAGE_SIZE >= 16384 and made.rows >= 16
    assert has_standby(made) == keeps_standby
    photo = spec.vision.layout(PHOTO, "auto")
    assert photo.tokens == 126 * 94
    assert spec.vision.work(photo, 2).slots <= made.feature_tiles


def test_so_does_qwen3_5_with_its_head_for_drafts(plan):
    made, spec = plan("qwen3.5-9b+mtp", 24)
    assert spec.decoder.has_mtp
    assert made.pages * PAGE_SIZE >= 16384 and made.rows >= 16


def test_things_are_given_up_in_order_and_each_is_named(plan, caplog):
    signs = "0.95 of the GPU", "fewer images", "takes steps of", "tokens a request"
    given_up, standbys = [], []
    for gib in 34, 30.5, 29.5, 27, 25, 23:
        caplog.clear()
        made, _ = plan("qwen3-vl-8b", gib)
        said = [sign in caplog.text for sign in signs]
        assert said == sorted(said, reverse=True)
        assert said[-1] == (made.pages * PAGE_SIZE < 16384)
        given_up.append(sum(said))
        standbys.append(has_standby(made))
    assert given_up[:4] == [0, 1, 2, 3] and given_up[-1] == 4
    assert standbys == [True] * 4 + [False] * 2


def test_with_less_context_the_largest_image_that_is_accepted_still_has_room(plan):
    made, spec = plan("qwen3-vl-8b", 22)
    tokens = made.pages * PAGE_SIZE
    assert 4096 < tokens < 16384
    assert 0 <= made.feature_tiles * spec.vision.rows_per_tile - tokens < 256


def test_states_leave_room_for_snapshots_and_for_kv(plan):
    large, _ = plan("qwen3.5-9b", 80)
    assert large.rows == 256 and large.state_slots >= 1.5 * large.rows
    small, _ = plan("qwen3.5-9b", 40)
    table = dict(small.table)
    assert 16 < small.rows <= 2 * small.state_slots / 3 < 256
    assert table["recurrent states"] <= 1.01 * table["KV cache"]


def test_window_layers_get_fewer_pages_so_that_the_whole_context_fits(plan):
    made, spec = plan("gemma-4-e4b", 33)
    assert made.window_pages < made.pages and made.pages * PAGE_SIZE >= spec.context_length


def test_the_standby_has_room_to_warm_up_a_tower_that_is_larger_than_a_step(plan):
    made, spec = plan("llava-1.5-7b", 80, chunked_prefill_size=256)
    table = dict(made.table)
    own = sum(table[part] for part in ("inputs and logits", "CUDA graphs", "runtime"))
    assert table["standby worker"] - own >= Model(spec).tower.scratch_bytes(made.tower_tiles, 2)


def test_pages_that_only_name_prefixes_are_bounded_by_the_window_pool():
    """In Mistral every layer has a window. The full pool then takes only the host's memory."""
    context, window = 131072, 4096
    demand = Demand(4096, 4096 * context // PAGE_SIZE, context, window, most_tokens=2048)
    made = divide(10 * GIB, Counter(window=2 << 20), demand)
    assert made.window_pages == 5119
    assert made.pages == made.window_pages * context // window


def test_a_server_gives_up_its_standby_and_refuses_an_image_that_cannot_fit(checkpoint):
    one_process = f"--mem-fraction-static={(500 << 20) / container.memory()[0]}"
    flags = "--max-total-tokens=64", "--max-image-pixels=100000", one_process
    with serve(checkpoint("qwen3-vl"), *flags, standby=True) as server:
        assert "There will be no standby. Memory is too short" in server.log
        assert not server.info()["standby_pids"] and not server.info()["keeper_pids"]
        text = "<|vision_start|><|image_pad|><|vision_end|>"
        assert server.post(generate_body(text, [picture(40, 40)])).status_code == 200
        refusal = server.post(generate_body(text, [picture(300, 300)]))
        assert refusal.status_code == 400 and "--max-pixels" in refusal.text
