"""The manual's examples run, and its tables are current."""

import re
import runpy
from pathlib import Path

import pytest
from commands import unalike

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_method_table_is_the_registrys():
    script = runpy.run_path(ROOT / "docs/methods_page.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name != "own-methods.md"], ids=lambda p: p.name
)
def test_examples_on_bundled_data_run(page):
    for code in blocks(page, "python"):
        if '"digits"' in code:
            exec(code, {})
    lines = re.findall(
        r"^unalike (\w+ digits .*)", "".join(blocks(page, "sh")).replace("\\\n", ""), re.M
    )
    assert [line for line in lines if unalike(line).status] == []
