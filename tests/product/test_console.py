"""Every panel, in headless Chromium. Screenshots go to the tests' temporary folder."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import tiny_parse
from tests.clips import Clip, scenes
from tests.core.test_nemotron import PAGES
from tests.documents import numbered
from tests.image_pipeline import distance, opened
from tests.pictures import data_url, noise, saved
from tests.product.conftest import KEY

HOSTILE = "<img src=x onerror=\"document.title='hit'\"> $(echo no) `echo no` \\ ' é"
sync_api = pytest.importorskip("playwright.sync_api", reason="`make test-product` installs the clients")
expect = sync_api.expect
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("these tests need Chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, graph, tmp_path):
    """Signed in, by keyboard. It must load nothing from elsewhere, and fit a phone's screen at the end."""
    page, urls, errors = browser.new_page(viewport={"width": 1200, "height": 800}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(graph.server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("API key")).to_be_hidden()
    yield page
    page.screenshot(path=tmp_path / "wide.png", full_page=True)
    page.set_viewport_size({"width": 360, "height": 700})
    page.screenshot(path=tmp_path / "narrow.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert [url for url in urls if not url.startswith((graph.server.url, "data:", "blob:"))] == []
    assert (page.title(), errors) == ("Triptych", [])
    page.close()


def open_panel(page, name):
    page.get_by_role("link", name=name).press("Enter")
    return page.get_by_role("region", name=name)


def drop(page, name, kind, data):
    script = """([name, type, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name, {type}));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
    }"""
    page.evaluate(script, [name, kind, base64.b64encode(data).decode()])


def run_code(panel, folder):
    """What the curl form replies, and what the Python form prints."""
    curl, python = panel.locator(".code pre").all_text_contents()
    assert KEY not in curl + python
    options = {"cwd": folder, "env": os.environ | {"TRIPTYCH_API_KEY": KEY, "PYTHONUTF8": "1"}}
    reply = json.loads(subprocess.check_output(["bash", "-c", curl], stderr=subprocess.DEVNULL, **options))
    return reply, subprocess.check_output([sys.executable, "-c", python], **options).decode()


def test_chat_with_a_dropped_image_and_video(page, graph, tmp_path):
    panel, files = open_panel(page, "Chat"), {f"{HOSTILE}.png": saved(noise(1)), "clip.mp4": Clip(scenes(2, 10)).data}
    for (name, data), kind in zip(files.items(), ("image/png", "video/mp4"), strict=True):
        (tmp_path / name).write_bytes(data)
        drop(page, name, kind, data)
    panel.get_by_label("Detail").select_option("low")
    panel.get_by_label("Most tokens").fill("12")
    panel.get_by_label("Message").fill(HOSTILE)
    page.keyboard.press("Enter")
    expect(panel.get_by_role("status")).to_contain_text("12 tokens")
    assert panel.locator("figcaption").all_text_contents() == list(files)
    assert panel.locator(".user").text_content().endswith(HOSTILE)
    reply, printed = run_code(panel, tmp_path)
    assert panel.locator(".answer").text_content() == reply["choices"][0]["message"]["content"] == printed[:-1] != ""

    page.keyboard.type("And then?\n")
    expect(panel.locator(".answer")).to_have_count(2)
    expect(panel.get_by_role("status")).to_contain_text("12 tokens")
    assert run_code(panel, tmp_path)[0]["usage"]["prompt_tokens"] > reply["usage"]["prompt_tokens"]


def test_a_refused_message_stays_in_the_form_and_a_reply_stays_text(page):
    panel = open_panel(page, "Chat")
    drop(page, "a.png", "image/png", b"no picture")
    panel.get_by_label("Message").fill("What is it?")
    page.keyboard.press("Enter")
    expect(panel.get_by_role("status")).to_contain_text("image_url")
    expect(panel.get_by_label("Message")).to_have_value("What is it?")
    chunk = {"choices": [{"delta": {"content": HOSTILE}}], "usage": {"completion_tokens": 1}}
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    page.keyboard.press("Enter")
    expect(panel.locator(".answer")).to_have_text(HOSTILE)


def test_a_page_and_its_boxes_are_beside_its_markdown(page, tmp_path):
    panel = open_panel(page, "Parse")
    (tmp_path / "scan.tiff").write_bytes(saved(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:]))
    panel.get_by_label("Document").set_input_files(tmp_path / "scan.tiff")
    panel.get_by_label("Most tokens a page").fill("60")
    page.keyboard.press("Enter")
    expect(panel.get_by_role("status")).to_contain_text(re.compile(rf"^{len(PAGES)} pages .*in [0-9]"))
    reply, printed = run_code(panel, tmp_path)
    assert panel.locator(".box").count() == sum(len(each["blocks"]) for each in reply["pages"]) > 0
    sizes = panel.locator(".sheet img").evaluate_all("images => images.map(i => [i.naturalHeight, i.naturalWidth])")
    assert list(map(tuple, sizes)) == tiny_parse.SIZES
    with page.expect_download() as download:
        panel.get_by_text("Save the Markdown").click()
    assert download.value.path().read_bytes().decode().split() == printed.split()


def test_markdown_is_rendered_and_tags_in_it_do_nothing(page):
    corners = {"top_left_x": 10, "top_left_y": 20, "bottom_right_x": 50, "bottom_right_y": 100}
    texts = [
        "## A *title*",
        "| a |\n|---|\n| b |",
        f'<table><tr><td colspan="2" onclick="x">c</td></tr></table>{HOSTILE}',
    ]
    parsed = {"index": 0, "status": "ok", "markdown": "", "dimensions": {"width": 100, "height": 200}}
    parsed |= {"page_image_base64": data_url(saved(noise(0, (100, 200))))}
    parsed["blocks"] = [
        corners | {"label": "text", "content": text}
        for text in [*texts, r"[link](http://x.test) $\{x\}_{i} + {y}_{j}$"]
    ]
    reply = {"pages": [parsed], "usage_info": {"pages_total": 1}}
    page.route("**/v1/ocr", lambda route: route.fulfill(body=f"data: {json.dumps(reply)}\n\n"))
    panel = open_panel(page, "Parse")
    drop(page, "a.pdf", "application/pdf", numbered(1))
    panel.get_by_role("button", name="Parse").click()
    expect(panel.locator(".block h2 em")).to_have_text("title")
    expect(panel.locator(".block").last).to_have_text(r"link $\{x\}_{i} + {y}_{j}$")
    assert panel.locator(".block td").all_text_contents() == ["b", "c"]
    assert panel.locator("td[colspan='2']").count() == 1 and not panel.locator(".block :is(img, a, [onclick])").count()
    sheet, box = panel.locator(".sheet img").bounding_box(), panel.locator(".box").first.bounding_box()
    seen = [
        (box["x"] - sheet["x"]) / sheet["width"],
        (box["y"] - sheet["y"]) / sheet["height"],
        box["width"] / sheet["width"],
    ]
    assert seen == pytest.approx([0.1, 0.1, 0.4], abs=0.01)


def test_an_image_is_previewed_drawn_edited_and_stopped(page, graph, tmp_path):
    panel = open_panel(page, "Images")
    for label, text in {"Size": "64x48", "Steps": "40", "Seed": "3", "Prompt": HOSTILE}.items():
        panel.get_by_label(label).fill(text)
    page.keyboard.press("Enter")
    page.wait_for_function("() => document.querySelector('.gallery').textContent.includes('Preview')")
    expect(panel.get_by_role("status")).to_contain_text("Drawn")

    def is_what_the_code_gives():
        shown = base64.b64decode(panel.locator(".gallery img").first.get_attribute("src").partition(",")[2])
        (tmp_path / "shown.png").write_bytes(shown)
        theirs = [
            base64.b64decode(run_code(panel, tmp_path)[0]["data"][0]["b64_json"]),
            (tmp_path / "picture.png").read_bytes(),
        ]
        return all(distance(opened(shown), opened(each)) < 0.1 for each in theirs)

    assert is_what_the_code_gives()
    (tmp_path / "shown.png").rename(tmp_path / "triptych-3.png")
    panel.get_by_role("button", name="Edit this").click()
    panel.get_by_label("Steps").fill("4")
    page.keyboard.press("Enter")
    expect(panel.get_by_role("status")).to_contain_text("Edited")
    assert is_what_the_code_gives()
    panel.get_by_label("Steps").fill("200")
    page.keyboard.press("Enter")
    panel.get_by_role("button", name="Stop").click()
    expect(panel.get_by_role("status")).to_have_text("Stopped.")


def test_the_graph_is_live(page, graph, tmp_path):
    panel = open_panel(page, "Graph")
    expect(panel.locator(".card", has_text="vision-decoder")).to_contain_text(
        re.compile("Replicas1.*Queued.*Cache hits")
    )
    line = {
        "custom_id": "a",
        "body": {"model": "vision", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2},
    }
    file = graph.openai.files.create(file=json.dumps(line).encode(), purpose="batch")
    batch = graph.openai.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    expect(panel.get_by_role("row", name=batch.id)).to_contain_text("completed1 of 1")
    reply, printed = run_code(panel, tmp_path)
    assert "image-diffusion" in reply["stages"] and "image-diffusion" in printed
