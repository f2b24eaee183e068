"""Pages through each dialect, to a server on loopback that plays the model. Its requests are held to the vendors'."""

import io
import json
import pickle
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
from docling.datamodel.vlm_prompts import DOTS_LAYOUT_PROMPT
from PIL import Image

from benchmarks.jobs import write_config
from benchmarks.pdfs import pdf, prose, text
from graphs.jobs.job import parse_job
from graphs.layout import plan
from tests import parser_outputs as outputs
from tests import tiny_mrope
from tests.documents import at
from tests.parsing import parse_pages
from tests.pictures import saved
from tests.pipeline import PAGES, THREADS, Pipeline
from tests.remote_server import END, HEAD, event, remote_server, says
from triptych.documents.dialects.choice import dialect_name
from triptych.documents.dialects.images import enlarge_to
from triptych.documents.dialects.vendors import DIALECTS
from triptych.documents.job import ParseJob
from triptych.documents.layer.geometry import Rect
from triptych.documents.layout_model.regions import Detection
from triptych.errors import BadRequest, LoadError
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, TaskContext
from triptych.graph.media_stage import MediaStage
from triptych.jobs.items import Item
from triptych.jobs.work import Work, run_step
from triptych.kinds import resolve_model
from triptych.settings import DialectName, Limits, ModelSettings

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/dialects.json").read_text())
PAGE = saved(outputs.page())
SMALL_PAGE = saved(outputs.page((300, 400)))
PROMPT = "A stand-in for the vendor's prompt."


@pytest.fixture
def layout(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "pp_doclayout_v3"}')
    return str(tmp_path)


def layout_stage(detections):
    async def detect(png, rotation):
        size = Image.open(io.BytesIO(png)).rotate(90 * rotation, expand=True).size
        return [Detection(name, score, Rect(*box)) for name, score, box in detections(size)], size

    return SimpleNamespace(detect=detect)


@asynccontextmanager
async def parser(answer, detections=lambda size: outputs.DETECTIONS, source="their/model", **settings):
    """`answer(prompt, count)` gives the model's text, or the whole reply. Yields the kind, its context and requests."""

    def reply(body, count):
        parts = body["messages"][-1]["content"]
        answered = answer("".join(part.get("text", "") for part in parts), count)
        return says(answered) if isinstance(answered, str) else answered

    with remote_server(reply) as (url, requests):
        kind = resolve_model("far", ModelSettings(source=source, engine="remote", url=url, **settings))
        stages = dict(kind.load_stages(("decoder",), Hardware(0, None)).stages)
        stages["media"] = MediaStage(kind.load_processor(Limits(), PAGES), THREADS)
        stages["layout"] = layout_stage(detections)
        try:
            yield kind, TaskContext(kind.model, StageClient(LocalBackend(stages)), Limits()), requests
        finally:
            await stages["decoder"].engine.close()


async def parse(answer, data=PAGE, request=None, **options):
    """Returns the first page, and a summary of each request."""
    async with parser(answer, **options) as (kind, context, requests):
        pages = await parse_pages(kind, context, data, **request or {})
    return pages[0], [outputs.request_summary(each.body) for each in requests]


def in_any_order(requests):
    return sorted(requests, key=lambda request: str(request["parts"]))


def with_our_prompt(requests):
    """The vendor's long prompt is not in this repository. A digest of twelve letters stands for it."""
    for request in requests:
        request["parts"] = [[role, PROMPT if len(part) == 12 else part] for role, part in request["parts"]]
    return requests


@pytest.mark.parametrize("dialect", ["mineru", "paddleocr-vl", "glm-ocr"])
async def test_regions_are_asked_for_as_the_vendor_asks(dialect, layout):
    table = outputs.TABLE if dialect == "glm-ocr" else outputs.OTSL
    settings = {} if dialect == "mineru" else {"layout": layout}
    page, requests = await parse(lambda prompt, _: outputs.region_output(prompt, table), dialect=dialect, **settings)
    assert in_any_order(requests) == in_any_order(GOLDEN[dialect]["requests"])
    labels = [block["label"] for block in page["blocks"]]
    assert labels.index("formula") < labels.index("caption") < labels.index("table") < labels.index("picture")
    assert f"$${outputs.FORMULA}$$" in page["markdown"] and '<th colspan="2">Tonnes</th>' in page["markdown"]
    assert (page["status"], page["tokens"]) == ("ok", 2 * len(requests))


