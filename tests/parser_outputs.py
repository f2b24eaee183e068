"""What each parser might write for a page, and the inputs for which `tests/golden/dialects.py` asks its vendor."""

import base64
import hashlib
import html
import io
import json
import re

import numpy as np
from PIL import Image

SAMPLING = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
SIZE = (1000, 1300)
TABLE = (
    '<table><tr><th rowspan="2">Harbour</th><th colspan="2">Tonnes</th></tr><tr><th>May</th><th>June</th></tr>'
    "<tr><td>Leith &amp; Forth</td><td>1,204</td><td></td></tr></table>"
)
OTSL = (
    "<fcel>Harbour<fcel>Tonnes<lcel><nl><ucel><fcel>May<fcel>June<nl><fcel>Leith & Forth<fcel>1,204<ecel><nl>"
    "<fcel>No data<lcel><fcel>7<nl><ucel><xcel><fcel>9<nl>"
)
FORMULA = r"h_{t} = \frac{a}{b} + c"
PROSE = "Spring tides lifted the catch by a third, and prices fell to match."

MARKDOWN = f"""# Tides and landings

{PROSE}

## 1 Method

- Weigh each box
- Note the hour

$${FORMULA}$$

{TABLE}

| Boat | Crew |
|---|---|
| Petrel | 4 |

The end of the survey came in **late** June."""
FRONT_MATTER = """---
primary_language: en
is_rotation_valid: {}
rotation_correction: {}
is_table: False
is_diagram: False
---
"""
OLMOCR = FRONT_MATTER.format(True, 0) + MARKDOWN

CHANDRA = f"""<div data-bbox="100 20 900 40" data-label="Page-Header">Fishery notes 12</div>
<div data-bbox="100 60 900 100" data-label="Section-Header"><h2>Tides and landings</h2></div>
<div data-bbox="100 120 900 200" data-label="Text"><p>{PROSE} With <math>x_1 &lt; 3</math> and <b>more</b>.</p></div>
<div data-bbox="100 210 900 260" data-label="List-Group"><ul><li>Weigh each box</li><li>Note the hour</li></ul></div>
<div data-bbox="300 280 700 330" data-label="Equation-Block"><math display="block">{FORMULA}</math></div>
<div data-bbox="100 350 900 370" data-label="Caption"><p>Table 1: Landings</p></div>
<div data-bbox="100 380 900 600" data-label="Table">{TABLE}</div>
<div data-bbox="100 620 500 800" data-label="Image"><img alt="A boat at a quay"/></div>
<div data-bbox="100 820 900 880" data-label="Code-Block"><pre>total = sum(boxes)</pre></div>
<div data-bbox="100 900 900 930" data-label="Footnote"><p><sup>1</sup> Wet weight.</p></div>
<div data-bbox="480 960 520 980" data-label="Page-Footer">7</div>"""

DOTS = json.dumps(
    [
        {"bbox": [100, 26, 900, 52], "category": "Page-header", "text": "Fishery notes 12"},
        {"bbox": [100, 78, 900, 130], "category": "Title", "text": "# Tides and landings"},
        {"bbox": [100, 156, 900, 260], "category": "Text", "text": f'{PROSE} She said "enough".'},
        {"bbox": [100, 273, 900, 299], "category": "Section-header", "text": "## Method"},
        {"bbox": [100, 312, 900, 338], "category": "List-item", "text": "* Weigh each box"},
        {"bbox": [300, 364, 700, 429], "category": "Formula", "text": f"$$\n{FORMULA}\n$$"},
        {"bbox": [100, 455, 900, 481], "category": "Caption", "text": "Table 1: Landings"},
        {"bbox": [100, 494, 900, 780], "category": "Table", "text": TABLE},
        {"bbox": [100, 806, 500, 1040], "category": "Picture"},
        {"bbox": [100, 1170, 900, 1209], "category": "Footnote", "text": "Wet weight, 湿重."},
        {"bbox": [480, 1248, 520, 1274], "category": "Page-footer", "text": "7"},
    ]
)

DEEPSEEK = "\n\n".join(
    f"<|ref|>{label}<|/ref|><|det|>[[{box}]]<|/det|>\n{content}"
    for label, box, content in [
        ("title", "100, 60, 900, 100", "# Tides and landings"),
        ("text", "100, 120, 900, 200", PROSE),
        ("sub_title", "100, 210, 900, 230", "## Method"),
        ("equation", "300, 280, 700, 330", rf"\[{FORMULA}\]"),
        ("table_caption", "100, 350, 900, 370", "Table 1: Landings"),
        ("table", "100, 380, 900, 600", TABLE),
        ("image", "100, 620, 500, 800", ""),
        ("image_caption", "100, 810, 500, 830", "Figure 1: The quay"),
    ]
)

LIGHTON = f"""![header](100,20,900,40) Fishery notes 12

![title](100,60,900,100)
# Tides and landings

![text](100,120,900,200)
{PROSE}

![list](100,210,900,260)
- Weigh each box
- Note the hour

![formula](300,280,700,330)
$${FORMULA}$$

![caption](100,350,900,370)
Table 1: Landings

![table](100,380,900,600)
{TABLE}

![image](100,620,500,800)
A boat at a quay.

![code](100,820,900,880)
```python
total = sum(boxes)
```

![footnote](100,900,900,930)
Wet weight.

![page_number](480,960,520,980)
7"""

