"""Drafts from a random MTP head are those of transformers' layer, and change no answer."""

import shutil
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from mmserve.engine import drafts
from mmserve.errors import StartupError
from mmserve.ipc.messages import NeedPixels, Submit
from mmserve.models.decoder_spec import DecoderSpec
from mmserve.models.layers.mtp import MtpHead
from mmserve.request import IMAGE_SLOT, Image, Source
from mmserve.runner.encoders.staged_image import StagedImage
from mmserve.runner.outcome import PendingOutcome
from tests.checkpoints import Oracle, picture
from tests.checkpoints.mtp import TOKENS, Reference, with_head
from tests.checkpoints.quantized import quantize, resize
from tests.engine.rig import request, text
from tests.models.loading.test_loading import change_tensors
from tests.models.lora.making import make_adapter
from tests.runner.graphs_on_cpu import use_graphs
from tests.runner.in_process import engine_on, load
from tests.runner.test_drafts import assert_same, counts
from tests.servers import serve

SIZES = {"max_running_requests": 8, "max_total_tokens": 1024, "chunked_prefill_size": 64}
PICTURE = picture(120, 90)
SAMPLED = {"temperature": 1, "allowed_token_ids": frozenset(TOKENS), "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def headed(checkpoint, tmp_path_factory):
    @cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, with_head(checkpoint(family), folder)

    return build


@pytest.fixture
def eager_to_draft(monkeypatch):
    monkeypatch.setattr("mmserve.worker.sizing._fixed_tokens", lambda _: 256)
    monkeypatch.setattr(DecoderSpec, "mtp_share", 0)
    monkeypatch.setattr(drafts.Guesser, "mtp_odds", lambda *_: drafts.Odds(1, 1, 1, 1))
    monkeypatch.setattr(PendingOutcome, "is_done", lambda _: False)


def run(store, runner, requests):
    """Each one's tokens, and each step's drafts from the head as (id, position, tokens)."""
    tokens, wanted, launched = defaultdict(list), [], []

    def receive(message):
        if isinstance(message, NeedPixels):
            wanted.extend(message.digests)
            return
        assert not message.failures and not message.load.step_retries + message.load.not_finite
        for token in message.tokens:
            tokens[token.request].append(token)

    def launch(plan):
        outcome = type(runner).launch(runner, plan)
        launched.append((plan, runner._inputs.device.sources.tolist()))
        return outcome

    runner.launch, engine = launch, engine_on(store, runner, receive)
    for id, each in enumerate(requests):
        engine.submit(Submit(id, each))
    while engine.turn() or wanted:
        while wanted:
            pixels = StagedImage(torch.from_numpy(np.array(PICTURE)))
            engine._scheduler.features.deliver(wanted.pop(), pixels)
    drafted = []
    for plan, sources in launched:  # by now its chunks are where the device had them
        first = 0
        for chunk in plan.chunks:
            if chunk.uses_mtp and chunk.drafts:
                drafted.append(
                    (chunk.sequence.id, chunk.start, sources[first + 1 :][: chunk.drafts])
                )
            first += chunk.width
    return tokens, drafted


def request_for(inputs, store, seed):
    ids, vision = inputs["input_ids"][0].tolist(), store.spec.vision
    parts = [ids]
    if vision.marker_id in ids:
        layout, start = vision.layout(PICTURE.size, "auto"), ids.index(vision.marker_id)
        rows = ids.count(vision.marker_id)
        parts = [ids[:start], [IMAGE_SLOT] * rows, ids[start + rows :]]
    asked = request(*parts, new=40, seed=seed, **SAMPLED)
    images = (Image(b"", layout, ((start, rows),)),) if len(parts) > 1 else ()
    return replace(asked, images=images)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "glm-ocr"])
