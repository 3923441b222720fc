"""One Engine in the test's own process. The last test closes it."""

import asyncio
import io
import os
import pickle
import signal
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from mmserve import Convicted, Engine, InvalidRequest, StartupError, Unavailable
from mmserve.client.bodies import data_url
from mmserve.library.images import image_source
from mmserve.request import Source
from mmserve.settings import Settings
from tests import brake
from tests.api.traffic import NO_POISON, POISON, POISON_ID
from tests.checkpoints import picture
from tests.cli.commands import HOUSE
from tests.models.lora.making import make_adapter
from tests.supervisor.rig import wait_until
from tests.vision import pdfs

SHORT = {"temperature": 0, "ignore_eos": True, "max_tokens": 6} | NO_POISON
ENDLESS = SHORT | {"max_tokens": 1900, "logit_bias": {0: 100}}


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    adapter = make_adapter(checkpoint("llava"), tmp_path_factory.mktemp("adapter"), strength=2)
    options = {"lora_paths": [f"tuned={adapter}"], "inject_fault": [f"nan:{POISON_ID}"]}
    options |= {"device": "cpu", "no_standby": True, "image_decoders": 1, "watchdog_timeout": 600}
    options |= {"tool_call_parser": "hermes"}
    with Engine(checkpoint("llava"), max_total_tokens=8192, **options) as engine:
        yield engine


@pytest.fixture
def generations(engine, monkeypatch):
    """The journal's entries for the test's calls."""
    supervisor, seen = engine._host.service.supervisor, []
    start = supervisor.start

    def watched(*arguments):
        call = start(*arguments)
        seen.extend(call.generations)
        return call

    monkeypatch.setattr(supervisor, "start", watched)
    return seen


def assert_aborted(engine, generations, count=1):
    wait_until(lambda: not engine._host.service.quota.requests)
    assert [generation.finish.reason for generation in generations] == ["abort"] * count


def hint_of(engine, generation):
    hint, tokenizer = generation.prepared.request.hint, engine._host.service.checkpoint.tokenizer
    return hint and (hint.source, tokenizer.decode(array("i", hint.tokens).tolist()))


def seen_in(engine, image):
    answer = engine.chat("What?", images=image, **SHORT)
    return answer.token_ids, pytest.approx(answer.logprobs, abs=1e-4)


def closed_before_it_was_read():
    with Image.open(HOUSE) as image:
        return image


def assert_same_picture(engine, first, second):
    answer = engine.chat("What?", images=first, **SHORT)
    assert (answer.token_ids, answer.logprobs) == seen_in(engine, second)


def test_a_prediction_is_counted(engine):
    options = SHORT | {"allowed_token_ids": engine.tokenize("abcdef")}
    text = engine.generate("Hi", **options).text
    for prediction in (f"{text}12", {"type": "content", "content": f"{text}12"}):
        answer = engine.generate("Hi", prediction=prediction, **options)
        counts = answer.accepted_prediction_tokens, answer.rejected_prediction_tokens
        assert (answer.text, counts) == (text, (6, 2))


def test_answers_share_a_long_prediction_and_the_engine_gets_only_its_start(
    engine, generations, monkeypatch
):
    monkeypatch.setattr("mmserve.intake.hints._MOST_TOKENS", 3)
    answers = engine.generate("Hi", prediction="12345", n=2, **SHORT)
    assert [each.rejected_prediction_tokens for each in answers] == [5, 5]
    assert [hint_of(engine, each) for each in generations] == [(Source.PREDICTION, "123")] * 2
    first, second = (each.prediction._predicted for each in generations)
    assert first is second


def test_a_text_layer_is_the_hint_of_a_long_answer(engine, generations):
    document, long = pdfs.numbered(2), SHORT | {"max_tokens": 33}
    engine.chat("Read.", images=document, **SHORT)
    answer = engine.chat("Read.", images=document, **long)  # its pages are not decoded again
    engine.chat("Read.", images=document, mm_processor_kwargs={"pages": 2}, **long)
    engine.chat("Read.", images=document, prediction="Other", **long)
    engine.chat("Read.", images=pdfs.pdf(pdfs.box(0, 0, 9, 9)), **long)
    assert [hint_of(engine, each) for each in generations] == [
        None,
        (Source.TEXT_LAYER, "Page 1 Page 2"),
        (Source.TEXT_LAYER, "Page 2"),
        (Source.PREDICTION, "Other"),
        None,
    ]
    assert answer.accepted_prediction_tokens == answer.rejected_prediction_tokens == 0


