from dataclasses import dataclass, replace

import pytest
import torch

from mmserve_kernels.attention.paged import (
    QUERY_TILE,
    AttentionBatch,
    paged_attention,
    paged_attention_torch,
    paged_attention_triton,
)
from mmserve_kernels.attention.shapes import free_queries
from tests.kernels.precision import (
    DEVICE,
    SERVING_DTYPE,
    assert_identical,
    every_dtype,
    int32,
    normal,
)

PAGE_SIZE = 16
UNTOUCHED = 7.0
GARBAGE = [1 << 30] * 4

# Sequences as (query_len, kv_len).
MIXED = [(1, 1), (1, 150), (131, 140), (1, 128), (5, 5), (20, 101)]

both = pytest.mark.parametrize("attention", [paged_attention_torch, paged_attention_triton])


@dataclass
class Step:
    """Sequences scattered over a cache that is otherwise NaN, with a spare row after each."""

    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    batch: AttentionBatch
    sequences: list  # of (rows of q, keys, values), the last two dense

    def run(self, attention, window=None):
        out = torch.full(self.q.shape, UNTOUCHED, dtype=self.q.dtype, device=DEVICE)
        attention(self.q, self.keys, self.values, self.batch, self.scale, window, out)
        return out

    @property
    def scale(self):
        return self.q.shape[2] ** -0.5

    def dense_reference(self, window=None):
        out = torch.full(self.q.shape, UNTOUCHED, dtype=torch.float64, device=DEVICE)
        for rows, *context in self.sequences:
            q = self.q[rows].double()
            k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in context)
            positions = torch.arange(len(k), device=DEVICE)
            age = positions[-len(q) :, None] - positions
            scores = torch.einsum("qhd,khd->hqk", q, k) * self.scale
            ahead = 0 if self.batch.ahead is None else self.batch.ahead[rows, None]
            scores.masked_fill_((age < -ahead) | (age >= (window or len(k))), -torch.inf)
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
        return out


