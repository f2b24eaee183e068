"""Embedding models and rerankers in this process, on tiny checkpoints, against sentence-transformers."""

import asyncio
import json
import shutil
import sys
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from benchmarks.embeddings_peer import reference
from tests import tiny_embeddings
from tests.pictures import data_url, noise, saved
from tests.tiny import edit_json
from tests.tiny_embeddings import MAX_TOKENS, MEAN, NORMALIZE, WIDTH, load, write, write_modules
from triptych.chat.kind import ChatModel
from triptych.embeddings.kind import EmbeddingModel, RerankModel
from triptych.embeddings.layout import POOLING_MODES
from triptych.embeddings.padding import choose_batch
from triptych.embeddings.types import EncoderInput
from triptych.errors import BadRequest, Interrupted, LoadError, Unavailable
from triptych.kinds import resolve_model
from triptych.preflight.report import inspect_model
from triptych.settings import Limits, ModelSettings
from triptych.types import ImageUrl

TEXTS = ["A cat.", "", "The Dog barks at 7 geese", "é [SEP] b", "Far too long. " * 200, "A bat."]
PROMPTS = {"query": "Find: ", "passage": "Text: ", "code": "Code: "}
DENSE = {"in_features": WIDTH, "out_features": 12, "bias": True}
OWN_CODE = """
from transformers import BertConfig, BertModel

class OwnConfig(BertConfig):
    model_type = "own"

class OwnModel(BertModel):
    config_class = OwnConfig

    def forward(self, **inputs):
        return (-super().forward(**inputs)[0],)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda name: write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy(folder, tmp_path):
    return lambda name: shutil.copytree(folder(name), tmp_path / name)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def kind_of(source, **settings):
    return resolve_model("tiny", ModelSettings(source=str(source), **settings))


def image(picture, param="input[0]"):
    return ImageUrl(data_url(saved(picture)), "auto", param)


@pytest.mark.parametrize("name", ["embed", "mpnet", "t5"])
async def test_embeddings_equal_the_reference(folder, name):
    task, _ = load(folder(name))
    result = await task.embed(TEXTS)
    model = reference(folder(name))
    assert_close(result.vectors, model.encode(TEXTS))
    assert result.tokens == model.preprocess(TEXTS)["attention_mask"].sum()
    assert result.truncated == [False, False, False, False, True, False]
    assert np.abs(np.subtract(result.vectors[0], result.vectors[-1])).max() > 1e-3


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_mode_with_prompts(copy, include_prompt):
    source = copy("embed")
    pooling = dict.fromkeys(POOLING_MODES.values(), True) | {"include_prompt": include_prompt}
    write_modules(source, [("Pooling", MEAN[1] | pooling)], prompts=PROMPTS, default_prompt_name="code")
    task, _ = load(source)
    model = reference(source)
    for input_type, prompt_name in {None: None, "search_query": "query", "document": "passage"}.items():
        vectors = (await task.embed(TEXTS, input_type=input_type)).vectors
        assert_close(vectors, model.encode(TEXTS, prompt_name=prompt_name))
    assert len(vectors[0]) == 6 * WIDTH
    with pytest.raises(BadRequest, match="input types are query, document, passage, code"):
        await task.embed(TEXTS, input_type="poem")


async def test_the_modules_after_pooling_in_the_old_layout_and_the_new(copy, tmp_path):
    source = copy("embed")
    plain = {"in_features": 12, "out_features": 8, "bias": False, "use_residual": True}
    modules = [MEAN, ("Dense", DENSE), ("Dropout", {"dropout": 0.5}), ("LayerNorm", {"dimension": 12})]
    modules += [("Dense", plain | {"activation_function": "torch.nn.modules.linear.Identity"}), NORMALIZE]
    write_modules(source, modules, {"max_seq_length": 20, "do_lower_case": True})
    model = reference(source)
    assert_close((await load(source)[0].embed(TEXTS)).vectors, model.encode(TEXTS))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    saved_again = tmp_path / "saved"
    assert_close((await load(saved_again)[0].embed(TEXTS)).vectors, reference(saved_again).encode(TEXTS))


async def test_a_decoder_stays_a_chat_model_unless_its_kind_is_given(copy):
    source = copy("qwen3")
    write_modules(source, [("Pooling", {"embedding_dimension": WIDTH, "pooling_mode": "lasttoken"}), NORMALIZE])
    assert type(kind_of(source)) is ChatModel
    assert_close((await load(source, kind="embedding")[0].embed(TEXTS)).vectors, reference(source).encode(TEXTS))


async def test_an_encoder_without_modules_needs_its_kind_and_gets_mean_pooling(copy):
    source = copy("embed")
    for name in ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"):
        (source / name).unlink()
    assert not EmbeddingModel.accepts(kind_of(source, kind="embedding").model.checkpoint)
    assert_close((await load(source, kind="embedding")[0].embed(TEXTS)).vectors, reference(source).encode(TEXTS))


async def test_fewer_dimensions_keep_a_length_of_one(folder):
    task, _ = load(folder("embed"))
    expected = reference(folder("embed")).encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert_close((await task.embed(TEXTS, dimensions=8)).vectors, expected)


@pytest.mark.parametrize("name", ["rerank", "xlm-roberta-rerank", "qwen3-rerank"])
async def test_scores_equal_the_reference(folder, name):
    task, _ = load(folder(name))
    model = reference(folder(name), reranks=True)
    for query in ("Which cat?", "Why so long? " * 9):
        result = await task.rerank(query, TEXTS)
        assert_close(result.scores, model.predict([(query, text) for text in TEXTS], batch_size=1))
    assert all(result.truncated) and result.tokens == 64 * len(TEXTS)
    assert np.ptp(result.scores) > 1e-3


async def test_a_reranker_that_pools_and_has_a_prompt(copy):
    source = copy("embed")
    scores = {"in_features": WIDTH, "out_features": 1, "module_output_name": "scores"}
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": "torch.nn.Softplus"}
    write_modules(source, [MEAN, ("Dense", scores)], model_type="CrossEncoder", **options)
    assert type(kind_of(source)) is RerankModel
    expected = reference(source, reranks=True).predict([("Cat?", text) for text in TEXTS])
    assert_close((await load(source)[0].rerank("Cat?", TEXTS)).scores, expected)


@pytest.mark.parametrize("name", ["clip", "siglip", "siglip2"])
async def test_texts_and_images_equal_transformers(folder, name):
    source = folder(name)
    pictures = [noise(1, (64, 40)), noise(2, (20, 90))]
    task, _ = load(source)
    vectors = (await task.embed([image(pictures[0]), *TEXTS, image(pictures[1])])).vectors
    padding = True if name == "clip" else "max_length"
    texts = AutoTokenizer.from_pretrained(source)(TEXTS, padding=padding, truncation=True, return_tensors="pt")
    pixels = AutoImageProcessor.from_pretrained(source)(pictures, return_tensors="pt")
    model = AutoModel.from_pretrained(source)
    with torch.inference_mode():
        assert_close(vectors[1:-1], model.get_text_features(**texts).pooler_output)
        assert_close([vectors[0], vectors[-1]], model.get_image_features(**pixels).pooler_output)


async def test_a_large_request_keeps_its_order_and_pads_little(folder):
    lengths = np.random.default_rng(0).integers(1, MAX_TOKENS - 2, 300)
    texts = [f"{index:03}".ljust(length, "a") for index, length in enumerate(lengths)]
    task, encoder = load(folder("embed"))
    assert_close((await task.embed(texts)).vectors, reference(folder("embed")).encode(texts))
    stats = encoder.stats()
    assert stats["items"] == 300 and stats["padding_tokens"] < stats["tokens"] / 5


async def test_a_text_of_mostly_spaces_is_read_only_so_far(folder):
    task, _ = load(folder("embed"))
    result = await task.embed(["a" + " " * 2000 + "b", "a" + " " * 10**7 + "b"])
    assert_close(result.vectors, reference(folder("embed")).encode(["a b", "a"]))
    assert result.truncated == [False, True]


async def test_a_checkpoints_own_code_runs_once_it_is_trusted(copy, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    source = copy("embed")
    expected = reference(source).encode(TEXTS)
    (source / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_json(source / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    assert_close((await load(source, trust_remote_code=True)[0].embed(TEXTS)).vectors, -expected)


async def test_the_inputs_of_several_calls_share_a_batch(folder):
    _, encoder = load(folder("embed"))
    inputs = encoder.tokenizer.encode(TEXTS[:4])
    together = await asyncio.gather(*(encoder.encode([each], None, False) for each in inputs))
    assert encoder.stats()["batches"] == 1
    for each, (output,) in zip(inputs, together, strict=True):
        assert_close(output.values, (await encoder.encode([each], None, False))[0].values)


def test_a_batch_has_the_oldest_input_and_those_of_like_length():
    def texts(*lengths):
        return [EncoderInput({"input_ids": np.zeros(length)}, length) for length in lengths]

    assert choose_batch(texts(10, 200, 12, 9, 190), 1024) == [0, 3, 2]
    assert choose_batch(texts(*[300] * 5), 1024) == [0, 1, 2]
    assert choose_batch(texts(5000, 5000), 1024) == [0]
    picture = EncoderInput({"pixel_values": np.zeros((3, 8, 8))}, 10)
    assert choose_batch([picture, *texts(10), picture], 1024) == [0, 2]


async def test_bad_requests_name_their_cause(folder):
    embed, encoder = load(folder("embed"))
    rerank, _ = load(folder("rerank"))
    clip, _ = load(folder("clip"), Limits(max_images=2))
    refusals = {
        r"input\[4\]: it is over the model's limit of 48 tokens": embed.embed(TEXTS, truncate=False),
        r"documents\[4\]: it is over the model's limit of 64": rerank.rerank("a", TEXTS, truncate=False),
        "dimensions: this model's vectors have 32": embed.embed(TEXTS, dimensions=33),
        "dimensions: it must be at least 1": embed.embed(TEXTS, dimensions=0),
        r"input\[1\]: it must be text, not NoneType": embed.embed(["a", None]),
        "query: it has a lone surrogate": rerank.rerank("\ud800", ["a"]),
        "not one string": embed.embed("a cat"),
        r"input\[0\]: model 'tiny' reads only text": embed.embed([image(noise(0))]),
        r"input\[1\]: .*image": clip.embed(["a", ImageUrl(b"no image", "auto", "input[1]")]),
        "200 times as long": clip.embed([image(noise(0, (1, 300)))]),
        "3 images, over the limit of 2": clip.embed([image(noise(0))] * 3),
    }
    for message, request in refusals.items():
        with pytest.raises(BadRequest, match=message):
            await request
    assert encoder.stats()["items"] == 0
    assert (await embed.embed([])).vectors == []


async def test_a_failure_is_its_inputs_unless_a_good_input_fails_too(folder, monkeypatch):
    task, encoder = load(folder("embed"))
    (good,) = encoder.tokenizer.encode(["a"])
    unknown_token = EncoderInput(good.features | {"input_ids": good.features["input_ids"] + 10**6}, good.tokens)
    calls = [encoder.encode([each], None, False) for each in (unknown_token, good)]
    error, (output,) = await asyncio.gather(*calls, return_exceptions=True)
    assert type(error) is Unavailable and len(output.values) == WIDTH
    encoder.check_health()
    monkeypatch.setattr("triptych.embeddings.network.pool", lambda *_: 1 / 0)
    with pytest.raises(Interrupted):
        await task.embed(["a"])
    with pytest.raises(Interrupted, match="ZeroDivisionError"):
        encoder.check_health()


def without_tensor(source, name):
    tensors = load_file(source / "model.safetensors")
    del tensors[name]
    save_file(tensors, source / "model.safetensors")


def with_last_module(source, module_type):
    modules = json.loads((source / "modules.json").read_text())
    modules[-1]["type"] = module_type
    tiny_embeddings.write_json(source / "modules.json", modules)


def with_modules(*modules, **transformer):
    return lambda source: write_modules(source, modules, transformer)


FAULTS = {
    "the module sentence_transformers.models.LSTM": lambda s: with_last_module(s, "sentence_transformers.models.LSTM"),
    "the module custom.Normalize": lambda source: with_last_module(source, "custom.Normalize"),
    "no Pooling module": with_modules(NORMALIZE),
    "pooling mode 'median'": with_modules(("Pooling", {"pooling_mode": "median"})),
    "activation, os.abort, is not": with_modules(MEAN, ("Dense", DENSE | {"activation_function": "os.abort"})),
    "a trial text failed": with_modules(MEAN, ("Dense", DENSE | {"in_features": 5})),
    "sets query_length": with_modules(MEAN, query_length=8),
    "not a list of modules": lambda source: (source / "modules.json").write_text("{}"),
    "lacks 1 tensors": lambda source: without_tensor(source, "embeddings.LayerNorm.bias"),
    "no tokenizer.json": lambda source: (source / "tokenizer.json").unlink(),
    "classifier with 2 labels": lambda s: edit_json(s / "config.json", architectures=["BertForSequenceClassification"]),
    "trust_remote_code": lambda s: edit_json(s / "config.json", model_type="own", auto_map={"AutoModel": "own.Model"}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_checkpoint_that_cannot_run_says_why(copy, message):
    source = copy("embed")
    FAULTS[message](source)
    with pytest.raises(LoadError, match=message):
        load(source)


async def test_settings(copy):
    source = copy("embed")
    with pytest.raises(LoadError, match=r"no use for decoder\.max_running"):
        kind_of(source, decoder={"max_running": 2})
    without_tensor(source, "pooler.dense.weight")
    exact = (await load(source)[0].embed(TEXTS)).vectors
    rounded = (await load(source, dtype="bfloat16")[0].embed(TEXTS)).vectors
    assert 1e-4 < np.abs(np.subtract(exact, rounded)).max() < 0.05
    (source / "model.safetensors").unlink()
    assert np.linalg.norm((await load(source, weights="random")[0].embed(["a"])).vectors) == pytest.approx(1)


@pytest.mark.parametrize("name", ["embed", "rerank", "clip"])
def test_check_counts_the_weights_without_reading_them(copy, name):
    source = copy(name)
    weight_bytes = sum(tensor.nbytes for tensor in load_file(source / "model.safetensors").values())
    (source / "model.safetensors").unlink()
    report = inspect_model("tiny", ModelSettings(source=str(source), encoder={"gpus": 0}))
    assert (report.faults, report.stages["encoder"].weight_bytes) == ([], weight_bytes)
    assert report.path.startswith("a reranker" if name == "rerank" else "an embedding model")
