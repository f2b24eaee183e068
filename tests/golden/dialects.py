"""Writes dialects.json: the requests that each vendor's client sends, and what it or docling reads from an answer.

uv pip install --no-deps --target vendors mineru-vl-utils==2.0.7 olmocr==0.4.27 chandra-ocr==0.2.0 paddlex==3.7.2 \
    glmocr==0.1.5 docling-slim==2.155.0 loguru beautifulsoup4 soupsieve markdownify marko opencv-python-headless \
    aiofiles httpx-retries pymupdf filetype portalocker
PYTHONPATH=vendors .venv/bin/python -m tests.golden.dialects
"""

import asyncio
import base64
import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import yaml
from docling_core.types.doc import ContentLayer, Size
from PIL import Image

from tests import parser_outputs as outputs
from tests.parser_outputs import request_summary
from tests.pictures import saved

DOCLING_LABELS = {"section_header": "heading", "page_header": "header", "page_footer": "footer"}
PAGE = Size(width=1000, height=1000)
SEEDS = range(40)


def docling_summary(document):
    blocks = []
    for item, _ in document.iterate_items(included_content_layers=set(ContentLayer), traverse_pictures=True):
        table = getattr(item, "data", None)
        cells = [
            (cell.text, cell.start_row_offset_idx, cell.start_col_offset_idx, cell.row_span, cell.col_span)
            for cell in (table.table_cells if table else ())
        ]
        label = DOCLING_LABELS.get(item.label.value, item.label.value)
        box = item.prov[0].bbox.as_tuple() if item.prov else None
        blocks.append((label, box, getattr(item, "text", ""), cells))
    return outputs.summary(blocks)


def html_cells(table):
    from docling.utils.chandra_utils import parse_chandra_html

    return docling_summary(parse_chandra_html(f'<div data-label="Table">{table}</div>', PAGE, 1))["tables"][0]


def read_by_docling(dialect, output, size=outputs.SIZE):
    from docling.utils import chandra_utils, deepseekocr_utils, dots_utils, lightonocr_utils

    if dialect == "dots-ocr":
        document = dots_utils.parse_dots_json(output, PAGE, 1, model_image_size=Size(width=size[0], height=size[1]))
    elif dialect == "deepseek-ocr":
        document = deepseekocr_utils.parse_deepseekocr_markdown(output, PAGE, 1)
    elif dialect == "chandra":
        document = chandra_utils.parse_chandra_html(output, PAGE, 1)
    else:
        document = lightonocr_utils.parse_lightonocr_markdown(output, PAGE, 1)
    return docling_summary(document)


def mineru():
    from mineru_vl_utils import mineru_client
    from mineru_vl_utils.vlm_client.http_client import HttpVlmClient

    with patch.object(mineru_client, "new_vlm_client") as connect:
        helper = mineru_client.MinerUClient("http-client").helper
    client = SimpleNamespace(model_name="m", text_before_image=False, debug=False, build_sampling_params=lambda p: p)
    system = connect.call_args.kwargs["system_prompt"]
    blocks = helper.parse_layout_output(outputs.MINERU_LAYOUT)
    images, prompts, samplings, indices = helper.prepare_for_extract(outputs.page(), blocks)
    first = (helper.prepare_for_layout(outputs.page()), helper.prompts["[layout]"], helper.sampling_params["[layout]"])
    bodies = [
        HttpVlmClient.build_request_body(client, system, [image], prompt, each, "png", None)
        for image, prompt, each in [first, *zip(images, prompts, samplings, strict=True)]
    ]
    for index, prompt in zip(indices, prompts, strict=True):
        blocks[index].content = outputs.region_output(prompt)
    reading = [
        [block.type, [round(1000 * value) for value in block.bbox], *content_summary(block.type, block.content or "")]
        for block in helper.post_process(blocks)
        if block.type != "list"
    ]
    return {"requests": list(map(request_summary, bodies)), "regions": reading}


def content_summary(name, content):
    return ["", html_cells(content)] if name == "table" else [outputs.words(content), []]


