"""The manual against the code: its configs, commands, keys and links. Its programs run beside their servers' tests."""

import inspect
import re
import shlex
from functools import cache
from itertools import pairwise
from typing import get_args

import pytest
import typer
import yaml

from cluster.planning.files import GraphTraffic, Traffic
from graphs.cli import cli
from graphs.config import GraphConfig
from tests.manual import PAGES, ROOT, examples, tokens
from triptych import settings


@pytest.mark.parametrize("text", examples("yaml"), ids=lambda text: text.split()[0])
def test_each_config_is_valid(text):
    given = yaml.safe_load(text)
    if "hours" in given:
        assert Traffic(**given).kinds
    elif "p95_seconds" in given:
        assert GraphTraffic(**given).models
    else:
        given = given.get("applications", [given])[0]
        given = given.get("args", given)
        assert GraphConfig(**given if "models" in given else {"models": given}).models


def test_each_command_has_its_options_and_each_target_exists():
    text, commands = "\n".join(examples("sh")), typer.main.get_command(cli).commands
    lines = re.findall(r"(?m)^(?:\S*/)?triptych (.*)", re.sub(r"[][]", "", text))
    assert len(lines) >= 6
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, words)
    targets = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    assert {
        each for page in PAGES.values() for each in re.findall(r"(?m)(?<=`)make ([a-z-]+)", page.read_text("utf-8"))
    } <= targets


# Where the manual describes the keys that each class declares, as a page and the start of a heading.
KEY_SECTIONS = {
    "GraphConfig": ["configuration#"],
    "ModelSettings": ["configuration#`models`"],
    "LayoutSettings": ["configuration#`models`"],
    "Source": ["configuration#`models`"],
    "Replicas": ["configuration#Stages"],
    "StageSettings": ["configuration#Stages"],
    "EncoderSettings": ["configuration#Stages"],
    "ParallelSettings": ["configuration#Stages", "engines#Settings for vLLM"],
    "DecoderSettings": ["configuration#Stages", "engines#Settings for vLLM"],
    "DiffusionSettings": ["images#diffusers pipelines"],
    "VaeSettings": ["images#diffusers pipelines"],
    "Lora": ["images#diffusers pipelines"],
    "Rewrite": ["images#Rewriting prompts"],
    "PipelineSettings": ["pipelines#Settings"],
    "OwnStageSettings": ["pipelines#Your own stage"],
    "Pool": ["configuration#Pools"],
    "IngressSettings": ["configuration#`media`"],
    "CacheSettings": ["configuration#`media`"],
    "Limits": ["configuration#`limits`"],
    "Autoscaling": ["scaling#The policy"],
    "Sharing": ["sharing#Settings", "planning#Several models"],
    "Traffic": ["planning#The traffic file"],
    "Requests": ["planning#The traffic file"],
    "Terms": ["planning#The traffic file"],
    "GraphTraffic": ["planning#Several models"],
    "ModelTraffic": ["planning#Several models"],
    "Memory": ["planning#Several models"],
    "RequestType": ["planning#The traffic file"],
    "Offer": ["planning#The traffic file", "planning#Several models"],
}


@cache
def names_in(section):
    """Returns the words of a section's inline code, and the keys of its YAML examples. Prose does not count."""
    page, start = section.split("#")
    names = set()
    inside = False
    for previous, token in pairwise(tokens(page)):
        if previous.type == "heading_open" and previous.tag in ("h1", "h2"):
            inside = token.content.lower().startswith(start.lower())
        if inside and token.info == "yaml":
            names.update(re.findall(r"(\w+):", token.content))
        for child in token.children or ():
            if inside and child.type == "code_inline":
                names.update(re.findall(r"\w+", child.content))
    return names


def undescribed_keys(root):
    """Walks the settings that can be reached from `root`."""
    missing = set()
    if isinstance(root, type) and issubclass(root, settings.Settings):
        for key, field in root.model_fields.items():
            owner = next(base for base in root.__mro__ if key in inspect.get_annotations(base)).__name__
            if not any(key in names_in(section) for section in KEY_SECTIONS.get(owner, ())):
                missing.add(f"{owner}.{key}")
            missing |= undescribed_keys(field.annotation)
    return missing.union(*map(undescribed_keys, get_args(root)))


@pytest.mark.parametrize("root", [GraphConfig, Traffic, GraphTraffic])
def test_each_key_is_described(root):
    assert undescribed_keys(root) == set()


def test_a_key_is_not_described_by_prose_or_by_another_section():
    class Limits(settings.Settings):
        max_pages: int
        request: int
        dtype: int

    class Config(settings.Settings):
        limits: dict[str, Limits | None]

    assert undescribed_keys(Config) == {"Config.limits", "Limits.request", "Limits.dtype"}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_each_link_leads_somewhere(page):
    for child in (child for token in tokens(page) for child in token.children or ()):
        if (link := child.attrs.get("href") or child.attrs.get("src")) and "://" not in link:
            name, _, anchor = link.partition("#")
            target = PAGES[page].parent / name if name else PAGES[page]
            assert target.exists(), link
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