async def test_chandra_is_asked_again_after_a_loop_as_its_vendor_asks():
    page, requests = await parse(lambda *_: "A start. " + "again and " * 500, dialect="chandra", page_prompt=PROMPT)
    assert requests == with_our_prompt(GOLDEN["chandra"]["requests"])
    assert (page["status"], page["retries"]) == ("repeated", 6)
    assert page["markdown"].startswith("A start. again") and len(page["markdown"]) < 40


async def test_olmocr_is_rotated_and_asked_again_as_its_vendor_asks():
    def answer(_, count):
        if count == 1:
            return outputs.FRONT_MATTER.format(False, 90) + "sideways"
        content = outputs.FRONT_MATTER.format(True, 0) + "word " * min(count, 10 - count)
        return [HEAD, event(content=content), event(finish_reason="length"), END]

    page, requests = await parse(answer, saved(outputs.page((1000, 1288))), dialect="olmocr", page_prompt=PROMPT)
    assert requests == with_our_prompt(GOLDEN["olmocr"]["requests"])
    assert (page["status"], page["retries"], page["rotation"]) == ("truncated", 7, 270)
    assert page["markdown"].split() == ["word"] * 5


@pytest.mark.parametrize(
    ("dialect", "output", "size", "sampling"),
    [
        # Where docling's preset differs from the vendor's own advice, the vendor's is listed.
        ("lightonocr-2", outputs.MARKDOWN, [1120, 1540], {"temperature": 0.2, "top_p": 0.9}),
        ("lightonocr-3", outputs.LIGHTON, [1489, 2048], {}),
        ("deepseek-ocr", outputs.DEEPSEEK, [1600, 2200], {"max_tokens": 8192, "keeps_special_tokens": True}),
        ("dots-ocr", outputs.DOTS, [1596, 2212], {"max_tokens": 16_384, "temperature": 0.1}),
    ],
    ids=lambda value: value if value in tuple(DIALECTS) else "",
)
async def test_a_page_is_asked_for_as_by_doclings_preset(dialect, output, size, sampling):
    page, [request] = await parse(lambda *_: output, saved(outputs.page((1600, 2200))), dialect=dialect)
    preset = GOLDEN[dialect]["preset"]
    image, *prompts = (part for _, part in request.pop("parts"))
    assert image[:2] == size and preset["longest_side"] in (None, size[1])
    if dialect == "dots-ocr":
        assert outputs.text_summary(DOTS_LAYOUT_PROMPT) == preset["prompt"]
        assert prompts == [outputs.text_summary(f"<|img|><|imgpad|><|endofimg|>{DOTS_LAYOUT_PROMPT}\n")]
        # Its boxes are in the pixels of the image that it saw.
        assert page["blocks"][-1]["bottom_right_y"] == round(1274 / 2212 * 2200)
    else:
        assert prompts == [preset["prompt"]] * bool(preset["prompt"])
    expected = {"max_tokens": preset["max_tokens"], "temperature": preset["temperature"], "keeps_special_tokens": False}
    assert request == expected | sampling
    assert page["status"] == "ok" and outputs.PROSE in page["markdown"]


