"""Runs the notebooks and the Python code blocks of the README and the docs, unmodified."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
PYTHON_BLOCK_PATTERN = re.compile(
    r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE
)  # excludes `python skip` fragments
DOC_PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if PYTHON_BLOCK_PATTERN.search(page.read_text())
]


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(PYTHON_BLOCK_PATTERN.findall(page.read_text())), str(page), "exec"), {})


@pytest.mark.parametrize(
    "notebook_path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda notebook_path: notebook_path.name
)
def test_notebook_runs_and_displays_report(notebook_path, tmp_path):
    notebook = nbformat.read(notebook_path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=1200)
    output_bundles = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(data.get("text/html", "").startswith("<iframe") for data in output_bundles)
    for name in re.findall(r'"([\w/]+\.pdf)"', "\n".join(cell.source for cell in notebook.cells)):
        assert (tmp_path / name).read_bytes().startswith(b"%PDF")
