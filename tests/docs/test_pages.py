"""The manual's links lead somewhere, and its references are complete."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from farflung.schema.settings import Settings
from farflung_services.cli.main import app
from support.tools import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens(page: Path):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page: Path) -> list[str]:
    def resolves(link: str) -> bool:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    inline = (child for token in tokens(page) for child in token.children or ())
    links = (child.attrs.get("href") or child.attrs.get("src") for child in inline)
    return [link for link in links if link and "://" not in link and not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_would_be_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# Size: `plan`\n```sh\n# code\n```\n[1](#size-plan) [2](a.md#code) ![3](b.png) [4](c.md#size)")
    assert broken_links(page) == ["a.md#code", "b.png", "c.md#size"]


@pytest.mark.parametrize(
    ("page", "names"), [("settings.md", Settings.model_fields), ("commands.md", get_command(app).commands)]
)
def test_every_setting_and_command_is_on_its_page(page, names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [name for name in names if not re.search(rf"(`|farflung ){name}\b", text)] == []
