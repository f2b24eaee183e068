"""Both jobs' steps without Ray. Each step reaches only its own stages, and the row is pickled between steps."""

import pickle
from functools import partial

import pytest

from benchmarks.pdfs import pdf, text
from tests import tiny
from tests.clips import scenes, write
from tests.documents import numbered, with_font_map
from tests.pictures import noise, saved
from triptych.chat.job import CaptionJob
from triptych.documents.job import ParseJob
from triptych.errors import BadRequest
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, StageGroup, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.jobs.items import Item
from triptych.jobs.work import Work, run_step
from triptych.kinds import resolve_model
from triptych.media.pages.source import PageSource
from triptych.settings import Limits, ModelSettings

LIMITS = Limits()


@pytest.fixture
def load(tmp_path):
    """From a checkpoint to its kind and its stages."""
    loaded = []

    def load(source):
        kind = resolve_model("tiny", ModelSettings(source=str(source), dtype="float32", engine="native"))
        loaded.append(kind.load_stages(("encoder", "decoder"), Hardware(0, tmp_path)))
        media = MediaStage(kind.load_processor(LIMITS, PageSource(LIMITS, 1)), MediaThreads(1))
        return kind, {MEDIA: media, **loaded[-1].stages}

    yield load
    for stages in loaded:
        stages.close()


def context(job, stages, *names):
    return TaskContext(job.kind.model, StageClient(LocalBackend({name: stages[name] for name in names})), LIMITS)


async def run(job, stages, source, data, **fields):
    """Returns the row's result, and the row as it was sent on after each step."""
    work = Work(source, Item(source), fields)
    sent = []
    for stage, step in {MEDIA: partial(job.preprocess, data=data), **job.steps}.items():
        if stage not in stages:
            continue
        names = (stage, MEDIA) if job.calls_media(StageGroup((stage,), None)) else (stage,)
        sent.append(pickle.dumps(await run_step(stage, work, partial(step, context(job, stages, *names)))))
        work = pickle.loads(sent[-1])
    return work.fields, sent


async def test_a_caption_is_of_an_image_or_a_video_by_its_content(checkpoints, load):
    kind, stages = load(checkpoints["smolvlm"])
    job = CaptionJob(kind, LIMITS, None, prompt=None, detail="high", schema=None, max_tokens=8)
    await job.check(context(job, stages, MEDIA))
    result, sent = await run(job, stages, "image.mp4", saved(noise(0)))
    expected = tiny.reference_answer(checkpoints["smolvlm"], [("user", [noise(0), "Describe this image."])], 8)
    assert result["caption"] == expected[0].strip()
    assert [(b"Encode" in row, b"Embeddings" in row) for row in sent] == [(True, False), (False, True), (False, False)]
    assert (await run(job, stages, "video.png", write(scenes(0, 20))))[0]["status"] == "ok"
    assert (await run(job, stages, "a.png", b"text"))[0]["error"].startswith("media: the file is not a readable image")
    assert "video" in (await run(job, stages, "a.mp4", b"text"))[0]["error"]

    parse = ParseJob(kind, LIMITS, None, max_tokens=8, mode="auto")
    with pytest.raises(BadRequest, match="does not parse pages"):
        await parse.check(context(parse, stages, MEDIA))


async def test_a_page_is_parsed_and_its_row_carries_no_document(nemotron, load):
    kind, stages = load(nemotron)
    job = ParseJob(kind, LIMITS, None, max_tokens=300, mode="model")
    await job.check(context(job, stages, MEDIA))
    result, sent = await run(job, stages, "two.pdf", numbered(2), page=1)
    assert (result["status"], result["page"], bool(result["markdown"])) == ("ok", 1, True)
    assert not any(b"%PDF-" in row for row in sent)
    assert (await run(job, stages, "blank.pdf", pdf([""]), page=0))[0]["page_status"] == "blank"


async def test_only_a_page_with_crops_or_parts_goes_on_to_the_model(nemotron, load):
    kind, stages = load(nemotron)
    job = ParseJob(kind, LIMITS, None, max_tokens=20, mode="auto")
    result, sent = await run(job, stages, "a.pdf", pdf([text(["Sound text."])]), page=0)
    assert (result["markdown"], pickle.loads(sent[0]).payload) == ("Sound text.", None)

    lying = with_font_map(["A sound line of some length stays as it is."], "Total 1111", {"1": "8"})
    result, sent = await run(job, stages, "b.pdf", lying, page=0)
    assert b"Encode" in sent[0]
    assert result["markdown"].startswith("A sound line") and "8888" not in result["markdown"]

    tall = pdf([text(["First line"], top=5900) + " " + text(["Last line"], top=100)], (595, 6000))
    result, sent = await run(ParseJob(kind, LIMITS, None, max_tokens=20, mode="model"), stages, "c.pdf", tall, page=0)
    renders = pickle.loads(sent[0]).payload.renders
    assert (result["status"], [bool(rotations[0].info.tokens) for rotations in renders]) == ("ok", [False, True, True])
