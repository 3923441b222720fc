import math
from dataclasses import dataclass, field

import pytest
import torch

from mmserve_kernels.sampling.noise import gumbel_torch
from mmserve_kernels.sampling.sampler import (
    ROW_WORDS,
    pack_row,
    sample,
    sample_torch,
    sample_triton,
)
from tests.kernels.precision import DEVICE, every_dtype

# The interpreter runs on NumPy, which warns of the infinities that the kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VOCAB = 4096 + 1008  # A whole chunk and a partial one.
both = pytest.mark.parametrize("sampler", [sample_torch, sample_triton], ids=["twin", "kernel"])


@dataclass
class Request:
    seed: int = 0
    output_index: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: dict[int, float] = field(default_factory=dict)
    allowed: list[int] | None = None
    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)


class Batch:
    """The sampler's arguments. Request i has state row i + 1; rows and logits are views."""

    def __init__(self, logits, requests, spare=(), device="cpu"):
        count, vocab = len(requests), logits.shape[-1]
        packed, pairs = bytearray(8), [(0, 0.0)]
        masks = []
        mask_start = 2 + 2 * sum(len(request.bias) for request in requests)
        history = torch.zeros(count + 1, vocab, dtype=torch.int32)
        for row, request in enumerate(requests, 1):
            bias, prompt, output = request.bias, request.prompt, request.output
            places = {"row": row, "bias_start": 2 * len(pairs), "bias_count": len(bias)}
            if (allowed := request.allowed) is not None:
                bits = sum(1 << token for token in allowed).to_bytes(4 * -(-vocab // 32), "little")
                masks.append(torch.frombuffer(bytearray(bits), dtype=torch.int32))
                places["mask_start"], mask_start = mask_start, mask_start + len(masks[-1])
            packed += pack_row(request, output_index=request.output_index, **places)
            pairs += bias.items()
            history[row, prompt] = 1
            history[row] += 2 * torch.tensor(output, dtype=torch.int64).bincount(minlength=vocab)
        ids, biases = zip(*pairs, strict=True)
        heap = [torch.tensor(ids, dtype=torch.int32), torch.tensor(biases).view(torch.int32)]
        wide = torch.full((count, vocab + 16), math.nan, dtype=logits.dtype, device=device)
        self.logits = wide[:, :vocab].copy_(logits)
        self.rows = torch.frombuffer(packed, dtype=torch.int32).to(device)[2:].view(-1, ROW_WORDS)
        self.heap = torch.cat([torch.stack(heap, 1).flatten(), *masks]).to(device)
        self.history = history.to(device)
        self.has_token = torch.ones(vocab, dtype=torch.bool, device=device)
        self.has_token[list(spare)] = False
        self.drafts = torch.zeros(count, dtype=torch.int32, device=device)
        self.last_tokens = torch.full((count + 1,), -7, dtype=torch.int32, device=device)
        self.out = torch.full((count, 2), -7, dtype=torch.int32, device=device)

    def run(self, sampler):
        sampler(**vars(self))
        return self

    @property
    def tokens(self):
        return self.out[:, 0].tolist()

    @property
    def logprobs(self):
        return self.out.view(torch.float32)[:, 1].cpu()


def run(sampler, logits, requests, spare=()):
    device = DEVICE if sampler is sample_triton else "cpu"
    return Batch(logits, requests, spare, device).run(sampler)


def random_logits(*shape, spread=3.0):
    return spread * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def short_logits(*values):
    """Sixteen wide, which reuses the other tests' compiled kernels."""
    return torch.tensor([*values] + [-math.inf] * (16 - len(values)))


def mixed_requests(vocab, seed=0):
    seen = {"prompt": list(range(0, vocab, 3)), "output": [*range(0, vocab, 2), *range(vocab // 2)]}
    bias = {token: (-math.inf, 2.5, -1.0)[token % 3] for token in range(1, vocab, vocab // 1300)}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.6}
    options = [
        {"temperature": 0.0},
        {"temperature": 0.0, "bias": bias, **penalties, **seen},
        {"temperature": 0.7},
        {"temperature": 4.0, "top_k": 50, "top_p": 0.9},
        {"temperature": 9.0, "top_k": 3},
        {"temperature": 9.0, "top_k": vocab // 8},
        {"temperature": 2.0, "top_p": 0.2},
        {"temperature": 3.0, "min_p": 0.3},
        {"top_k": 40, "top_p": 0.7, "min_p": 0.05, "bias": bias, **penalties, **seen},
    ]
    return [
        Request(seed=2**64 - 1 - seed * 2**29 - index, output_index=index, **option)
        for index, option in enumerate(options)
    ]


def assert_same(batch, expected):
    assert batch.tokens == expected.tokens
    torch.testing.assert_close(batch.logprobs, expected.logprobs)
    for name in ("logits", "history", "last_tokens"):
        assert torch.equal(getattr(batch, name).cpu(), getattr(expected, name)), name


def reference_scores(logits, request):
    import transformers as hf

    scores = logits.clone()[None]
    scores[0, list(request.bias)] += torch.tensor(list(request.bias.values()))
    seen = torch.tensor([request.prompt + request.output], dtype=torch.int64)
    scores = hf.RepetitionPenaltyLogitsProcessor(request.repetition_penalty)(seen, scores)
    counts = torch.tensor(request.output, dtype=torch.int64).bincount(minlength=len(logits))
    scores = scores - request.frequency_penalty * counts - request.presence_penalty * (counts > 0)
    for warper in (
        hf.TemperatureLogitsWarper(request.temperature or 1.0),
        hf.TopKLogitsWarper((request.top_k or len(logits)) if request.temperature else 1),
        hf.TopPLogitsWarper(request.top_p),
        hf.MinPLogitsWarper(request.min_p),
    ):
        scores = warper(seen, scores)
    return scores[0]


@pytest.mark.parametrize("seed", range(8))
def test_twin_matches_transformers(seed):
    requests = mixed_requests(VOCAB, seed)
    logits = random_logits(len(requests), VOCAB)
    batch = run(sample, logits, requests)
    for row, request, token, logprob in zip(
        logits, requests, batch.tokens, batch.logprobs, strict=True
    ):
        noise = gumbel_torch(request.seed, request.output_index, torch.arange(VOCAB))
        assert token == (reference_scores(row, request) + noise).argmax()
        torch.testing.assert_close(logprob, row.double().log_softmax(0)[token].float())


@every_dtype
def test_kernel_matches_twin(dtype):
    requests = mixed_requests(VOCAB)
    arguments = random_logits(len(requests), VOCAB).to(dtype), requests, range(VOCAB - 300, VOCAB)
    assert_same(run(sample_triton, *arguments), run(sample_torch, *arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [32064, 50257, 151936])
@pytest.mark.parametrize("spread", [3.0, 0.01], ids=["peaked", "flat"])
def test_kernel_matches_twin_at_real_sizes(vocab, spread):
    requests = [request for seed in range(3) for request in mixed_requests(vocab, seed)]
    logits = random_logits(len(requests), vocab, spread=spread).bfloat16()
    assert_same(run(sample_triton, logits, requests), run(sample_torch, logits, requests))


@pytest.mark.gpu
def test_a_graph_replays_with_other_parameters():
    requests = mixed_requests(128256)
    logits = random_logits(len(requests), 128256).bfloat16()
    batch = run(sample_triton, logits, requests[::-1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.run(sample)
    for name, tensor in vars(Batch(logits, requests)).items():
        getattr(batch, name).copy_(tensor)
    graph.replay()
    assert_same(batch, run(sample_torch, logits, requests))


@both
def test_neighbours_do_not_change_a_draw(sampler):
    requests = mixed_requests(VOCAB)[1:4]
    logits = random_logits(3, VOCAB)
    alone = run(sampler, logits[2], requests[2:])
    assert torch.equal(run(sampler, logits, requests).out[2], alone.out[0])


@pytest.mark.parametrize(
    "sampler", [sample_torch, pytest.param(sample_triton, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("varied", "stride"), [("seed", 1), ("seed", 2**32), ("output_index", 1)])
def test_draws_follow_the_filtered_distribution(sampler, varied, stride):
    draws, probabilities = 1200, torch.tensor([0.3, 0.2, 0.15, 0.12, 0.1, 0.08, 0.05])
    requests = [Request(top_p=0.8, **{varied: draw * stride}) for draw in range(draws)]
    tokens = run(sampler, short_logits(*probabilities.log()), requests).tokens
    assert set(tokens) == set(range(5))
    expected = draws * probabilities[:5] / probabilities[:5].sum()
    chi_square = ((torch.tensor(tokens).bincount() - expected) ** 2 / expected).sum()
    assert chi_square < 18.47  # The 99.9th percentile at four degrees of freedom.


def test_noise_is_gumbel_far_into_the_tail():
    noise = torch.cat([gumbel_torch(5, step, torch.arange(2**17)) for step in range(16)])
    assert noise.isfinite().all()
    for level in (-2, 0, 2, 6, 10):
        expected = -math.expm1(-math.exp(-level)) * len(noise)
        assert abs((noise > level).sum() - expected) < 4 * math.sqrt(expected)


@both
@pytest.mark.parametrize(
    ("weights", "options", "survivors"),
    [
        pytest.param([4, 3, 2, 1], {"top_k": 2, "top_p": 0.5}, 1, id="top-p sees the top k"),
        pytest.param([4, 3, 2, 1], {"top_p": 0.75}, 3, id="top-p counts the mass above"),
        pytest.param([4, 3, 2, 1], {"top_p": 0.5, "min_p": 0.6}, 2, id="top-p precedes min-p"),
        pytest.param([2, 1, 1, 0.5], {"top_k": 2}, 3, id="top-k keeps ties"),
        pytest.param([4, 2, 2, 1], {"top_p": 0.5}, 3, id="top-p keeps ties"),
        pytest.param([4, 3, 2, 1], {"top_p": 1e-60}, 1, id="the best survives top-p"),
        pytest.param([4, 3, 2, 1], {"min_p": 1.0}, 1, id="the best survives min-p"),
        pytest.param([4, 3, 2, 1], {"top_k": 2**63}, 4, id="a huge top-k is off"),
    ],
)
def test_filter_boundaries(sampler, weights, options, survivors):
    logits = short_logits(*map(math.log, weights))

    def seed_favouring(token):
        keys = (logits + gumbel_torch(seed, 0, torch.arange(16)) for seed in range(1000))
        return next(seed for seed, key in enumerate(keys) if key.argmax() == token)

    requests = [Request(seed_favouring(token), **options) for token in range(survivors - 1, 4)[:2]]
    last_kept, *first_dropped = run(sampler, logits, requests).tokens
    assert last_kept == survivors - 1
    assert all(token < survivors for token in first_dropped)


@both
@pytest.mark.parametrize(
    ("logit", "options", "score"),
    [
        (2.0, {"output": [0], "repetition_penalty": 2.0, "presence_penalty": 1.0}, 0.0),
        (2.0, {"prompt": [0], "repetition_penalty": 2.0, "frequency_penalty": 1.0}, 1.0),
        (2.0, {"output": [0, 0, 0], "frequency_penalty": 0.5, "presence_penalty": 0.25}, 0.25),
        (2.0, {"prompt": [0], "repetition_penalty": 2.0, "bias": {0: -3.0}}, -2.0),
    ],
)
def test_penalised_score(sampler, logit, options, score):
    # A greedy tie goes to the lower id, so token 0 beats its own score and nothing higher.
    logits = torch.stack([short_logits(logit, score), short_logits(logit, score + 1e-3)])
    assert run(sampler, logits, [Request(temperature=0.0, **options)] * 2).tokens == [0, 1]


@both
def test_extreme_parameters_give_a_real_token(sampler):
    everything = list(range(16))
    masked = dict.fromkeys(everything, -math.inf)
    cases = [
        (Request(temperature=1e-38), {2}),
        (Request(temperature=1e-4, top_p=0.9), {2}),
        (Request(temperature=1e300, top_k=9, bias={1: -math.inf}), {2, 3}),
        (Request(temperature=1e-4, repetition_penalty=1e-60, prompt=everything), {2}),
        (Request(repetition_penalty=1e30, prompt=everything, top_p=0.5), {1, 2}),
        (Request(bias={2: -100.0, 3: 100.0}), {3}),
        (Request(bias=masked, top_k=2, top_p=0.5), set(everything[1:])),
        (Request(bias=masked, temperature=0.0), {1}),
    ]
    requests = [request for request, _ in cases]
    batch = run(sampler, short_logits(60.0, 20.0, 30.0, -5.0), requests, spare=[0])
    for token, (request, allowed) in zip(batch.tokens, cases, strict=True):
        assert token in allowed, request
    assert not batch.logprobs.isnan().any()


@both
def test_bad_logits_fail_only_their_own_row(sampler):
    logits = torch.zeros(4, VOCAB)
    logits[0, -1], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    logits[3, :-1] = -math.inf
    batch = run(sampler, logits, [Request(top_k=5, presence_penalty=1.0)] * 4)
    assert batch.tokens == [-1, -1, -1, VOCAB - 1]
    assert batch.last_tokens.tolist() == [-7, 0, 0, 0, VOCAB - 1]
    assert batch.history.nonzero().tolist() == [[4, VOCAB - 1]]
    assert batch.history[4, -1] == 2


@both
def test_only_what_a_row_asks_for_is_written(sampler):
    logits = short_logits(0.0, 1.0).repeat(4, 1)
    logits[1, 7] = math.nan
    check = Request(output_index=-1, presence_penalty=1.0)
    requests = [check, check, Request(temperature=0.0), Request()]
    batch = Batch(logits, requests, device=DEVICE if sampler is sample_triton else "cpu")
    batch.rows[3] = 0  # Padding.
    batch.run(sampler)
    assert batch.tokens == [0, -1, 1, 1]
    assert batch.last_tokens.tolist() == [1, -7, -7, 1, -7]
    assert not batch.history.any()


@both
def test_only_tokens_in_a_rows_mask_are_drawn_and_filters_see_only_those(sampler):
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    allowed = [31, 32, 4095, VOCAB - 1]
    logits[allowed] = torch.tensor([-50.0, -50.5, -49.5, -51.0])
    options = [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.9}]
    requests = [Request(allowed=allowed, bias={5: 100}, **each) for each in options]
    requests += [Request(seed=seed, allowed=allowed, top_k=50 * (seed % 2)) for seed in range(6)]
    drawn = run(sampler, logits, [*requests, Request(temperature=0)])
    assert drawn.tokens[:4] == [4095] * 4
    assert {4095} != set(drawn.tokens[4:-1]) <= set(allowed)
    assert drawn.tokens[-1] == logits.argmax()
    torch.testing.assert_close(drawn.logprobs, logits.log_softmax(0)[drawn.tokens])
