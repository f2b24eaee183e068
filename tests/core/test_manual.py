"""The manual against the code: its configs, commands, keys and links. Its programs run beside their servers' tests."""

import re
import shlex

import pytest
import typer
import yaml

from cluster.planning.files import Traffic
from graphs.cli import cli
from graphs.config import GraphConfig
from tests.manual import PAGES, ROOT, examples, tokens
from triptych import settings


@pytest.mark.parametrize("text", examples("yaml"), ids=lambda text: text.split()[0])
def test_each_config_is_valid(text):
    given = yaml.safe_load(text)
    if "hours" in given:
        assert Traffic(**given).kinds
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


def test_each_key_is_described():
    text = "".join(page.read_text("utf-8") for page in PAGES.values())

    def kinds(parent):
        return [each for kind in parent.__subclasses__() for each in (kind, *kinds(kind))]

    assert [
        key for kind in kinds(settings.Settings) for key in kind.model_fields if not re.search(rf"\b{key}\b", text)
    ] == []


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