def test_drafts_are_those_of_transformers(headed, family, eager_to_draft, monkeypatch):
    use_graphs(monkeypatch)
    folder, head = headed(family)
    oracle = Oracle(folder)
    texts = "a", "Some words to go on from.", "This one takes several chunks. " * 5
    # An image is alone, so that no chunk ends inside it.
    batches = [[oracle.inputs(text) for text in texts], [oracle.inputs("<image>Read", [PICTURE])]]
    for batch in batches:
        with load(folder, **SIZES) as (store, runner):
            requests = [request_for(inputs, store, seed) for seed, inputs in enumerate(batch)]
            found, drafted = run(store, runner, requests)
        with load(folder, disable_speculation=True, **SIZES) as (store, runner):
            assert not store.model.decoder.mtp
            expected, _ = run(store, runner, requests)
        for id, inputs in enumerate(batch):
            assert_same(found[id], expected[id])
            assert all(counts(found[id]))
            reference = Reference(oracle.model, head, inputs, [each.id for each in found[id]])
            own = [(position, tokens) for owner, position, tokens in drafted if owner == id]
            assert len(own) > 10
            assert own == [(at, reference.drafts(at, len(tokens))) for at, tokens in own]


@pytest.mark.parametrize(("format", "skip"), [("fp8-blocks", ()), ("gptq", ()), ("gptq", ["mtp"])])
def test_a_quantised_checkpoints_head(headed, tmp_path, eager_to_draft, format, skip):
    folders = quantize(headed("qwen3.5-moe")[0], format, tmp_path, skip=skip)
    drafted = []
    for folder in folders:
        with load(folder, **SIZES) as loaded:
            asked = [request(text(9, seed), new=7) for seed in range(7)]
            found = run(*loaded, asked)[1]
            drafted.append([tokens[0] for _, position, tokens in found if position == 9])
    assert len(drafted[0]) == 7 and len(set(drafted[1])) > 1
    assert sum(map(int.__ne__, *drafted)) <= (format == "fp8-blocks")  # which rounds inputs too


def test_warming_up_runs_the_head_at_every_size_on_the_decoders_own_kernels(headed, monkeypatch):
    """Its experts may differ from the decoder's, which may be quantised where they are not."""
    passes, forward = set(), MtpHead.forward

    def note(head, hidden, embedded, is_live, places, entries, cache):
        passes.add((len(hidden), entries.decodes.dtype))
        return forward(head, hidden, embedded, is_live, places, entries, cache)

    with load(headed("qwen3.5-moe")[0], **SIZES) as (_, runner):
        monkeypatch.setattr(MtpHead, "forward", note)
        runner._inputs.upload_padding()
        runner._mtp.warm_up()
    assert passes == {(streams, torch.int32) for streams in runner._buckets.rows}


def test_a_head_that_is_always_wrong_is_soon_left_alone(headed, monkeypatch):
    monkeypatch.setattr(DecoderSpec, "mtp_share", 0.15)
    with load(headed("glm-ocr")[0], **SIZES) as loaded:
        asked = request([1], new=200, temperature=1, allowed_token_ids=frozenset(range(50, 250)))
        (answer,) = run(*loaded, [asked])[0].values()
    steps = [each.drafts for each in answer if each.drafts and each.drafts.source == Source.MTP]
    assert 0 < len(steps) <= 5


def test_a_damaged_head_is_refused_with_a_way_out(headed, tmp_path):
    folder = shutil.copytree(headed("qwen3.5")[0], tmp_path / "copy")
    change_tensors(folder, lambda saved: saved | {"mtp.fc.weight": torch.ones(3, 3)})
    with pytest.raises(StartupError, match=r"mtp.fc.*--disable-spec"), load(folder, **SIZES):
        pass


def test_servers_with_ranks_adapters_prefixes_and_faults(checkpoint, tmp_path):
    """The model is so deep that drafts pay."""
    deep = resize(checkpoint("glm-ocr"), tmp_path / "deep", num_hidden_layers=20)
    with_head(deep, folder := tmp_path / "headed")
    flags = ["--dtype=float32", "--max-total-tokens=1024", "--image-decoders=1"]
    flags += [f"--lora-paths=tuned={make_adapter(deep, tmp_path / 'adapter')}"]

    def answers(*more):
        with serve(folder, *flags, *more, "--inject-fault=raise:99") as server:
            found = []
            for fields in {}, {}, {"lora_path": "tuned"}:
                sampling = {"max_new_tokens": 30}
                reply = server.generate("A prompt of over a page.", (), sampling, **fields)
                found.append(reply["output_ids"])
                assert server.post({"input_ids": [99]}).status_code == 422
            drafts = server.metrics()["mmserve_draft_tokens_total", "accepted", "mtp"]
            return found, drafts

    (expected, none), (found, accepted) = answers("--disable-speculation"), answers("--tp-size=2")
    assert found == expected and accepted > none == 0