def olmocr():
    """The model asks for a quarter turn, then runs out of tokens until no try is left."""
    for name in ("check", "filter.filter", "prompts.anchor", "s3_utils", "work_queue"):
        sys.modules[f"olmocr.{name}"] = MagicMock()
    from olmocr import pipeline

    bodies = []

    async def post(url, json_data, api_key):
        bodies.append(json_data)
        content = outputs.FRONT_MATTER.format(*((False, 90) if len(bodies) == 1 else (True, 0))) + outputs.PROSE
        choice = {"finish_reason": "stop" if len(bodies) == 1 else "length", "message": {"content": content}}
        return 200, json.dumps({"usage": {"total_tokens": 1}, "choices": [choice]})

    def render(path, page, target_longest_image_dim):
        return base64.b64encode(saved(outputs.page((1000, target_longest_image_dim)))).decode()

    args = SimpleNamespace(
        server="", model="m", guided_decoding=False, max_page_retries=8, target_longest_image_dim=1288
    )
    with patch.multiple(pipeline, apost=post, render_pdf_to_base64png=render, make_fallback_result=MagicMock()):
        asyncio.run(pipeline.process_page(args, 0, "", "", 1))
    _, text = pipeline.FrontMatterParser()._extract_front_matter_and_text(outputs.OLMOCR)
    return {"requests": list(map(request_summary, bodies)), "reading": read_by_docling("markdown", text)}


def chandra():
    """The model loops in every try."""
    from chandra import input, output
    from chandra.model import schema, vllm

    with tempfile.NamedTemporaryFile(suffix=".png") as file, patch.object(vllm, "OpenAI") as client:
        outputs.page().save(file.name)
        create = client.return_value.chat.completions.create
        create.return_value.choices[0].message.content = "again and " * 500
        vllm.generate_vllm([schema.BatchInputItem(input.load_image(file.name), prompt_type="ocr_layout")])
    return {
        "requests": [request_summary(call.kwargs) for call in create.call_args_list],
        "reading": read_by_docling("chandra", outputs.CHANDRA),
        "boxes": [block.bbox for block in output.parse_layout(outputs.CHANDRA, Image.new("RGB", (1000, 1000)))],
    }


def glm_config():
    return yaml.safe_load(Path(find_spec("glmocr").origin).with_name("config.yaml").read_text())["pipeline"]


def glm():
    from glmocr.config import PageLoaderConfig
    from glmocr.dataloader.page_loader import PageLoader
    from glmocr.utils.image_utils import crop_image_region
    from glmocr.utils.layout_postprocess_utils import apply_layout_postprocess

    config = glm_config()
    layout = config["layout"]
    ids = {name: number for number, name in layout["id2label"].items()}

    def select(detections):
        names, scores, boxes = zip(*detections, strict=True)
        raw = {
            "labels": [ids[name] for name in names],
            "scores": scores,
            "boxes": boxes,
            "order_seq": range(len(names)),
        }
        raw = {key: torch.tensor(np.array(value)) for key, value in raw.items()}
        modes = layout["layout_merge_bboxes_mode"]
        [found] = apply_layout_postprocess([raw], layout["id2label"], [outputs.SIZE], True, None, modes)
        return [(each["label"], each["coordinate"]) for each in found]

    loader = PageLoader(PageLoaderConfig(**config["page_loader"] | {"image_format": "PNG"}))
    tasks = {name: task for task, names in layout["label_task_mapping"].items() for name in names}
    bodies = []
    for name, box in select(outputs.DETECTIONS):
        if tasks[name] not in ("skip", "abandon"):
            thousandths = [int(value / side * 1000) for value, side in zip(box, outputs.SIZE * 2, strict=True)]
            bodies.append(loader.build_request_from_image(crop_image_region(outputs.page(), thousandths), tasks[name]))
    return {
        "classes": list(ids),
        "requests": list(map(request_summary, bodies)),
        "selected": [[ids[name] for name, _ in select(outputs.random_detections(seed, ids))] for seed in SEEDS],
    }


