"""Nemotron 3.5 Parse on seeded weights: the encoder against vLLM's, and the decoder against transformers' mBART."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.parse_model import write_config
from tests import tiny, tiny_parse
from tests.pipeline import DEVICES, Pipeline
from triptych.errors import LoadError
from triptych.models.nemotron_parse.processor import content_size
from triptych.runtime.devices.transfer import to_tensor

PAGES = [Image.fromarray(tiny_parse.pixels(size)) for size in tiny_parse.SIZES]
GOLDEN = [torch.from_numpy(rows) for rows in np.load(Path(__file__).parents[1] / "golden/nemotron.npz").values()]


def test_at_full_size_it_has_the_published_number_of_parameters(tmp_path):
    family = tiny.family(write_config(tmp_path), weights="random")
    with torch.device("meta"):
        tower, decoder = family.encoder.build(), family.native_decoder.build()
    decoder.lm_head.weight = decoder.embed_tokens.weight
    assert sum(p.numel() for part in (tower, decoder) for p in part.parameters()) == 630_800_496
    assert decoder.eagle3_taps == (2, 5, 7)
    assert family.processor.prepare("key", Image.new("RGB", (1240, 1754)), "high")[0].tokens == 110 * 20 + 1


@pytest.mark.parametrize(
    ("size", "content"),
    [((3508, 2480), (2048, 1447)), ((1754, 1240), (1754, 1240)), ((1000, 3328), (500, 1664)), ((1, 9000), (1, 1664))],
)
def test_pages_only_shrink(size, content):
    assert content_size(*size, 2048, 1664) == content


@pytest.mark.parametrize("device", DEVICES)
async def test_the_encoder_equals_vllms_packed_and_alone(nemotron, device):
    model = Pipeline(nemotron, DEVICES[device])
    pieces = [model.prepare(page)[1] for page in PAGES]
    packed = await asyncio.gather(*map(model.encoder.encode, pieces))
    assert model.encoder.stats()["batches"] == 1
    for page, together, golden in zip(pieces, packed, GOLDEN, strict=True):
        torch.testing.assert_close(to_tensor(together), golden, atol=1e-4, rtol=0)
        torch.testing.assert_close(to_tensor(await model.encoder.encode(page)), to_tensor(together), atol=2e-5, rtol=0)


def causal(layer, queries, kv):
    q, (k, v) = queries.transpose(0, 1), kv.transpose(0, 1).chunk(2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)


def test_the_decoder_its_taps_and_its_mtp_head_equal_the_reference(nemotron):
    network, tokens = tiny.family(nemotron).native_decoder.load(tiny.CPU), [*tiny_parse.TASK, 300, 41, 7]
    *inputs, final = tiny_parse.states(nemotron, GOLDEN[0], tokens)
    network.taps = (1, 3)
    ours = network(torch.cat((GOLDEN[0], network.embed(torch.tensor(tokens)))), None, causal)
    torch.testing.assert_close(ours, torch.cat((final, inputs[1], inputs[3]), dim=1), atol=1e-4, rtol=0)

    tensors = tiny_parse.reference(nemotron)[0]
    table = tensors["embed_tokens.weight"]
    mixed = final[-1] + tensors["extra_proj.0.weight"] @ table[9] + tensors["extra_proj.0.bias"]
    expected = table @ (tensors["extra_heads.0.weight"] @ mixed + tensors["extra_heads.0.bias"])
    torch.testing.assert_close(network.predict_next(final[-1:], torch.tensor([9]))[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafters", [(), ("mtp",), ("text", "mtp")], ids=str)
async def test_pages_equal_the_reference_with_and_without_drafts(nemotron, drafters, device):
    expected = [tiny_parse.greedy(nemotron, rows, 60) for rows in GOLDEN]
    assert len(set(expected)) == 3
    model = Pipeline(nemotron, DEVICES[device], decoder={"drafters": drafters})
    layers = [expected[0], "all of it untrue " * 9, ""]
    readings = await asyncio.gather(
        *(model.read(page, layer, max_tokens=60, ignore_eos=True) for page, layer in zip(PAGES, layers, strict=True))
    )
    assert [reading.text for reading in readings] == expected
    assert (model.engine.stats()["drafted"] > 0) == bool(drafters)


@pytest.mark.parametrize(("key", "value"), [("add_cross_attention", True), ("causal_vision_prefix", False)])
def test_the_older_design_is_refused(nemotron, tmp_path, key, value):
    config = json.loads((nemotron / "config.json").read_text())
    shutil.copy(nemotron / "config.json", tmp_path)
    tiny.edit_json(tmp_path / "config.json", decoder=config["decoder"] | {key: value})
    with pytest.raises(LoadError, match=key):
        tiny.family(tmp_path)