async def test_any_chat_model_parses_by_a_prompt_and_gets_only_keys_that_every_server_takes():
    async with parser(lambda *_: f"```markdown\n{outputs.MARKDOWN}\n```", page_prompt=PROMPT) as (kind, context, sent):
        [page] = await parse_pages(kind, context, PAGE, max_tokens=99)
    assert page["markdown"].startswith(f"# Tides and landings\n\n{outputs.PROSE}")
    [body] = (each.body for each in sent)
    assert body.keys() == {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
    assert (body["max_tokens"], body["messages"][0]["content"][1]["text"]) == (99, PROMPT)


@pytest.mark.parametrize(("dialect", "expected"), [("lightonocr-2", "First, last."), ("markdown", "last.")])
async def test_what_a_server_takes_for_reasoning_is_kept_unless_the_model_is_a_chat_model(dialect, expected):
    answer = [HEAD, event(reasoning_content="First, "), event(content="last."), event(finish_reason="stop"), END]
    page, _ = await parse(lambda *_: answer, SMALL_PAGE, dialect=dialect)
    assert page["markdown"] == expected


async def test_a_page_without_regions_is_read_whole_and_a_blank_one_is_not_read(layout):
    page, requests = await parse(
        lambda *_: "Words.", SMALL_PAGE, detections=lambda _: [], dialect="glm-ocr", layout=layout
    )
    assert (page["markdown"], len(requests)) == ("Words.", 1)
    page, requests = await parse(lambda *_: "Words.", pdf([""]), dialect="mineru")
    assert (page["status"], requests) == ("blank", [])


def test_a_thin_strip_is_enlarged_within_a_bound():
    assert enlarge_to(Image.new("L", (2500, 16)), DIALECTS["chandra"].min_side).size == (50_000, 320)


async def test_a_table_of_equal_rows_is_no_loop():
    table = "<table>" + "<tr><td>none</td><td>0</td></tr>" * 100 + "</table>"
    page, requests = await parse(lambda *_: table, SMALL_PAGE, dialect="markdown")
    assert (page["status"], page["markdown"].count("none"), len(requests)) == ("ok", 100, 1)


# Its own rules take the last two rows for one paragraph, and the first line for text.
LAYERED_TEXTS = [
    at(60, 780, "Landings by harbour"),
    text(prose(0, lines=6), top=700),
    text(["Leith 1204", "Oban 877"], top=500),
    text(prose(1, lines=6), top=400),
]
LAYERED = pdf([" ".join(LAYERED_TEXTS)])


def layered_detections(size):
    boxes = [
        ("paragraph_title", (50, 45, 300, 70)),
        ("text", (50, 420, 590, 540)),
        ("table", (50, 325, 300, 370)),
        ("text", (50, 125, 590, 240)),
    ]
    return [(name, 0.9, [value * size[0] / 595 for value in box]) for name, box in boxes]


@pytest.mark.parametrize(("last_cell", "is_taken"), [("877", True), ("invented words", False)])
async def test_the_layout_corrects_a_text_layers_labels_order_and_tables_but_not_its_words(last_cell, is_taken, layout):
    table = f"| Leith | 1204 |\n| --- | --- |\n| Oban | {last_cell} |"
    options = {"dialect": "markdown", "detections": layered_detections, "request": {"mode": "auto"}}
    plain, requests = await parse(lambda *_: table, LAYERED, **options)
    title, first, rows, second = (block["content"] for block in plain["blocks"])
    assert (title, rows.split(), requests) == ("Landings by harbour", ["Leith", "1204", "Oban", "877"], [])
    page, requests = await parse(lambda *_: table, LAYERED, layout=layout, **options)
    assert [block["content"] for block in page["blocks"]] == [f"## {title}", second, table if is_taken else rows, first]
    assert len(requests) == 1


async def through_job(job, context, data):
    """Each step reaches only the stages that its actor would hold, and the row is pickled between them."""
    work = Work("a.pdf", Item("a.pdf"), {"page": 0})
    steps = {"media": partial(job.preprocess, data=data), **job.steps}
    for stage in ["media", *(group.stages[0] for group in job.kind.groups)]:
        stages = {name: context.client.backend.stages[name] for name in (stage, "media")}
        actor = replace(context, client=StageClient(LocalBackend(stages)))
        work = pickle.loads(pickle.dumps(await run_step(stage, work, partial(steps[stage], actor))))
    return work


async def test_the_layout_guides_a_parser_that_has_a_family_of_its_own(nemotron, layout):
    kind = resolve_model("tiny", ModelSettings(source=str(nemotron), layout=layout))
    stages = Pipeline(nemotron).stages() | {"layout": layout_stage(layered_detections)}
    context = TaskContext(kind.model, StageClient(LocalBackend(stages)), Limits())
    [page] = await parse_pages(kind, context, LAYERED, mode="auto", max_tokens=4)
    # The model was asked for the table, and its random reading was not taken.
    assert page["tokens"] and page["markdown"].startswith("## Landings") and "Oban 877" in page["markdown"]
    work = await through_job(ParseJob(kind, Limits(), None, 4, "auto"), context, LAYERED)
    assert json.loads(work.fields["blocks"]) == page["blocks"]


@pytest.mark.parametrize(
    ("dialect", "data"),
    [("mineru", PAGE), ("paddleocr-vl", PAGE), ("markdown", LAYERED)],
    ids=["mineru", "paddle", "layer"],
)
async def test_a_jobs_steps_give_the_routes_page(dialect, data, layout):
    def answer(prompt, _):
        return "| Leith | 1204 |\n|---|---|\n| Oban | 877 |" if data is LAYERED else outputs.region_output(prompt)

    detections = layered_detections if data is LAYERED else lambda _: outputs.DETECTIONS
    async with parser(answer, detections, dialect=dialect, layout=layout) as (kind, context, _):
        [page] = await parse_pages(kind, context, data, mode="auto")
        job = ParseJob(kind, Limits(), None, None, "auto")
        assert job.settings["dialect"] == dialect and job.settings["layout"].startswith(layout)
        work = await through_job(job, context, data)
    assert (work.fields["markdown"], json.loads(work.fields["blocks"])) == (page["markdown"], page["blocks"])
    assert "Leith" in page["markdown"]


def test_a_job_keeps_a_dialects_encoder_with_its_decoder(checkpoints, layout, tmp_path):
    model = {"source": str(checkpoints["smolvlm"]), "dialect": "glm-ocr", "layout": layout}
    config = write_config(tmp_path / "config.yaml", parse=model | {"encoder": {"max_replicas": 3}})
    topology, _ = plan(parse_job(config, None, None, "auto").config, 0)
    assert [spec.stages for spec in topology.deployments if spec.model] == [("layout",), ("encoder", "decoder")]


@pytest.mark.parametrize(
    ("source", "architecture", "dialect"),
    [
        ("opendatalab/MinerU2.5-Pro-2605-1.2B", "Qwen2VLForConditionalGeneration", "mineru"),
        ("allenai/olmOCR-2-7B-1025-FP8", "Qwen2_5_VLForConditionalGeneration", "olmocr"),
        ("/models/chandra-ocr-2/", "Qwen3_5ForConditionalGeneration", "chandra"),
        ("lightonai/LightOnOCR-2-1B", "Mistral3ForConditionalGeneration", "lightonocr-2"),
        ("lightonai/LightOnOCR-3-1B", "LightOnOcrForConditionalGeneration", "lightonocr-3"),
        ("rednote-hilab/dots.mocr", None, "dots-ocr"),
        ("mine", "PaddleOCRVLForConditionalGeneration", "paddleocr-vl"),
        ("mine", "GlmOcrForConditionalGeneration", "glm-ocr"),
        ("mine", "DeepseekOcr2ForConditionalGeneration", "deepseek-ocr"),
        # Earlier versions have other prompts and formats.
        ("allenai/olmOCR-7B-0225-preview", "Qwen2VLForConditionalGeneration", None),
        ("datalab-to/chandra", "Qwen3VLForConditionalGeneration", None),
        ("/glm-ocr/qwen", "Qwen2VLForConditionalGeneration", None),
    ],
)
def test_a_name_or_an_architecture_settles_the_dialect(source, architecture, dialect):
    assert dialect_name(ModelSettings(source=source), {"architectures": [architecture]}) == dialect
    assert dialect_name(ModelSettings(source=source, dialect="markdown"), {}) == "markdown"
    assert set(get_args(DialectName)) == DIALECTS.keys()


async def test_a_long_prompt_comes_from_its_vendors_package_or_is_asked_for(monkeypatch):
    for name in ("olmocr", "olmocr.prompts"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(LoadError, match=r"pip install --no-deps olmocr.*page_prompt"):
        await parse(None, dialect="olmocr")
    # A model that only its name makes a parser may be meant for chat, so it loads.
    with pytest.raises(BadRequest, match=r"cannot parse pages.*pip install --no-deps olmocr"):
        await parse(None, source="allenai/olmOCR-2-7B-1025")
    for name in ("olmocr", "olmocr.prompts"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(build_no_anchoring_v4_yaml_prompt=lambda: PROMPT))
    _, [request] = await parse(lambda *_: outputs.OLMOCR, source="allenai/olmOCR-2-7B-1025")
    assert request["parts"][0] == ["user", PROMPT]


def test_settings_that_cannot_work_are_refused(checkpoints, layout, tmp_path_factory):
    checkpoints = checkpoints | {"qwen2_vl": tiny_mrope.write("qwen2_vl", tmp_path_factory.mktemp("qwen2_vl"))}
    for source, settings, message in [
        ("llama", {"dialect": "markdown"}, "needs a model that chats about images"),
        ("smolvlm", {"dialect": "mineru", "page_prompt": "Read."}, "leave out page_prompt"),
        ("qwen2_vl", {"layout": layout}, "set dialect or page_prompt too"),
        ("smolvlm", {"dialect": "glm-ocr", "layout": str(checkpoints["llama"])}, "must be a PP-DocLayoutV3"),
    ]:
        with pytest.raises(LoadError, match=message):
            resolve_model("tiny", ModelSettings(source=str(checkpoints[source]), **settings))
