import re
from pathlib import Path

import pytest

import cutaway
import cutaway.probes
from cutaway.registry import ANALYSES, format_command_name

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_api_reference_lists_every_public_name():
    documented_names = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert {*cutaway.__all__, *cutaway.probes.__all__} - set(ANALYSES) <= documented_names


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_has_doc_page_with_its_command(name):
    assert any(f"cutaway {format_command_name(name)}" in page.read_text() for page in ROOT.glob(f"docs/{name}*.md"))


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda notebook: notebook.name)
def test_notebooks_import_only_public_modules(notebook):
    assert set(re.findall(r"(?:from|import) (cutaway[\w.]*)", notebook.read_text())) <= {"cutaway", "cutaway.probes"}