def test_every_form_of_an_image_gives_one_answer(engine):
    content = HOUSE.read_bytes()
    for image in (str(HOUSE), content, [bytearray(content)], data_url(content, "a.png")):
        assert_same_picture(engine, HOUSE, image)
    with pytest.raises(AssertionError):
        assert_same_picture(engine, HOUSE, Image.new("RGB", (40, 40), "red"))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF"), ("I;16", "PNG")],
)
def test_a_pil_image_is_seen_as_its_file_is(engine, mode, format):
    noise = np.random.default_rng(0).bytes(48 * 32 * 4)
    image, exif, file = Image.frombytes(mode, (48, 32), noise), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # lying on its side
    image.save(file, format, exif=exif, **({"transparency": 3} if mode == "P" else {}))
    assert_same_picture(engine, Image.open(file), file.getvalue())


def test_arrays_file_objects_and_cells_are_images_wherever_one_goes(engine):
    content = HOUSE.read_bytes()
    expected = seen_in(engine, HOUSE)
    with HOUSE.open("rb") as file, Image.open(HOUSE) as image:
        for form in np.asarray(image.convert("RGB")), file, {"bytes": content, "path": "gone.png"}:
            assert_same_picture(engine, form, HOUSE)
            answer = engine.chat([{"role": "user", "content": [form, "What?"]}], **SHORT)
            assert (answer.token_ids, answer.logprobs) == expected
    assert_same_picture(engine, {"bytes": None, "path": str(HOUSE)}, HOUSE)


def test_a_pdf_goes_wherever_an_image_goes(engine, tmp_path):
    (path := tmp_path / "letter.pdf").write_bytes(content := pdfs.numbered(2))
    expected = seen_in(engine, [pdfs.pdf(pdfs.text(f"Page {n}", size=48)) for n in (1, 2)])
    assert seen_in(engine, pdfs.numbered(1))[1] != expected[1]
    for form in path, content, io.BytesIO(content), {"bytes": content, "path": None}:
        for answer in (
            engine.chat("What?", images=form, **SHORT),
            engine.chat([{"role": "user", "content": [form, "What?"]}], **SHORT),
        ):
            assert (answer.token_ids, answer.logprobs) == expected


def test_a_pdfs_pages_and_resolution_are_chosen(engine):
    def logprobs(content, **chosen):
        options = SHORT | {"images": content, "mm_processor_kwargs": chosen}
        return engine.generate("<image><image>What?", **options).logprobs

    last_two = pdfs.pdf(*(pdfs.text(f"Page {n}", size=48) for n in (2, 3)))
    expected = pytest.approx(logprobs(last_two), abs=1e-4)
    for pages in "2-", (2, 3), range(2, 4), np.array([2, 3]):
        assert logprobs(pdfs.numbered(3), pages=pages) == expected
    assert logprobs(pdfs.numbered(3), pages="1-2") != expected
    assert logprobs(last_two, dpi=2) != expected
    with pytest.raises(InvalidRequest, match=r"images\[0\]: .*asks for page 3"):
        logprobs(last_two, pages=3)


def test_json_in_a_message_cannot_name_a_file(engine):
    for cell in {"path": str(HOUSE)}, {"bytes": None, "path": str(HOUSE)}:
        for content in cell, [cell]:
            with pytest.raises(InvalidRequest, match="cell without bytes"):
                engine.chat([{"role": "user", "content": content}])


def test_every_way_of_asking_gives_one_answer(engine):
    expected = engine.chat("What?", images=[HOUSE], **SHORT)
    assert expected.finish_reason == "length"
    assert 0 < expected.image_tokens < expected.prompt_tokens
    url = {"type": "image_url", "image_url": {"url": data_url(HOUSE.read_bytes(), "a.png")}}
    for content in ([HOUSE, "What?"], (url, {"type": "text", "text": "What?"})):
        answer = engine.chat([{"role": "user", "content": content}], **SHORT)
        assert answer.token_ids == expected.token_ids
    stream = engine.stream_chat("What?", images=[HOUSE], **SHORT)
    assert "".join(stream) == stream.answer.text == expected.text
    with pytest.raises(RuntimeError, match="only once"):
        list(stream)

    async def as_in_a_notebook():
        arguments = {"images": [HOUSE], **SHORT}
        assert engine.chat("What?", **arguments).text == expected.text
        assert (await engine.achat("What?", **arguments)).text == expected.text
        assert "".join([p async for p in engine.stream_chat("What?", **arguments)]) == expected.text
        raw = await engine.agenerate("<image>A", **arguments)
        assert "".join(engine.stream_generate("<image>A", **arguments)) == raw.text

    asyncio.run(as_in_a_notebook())