def make_step(
    lengths, heads=(4, 2, 32), dtype=SERVING_DTYPE, spare_entries=3, first_page=1, decode_queries=1
):
    """With `decode_queries`, every sequence is a decode with drafts."""
    most = decode_queries if decode_queries > 1 else QUERY_TILE
    query_heads, kv_heads, head_size = heads
    tokens = sum(query_len + 1 for query_len, _ in lengths)
    q = normal(tokens, query_heads + 2, head_size, dtype=dtype)[:, :query_heads]
    page_count = sum(-(-kv_len // PAGE_SIZE) for _, kv_len in lengths)
    shuffled = torch.randperm(page_count, generator=torch.Generator().manual_seed(0))
    pages = (shuffled + first_page).to(DEVICE)
    keys, values = q.new_full(
        (2, first_page + page_count, kv_heads, PAGE_SIZE, head_size), torch.nan
    )

    decodes, tiles, sequences = [], [], []
    row = page_start = 0
    for query_len, kv_len in lengths:
        k, v = normal(2, kv_len, kv_heads, head_size, dtype=dtype, seed=row + 1)
        positions = torch.arange(kv_len, device=DEVICE)
        page, offset = pages[page_start + positions // PAGE_SIZE], positions % PAGE_SIZE
        keys[page, :, offset], values[page, :, offset] = k, v
        for done in range(0, query_len, most):
            size = min(query_len - done, most)
            entry = [row + done, size, kv_len - query_len + done + size, page_start]
            (decodes if query_len == 1 or decode_queries > 1 else tiles).append(entry)
        sequences.append((slice(row, row + query_len), k, v))
        row += query_len + 1
        page_start += -(-kv_len // PAGE_SIZE)

    lists = (int32(live + [GARBAGE] * spare_entries).view(-1, 4) for live in (decodes, tiles))
    counts = int32([len(decodes), len(tiles)])
    batch = AttentionBatch(*lists, counts, pages.int(), None, decode_queries)
    return Step(q, keys, values, batch, sequences)


def assert_attends(actual, expected):
    # In half precision, the weights and the result are each rounded once.
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("heads", [(2, 2, 16), (9, 3, 64), (32, 1, 80)])
@pytest.mark.parametrize("window", [None, 1, 40, 1000])
def test_twin_matches_dense_attention(heads, window):
    step = make_step([*MIXED, (1, 120), (1, 33), (1, 30), (300, 300)], heads, torch.float32)
    assert_attends(step.run(paged_attention_torch, window), step.dense_reference(window))


@every_dtype
def test_kernels_match_twin(dtype):
    step = make_step(MIXED, dtype=dtype)
    out = step.run(paged_attention_triton)
    assert_attends(out, step.dense_reference())
    step.q, step.keys, step.values = step.q.float(), step.keys.float(), step.values.float()
    assert_attends(out, step.run(paged_attention_torch))


@pytest.mark.parametrize("heads", [(2, 2, 256), (7, 1, 80), (32, 1, 128)], ids=str)
def test_head_layouts(heads):
    step = make_step([(1, 100), (3, 40)], heads)
    assert_attends(step.run(paged_attention_triton), step.dense_reference())


@pytest.mark.parametrize("window", [5, 100])
def test_sliding_window(window):
    step = make_step([(1, 3), (1, 230), (70, 300), (40, 40)], heads=(1, 1, 16))
    assert_attends(step.run(paged_attention_triton, window), step.dense_reference(window))


@both
@pytest.mark.parametrize(
    ("heads", "window"), [((9, 3, 64), None), ((4, 1, 128), 66), ((1, 1, 16), 3)], ids=str
)
@pytest.mark.parametrize(
    "lengths", [[(4, 66)], [(7, 130), (1, 40), (16, 16), (2, 3)]], ids=["split", "ragged"]
)
def test_decodes_with_drafts(attention, heads, window, lengths):
    """In the lone context, the first two tokens see nothing of the last split."""
    step = make_step(lengths, heads, decode_queries=free_queries(heads[0] // heads[1]))
    assert_attends(step.run(attention, window), step.dense_reference(window))


@both
@pytest.mark.parametrize(("window", "head_size"), [(None, 16), (5, 16), (100, 256)])
def test_spans_whose_tokens_see_each_other(attention, window, head_size):
    """One crosses a tile's end, one began in the cache, and one ends its context in mid-page."""
    step = make_step([(150, 170), (1, 40), (30, 37)], heads=(1, 1, head_size))
    ahead = int32([0] * len(step.q))
    for start, end in (0, 9), (11, 13), (60, 145), (163, 183):
        ahead[start:end] = int32(range(end - start)).flip(0)
    step.batch = replace(step.batch, ahead=ahead)
    assert_attends(step.run(attention, window), step.dense_reference(window))


@pytest.mark.parametrize(
    "lengths",
    [[(1, 1100)], [(1, n) for n in range(1, 70, 4)], [(2, 2)]],
    ids=["one", "many", "tile"],
)
def test_full_lists_with_the_other_absent(lengths):
    step = make_step(lengths, spare_entries=0)
    out = step.run(paged_attention_triton)
    assert_attends(out, step.dense_reference())
    assert_identical(step.run(paged_attention_triton), out)


@both
def test_no_live_entries_write_nothing(attention):
    step = make_step(MIXED)
    step.batch.counts.zero_()
    assert (step.run(attention) == UNTOUCHED).all()


@both
def test_nan_stays_in_its_own_sequence(attention):
    step = make_step([(1, 70), (1, 65), (4, 20), (4, 20)])
    clean = step.run(attention)
    for entry in step.batch.decodes[0], step.batch.tiles[0]:
        step.values[step.batch.pages[entry[3]]] = torch.nan
    expected = clean.clone()
    expected[step.sequences[0][0]] = expected[step.sequences[2][0]] = torch.nan
    assert_identical(step.run(attention), expected)


@pytest.mark.gpu
def test_pages_beyond_32_bit_offsets():
    step = make_step(MIXED, first_page=2**31 // (2 * PAGE_SIZE * 32))
    assert_attends(step.run(paged_attention), step.dense_reference())


@pytest.mark.gpu
def test_a_graph_follows_the_live_counts():
    decodes = [(1, 2000 - 3 * index) for index in range(600)]
    step = make_step([*decodes, (100, 300), (60, 60)])
    expected = step.dense_reference()
    step.run(paged_attention)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step.run(paged_attention)

    for live_decodes, live_tiles in (600, 2), (1, 0), (0, 1), (40, 2), (0, 0), (200, 0):
        step.batch.counts.copy_(int32([live_decodes, live_tiles]))
        live = torch.full_like(expected, UNTOUCHED)
        for rows, *_ in step.sequences[:live_decodes] + step.sequences[600 : 600 + live_tiles]:
            live[rows] = expected[rows]
        graph.replay()
        assert_attends(out, live)
        # A race in the merge would show as a replay that differs.
        first = out.clone()
        for _ in range(50):
            graph.replay()
            assert torch.equal(out, first)
