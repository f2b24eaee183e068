"""The vision encoders' CUDA graphs. Their padding is checked anywhere, and the graphs themselves on Hopper."""

import asyncio
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import keye_model
from tests import tiny, tiny_mrope
from tests.core.test_hopper import GPU, ON_HOPPER
from tests.pictures import noise
from triptych.chat.encoder import Encoder
from triptych.runtime.devices import encoder_graphs
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.encoder_graphs import EncoderGraphs, capture_encoder_graphs
from triptych.runtime.devices.transfer import to_tensor, upload_piece
from triptych.runtime.varlen import VarlenAttention
from triptych.settings import MIB

HOPPER = Device(GPU, torch.bfloat16, 8192 * MIB)
# Batches of images, in patches, each with the size of the graph that takes it. Padding follows a larger batch's rows.
BATCHES = [
    ([(32, 24)], 768),
    ([(22, 12), (12, 12), (10, 20)], 768),
    ([(16, 8)], 256),
    ([(30, 18)], 768),
    ([(20, 20), (8, 8)], None),
    ([(100, 84)], None),
]


@pytest.fixture(scope="module", params=["qwen2_vl", "qwen3_vl"])
def source(request, tmp_path_factory):
    return tiny_mrope.write_with_real_vision_heads(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays of each size. Without a GPU, a replay runs the graph's code again, on the same buffers."""
    counts = Counter()
    capture = EncoderGraphs._capture

    def counted(graphs, size, pool):
        replay = capture(graphs, size, pool).replay if graphs._x.is_cuda else partial(graphs._store_result, size)
        return SimpleNamespace(replay=lambda: (counts.update([size]), replay()))

    monkeypatch.setattr(EncoderGraphs, "_capture", counted)
    return counts


def attend_spans(_, q, k, v, lengths, attend=VarlenAttention.forward):
    """What attention.cu says of its spans. A row that is in none gets NaN."""
    if isinstance(lengths, tuple):
        return attend(_, q, k, v, lengths)
    out = torch.full_like(q, torch.nan)
    for first, count, num_keys, first_key in lengths[lengths[:, 1] > 0].tolist():
        rows, keys = slice(first, first + count), slice(first_key, first_key + num_keys)
        inputs = (each.transpose(0, 1) for each in (q[rows], k[keys], v[keys]))
        out[rows] = F.scaled_dot_product_attention(*inputs).transpose(0, 1)
    return out.flatten(1)


def images_of(family, grids):
    side = family.processor.image_processor.patch_size
    images = [noise(index, (columns * side, rows * side)) for index, (rows, columns) in enumerate(grids)]
    return images, [family.processor.prepare("key", image, "high")[1][0] for image in images]


def error(ours, expected):
    return (ours.float().cpu() - expected).norm() / expected.norm()


@torch.inference_mode()
def test_padded_batches_equal_transformers_and_an_adapter_runs_without_graphs(source, replays, monkeypatch):
    monkeypatch.setattr(encoder_graphs.hopper, "supports", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(VarlenAttention, "forward", attend_spans)
    family = tiny.family(source)
    network = family.encoder.load(tiny.CPU)
    adapters = []
    capture_encoder_graphs(network, replace(tiny.CPU, memory=768 * MIB), lambda: bool(adapters))
    for grids, size in [*BATCHES[:-1], ([(28, 28)], None)]:
        replays.clear()
        images, pieces = images_of(family, grids)
        pieces = [upload_piece(piece, tiny.CPU.torch) for piece in pieces]
        for image, rows in zip(images, network(pieces), strict=True):
            assert error(rows, tiny_mrope.reference_rows(source, image)) < 1e-4
        assert list(replays) == ([size] if size else [])
    adapters.append("active")
    network([upload_piece(images_of(family, [(16, 8)])[1][0], tiny.CPU.torch)])
    assert not replays


@ON_HOPPER
@pytest.mark.parametrize(("settings", "max_error"), [({}, 0.03), ({"quantization": "fp8"}, 0.2)], ids=["bf16", "fp8"])
async def test_replayed_graphs_stay_near_transformers(source, replays, settings, max_error):
    family = tiny.family(source, encoder=settings)
    encoder = Encoder(family, HOPPER)
    encoder.warm_up()
    results = []
    for grids, size in BATCHES:
        replays.clear()
        images, pieces = images_of(family, grids)
        results += zip(images, await asyncio.gather(*(encoder.encode([piece]) for piece in pieces)), strict=True)
        assert list(replays) == ([size] if size else [])
    for image, embeddings in results:
        assert error(to_tensor(embeddings), tiny_mrope.reference_rows(source, image)) < max_error


@ON_HOPPER
async def test_keyes_embeddings_are_the_same_with_graphs_as_without(tmp_path, replays):
    family = tiny.family(keye_model.write_config(tmp_path, "KeyeVL1_5", layers=2), weights="random")
    encoder = Encoder(family, HOPPER)
    pieces = [family.processor.prepare("key", noise(0, size), "high")[1][0] for size in ((420, 280), (700, 500))]
    expected = to_tensor(await encoder.encode(pieces)).float()
    encoder.warm_up()
    replays.clear()
    assert error(to_tensor(await encoder.encode(pieces)), expected) < 0.01
    assert replays.total() == 1
