"""The `Result` that every analysis returns, and loading one from a run directory.

The modules that import plotly and jinja2 are imported on first use, so that reading a run's tables stays fast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from cutaway.errors import raise_unless
from cutaway.files import expand_user_path
from cutaway.registry import ANALYSES, import_report_module
from cutaway.report.section import COLUMN_WIDTH, Section
from cutaway.report.storage import read_run, save_run

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

__all__ = ["Result", "Section", "open_run"]


@dataclass(repr=False)
class Result:
    """A finding and the data that supports it. Figures are built from that data on demand.

    Args:
        finding: A text summary. Its first line is the report's headline.
        tables: Tables by name. Each is saved as NAME.csv.
        examples: Further data for the report: small NumPy arrays or JSON-serializable values.
        notes: What was skipped, truncated or not measurable.
        files: Additional outputs. Maps a file or directory name to a function that writes it to a given path.
        run: The metadata that is saved in run.json.
        draw: For a custom analysis: a function that builds the report's sections from this result.
    """

    finding: str
    tables: dict[str, pd.DataFrame]
    examples: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    files: dict[str, Callable[[Path], object]] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    draw: Callable[["Result"], list[Section]] | None = None

    @cached_property
    def sections(self) -> list[Section]:
        """The report's sections: from `draw`, else from the built-in analysis, else one for each table."""
        if self.draw:
            return self.draw(self)
        page = self.run.get("page", self.run.get("command", ""))
        if page in ("series", "comparison"):
            from cutaway.report.series import build_comparison_sections, build_sections

            return (build_sections if page == "series" else build_comparison_sections)(self.tables)
        if (analysis_name := page.partition(".")[0]) in ANALYSES:
            return list(import_report_module(analysis_name).build_sections(self))
        return [Section(name, table=table) for name, table in self.tables.items()]

    @property
    def figures(self) -> dict[str, "Figure"]:
        """The report's plotly figures, by name. Modifying one modifies the report."""
        from cutaway.report.chart import to_plotly_figure

        for section in self.sections:
            section.figures = {name: to_plotly_figure(figure) for name, figure in section.figures.items()}
        return {name: figure for section in self.sections for name, figure in section.figures.items()}

    @property
    def figure_names(self) -> list[str]:
        """The names of the figures that can be saved: those of `figures`, and of the report's interactive views."""
        from cutaway.report.export import index_figures

        return list(index_figures(self.sections))

    def save_figure(
        self,
        name: str,
        path: str | Path,
        *,
        width: float = COLUMN_WIDTH,
        title: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Saves one figure for print. Requires Chrome or Chromium.

        Args:
            name: One of `figure_names`.
            path: The file to write. Its suffix selects the format: .pdf, .png or .svg.
            width: The printed width in inches; one column of a paper by default.
            title: Replaces the title, which is that of the figure's section and its own. An empty string removes it.
            overwrite: Replace an existing file.

        Returns:
            The path of the file.

        Raises:
            CutawayError: If there is no such figure, and as `cutaway.save_figure` does.
        """
        from cutaway.report.export import save_named_figures

        return save_named_figures(self.sections, {name: expand_user_path(path)}, width, title, overwrite)[0]

    def save_figures(
        self,
        directory: str | Path,
        names: Sequence[str] | None = None,
        *,
        format: str = "pdf",
        width: float = COLUMN_WIDTH,
        overwrite: bool = False,
    ) -> list[Path]:
        """Saves figures for print, each in a file that is named after it. Requires Chrome or Chromium.

        Args:
            directory: The output directory. It is created if it does not exist.
            names: Some of `figure_names`; all by default.
            format: "pdf", "png" or "svg".
            width: The printed width in inches; one column of a paper by default.
            overwrite: Replace existing files.

        Returns:
            The paths of the files.

        Raises:
            CutawayError: As `save_figure` does. Then no file is written.
        """
        from cutaway.report.export import assign_file_paths, save_named_figures

        names = self.figure_names if names is None else [names] if isinstance(names, str) else names
        raise_unless(names, "There are no figures to save.")
        paths = assign_file_paths(names, expand_user_path(directory), format)
        return save_named_figures(self.sections, paths, width, None, overwrite)

    def html(self) -> str:
        """Renders the report.

        Returns:
            A self-contained HTML page, which needs no network access.
        """
        from cutaway.report.page import render_report

        return render_report([self])

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Writes the report, one CSV file per table and run.json, atomically.

        Args:
            folder: The output directory. It is created if it does not exist.
            overwrite: Replace a run of a different request in that directory.

        Returns:
            The path of report.html.

        Raises:
            CutawayError: If the directory is locked or not writable, if it contains a run of another request and
                `overwrite` is False, or if a file that no run wrote would be replaced.
        """
        return save_run(self, folder, overwrite)

    def __repr__(self) -> str:
        return "\n".join([self.finding, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        from cutaway.report.page import build_notebook_frame

        return build_notebook_frame(self.html())


def open_run(path: str | Path) -> Result:
    """Loads a saved run, without loading its model or its data.

    Args:
        path: The run directory, or a file in it.

    Returns:
        The result as it was saved, except for a custom `draw` function, which is not stored.

    Raises:
        CutawayError: If `path` contains no run, or if the run is damaged or has a newer format.
    """
    return Result(**read_run(path))
