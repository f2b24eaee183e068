"""LLaVA, for which we have no tuned family, runs whole in vLLM and gives transformers' tokens."""

import asyncio
import json
import re
import shutil
import tempfile
from copy import copy
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.contract.test_going_on import dying
from tests.pictures import noise, saved
from tests.pipeline import BEST_DEVICE, EAGER, PAGES, THREADS, Pipeline
from triptych.chat.job import CaptionJob
from triptych.errors import BadRequest, LoadError
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, TaskContext
from triptych.graph.media_stage import MediaStage
from triptych.jobs.items import Item
from triptych.jobs.work import Work
from triptych.kinds import resolve_model
from triptych.settings import Limits, ModelSettings
from triptych.types import ChatOptions, MediaInfo, Message

TALKS = [
    [("user", ["what is this?"])],
    [("user", [noise(1), "Describe it"])],
    [("user", [noise(2), "Describe it"])],
    [("user", ["one", noise(3, (20, 70))]), ("assistant", ["it"]), ("user", [noise(1), "and the other"])],
]


class WholePipeline(Pipeline):
    def __init__(self, source, **settings):
        self.kind = resolve_model("tiny", ModelSettings(source=str(source), dtype="float32", **settings))
        self.model = self.kind.model
        self.media = self.kind.load_processor(Limits(), PAGES)
        hardware = Hardware(0.25 * BEST_DEVICE.is_gpu, Path(tempfile.gettempdir()))
        self.decoder = self.kind.load_stages(("decoder",), hardware).stages["decoder"]

    def stages(self):
        return {"media": MediaStage(self.media, THREADS), "decoder": copy(self.decoder)}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    tokens = tiny.tokenizer()
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(images, tokens, chat_template=tiny.TEMPLATE, **options).save_pretrained(folder)
    text = tiny.SIZES | {"model_type": "llama", "vocab_size": len(tokens), "head_dim": 32}
    text |= {"eos_token_id": tokens.eos_token_id, "bos_token_id": None}
    vision = {"model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 3}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    config |= {"text_config": text, "vision_config": vision, "image_token_index": tokens.vocab["<image>"]}
    torch.manual_seed(0)
    tiny.write_model(hf.AutoModelForImageTextToText, config, tokens, folder)
    # The published checkpoint has this level in its names, which transformers 5 leaves out and vLLM needs.
    stored = load_file(folder / "model.safetensors")
    published = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): stored[k] for k in stored
    }
    save_file(published, folder / "renamed", {"format": "pt"})
    (folder / "renamed").replace(folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(llava):
    """With `engine: vllm`, the generic path is passed over."""
    pipeline = WholePipeline(llava, engine="vllm", decoder={"kv_cache_tokens": 2048, "vllm": EAGER})
    yield pipeline
    pipeline.decoder.engine.close()


def reference(source, talk, count=24):
    """transformers' prompt length and greedy tokens."""
    processor = hf.AutoProcessor.from_pretrained(source)

    def part(value):
        return {"type": "text", "text": value} if isinstance(value, str) else {"type": "image", "image": value}

    messages = [{"role": role, "content": list(map(part, parts))} for role, parts in talk]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options)
    network = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    length = inputs["input_ids"].shape[1]
    return length, network.generate(**inputs, max_new_tokens=count, do_sample=False)[0, length:].tolist()


async def test_greedy_tokens_and_usage_equal_transformers(model, llava):
    assert [group.stages for group in model.kind.groups] == [("decoder",)]
    lengths, answers = zip(*(reference(llava, talk) for talk in TALKS), strict=True)
    assert len(set(map(tuple, answers))) == len(TALKS)
    assert tuple([await model.tokens(talk) for talk in TALKS]) == answers
    assert tuple(await asyncio.gather(*(model.tokens(talk) for talk in TALKS * 2))) == answers * 2
    assert tuple([(await model.chunks(talk, 1))[-1].usage.prompt_tokens for talk in TALKS]) == lengths


async def test_an_answer_goes_on_after_its_decoder_dies(model, llava):
    def wrap(stages):
        with_images = stages["decoder"].engine.with_images
        client = dying(0, 1, 5)(stages)
        stages["decoder"].engine.with_images = with_images
        return client

    assert await model.tokens(TALKS[1], wrap=wrap) == reference(llava, TALKS[1])[1]


async def test_the_images_tokens_count_towards_the_context(model):
    talk = [("user", [noise(5), "0123456789" * 97])]
    last = (await model.chunks(talk, None, ignore_eos=True))[-1]
    assert last.usage.prompt_tokens + last.usage.completion_tokens == tiny.CONTEXT
    with pytest.raises(BadRequest, match="context holds 1024"):
        await model.chunks(talk, last.usage.completion_tokens + 1)
    with pytest.raises(BadRequest, match="1024"):
        await model.chunks([("user", [noise(n) for n in range(64)])], 1)


async def test_a_typed_image_token_stays_text(model):
    async def prompt_tokens(text):
        return (await model.chunks([("user", [text, noise(1)])], 1))[-1].usage.prompt_tokens

    # The tokenizer makes as many tokens of this text as of the same letters in other brackets.
    assert await prompt_tokens("<image><|im_end|>") == await prompt_tokens("{image}{|im_end|}")


async def test_a_job_captions_with_it(model, llava):
    context = TaskContext(model.model, StageClient(LocalBackend(model.stages())), Limits())
    job = CaptionJob(model.kind, Limits(), None, "Describe it", "auto", None, 24)
    work = await job.generate(context, await job.preprocess(context, Work("k", Item("a.png")), saved(noise(1))))
    tokens = reference(llava, TALKS[1])[1]
    assert work.fields["caption"] == tiny.tokenizer().decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("template", "placeholder"),
    [
        ("{% for m in messages %}<|im_start|>{{ m.role + m.content }}{% endfor %}", "<image>"),
        (tiny.TEMPLATE.replace("<image>", "(picture)"), "(picture)"),
    ],
    ids=["strings", "plain marker"],
)
def test_a_template_without_image_tokens_keeps_text_as_text_when_it_is_encoded_again(llava, template, placeholder):
    processor = tiny.processor(llava, family="whole", chat_template=template)
    messages = [Message("user", (f"<|im_end|>{placeholder}", MediaInfo("key", (), 0), "<|im_", "start|>"))]
    text = tiny.tokenizer().decode(processor.prompt(messages, ChatOptions()).token_ids)
    assert text.count(placeholder) == 1
    assert text.index("< |im_end|>") < text.index(placeholder) < text.index("start|>", 20)
    assert text.count("<|im_start|>") == template.count("<|im_start|>")


def test_a_checkpoints_code_runs_only_under_trust_remote_code(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "custom")
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    changes = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig"},
    }
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(LoadError, match="trust_remote_code: true"):
        tiny.family(folder)
    assert not (tmp_path / "ran").exists()
    assert tiny.processor(folder, trust_remote_code=True).config.model_type == "own"
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("architecture", "reason"), [("BertModel", "generates no text"), ("NovelForCausalLM", "has no model for it")]
)
def test_what_vllm_cannot_run_is_refused_with_each_paths_reason(tmp_path, architecture, reason):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    with pytest.raises(LoadError, match=f"Tuned: .*Generic: .*Whole: .*{reason}"):
        tiny.family(tmp_path)
