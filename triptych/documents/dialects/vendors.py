"""Each parser's dialect, with the settings of its vendor's own client."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from PIL import Image

from triptych.documents.dialects import images
from triptych.documents.dialects.dialect import ChatDialect, LayoutPass, PageDialect, RegionDialect, Request, Size
from triptych.documents.dialects.grammars.front_matter import read_after_front_matter, rotation_correction
from triptych.documents.dialects.grammars.html_divs import read_divs
from triptych.documents.dialects.grammars.json_list import read_json_list
from triptych.documents.dialects.grammars.markdown import read_page
from triptych.documents.dialects.grammars.markers import read_deepseek, read_lighton
from triptych.documents.dialects.grammars.mineru_layout import read_layout
from triptych.documents.layout_model.regions import select_for_glm, select_for_paddle
from triptych.text.page import Block
from triptych.types import ChatOptions

_NO_BOX = "(?!)"
_ROW_END = r"</tr>|<nl>|\|\n"
# Our engines cannot ban repeated n-grams. Where a vendor does, a loop is tried again at these temperatures instead.
_LOOP_TEMPERATURES = (0.5, 0.9)


def _any_size(read: Callable[[str], list[Block]], output: str, size: Size) -> list[Block]:
    """For a grammar whose boxes are not in pixels."""
    return read(output)


def _with_loop_retries(first: ChatOptions) -> tuple[ChatOptions, ...]:
    return first, *(replace(first, temperature=each, top_p=None, top_k=None) for each in _LOOP_TEMPERATURES)


def _mineru_request(task: str, presence_penalty: float, frequency_penalty: float) -> Request:
    options = ChatOptions(
        temperature=0.0,
        top_p=0.01,
        top_k=1,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=1.0,
        skip_special_tokens=False,
    )
    return Request(f"\n{task}:", _with_loop_retries(options), images.mineru_crop, "You are a helpful assistant.")


MINERU = RegionDialect(
    name="mineru",
    box=r"<\|box_start\|>[\d ]*",
    row_end=_ROW_END,
    dpi=200,
    layout_pass=LayoutPass(
        replace(_mineru_request("Layout Detection", 0.0, 0.0), resize=partial(images.squeeze, side=1036)), read_layout
    ),
    requests={
        "text": _mineru_request("Text Recognition", 1.0, 0.05),
        "table": _mineru_request("Table Recognition", 1.0, 0.005),
        "formula": _mineru_request("Formula Recognition", 1.0, 0.05),
    },
)

_PADDLE_ATTEMPTS = (ChatOptions(4096, temperature=0.0),)
_paddle_crop = partial(images.smart_resize, min_pixels=112_896, max_pixels=1_003_520)


def _paddle_formula(image: Image.Image) -> Image.Image:
    return _paddle_crop(images.trim_margins(image))


PADDLEOCR_VL = RegionDialect(
    name="paddleocr-vl",
    box=_NO_BOX,
    row_end=_ROW_END,
    dpi=144,
    select=select_for_paddle,
    requests={
        "text": Request("OCR:", _PADDLE_ATTEMPTS, _paddle_crop),
        "table": Request("Table Recognition:", _PADDLE_ATTEMPTS, _paddle_crop),
        "formula": Request("Formula Recognition:", _PADDLE_ATTEMPTS, _paddle_formula),
    },
)

_GLM_ATTEMPTS = (ChatOptions(8192, temperature=0.0, top_p=0.00001, top_k=1, repetition_penalty=1.1),)
# The vendor's bounds count an image as two frames.
_glm_crop = partial(images.smart_resize, min_pixels=12_544 // 2, max_pixels=71_372_800 // 2)

GLM_OCR = RegionDialect(
    name="glm-ocr",
    box=_NO_BOX,
    row_end=_ROW_END,
    dpi=200,
    select=select_for_glm,
    requests={
        "text": Request("Text Recognition:", _GLM_ATTEMPTS, _glm_crop),
        "table": Request("Table Recognition:", _GLM_ATTEMPTS, _glm_crop),
        "formula": Request("Formula Recognition:", _GLM_ATTEMPTS, _glm_crop),
    },
)

LIGHTONOCR_2 = PageDialect(
    name="lightonocr-2",
    box=_NO_BOX,
    row_end=_ROW_END,
    dpi=200,
    request=Request("", (ChatOptions(4096, temperature=0.2, top_p=0.9),), partial(images.shrink_to, longest_side=1540)),
    read=partial(_any_size, read_page),
)

LIGHTONOCR_3 = PageDialect(
    name="lightonocr-3",
    box=r"\]\(\d+(?:, ?\d+){3}\)",
    row_end=_ROW_END,
    dpi=200,
    request=Request("grounding", (ChatOptions(12_288, temperature=0.1),), partial(images.shrink_to, longest_side=2048)),
    read=partial(_any_size, read_lighton),
)

DEEPSEEK_OCR = PageDialect(
    name="deepseek-ocr",
    box=r"\[\[[\d, \[\]]+\]\]",
    row_end=_ROW_END,
    dpi=144,
    # The model was trained without roles.
    chat_template=(
        "{{ bos_token or '' }}{% for message in messages %}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<image>\n' }}{% endfor %}{% endif %}{% endfor %}"
    ),
    request=Request(
        "<|grounding|>Convert the document to markdown.",
        _with_loop_retries(ChatOptions(8192, temperature=0.0, skip_special_tokens=False)),
    ),
    read=partial(_any_size, read_deepseek),
)

# The next three have long prompts, which `choice.py` fills in.
OLMOCR = PageDialect(
    name="olmocr",
    box=_NO_BOX,
    row_end=_ROW_END,
    dpi=144,
    request=Request(
        "",
        tuple(ChatOptions(8000, temperature=each) for each in (0.1, 0.1, 0.2, 0.3, 0.5, 0.8, 0.9, 1.0)),
        partial(images.scale_to, longest_side=1288),
        text_first=True,
        retries_truncated=True,
    ),
    read=partial(_any_size, read_after_front_matter),
    rotation_correction=rotation_correction,
)

CHANDRA = PageDialect(
    name="chandra",
    box=r'data-bbox="[^"]*"',
    row_end=_ROW_END,
    dpi=192,
    min_side=1536,
    request=Request(
        "",
        (
            ChatOptions(12_384, temperature=0.0, top_p=0.1),
            *(ChatOptions(12_384, temperature=each, top_p=0.95) for each in (0.2, 0.4, 0.6, 0.8, 0.8, 0.8)),
        ),
        partial(images.round_to_grid, min_pixels=1792 * 28, max_pixels=3072 * 2048),
    ),
    read=partial(_any_size, read_divs),
)

DOTS_OCR = PageDialect(
    name="dots-ocr",
    box=r'"bbox": ?\[[^\]]*\]',
    row_end=_ROW_END,
    dpi=200,
    request=Request(
        "",
        (ChatOptions(16_384, temperature=0.1),),
        partial(images.smart_resize, min_pixels=3136, max_pixels=11_289_600),
    ),
    read=read_json_list,
)

# For any chat model that takes images.
MARKDOWN = PageDialect(
    name="markdown",
    box=_NO_BOX,
    row_end=_ROW_END,
    dpi=150,
    request=Request(
        "Transcribe this page as Markdown, in reading order, word for word. Write tables as HTML, formulas as LaTeX "
        "between dollar signs, and each picture as ![](picture). Leave out running headers, footers and page numbers. "
        "Reply with the Markdown alone.",
        _with_loop_retries(ChatOptions(8192, temperature=0.0, thinking=False)),
        partial(images.shrink_to, longest_side=2048),
        may_reason=True,
    ),
    read=partial(_any_size, read_page),
)

DIALECTS: dict[str, ChatDialect] = {
    dialect.name: dialect
    for dialect in (
        MINERU, PADDLEOCR_VL, GLM_OCR, LIGHTONOCR_2, LIGHTONOCR_3, DEEPSEEK_OCR, OLMOCR, CHANDRA, DOTS_OCR, MARKDOWN,
    )
}  # fmt: skip
