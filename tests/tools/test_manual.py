"""The manual's links, paths, commands and flags all exist."""

import re
from pathlib import Path

import pytest

from gpumagic.shell import commands
from gpumagic.shell.magics import GPUMagic

pytestmark = pytest.mark.unforked

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/testing.md"])
def test_each_source_file_that_is_named_exists(page):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / page).read_text())
    assert paths
    assert not [p for p in paths if not ((ROOT / p).exists() or (ROOT / "gpumagic" / p).exists())]


def test_the_manual_names_every_command_and_setting_and_no_other():
    text = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"`%gpu ?([a-z -]*?)(?: \[N\])?`", text))
    assert named | {"doctor --check"} == set(commands.COMMANDS)
    settings = set(GPUMagic.class_own_traits(config=True))
    assert set(re.findall(r"GPUMagic\.(\w+)", text)) - {"name"} <= settings
    assert all(f"`{name}`" in (ROOT / "docs" / "magics.md").read_text() for name in settings)
