"""The layout stage, and the vendors' rules for choosing among its detections."""

import asyncio
import inspect
import json
import threading
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests import parser_outputs as outputs
from tests import tiny, tiny_layout
from tests.pictures import noise, saved, shape
from triptych.documents.layer.geometry import Rect
from triptych.documents.layout_model.network import LayoutNetwork
from triptych.documents.layout_model.regions import CLASSES, Detection, select_for_glm, select_for_paddle
from triptych.documents.layout_model.stage import LayoutStage
from triptych.errors import BadRequest, Interrupted

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/dialects.json").read_text())
NAMES = list(CLASSES)
PAGES = [outputs.page((500, 650)), noise(1, (300, 200)), shape("ellipse", "red")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_layout.write(tmp_path_factory.mktemp("layout"))


@torch.no_grad()
def by_transformers(folder, page):
    processor = hf.PPDocLayoutV3ImageProcessor.from_pretrained(folder)
    output = hf.PPDocLayoutV3ForObjectDetection.from_pretrained(folder)(**processor([page], return_tensors="pt"))
    # Only the outlines need OpenCV.
    processor._extract_polygon_points_by_masks = lambda *_: None
    post_process = inspect.unwrap(type(processor).post_process_object_detection)
    return post_process(processor, output, 0.3, torch.tensor([page.size[::-1]]))[0]


async def test_a_batch_of_pages_gets_transformers_detections_for_each_alone(folder):
    stage = LayoutStage(LayoutNetwork(folder, tiny.CPU), tiny.CPU, batch_size=4)
    # The stage is kept busy until all the pages wait.
    all_waiting = threading.Event()
    stage._thread.submit(all_waiting.wait, 60)
    detecting = asyncio.gather(*(stage.detect(saved(page)) for page in PAGES))
    while stage._waiting.qsize() < len(PAGES):  # noqa: ASYNC110 (the stage has no event for this)
        await asyncio.sleep(0.01)
    all_waiting.set()
    results = await detecting
    assert (stage.stats()["pages"], stage.stats()["batches"], stage.stats()["queued"]) == (3, 1, 0)
    for page, (ours, _) in zip(PAGES, results, strict=True):
        theirs = by_transformers(folder, page)
        assert len(set(theirs["order_seq"].tolist())) > 2
        assert [NAMES.index(each.name) for each in ours] == theirs["labels"].tolist()
        torch.testing.assert_close(torch.tensor([each.score for each in ours]), theirs["scores"], atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.tensor([each.rect for each in ours]), theirs["boxes"], atol=0.01, rtol=0)


async def test_a_page_that_fails_fails_alone_and_a_broken_model_blames_no_page(folder):
    network = LayoutNetwork(folder, tiny.CPU)
    stage = LayoutStage(network, tiny.CPU, batch_size=4)
    detect = network.detect
    network.detect = lambda pixels, sizes: 1 / 0 if PAGES[1].size in sizes else detect(pixels, sizes)
    results = await asyncio.gather(*(stage.detect(saved(page)) for page in PAGES), return_exceptions=True)
    assert [type(result) for result in results] == [tuple, BadRequest, tuple]
    stage.check_health()
    network.detect = lambda *_: 1 / 0
    with pytest.raises(Interrupted):
        await stage.detect(saved(PAGES[0]))
    with pytest.raises(Interrupted):
        stage.check_health()


@pytest.mark.parametrize(("dialect", "select"), [("glm-ocr", select_for_glm), ("paddleocr-vl", select_for_paddle)])
def test_the_vendors_regions_are_chosen(dialect, select):
    assert GOLDEN["glm-ocr"]["classes"] == NAMES
    for seed, theirs in enumerate(GOLDEN[dialect]["selected"]):
        if (dialect, seed) == ("glm-ocr", 0):
            # This page has two detections of one place. The vendor drops both, and we keep one.
            theirs.insert(4, NAMES.index("formula_number"))
        detections = [Detection(name, score, Rect(*box)) for name, score, box in outputs.random_detections(seed, NAMES)]
        assert [NAMES.index(region.name) for region in select(detections, outputs.SIZE)] == theirs, seed


def test_two_detections_of_one_place_leave_one_region():
    twins = [Detection("doc_title", 0.5, Rect(10, 10, 300, 50)), Detection("paragraph_title", 0.6, Rect(9, 9, 296, 52))]
    for select in (select_for_glm, select_for_paddle):
        assert [region.name for region in select(twins, outputs.SIZE)] == ["paragraph_title"]
