"""The manual's links lead somewhere, and its settings are valid."""

import re
import tomllib

import jsonschema
import pytest

from app_supervisor.config.settings import json_schema
from harness import ROOT

PATTERNS = ("*.md", "docs/*.md", "deploy/*.md", "examples/**/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_settings(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    for block in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        jsonschema.validate({"apps": {}} | tomllib.loads(block), json_schema())
