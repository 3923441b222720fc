"""Naming adapters, waiting for a slot, and loading and unloading while serving."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mmserve.errors import StartupError
from tests import brake
from tests.models.lora.making import make_adapter
from tests.parity.comparing import DEVICE
from tests.servers import generate_body, serve

PROMPT = "A question that is long enough to fill a few pages of the cache?"
LONG = {"max_new_tokens": 200}


@pytest.fixture(scope="module")
def root(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["allowed/one", "allowed/two", "lr=1e-4"]):
        make_adapter(checkpoint("llama"), root / name, seed)
    (root / "allowed" / "link").symlink_to(root / "lr=1e-4")
    make_adapter(checkpoint("llama"), root / "allowed/dora", use_dora=True)
    make_adapter(checkpoint("llama"), root / "allowed/head", modules_to_save=["lm_head"])
    return root


@pytest.fixture(scope="module")
def server(checkpoint, root):
    flags = ["--lora-paths", f"first={root}/allowed/one", root / "lr=1e-4"]
    flags += [f"--lora-dir={root}/allowed", "--max-loras-per-batch=1", "--served-model-name=tiny"]
    flags += [
        "--max-loaded-loras=3",
        "--dtype=float32",
        "--max-total-tokens=16384",
        "--max-running-requests=8",
    ]
    with serve(checkpoint("llama"), *flags, device=DEVICE) as server:
        yield server


def answer(server, adapter):
    return server.generate(PROMPT, lora_path=adapter)["output_ids"]


def test_a_request_cannot_name_two_adapters(server, root):
    def ask(model):
        body = {"prompt": PROMPT, "max_tokens": 1, "model": model, "lora_path": "first"}
        return server.post(body, "/v1/completions").json()

    assert [ask(model)["model"] for model in ("tiny", "first", "default")] == ["first"] * 3
    assert ask(str(root / "lr=1e-4"))["param"] == "lora_path"


def test_the_sdk_picks_an_adapter_by_model(server, root):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)

    def chat(model):
        messages = [{"role": "user", "content": PROMPT}]
        return client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=12
        )

    names = ["tiny", "first", str(root / "lr=1e-4")]
    assert [model.id for model in client.models.list()] == names
    replies = [chat(name) for name in names]
    assert [reply.model for reply in replies] == names
    assert len({reply.choices[0].message.content for reply in replies}) == 3
    assert chat("tiny:first").choices == chat("base:first").choices == replies[1].choices

    greedy = {"temperature": 0, "extra_body": {"ignore_eos": True}}
    for name, reply in zip(names[:2], replies, strict=False):
        completion = client.completions.create(model=name, prompt=PROMPT, max_tokens=8, **greedy)
        raw = server.generate(PROMPT, lora_path=None if name == "tiny" else name)
        assert (completion.model, completion.choices[0].text) == (name, raw["text"])
        response = client.responses.create(
            model=name, input=PROMPT, max_output_tokens=12, temperature=0
        )
        assert (response.model, response.output_text) == (name, reply.choices[0].message.content)
    for misspelt in ("frist", "tiny:frist"):
        with pytest.raises(openai.BadRequestError, match="model: there is no adapter 'frist'"):
            chat(misspelt)


def test_a_request_names_only_what_is_registered(server, root):
    assert answer(server, f"{root}/allowed/one") == answer(server, "first") != answer(server, None)
    refusal = server.post(generate_body([PROMPT] * 2, lora_path=[None, f"{root}/allowed/two"]))
    assert refusal.status_code == 400
    assert refusal.json()["error"]["message"].startswith("lora_path[1]: there is no adapter")
    assert server.post(generate_body([PROMPT] * 2, lora_path=["first"])).status_code == 400


@brake.held()
def test_waiting_for_a_slot_holds_up_no_base_request(server, root):
    other = str(root / "lr=1e-4")
    expected = {name: answer(server, name) for name in (other, None)}
    holder = server.events(generate_body([PROMPT] * 4, sampling=LONG, lora_path="first"))
    next(holder)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(answer, server, other)
        server.wait_for(lambda info: info["waiting_requests"] == 1)
        assert answer(server, None) == expected[None]
        assert not waiter.done()
        holder.close()
        assert waiter.result() == expected[other]
    server.assert_everything_came_back()


def test_new_weights_under_an_old_name_share_no_cache(server):
    answers = []
    for prefix, path in ("", "one"), ("/v1", "two"):
        loaded = server.post({"lora_name": "x", "lora_path": path}, f"{prefix}/load_lora_adapter")
        assert loaded.text.startswith("Success") if prefix else loaded.json()["success"]
        answers.append(server.generate(PROMPT, lora_path="x", cache_salt="this test's own"))
        assert server.post({"lora_name": "x"}, f"{prefix}/unload_lora_adapter").status_code == 200
    assert answers[0]["output_ids"] == answer(server, "first") != answers[1]["output_ids"]
    assert answers[1]["meta_info"]["cached_tokens"] == 0


@brake.held()
def test_unloading_waits_for_running_requests(server):
    server.post({"lora_name": "y", "lora_path": "two"}, "/load_lora_adapter").raise_for_status()
    one_more = server.post({"lora_name": "z", "lora_path": "two"}, "/load_lora_adapter")
    assert "(--max-loaded-loras)" in one_more.json()["error_message"]
    stream = server.events(generate_body([PROMPT] * 4, sampling=LONG, lora_path="y"))
    next(stream)
    with ThreadPoolExecutor() as pool:
        unloading = pool.submit(server.post, {"lora_name": "y"}, "/unload_lora_adapter")
        server.wait_for(lambda _: len(server.http.get("/v1/models").json()["data"]) == 3)
        assert server.post(generate_body(PROMPT, lora_path="y")).status_code == 400
        assert not unloading.done()
        brake.release()
        *_, last = stream
        assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 200}
        assert "y" not in unloading.result().json()["loaded_adapters"]


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        *[
            ("z", path, "not a folder inside")
            for path in ("../lr=1e-4", "link", "some/name", "a\0")
        ],
        ("first", "two", "is taken"),
        ("tiny", "two", "is taken"),
        ("z", "dora", "started with --lora-extras dora"),
        ("z", "head", "started with --lora-extras lm_head"),
    ],
)
def test_loads_that_are_refused(server, name, path, message):
    refusal = server.post({"lora_name": name, "lora_path": path}, "/load_lora_adapter")
    assert refusal.status_code == 400
    assert message in refusal.json()["error_message"]
    assert len(refusal.json()["loaded_adapters"]) == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-lora-rank=4", "has rank 8, but the limit is 4 (--max-lora-rank)"),
        ("--lora-extras=head", "--lora-extras takes dora, embed_tokens, lm_head, but not head"),
    ],
)
def test_a_bad_adapter_or_flag_stops_the_start(checkpoint, root, capsys, flag, message):
    flags = (f"--lora-paths={root}/allowed/one", flag)
    with pytest.raises(StartupError), serve(checkpoint("llama"), *flags):
        pass
    assert message in capsys.readouterr().out