def test_images_go_before_the_last_question(engine):
    first, second, third = (picture(40, 40, seed) for seed in range(3))

    def ask(last, **options):
        roles, contents = ("user", "assistant", "user"), ([first, "What?"], "A cat", last)
        turns = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        return engine.chat(turns, **options, **SHORT).logprobs

    given_apart = pytest.approx(ask(["And?", third], images=second), abs=1e-4)
    assert ask([second, "And?", third]) == given_apart != ask([third, "And?", second])


def test_detail_holds_for_every_image_that_states_none(engine, monkeypatch):
    service, details = engine._host.service, []

    def noting(raws, lease, submit=service.submit):
        details.extend(image.detail for image in raws[0].images)
        return submit(raws, lease)

    monkeypatch.setattr(service, "submit", noting)
    url = data_url(HOUSE.read_bytes(), "a.png")
    forms = url, {"url": url}, {"url": url, "detail": "high"}
    content = [HOUSE, *({"type": "image_url", "image_url": form} for form in forms)]
    content += [{"type": "file", "file": {"file_data": url}}]
    engine.chat([{"role": "user", "content": content}], images=HOUSE, detail="low", **SHORT)
    assert details == ["low"] * 4 + ["auto", "low"]

    details.clear()
    high = {"type": "input_image", "image_url": url, "detail": "high"}
    content = [high, {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]
    content += [{"type": "file", "file": {"file_data": url, "detail": "auto"}}]
    engine.chat([{"role": "user", "images": [url], "content": content}], detail="low", **SHORT)
    assert details == ["low", "auto", "auto", "auto"]


def test_a_file_takes_no_more_memory_than_its_size():
    assert image_source(HOUSE, "image", Settings(max_body_bytes=2**60)) == HOUSE.read_bytes()


def test_generate_continues_token_ids(engine):
    whole = engine.generate([5, 6, 7], **SHORT).token_ids
    rest = engine.generate(np.array([5, 6, 7, *whole[:2]]), **SHORT | {"max_tokens": 4})
    assert rest.token_ids == whole[2:]


def test_a_salt_parts_the_caches(engine):
    for call in (engine.chat, engine.generate):
        answers = [call("So long " * 20, cache_salt=salt, **SHORT) for salt in "aab"]
        assert [answer.cached_tokens > 0 for answer in answers] == [False, True, False]


def test_an_answer_follows_a_grammar(engine):
    assert engine.chat("Hi", json_schema={"enum": ["yes", "no"]}).text.strip() in ('"yes"', '"no"')
    assert engine.generate("Hi", regex="[0-9]{3}").text.isdigit()


def test_a_chat_calls_tools_and_takes_their_results(engine):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    asked = {"tools": tools, "parallel_tool_calls": False, "temperature": 0} | NO_POISON
    answer = engine.chat("Hi", tool_choice="required", **asked)
    (call,) = answer.tool_calls
    assert (answer.text, answer.finish_reason) == ("", "tool_calls")
    assert call["function"] == {"name": "clock", "arguments": "{}"}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": answer.tool_calls},
        {"role": "tool", "tool_call_id": call["id"], "content": ["It shows", HOUSE]},
    ]
    assert engine.chat(messages, max_tokens=2, **asked).image_tokens  # auto, thanks to the option
    with pytest.raises(InvalidRequest, match="tools: is not an option"):
        engine.generate("Hi", tools=tools)


