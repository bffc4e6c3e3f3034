"""Renders saved runs again, alone or side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from cutaway.errors import raise_unless
from cutaway.files import expand_user_path, read_run_record
from cutaway.report.page import render_report, write_page
from cutaway.report.result import Result, open_run


def side_by_side(runs: Sequence[Result | str | Path], page: str | Path, *, brief: bool = False) -> Path:
    """Writes one HTML page with the reports of several runs.

    Args:
        runs: Results, or paths of saved runs.
        page: The file to write. A path that does not end in .html or .htm is a directory for side-by-side.html.
        brief: Include only each run's finding and a link to its report.

    Returns:
        The path of the page.

    Raises:
        CutawayError: If `runs` is empty or a run cannot be read, if `page` is not writable, or if it is an existing
            file that is not a report or that a custom `draw` function rendered.
    """
    page = expand_user_path(page)
    page = page if page.suffix.lower() in (".html", ".htm") else page / "side-by-side.html"
    raise_unless(runs, "There are no runs to show: `runs` is empty.")
    results = [run if isinstance(run, Result) else open_run(run) for run in runs]
    for run, result in zip(runs, results, strict=True):
        replaces_custom_report = result.run.get("own_drawing") and build_report_link(run, page) == page.name
        raise_unless(
            not replaces_custom_report,
            f"{page} was rendered by a custom draw function, which runs do not store. Choose another output path.",
        )
    raise_unless(
        not page.exists() or is_report_file(page),
        f"{page} exists and is not a cutaway report. Choose another output path.",
    )
    html = render_report(
        results, [build_report_link(run, page) for run in runs] if len(runs) > 1 or brief else [], brief
    )
    return write_page(html, page)


def is_report_file(page: Path) -> bool:
    """Returns whether `page` is a run's report.html, or has the title prefix of a report."""
    if page.name == "report.html" and read_run_record(page.parent):
        return True
    with page.open("rb") as file:
        return b"<title>cutaway " in file.read(1024)


def build_report_link(run: Result | str | Path, page: Path) -> str | None:
    """Returns the URL of a saved run's report.html, relative to `page`. None for an in-memory result."""
    if isinstance(run, Result):
        return None
    run_path = expand_user_path(run)
    report_path = (run_path if run_path.is_dir() else run_path.parent) / "report.html"
    return quote(Path(os.path.relpath(report_path, page.parent)).as_posix())
