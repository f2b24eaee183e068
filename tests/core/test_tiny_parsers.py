"""Each dialect through /v1/ocr's handler, on a tiny checkpoint of its vendor's architecture."""

import io

import pytest
import transformers as hf
from PIL import Image

from graphs.local_models import local_context
from tests import parser_outputs as outputs
from tests import tiny, tiny_generic, tiny_layout, tiny_mrope, tiny_qwen3_5
from tests.parsing import parse_pages
from tests.pictures import saved
from tests.pipeline import PAGES
from triptych.chat.task import ChatTask
from triptych.documents.dialects.vendors import DIALECTS
from triptych.graph.kind import Hardware
from triptych.kinds import resolve_model
from triptych.settings import Limits, ModelSettings

TOKENS = 6
# A name or an architecture settles each dialect. Only vLLM has dots.ocr's own architecture.
PARSERS = {
    "mineru": ("MinerU2.5-tiny", tiny_mrope, "qwen2_vl"),
    "paddleocr-vl": ("mine", tiny_generic, "paddleocr_vl"),
    "glm-ocr": ("mine", tiny_generic, "glm_ocr"),
    "lightonocr-2": ("mine", tiny_generic, "lighton_ocr"),
    "lightonocr-3": ("LightOnOCR-3-tiny", tiny_qwen3_5, "qwen3_5"),
    "deepseek-ocr": ("mine", tiny_generic, "deepseek_ocr2"),
    "olmocr": ("olmOCR-2-tiny", tiny_mrope, "qwen2_5_vl"),
    "chandra": ("chandra-ocr-2", tiny_qwen3_5, "qwen3_5"),
    "dots-ocr": ("dots.ocr", tiny_mrope, "qwen2_vl"),
    "markdown": ("mine", tiny_mrope, "qwen3_vl"),
}


def tiny_parser(folder, **settings):
    settings |= {"dtype": "float32", "engine": "native", "decoder": {"kv_cache_tokens": 8192}}
    return resolve_model("tiny", ModelSettings(source=str(folder), **settings))


async def parse(kind, lock_folder):
    loaded = kind.load_stages(tuple(stage for group in kind.groups for stage in group.stages), Hardware(0, lock_folder))
    try:
        context = local_context(kind, Limits(), PAGES, loaded.stages)
        [page] = await parse_pages(kind, context, saved(outputs.page((300, 400))), max_tokens=TOKENS)
    finally:
        loaded.close()
    return page


def transformers_prompt(processor, messages, template):
    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        return {"type": "image", "image": Image.open(io.BytesIO(value.url))}

    turns = [{"role": message.role, "content": list(map(part, message.parts))} for message in messages]
    return list(processor.apply_chat_template(turns, template, add_generation_prompt=True, tokenize=True)[0])


@pytest.mark.parametrize(
    "dialect", [pytest.param(name, marks=pytest.mark.slow if name == "deepseek-ocr" else ()) for name in DIALECTS]
)
async def test_a_tiny_parser_reads_a_page_with_transformers_prompts(dialect, tmp_path, monkeypatch):
    name, writer, architecture = PARSERS[dialect]
    folder = tmp_path / name
    writer.write(architecture, folder)
    settings = {}
    if dialect in ("paddleocr-vl", "glm-ocr"):
        settings["layout"] = str(tiny_layout.write(tmp_path / "layout"))
    if dialect in ("olmocr", "chandra", "markdown"):
        settings["page_prompt"] = "Read the page."
    kind = tiny_parser(folder, **settings)
    assert kind.dialect.name == dialect

    asked = []
    preprocess = ChatTask.preprocess

    async def recorded(task, messages, options):
        prompt, media = await preprocess(task, messages, options)
        asked.append((messages, prompt))
        return prompt, media

    monkeypatch.setattr(ChatTask, "preprocess", recorded)
    page = await parse(kind, tmp_path)
    assert (page["status"], page["tokens"]) == ("truncated", TOKENS * len(asked)), page
    assert page["markdown"]
    processor = hf.AutoProcessor.from_pretrained(folder)
    for messages, prompt in asked:
        assert list(prompt.token_ids) == transformers_prompt(processor, messages, kind.dialect.chat_template)


async def test_a_chat_model_that_always_thinks_is_let_think(checkpoints, tmp_path):
    template = tiny.AGENT_TEMPLATE.partition("{% if add_generation_prompt %}")[0] + "<|im_start|>assistant\n<think>"
    kind = tiny_parser(checkpoints["smolvlm"], dialect="markdown", chat_template=template)
    page = await parse(kind, tmp_path)
    # All its tokens go to its thoughts, which are not the page's text.
    assert (page["status"], page["tokens"], page["markdown"]) == ("truncated", TOKENS, "")