def test_an_adapter_is_picked_by_name(engine):
    for call in (engine.chat, engine.generate):
        assert call("Hi", adapter="tuned", **SHORT).token_ids != call("Hi", **SHORT).token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"max_new_tokens": 3}, "max_new_tokens"),
        ("Hi", {"max_tokens": 10**6}, "max_tokens"),
        ("Hi", {"n": 0}, "n"),
        ("Hi", {"choice": []}, "choice"),
        ("Hi", {"choice": ["a"], "regex": "b"}, "choice"),
        ("Hi", {"top_logprobs": 21}, "top_logprobs"),
        ("Hi", {"prompt_logprobs": -1}, "prompt_logprobs"),
        ("Hi", {"logprob_token_ids": [10**6]}, "logprob_token_ids"),
        ("Hi", {"allowed_token_ids": []}, "allowed_token_ids"),
        ("Hi", {"stop": {"a"}}, "stop"),
        ("Hi", {"adapter": "other"}, "adapter"),
        ("Hi", {"images": [HOUSE, b"broken"]}, "images[1]"),
        ("Hi", {"images": "no such file.png"}, "images[0]"),
        ("Hi", {"images": np.zeros((4, 4, 3))}, "images[0]"),
        ("Hi", {"images": Image.open(io.BytesIO(HOUSE.read_bytes()[:200]))}, "images[0]"),
        ("Hi", {"images": closed_before_it_was_read()}, "images[0]"),
        ([{"role": "user", "content": [7]}], {"images": HOUSE}, "messages[0].content[0]"),
        ("\ud800", {}, "messages"),
        (["Hi"], {}, "messages"),
        ([{"role": "user", "prompt": "Hi"}], {}, "messages[0].content"),
        ([{"role": "user", "content": ["Hi", b""]}], {}, "messages[0].content[1]"),
        ([{"role": "system", "content": "Hi"}], {"images": HOUSE}, "images"),
    ],
)
def test_a_bad_argument_is_named(engine, prompt, options, field):
    with pytest.raises(InvalidRequest) as caught:
        engine.chat(prompt, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.field, str(copy)) == (caught.type, field, str(caught.value))


@pytest.mark.parametrize(
    "options",
    [{"port": 1}, {"lora_dir": "."}, {"drain_timeout": 9}, {"devise": "cpu"}, {"tp_size": 0}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(StartupError, match=f"^{min(options)}"):
        Engine("unused", **options)


def test_a_model_without_video_refuses_it(engine):
    with pytest.raises(InvalidRequest, match=r"videos\[0\]: .* takes no videos"):
        engine.chat("Hi", videos=[[HOUSE]])


def test_a_poisonous_call_fails_alone(engine):
    expected = engine.generate("Hi", **SHORT).token_ids
    with ThreadPoolExecutor(5) as pool:
        prompts = ["Hi", "Hi", POISON, "Hi", "Hi"]
        calls = [pool.submit(engine.generate, prompt, **SHORT) for prompt in prompts]
    assert isinstance(calls.pop(2).exception(), Convicted)
    assert [call.result().token_ids for call in calls] == [expected] * 4
    with pytest.raises(Convicted):
        list(engine.stream_generate(POISON, **SHORT))


@brake.held()
def test_leaving_a_loop_aborts(engine, generations):
    stream = engine.stream_generate("Hi", **ENDLESS)
    for _ in stream:
        break
    assert_aborted(engine, generations)


@brake.held()
def test_leaving_a_loop_aborts_every_answer(engine, generations):
    for _ in engine.stream_generate("Hi", n=3, **ENDLESS):
        break
    assert_aborted(engine, generations, count=3)


@brake.held()
def test_leaving_an_async_loop_aborts(engine, generations):
    async def leave():
        async for _ in engine.stream_generate("Hi", **ENDLESS):
            break
        await asyncio.to_thread(assert_aborted, engine, generations)

    asyncio.run(leave())


@brake.held()
def test_cancelling_aborts(engine, generations):
    async def cancel():
        task = asyncio.create_task(engine.agenerate("Hi", **ENDLESS))
        await asyncio.to_thread(wait_until, lambda: generations)
        task.cancel()
        await asyncio.to_thread(assert_aborted, engine, generations)

    asyncio.run(cancel())


@brake.held()
def test_ctrl_c_aborts(engine, generations):
    def interrupt():
        wait_until(lambda: generations and generations[0].tokens)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & ignores it
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate("Hi", **ENDLESS)
    signal.signal(signal.SIGINT, handler)
    assert_aborted(engine, generations)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_refused_and_leaves_the_engine_alone(engine):
    if not (pid := os.fork()):
        try:
            engine.close()
            engine.generate("Hi", **SHORT)
        except Unavailable:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert engine.generate("Hi", **SHORT).token_ids


@brake.held()
def test_closing_fails_running_calls_and_ends_every_process(engine):
    """It comes last, since it closes the engine that all share."""
    service = engine._host.service
    children = [
        service.fleet.managers[0].worker.pid,
        *service.decoders.pids,
        *service.grammars.pids,
    ]
    pieces = iter(engine.stream_generate("Hi", **ENDLESS))
    next(pieces)
    engine.close()
    assert not any(map(psutil.pid_exists, children))
    assert not [f for f in Path("/proc/self/fd").iterdir() if "mmserve-adapter" in f.resolve().name]
    with pytest.raises(Unavailable):
        list(pieces)
    with pytest.raises(Unavailable, match="closed"):
        engine.chat("Hi")