def paddle():
    """With `layout_shape_mode="rect"` and `merge_layout_blocks=False`."""
    root = Path(find_spec("paddlex").origin).parent
    # Its packages import every model that it has, so they are entered without running them.
    for folder in (root, *(path.parent for path in root.rglob("__init__.py"))):
        package = ModuleType(".".join(folder.relative_to(root.parent).parts))
        package.__path__ = [str(folder)]
        package.__getattr__ = lambda name: MagicMock() if name[0].isupper() or "_" in name[1:-2] else missing(name)
        sys.modules[package.__name__] = package
    identity = MagicMock(side_effect=lambda *names: lambda function: function)
    sys.modules["paddlex.utils.deps"] = MagicMock(class_requires_deps=identity, function_requires_deps=identity)
    sys.modules["paddlex.utils.logging"] = MagicMock()
    timers = SimpleNamespace(timeit=lambda f: f, time_methods=lambda c: c, timeit_with_options=lambda **_: lambda f: f)
    sys.modules["paddlex.inference.utils.benchmark"] = MagicMock(benchmark=timers)
    for name in ("common.batch_sampler", "common.reader", "utils.hpi", "pipelines._parallel", "models.common"):
        sys.modules[f"paddlex.inference.{name}"] = MagicMock(AutoParallelImageSimpleInferencePipeline=object)
    sys.modules["paddlex.inference.pipelines.base"] = MagicMock(BasePipeline=object)
    for name in ("paddleocr_vl.result", "layout_parsing.merge_table", "layout_parsing.title_level", "ocr.result"):
        sys.modules[f"paddlex.inference.pipelines.{name}"] = MagicMock()
    from paddlex.inference.models.layout_analysis.processors import LayoutAnalysisProcess
    from paddlex.inference.pipelines.paddleocr_vl import pipeline, uilts
    from transformers import PaddleOCRVLImageProcessor
    from transformers.models.paddleocr_vl.image_processing_paddleocr_vl import smart_resize

    config = yaml.safe_load((root / "configs/pipelines/PaddleOCR-VL-1.6.yaml").read_text())
    modes = config["SubModules"]["LayoutDetection"]["layout_merge_bboxes_mode"]
    names = list(glm_config()["layout"]["id2label"].values())

    def select(detections):
        rows = [[names.index(name), score, *box, order] for order, (name, score, box) in enumerate(detections)]
        process = LayoutAnalysisProcess(labels=names)
        boxes = process.apply(np.array(rows), outputs.SIZE, 0.3, True, None, modes, layout_shape_mode="rect")
        return uilts.filter_overlap_boxes({"boxes": boxes}, "rect")["boxes"]

    pixels = np.asarray(outputs.page())
    blocks = []
    for each in select(outputs.DETECTIONS):
        left, top, right, bottom = each["coordinate"]
        blocks.append({"img": pixels[top:bottom, left:right], "label": each["label"], "box": each["coordinate"]})
    options = {"image_labels": [*pipeline.IMAGE_LABELS, "chart", "seal"]}
    for task in ("ocr", "table", "formula"):
        options |= {f"{task}_min_pixels": 112_896, f"{task}_max_pixels": 1_003_520}
    collect = pipeline._PaddleOCRVLPipeline._paddleocr_vl_collect_page_vlm_entries_core
    requests = []
    for _, _, crop, prompt, bounds, _ in collect(None, 0, blocks, [], options)[0]:
        # The vendor leaves this step to the model's processor.
        height, width = smart_resize(*crop.shape[:2], 28, *bounds)
        image = Image.fromarray(crop).resize((width, height), PaddleOCRVLImageProcessor.resample)
        parts = [["user", outputs.image_summary(image)], ["user", prompt]]
        requests.append({"parts": parts, "keeps_special_tokens": False, "max_tokens": 4096, "temperature": 0})
    selected = [select(outputs.random_detections(seed, names)) for seed in SEEDS]
    return {
        "requests": requests,
        "cells": html_cells(uilts.convert_otsl_to_html(outputs.OTSL)),
        "selected": [[each["cls_id"] for each in page] for page in selected],
    }


def missing(name):
    raise AttributeError(name)


def docling_preset(name):
    from docling.datamodel import stage_model_specs

    preset = getattr(stage_model_specs, f"VLM_CONVERT_{name}")
    spec = preset.model_spec
    return {
        "prompt": outputs.text_summary(spec.prompt.strip()),
        "longest_side": preset.max_size,
        "max_tokens": spec.max_new_tokens,
        "temperature": spec.temperature,
    }


def main():
    by_docling = {
        "lightonocr-2": ("LIGHTONOCR", outputs.MARKDOWN),
        "lightonocr-3": ("LIGHTONOCR_3_08B", outputs.LIGHTON),
        "deepseek-ocr": ("DEEPSEEK_OCR", outputs.DEEPSEEK),
        "dots-ocr": ("DOTS_OCR", outputs.DOTS),
    }
    results = {
        name: {"preset": docling_preset(preset), "reading": read_by_docling(name, output)}
        for name, (preset, output) in by_docling.items()
    }
    results |= {
        "mineru": mineru(),
        "olmocr": olmocr(),
        "chandra": chandra(),
        "glm-ocr": glm(),
        "paddleocr-vl": paddle(),
    }
    lines = [
        f'"{name}": {{\n' + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in result.items()) + "}"
        for name, result in results.items()
    ]
    Path(__file__).with_suffix(".json").write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    main()
