"""The caches outlive a worker, as far as they verify, and the next standby comes from a spare."""

from signal import SIGKILL, SIGSTOP

import pytest

from tests.checkpoints import picture
from tests.supervisor.caches import partly_scribbled_on, sealed_answer
from tests.supervisor.rig import (
    POISON,
    TOWER_WIDTH,
    error_of,
    poisoned,
    send_signal,
    wait_for_standby,
    wait_for_successor,
    with_image,
)
from tests.supervisor.streams import HARMLESS, unharmed

PROMPT = list(range(95, 30, -1))


def cached_tokens(server, prompt):
    return sealed_answer(server, prompt)["meta_info"]["cached_tokens"]


def kill(server):
    return wait_for_successor(server, send_signal(server, "engine", SIGKILL))


def test_a_prompt_and_an_image_are_still_cached_after_a_kill(server):
    image = picture(77, 33)
    expected = server.generate("a <image>", [image], HARMLESS)
    cached_tokens(server, PROMPT)
    assert kill(server)["takeovers"][-1]["damaged"] == 0
    assert cached_tokens(server, PROMPT) == 64
    misses = server.metrics()["mmserve_image_cache_lookups_total", "miss"]
    server.generate("b <image>", [image], HARMLESS)
    assert server.metrics()["mmserve_image_cache_lookups_total", "miss"] == misses
    assert server.generate("a <image>", [image], HARMLESS)["output_ids"] == expected["output_ids"]


@pytest.mark.parametrize(
    "culprit",
    [poisoned("scribble", "culprit"), with_image(TOWER_WIDTH["scribble"], "culprit")],
    ids=["decoder", "tower"],
)
def test_a_scribble_changes_no_bystanders_tokens(server, undisturbed, since, culprit):
    with partly_scribbled_on(server), unharmed(server, undisturbed):
        error_of(server.post(culprit), 422)
    assert since.restarts == 2


def test_what_a_convict_wrote_is_dropped_but_not_what_it_read(server):
    shared, own = PROMPT[1:34], list(range(40, 90))
    cached_tokens(server, shared)
    late = {"logit_bias": {70: 100, POISON["exit"]: 50}, "frequency_penalty": 1}
    body = {"input_ids": shared + own, "sampling_params": late | {"max_new_tokens": 200}}
    error_of(server.post(body), 422)
    assert cached_tokens(server, shared + own) == 32


def test_a_flush_holds_though_its_worker_dies_before_reading_it(server):
    cached_tokens(server, PROMPT)
    worker = send_signal(server, "engine", SIGSTOP)
    assert server.http.post("/flush_cache").status_code == 200
    worker.kill()
    wait_for_successor(server, worker)
    assert cached_tokens(server, PROMPT) == 0
    wait_for_standby(server)
    kill(server)
    assert cached_tokens(server, PROMPT) == 64


def test_the_spare_becomes_the_standby_unless_it_has_died(server):
    spare = server.info()["spare_pids"]
    kill(server)
    assert wait_for_standby(server)["standby_pids"] == spare
    send_signal(server, "spare", SIGKILL)
    kill(server)
    wait_for_standby(server)
