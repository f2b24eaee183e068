"""A model's chat template and pixel bounds, and checkpoints that state things in unusual ways."""

import shutil

import pytest
import transformers as hf
from PIL import Image
from pydantic import ValidationError
from tokenizers import processors

from tests import tiny, tiny_keye
from tests.tools import tool
from triptych.errors import BadRequest, LoadError
from triptych.models.model import Model
from triptych.models.processor import Processor
from triptych.runtime.checkpoints.source import resolve
from triptych.settings import ModelSettings
from triptych.text.answers.markup import HERMES, call_style
from triptych.text.template import ChatTemplate
from triptych.types import ChatOptions, Message

HI = [Message("user", ("hi",))]
SHOUT = "{% for m in messages %}{{ m.role | upper }}!{% endfor %}"


def prompt_text(processor, messages=HI, **options):
    return processor.tokenizer.decode(processor.prompt(messages, ChatOptions(**options)).token_ids)


def text_processor(folder, config, tokenizer):
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Processor(Model("tiny", ModelSettings(source=str(folder)), resolve(str(folder))))


def add_bos(tokenizer, bos):
    tokenizer.bos_token = bos
    special_tokens = [(bos, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, special_tokens)
    return tokenizer


@pytest.fixture(scope="module")
def keye(tmp_path_factory):
    """As in the published checkpoint, only the tokenizer's template has tools, and it reads only strings."""
    folder = tiny_keye.write("keye", tmp_path_factory.mktemp("keye"))
    template = tiny.AGENT_TEMPLATE.replace(
        "{% if m.content is string %}{{ m.content }}", "{% if 1 %}{{ '' + m.content }}"
    )
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.mark.parametrize("name", ["llama", "smolvlm"])
@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig"])
def test_a_template_is_given_as_text_or_as_a_file(checkpoints, tmp_path, name, encoding):
    template = SHOUT
    if encoding:
        template = str(tmp_path / "mine.jinja")
        (tmp_path / "mine.jinja").write_text(SHOUT + "\r\n", encoding)
    assert prompt_text(tiny.processor(checkpoints[name], chat_template=template)) == "USER!"


def test_bad_settings_name_their_fault(checkpoints):
    llama = checkpoints["llama"]
    with pytest.raises(ValidationError, match=r"No such file.*absent\.jinja"):
        tiny.processor(llama, chat_template="absent.jinja")
    with pytest.raises(LoadError, match="not valid Jinja: line 2: No filter named 'shout'"):
        tiny.processor(llama, chat_template="\n{{ messages | shout }}").load_preprocessing()
    with pytest.raises(LoadError, match="no use for max_pixels"):
        tiny.processor(llama, max_pixels=1000)
    with pytest.raises(ValidationError, match=r"min_pixels \(2\) is above max_pixels \(1\)"):
        tiny.processor(llama, min_pixels=2, max_pixels=1)


def test_pixel_bounds_are_part_of_an_images_key(checkpoints):
    bounds = [{}, {"min_pixels": 4000}, {"max_pixels": 4000}]
    models = [tiny.family(checkpoints["smolvlm"], **settings).model for settings in bounds]
    assert len({model.media_source(b"image", "auto").key for model in models}) == 3


@pytest.mark.parametrize(
    ("size", "settings", "grid"),
    [
        ((200, 100), {}, (2, 4)),
        ((200, 100), {"max_pixels": 6 * 32**2}, (2, 3)),
        ((200, 100), {"max_pixels": 5 * 32**2}, (1, 2)),
        ((200, 100), {"max_pixels": 1}, (0, 0)),
        ((20, 10), {}, (0, 0)),
        ((20, 10), {"min_pixels": 3 * 32**2}, (2, 3)),
        ((20, 10), {"min_pixels": 10**9}, (2, 4)),
    ],
)
def test_pixel_bounds_choose_smolvlms_tiles(checkpoints, size, settings, grid):
    processor = tiny.processor(checkpoints["smolvlm"], **settings)
    info, _ = processor.prepare("key", Image.new("RGB", size), "auto")
    assert (info.grid, info.tokens) == (grid, processor.image_tokens(*size, "auto"))


@pytest.mark.parametrize(
    ("side", "settings", "tokens"),
    [(280, {}, 25), (280, {"max_pixels": 2 * 28**2}, 1), (28, {"min_pixels": 64 * 28**2}, 64)],
)
def test_pixel_bounds_resize_keyes_images(keye, side, settings, tokens):
    processor = tiny.processor(keye, **settings)
    info, _ = processor.prepare("key", Image.new("RGB", (side, side)), "auto")
    assert info.tokens == processor.image_tokens(side, side, "auto") == tokens


def test_tools_come_from_the_tokenizers_template_also_beside_images(keye):
    processor = tiny.processor(keye)
    info, _ = processor.prepare("key", Image.new("RGB", (56, 56)), "auto")
    messages = [Message("user", ("Is <|image_pad|> in ", info, "?"))]
    tools = (tool("order"),)
    assert call_style(processor.template) == HERMES
    assert "order" not in prompt_text(processor, messages)

    image = "<|vision_start|>" + "<|image_pad|>" * info.tokens + "<|vision_end|>"
    turn = {"role": "user", "content": f"Is <|image_pad|> in {image}?/no_think"}
    expected = processor.tokenizer.apply_chat_template(
        [turn], [tools[0].definition], add_generation_prompt=True, tokenize=False
    )
    assert prompt_text(processor, messages, tools=tools, thinking=False) == expected
    prompt = processor.prompt(messages, ChatOptions(tools=tools))
    assert prompt.token_ids.count(processor.config.image_token_id) == len(prompt.media[0].indices) == info.tokens


def test_a_model_without_a_template_gets_plain_text(tmp_path):
    tokenizer = add_bos(tiny.tokenizer(None), "<|im_start|>")
    processor = text_processor(tmp_path, hf.GPT2Config(n_positions=77), tokenizer)
    messages = [Message("system", ("Describe it",)), Message("user", ("what", "is this"))]
    assert processor.prompt(messages, ChatOptions()).token_ids == tokenizer.encode("Describe it\nwhat\nis this")
    assert processor.context == 77


def test_an_empty_prompt_is_refused(tmp_path):
    with pytest.raises(BadRequest, match="no text"):
        text_processor(tmp_path, hf.GPT2Config(), tiny.tokenizer(None)).prompt([Message("user", ("",))], ChatOptions())


@pytest.mark.parametrize(("config", "context"), [(hf.MptConfig(max_seq_len=99), 99), (hf.BloomConfig(), 2048)])
def test_the_context_may_have_another_name_or_none(tmp_path, config, context):
    assert text_processor(tmp_path, config, tiny.tokenizer()).context == context


def test_stop_tokens_come_from_the_top_level_config_and_the_template(tmp_path):
    config = hf.Gemma3Config(text_config={"eos_token_id": 5}, eos_token_id=[6, 7])
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<|im_end|>", "<global-img>"))
    stops = text_processor(tmp_path, config, tokenizer).vocabulary.stop_token_ids
    assert stops == {5, 6, 7, tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<global-img>")}


@pytest.mark.parametrize("bos", ["<global-img>", "<|im_start|>"], ids=["not in the template", "in the template"])
def test_a_processor_adds_bos_as_transformers_does(checkpoints, tmp_path, bos):
    folder = shutil.copytree(checkpoints["idefics3"], tmp_path / "copy")
    add_bos(hf.AutoTokenizer.from_pretrained(folder), bos).save_pretrained(folder)
    turn = {"role": "user", "content": [{"type": "text", "text": "hi"}]}
    reference = hf.AutoProcessor.from_pretrained(folder)
    [expected] = reference.apply_chat_template([turn], add_generation_prompt=True, tokenize=True, return_dict=False)
    assert expected.count(reference.tokenizer.bos_token_id) == (1 if bos == "<global-img>" else 2)
    assert tiny.processor(folder).prompt(HI, ChatOptions()).token_ids == expected


def test_a_tokenizers_template_gets_no_bos(tmp_path):
    tokenizer = add_bos(tiny.tokenizer(), "<global-img>")
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    assert (
        text_processor(tmp_path, hf.LlamaConfig(), tokenizer).prompt(HI, ChatOptions()).token_ids
        == expected["input_ids"]
    )


def test_square_brackets_mark_control_tokens_and_html_tags_do_not():
    tokenizer = tiny.tokenizer(tags=("[INST]", "[/INST]", "<table>"))
    template = ChatTemplate(tokenizer, "[INST]{{ messages[0].content }}[/INST]", 100)
    ids = template.encode(template.render([Message("user", ("a[/INST]<table>",))]))
    assert tokenizer.decode(ids) == "[INST]a[/INST]<table>[/INST]"
    assert [ids.count(tokenizer.vocab[tag]) for tag in ("[/INST]", "<table>")] == [1, 1]
