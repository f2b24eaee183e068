"""The parse task and the page reader, with a scripted engine in place of a model."""

import asyncio
from contextlib import aclosing

import pytest

from benchmarks.pdfs import pdf, prose, text
from tests import tiny
from tests.documents import form, numbered
from tests.pictures import noise
from tests.scripted_parser import AT, Scripted, saying
from triptych.chat.encoder import Encoder
from triptych.documents.task import ParseTask
from triptych.errors import BadRequest
from triptych.types import Embeddings


def its_number(index, *_):
    return f"<text>{AT}page {index}</text>", 0.99


def corners(block):
    return [block[f"{corner}_{axis}"] for corner in ("top_left", "bottom_right") for axis in "xy"]


async def test_pages_overlap_within_bounds_and_come_out_in_order():
    stages = Scripted(its_number, seconds=lambda index: 0.2 * (index % 5 == 0))
    pages = await stages.pages(numbered(50), pages="30-35, 2,31")
    assert [(page["index"], page["markdown"]) for page in pages] == [(n, f"page {n}") for n in (2, *range(30, 36))]
    assert 1 < stages.most_in_stages <= 4


async def test_a_slow_reader_holds_the_work_back_and_leaving_stops_it():
    stages = Scripted(its_number)
    task = ParseTask(stages.task_context, 2, 4)
    for _ in range(3):  # Room that was not given back would stop a later round.
        stages.media.clear()
        async with aclosing(stages.stream(numbered(200), task)) as pages:
            await anext(pages)
            await asyncio.sleep(0.3)
        await asyncio.sleep(0.05)
        assert 1 < len(stages.media) <= 8


async def test_a_short_document_does_not_wait_for_a_long_one():
    stages = Scripted(its_number, seconds=lambda _: 0.02)
    task = ParseTask(stages.task_context, 2, 4)
    long = asyncio.create_task(stages.pages(numbered(200), task=task))
    await asyncio.sleep(0.3)
    assert len(await stages.pages(numbered(1), task=task)) == 1
    assert not long.done()
    long.cancel()


async def test_a_blank_page_is_not_read_and_a_bad_one_fails_alone():
    def write(index, *_):
        if index == 2:
            raise BadRequest("no good")
        return its_number(index)

    lines = text(prose(0, lines=9))
    pages = await Scripted(write).pages(pdf([lines, "", lines, lines]))
    assert [(p["index"], p["status"], p["markdown"], p["error"]) for p in pages] == [
        (0, "ok", "page 0", None), (1, "blank", "", None), (2, "failed", "", "no good"), (3, "ok", "page 3", None),
    ]  # fmt: skip


@pytest.mark.parametrize("recovers", [True, False])
async def test_a_loop_is_stopped_early_and_retried_from_where_it_began(recovers):
    def write(index, page_info, retry):
        if retry and recovers:
            return "the end.</text>", 0.99
        return f"<text>{AT}The start, " * (not retry) + "over and " * 3000, 0.99

    stages = Scripted(write)
    (page,) = await stages.pages(numbered(1))
    assert (page["status"], page["retries"]) == (("ok", 1) if recovers else ("repeated", 2))
    assert page["markdown"].startswith("The start, over")
    assert len(page["markdown"]) < 40 and page["markdown"].endswith("the end.") == recovers
    assert stages.generated < 1400


async def test_a_page_at_the_token_limit_is_marked_and_keeps_its_text():
    (page,) = await saying(f"<text>{AT}{' '.join(prose(0))}</text>").pages(numbered(1), max_tokens=90)
    assert (page["status"], page["tokens"]) == ("truncated", 90)
    assert len(page["markdown"]) > 20 and " ".join(prose(0)).startswith(page["markdown"])


@pytest.mark.parametrize(
    ("rotate", "box"), [(0, [119, 337, 595, 421]), (90, [1263, 119, 1347, 595]), (180, [595, 1263, 1071, 1347])]
)
async def test_boxes_are_on_the_page_as_it_is_displayed(rotate, box):
    (page,) = await saying(f"<text>{AT}words</text>").pages(pdf([text(prose(0))], page=f"/Rotate {rotate}"))
    assert (corners(page["blocks"][0]), page["rotation"]) == (box, -rotate % 360)


@pytest.mark.parametrize(("legible", "rotation"), [(2, 180), (0, 0), (None, 0)])
async def test_where_the_pixels_leave_doubt_the_model_decides_the_turn(legible, rotation):
    def write(index, page_info, retry):
        return f"<text>{AT}turn {page_info.rotation}</text>", 0.99 if page_info.rotation == legible else 0.4

    (page,) = await Scripted(write).pages(pdf([text(["noon"])]))
    assert (page["markdown"], page["rotation"]) == (f"turn {legible or 0}", rotation)


@pytest.mark.parametrize(
    ("written", "top", "expected"),
    [("Name", 85, "Name\n\nAlice"), ("Name: Alice", 85, "Name: Alice"), ("Dear Alice", 30, "Dear Alice\n\nAlice")],
)
async def test_a_forms_entry_is_there_once(written, top, expected):
    (page,) = await saying(f"<text><loc_50><loc_{top}><loc_200><loc_{top + 10}>{written}</text>").pages(form())
    assert page["markdown"] == expected


async def test_a_long_loop_at_another_turn_does_not_beat_the_likeliest():
    def write(index, page_info, retry):
        return (f"<text>{AT}noon</text>", 0.8) if page_info.rotation == 1 else (f"<text>{AT}" + "so on " * 900, 0.99)

    (page,) = await Scripted(write).pages(pdf([text(["noon"])], page="/Rotate 90"))
    assert (page["markdown"], page["rotation"], page["status"]) == ("noon", 270, "ok")


async def test_mistrals_options():
    small = "<picture><loc_1><loc_1><loc_3><loc_3></picture>"
    output = f"<page_header>{AT}Top</page_header>{small}<picture>{AT}</picture><otsl>{AT}<ched>a<nl></otsl>"
    options = {"include_image_base64": True, "image_min_size": 9, "image_limit": 1, "extract_header": True}
    first, second = await saying(output).pages(numbered(2), table_format="html", **options)
    assert (first["markdown"], first["header"]) == (
        "![img-0-0.jpeg](img-0-0.jpeg)\n\n[tbl-0-0.html](tbl-0-0.html)",
        "Top",
    )
    assert [block["type"] for block in first["blocks"]] == ["header", "image", "table"]
    assert (corners(first["images"][0]), second["images"]) == ([40, 64, 200, 80], [])
    assert first["images"][0]["image_base64"].startswith("data:image/jpeg;base64,/9j/")
    assert first["tables"] == [
        {"id": "tbl-0-0.html", "format": "html", "content": "<table>\n<tr><th>a</th></tr>\n</table>"}
    ]


async def test_a_page_that_the_encoder_cannot_take_fails_alone(checkpoints):
    family = tiny.family(checkpoints["smolvlm"])
    encoder, (_, (tile,)) = Encoder(family, tiny.CPU), family.processor.prepare("key", noise(0), "low")

    async def encode(pieces, adapter):
        index, _ = stages.media[pieces[0].item()]
        await encoder.encode([tile[:2] if index == 1 else tile])
        return Embeddings(pieces[0], "key")

    stages = Scripted(its_number)
    stages.encode = encode
    assert [page["markdown"] for page in await stages.pages(numbered(3))] == ["page 0", "", "page 2"]
