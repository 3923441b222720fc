"""One server with two replicas."""

import asyncio
import json
import os
import re
import signal

import psutil
import pytest

from mmserve.drills.drill import run_drill
from mmserve.drills.scenarios import scenarios
from mmserve.drills.traffic import Streams
from tests import brake
from tests.checkpoints import picture
from tests.models.lora.making import make_adapter
from tests.parity.comparing import DEVICE
from tests.runner.parallel.traffic import SHORT, undisturbed
from tests.servers import generate_body, serve, signal_all
from tests.supervisor import rig
from tests.supervisor.streams import Stream

HEADER = "X-data-parallel-rank"


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    return make_adapter(checkpoint("llava"), tmp_path_factory.mktemp("adapters") / "one")


@pytest.fixture(scope="module")
def replicated(checkpoint, adapter):
    flags = ("--dp-size=2", "--dtype=float32", "--max-total-tokens=16384", "--image-decoders=2")
    flags += ("--max-running-requests=16", "--image-cache-tiles=8", "--max-lora-rank=8")
    flags += (f"--lora-dir={adapter.parent}", f"--inject-fault=exit:{rig.POISON['exit']}")
    with serve(checkpoint("llava"), *flags, device=DEVICE, standby=True) as server:
        yield server


@pytest.fixture
def server(replicated):
    replicated.wait_for(lambda info: len(info["standby_pids"]) == 2, seconds=120)
    yield replicated
    replicated.assert_everything_came_back()


def on_each(server, body):
    posts = (server.http.post("/generate", json=body, headers={HEADER: rank}) for rank in "01")
    return [response.json() for response in posts]


def of_each(server, field):
    return [state[field] for state in server.info()["internal_states"]]


def cached(answer):
    return answer["meta_info"]["cached_tokens"]


def test_the_replicas_split_the_memory_and_are_each_described(server):
    info, metrics = server.info(), server.metrics()
    assert (info["dp_size"], of_each(server, "dp_rank")) == (2, [0, 1])
    assert [[pid] for pid in info["engine_pids"]] == of_each(server, "engine_pids")
    assert metrics["mmserve_worker_ready"] == metrics["mmserve_standby_ready"] == 2
    assert metrics["vllm:cache_config_info", "16", "2048"] == 1
    if DEVICE == "cpu":
        allowed = 0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        assert sum(of_each(server, "memory_budget")) <= allowed


def test_a_prefix_is_found_where_it_is_until_all_caches_are_flushed(server):
    bodies = [generate_body(input_ids=[first, *range(32, 160)]) for first in (40, 41, 42)]
    assert [cached(server.post(body).json()) for body in bodies * 2] == [0] * 3 + [128] * 3
    assert sorted(map(cached, on_each(server, bodies[0]))) == [0, 128]
    assert server.http.post("/flush_cache").status_code == 200
    assert list(map(cached, on_each(server, bodies[0]))) == [0, 0]


def test_a_router_can_name_the_replica(server):
    body = generate_body(input_ids=list(range(50, 90)))
    assert list(map(cached, on_each(server, body))) == [0, 0]
    body = generate_body(input_ids=list(range(51, 90)), data_parallel_rank=1)
    assert [cached(server.post(body).json()) for _ in range(2)] == [0, 32]
    for value in ("2", "-1", "first", "0"):
        response = server.http.post("/generate", json=body, headers={HEADER: value})
        assert re.match(f"{HEADER}|data_parallel_rank", rig.error_of(response, 400))
    for value in (True, 1.5, [0]):
        assert "routed_dp_rank" in rig.error_of(server.post(body | {"routed_dp_rank": value}), 400)


def test_images_adapters_and_grammars_reach_every_replica(server, adapter):
    plain = generate_body("<image> What?", [picture(80, 60)])
    for _ in range(2):
        loading = {"lora_name": "one", "lora_path": adapter.name}
        assert server.post(loading, "/load_lora_adapter").status_code == 200
        first, second = on_each(server, plain | {"lora_path": "one"})
        assert (
            first["output_ids"] == second["output_ids"] != server.post(plain).json()["output_ids"]
        )
        assert server.post({"lora_name": "one"}, "/unload_lora_adapter").status_code == 200
    schema = {"json_schema": '{"enum": [[1, 2]]}', "ignore_eos": False, "max_new_tokens": 60}
    for answer in on_each(server, generate_body("Hello", sampling=schema)):
        assert json.loads(answer["text"]) == [1, 2]


def test_the_requests_of_a_killed_replica_go_on_in_the_other(server):
    answers = [server.post(body).json() for body in SHORT]
    since, victim = rig.Since(server), server.info()["internal_states"][1]
    streams = [Stream(server, body | {"data_parallel_rank": 1}, repeat=True) for body in SHORT]
    for stream in streams:
        stream.wait_for_more()
    with brake.held(after=1, asking=0):  # or all might be between two answers
        server.wait_for(lambda info: info["live_requests"] == len(streams))
        keeper = psutil.Process(*victim["keeper_pids"])
        keeper.kill()
        keeper.wait(120)  # or its worker might be replaced first, and then again
        signal_all(victim["standby_pids"] + victim["engine_pids"], signal.SIGKILL)
        server.wait_for(lambda _: since.restarts)
    assert server.http.get("/ready").status_code == 200
    for stream, answer in zip(streams, answers, strict=True):
        stream.wait_for_more()
        stream.leave()
        stream.wait_for_end().assert_follows(answer)
    assert since.restarts == 1
    assert since.rise("moved_requests") > 0
    assert len(since.entries("of replica 1 died")) == 1


def test_the_drill_kills_a_whole_replica(server):
    async def drill():
        chosen = [scenario for scenario in scenarios(2, 2, 1) if scenario.name == "replica"]
        return [result async for result in run_drill(server.url, chosen, Streams(2))]

    (result,) = asyncio.run(drill())
    assert (result.problems, result.bystanders_lost, result.worker_restarts) == ([], 0, 1)


def test_a_poison_request_costs_one_replica_two_workers_and_is_refused_by_both(server):
    before, poison = of_each(server, "engine_restarts"), rig.poisoned("exit", None, n=3)
    with undisturbed(server):
        assert "crashed the engine twice" in server.post(poison).text
    for answer in on_each(server, poison):
        assert answer["error"]["code"] == 422
    after = of_each(server, "engine_restarts")
    assert sorted(now - was for now, was in zip(after, before, strict=True)) == [0, 2]