MINERU_LAYOUT = "\n".join(
    f"<|box_start|>{box}<|box_end|><|ref_start|>{name}<|ref_end|><|rotate_{direction}|>"
    for name, box, direction in [
        ("header", "100 020 900 030", "up"),  # It is so thin that it is padded and enlarged.
        ("title", "100 060 900 100", "up"),
        ("text", "100 120 900 200", "up"),
        ("text", "101 120 900 201", "up"),  # A repeat.
        ("text", "100 205 100 209", "up"),  # It has no area.
        ("list", "100 210 900 260", "up"),
        ("text", "100 210 900 260", "down"),
        ("equation", "300 280 700 330", "up"),
        ("table_caption", "100 350 900 370", "up"),
        ("table", "100 380 900 600", "left"),
        ("text", "120 400 300 420", "up"),  # Inside the table.
        ("image", "100 620 500 800", "up"),
        ("image_caption", "110 760 300 790", "up"),  # Inside the image.
        ("aside_text", "020 300 050 700", "right"),
        ("page_footnote", "100 900 900 930", "up"),
    ]
)

# The layout model's class, score and box in pixels, in reading order.
DETECTIONS = [
    ("doc_title", 0.9, (100.4, 78.6, 900.2, 130.5)),
    ("text", 0.95, (100.7, 156.2, 900.9, 260.1)),
    ("text", 0.5, (103.0, 158.0, 897.0, 262.0)),
    ("inline_formula", 0.8, (300.0, 170.0, 380.0, 195.0)),
    ("paragraph_title", 0.85, (99.5, 273.3, 160.2, 299.8)),
    ("display_formula", 0.88, (300.3, 364.1, 700.8, 429.4)),
    ("figure_title", 0.7, (100.0, 455.0, 900.0, 481.0)),
    ("table", 0.97, (-3.0, 494.0, 1004.0, 780.0)),
    ("text", 0.4, (120.0, 520.0, 300.0, 546.0)),
    ("image", 0.9, (100.0, 806.0, 500.0, 1040.0)),
    ("reference", 0.6, (90.0, 1060.0, 910.0, 1220.0)),
    ("reference_content", 0.9, (100.0, 1070.0, 900.0, 1120.0)),
]


def region_output(prompt, table=OTSL):
    if "Layout" in prompt:
        return MINERU_LAYOUT
    return table if "Table" in prompt else rf"\[{FORMULA}\]" if "Formula" in prompt else PROSE


def page(size=SIZE):
    """Rows of marks that pass for upright text. They need no font, so the pixels are the same everywhere."""
    rng = np.random.default_rng(0)
    pixels = np.full((size[1], size[0], 3), 255, np.uint8)
    for baseline in range(40, size[1] - 20, 26):
        for left in range(30, size[0] - 40, 11):
            if rng.random() < 0.85:
                pixels[baseline - rng.choice([9, 9, 15]) : baseline, left : left + 3] = rng.integers(60)
                pixels[baseline - 2 : baseline, left : left + 8] = rng.integers(60)
    return Image.fromarray(pixels)


def random_detections(seed, names):
    """Boxes that overlap and nest, of any class but `reference`."""
    rng = np.random.default_rng(seed)
    found = []
    for _ in range(14):
        left, top = rng.uniform(-20, 800), rng.uniform(-20, 1100)
        box = (left, top, left + rng.uniform(3, 500), top + rng.uniform(3, 400))
        found.append((str(rng.choice([name for name in names if name != "reference"])), rng.uniform(0.31, 1), box))
    return found


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def image_summary(image):
    return [*image.size, digest(image.convert("RGB").tobytes())]


def text_summary(text):
    """A long prompt is its vendor's, so only its digest is kept."""
    return text if len(text) < 60 else digest(text.encode())


def request_summary(body):
    """Of an OpenAI chat request."""
    parts = []
    for message in body["messages"]:
        content = message["content"]
        for part in [{"text": content}] if isinstance(content, str) else content:
            if "text" in part:
                parts.append([message["role"], text_summary(part["text"])])
            else:
                image = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
                parts.append([message["role"], image_summary(image)])
    sampling = {key: round(body[key], 6) for key in SAMPLING if body.get(key) is not None}
    return {"parts": parts, "keeps_special_tokens": body.get("skip_special_tokens") is False, **sampling}


def words(text):
    """Readers differ in their markup, so only letters and digits are compared."""
    return " ".join(re.findall(r"[^\W_]+", html.unescape(re.sub(r"</?(?:br|su[pb]|u)>", " ", text))))


def summary(blocks):
    """Each of `blocks` is a label, a box in thousandths or None, text, and cells.

    Readers split a box's content in different places, so the page's words are listed apart from its boxes.
    """
    result = {"words": "", "tables": [], "boxes": []}
    for label, box, text, cells in blocks:
        result["words"] = words(f"{result['words']} {text}")
        if cells:
            result["tables"].append(sorted([*place, words(text)] for text, *place in cells))
        if box:
            result["boxes"].append([{"title": "heading", "list_item": "text"}.get(label, label), *map(round, box)])
    return result


def our_summary(blocks):
    return summary(
        (
            block.label,
            None if block.box == (0, 0, 1, 1) else [1000 * value for value in block.box],
            block.text,
            [(cell.text, cell.row, cell.column, cell.rows, cell.columns) for cell in block.cells],
        )
        for block in blocks
    )
