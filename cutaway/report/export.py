"""Saves figures as PDF, PNG or SVG files of a given printed width, through kaleido."""

import html
import io
import math
import os
import re
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from PIL import Image

from cutaway.errors import CutawayError, format_truncated_list, get_error_first_line, raise_unless
from cutaway.files import expand_user_path
from cutaway.report.attention_figures import plot_attention_payload
from cutaway.report.chart import Chart
from cutaway.report.page import decode_image_data_url
from cutaway.report.panels import VISIBLE_CONTROL_CHARACTERS, build_layout_image, estimate_text_width
from cutaway.report.section import COLUMN_WIDTH, Section
from cutaway.report.style import LEGEND_ROW_HEIGHT
from cutaway.report.transaction import open_output_directory

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

FigureFormat = Literal["pdf", "png", "svg"]
FigureBuilder = Callable[[int], Chart]  # takes the width in pixels
MIN_WIDTH, MAX_WIDTH = 2, 30  # inches
LAYOUT_PIXELS_PER_INCH = 112  # at this density, the charts' 12-pixel type prints at 7.7 points
OUTPUT_UNITS_PER_INCH = {"pdf": 96, "svg": 96, "png": 300}
TITLE_FONT_SIZE, TITLE_LINE_HEIGHT = 13, 17
LEGEND_ENTRY_PADDING, LEGEND_LINE_HEIGHT = 46, 20


def save_figure(
    figure: "Figure | Chart | FigureBuilder",
    path: str | Path,
    *,
    width: float = COLUMN_WIDTH,
    title: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Saves a plotly figure for print. Requires Chrome or Chromium.

    Args:
        figure: A figure from `Result.figures`, or any other plotly figure. It is not modified.
        path: The file to write. Its suffix selects the format: .pdf, .png or .svg.
        width: The printed width in inches; one column of a paper by default. The type has the same size at any width.
        title: Replaces the figure's title. An empty string removes it.
        overwrite: Replace an existing file.

    Returns:
        The path of the file.

    Raises:
        CutawayError: If the suffix or `width` is invalid, if the file exists and `overwrite` is False, or if no
            browser is installed.
    """
    path = expand_user_path(path)
    write_figure_files({path: lay_out_for_print(figure, width, title)}, overwrite)
    return path


def index_figures(sections: Sequence[Section]) -> dict[str, tuple["Figure | Chart | FigureBuilder", str]]:
    """Returns every figure that `sections` can save, by name, with the heading that precedes its own title."""
    figures: dict[str, tuple[Figure | Chart | FigureBuilder, str]] = {}
    for section in sections:
        if section.widget == "attention_view":
            figures[section.title.lower()] = partial(plot_attention_payload, section.payload, section.title), ""
        figures |= {name: (builder, "") for name, builder in section.widget_figures.items()}
        figures |= {name: (figure, section.title) for name, figure in section.figures.items()}
    return figures


def save_named_figures(
    sections: Sequence[Section], paths: Mapping[str, Path], width: float, title: str | None, overwrite: bool
) -> list[Path]:
    """Saves the figures of `sections` at their `paths`, by name. See `Result.save_figure`."""
    figures, contents = index_figures(sections), {}
    for name, path in paths.items():
        raise_unless(
            name in figures,
            f"There is no figure {name!r}. The figures are {format_truncated_list(list(map(repr, figures)), 60)}.",
        )
        figure, heading = figures[name]
        contents[path] = lay_out_for_print(figure, width, title, heading)
    write_figure_files(contents, overwrite)
    return list(contents)


def assign_file_paths(names: Sequence[str], directory: Path, file_format: str) -> dict[str, Path]:
    """Returns a distinct path in `directory` for each of `names`, also on a case-insensitive file system."""
    raise_unless(file_format in get_args(FigureFormat), f"`format` must be 'pdf', 'png' or 'svg', got {file_format!r}.")
    paths, stem_counts = {}, Counter[str]()
    for name in dict.fromkeys(names):
        stem = re.sub(r"[^\w.]+", "-", re.sub(r" -(?=\d)", " minus", name)).strip("-.")[:120] or "figure"
        stem_counts[stem.lower()] += 1
        count = stem_counts[stem.lower()]
        paths[name] = directory / f"{stem}{f'~{count}' * (count > 1)}.{file_format}"
    return paths


def lay_out_for_print(
    figure: "Figure | Chart | FigureBuilder", width: float, title: str | None = None, heading: str = ""
) -> dict[str, Any]:
    """Returns `figure` as a dict that is `width` inches wide, under `title`, or else `heading` and its own title."""
    raise_unless(
        MIN_WIDTH <= width <= MAX_WIDTH, f"`width` must be between {MIN_WIDTH} and {MAX_WIDTH} inches, got {width}."
    )
    pixel_width = round(width * LAYOUT_PIXELS_PER_INCH)
    content = (figure(pixel_width) if callable(figure) else figure).to_plotly_json()
    layout, meta = dict(content["layout"]), content["layout"].get("meta")
    margin = {"t": 12} | layout.get("margin", {})
    height = (layout.get("height") or 360) - margin["t"]
    if isinstance(meta, dict) and "aspect" in meta:
        height = meta["aspect"] * (pixel_width - margin.get("l", 0))
    figure_title = layout.get("title", {}).get("text") or ""
    if title is None:
        plain_title = html.unescape(figure_title.replace("<br>", " "))
        title = ": ".join(dict.fromkeys(filter(None, [heading, plain_title])))
    title = title.translate(VISIBLE_CONTROL_CHARACTERS)
    lines = textwrap.wrap(title, int(pixel_width / (0.68 * TITLE_FONT_SIZE)))
    margin["t"] = TITLE_LINE_HEIGHT * len(lines) + 12
    layout["title"] = {
        "text": "<br>".join(html.escape(line, quote=False) for line in lines),
        "font": {"size": TITLE_FONT_SIZE},
        "xref": "container",
        "x": 0,
        "xanchor": "left",
        "yref": "container",
        "y": 1,
        "yanchor": "top",
        "pad": {"t": 14 if len(lines) > 1 else 4, "l": 1},
    }
    height += margin["t"] + max(estimate_legend_height(content, pixel_width) - LEGEND_ROW_HEIGHT, 0)
    layout["images"] = [*layout.get("images", ()), *map(build_image_overlay, filter(is_encoded_image, content["data"]))]
    data = [trace | {"opacity": 0} if is_encoded_image(trace) else trace for trace in content["data"]]
    return {"data": data, "layout": layout | {"width": pixel_width, "height": round(height), "margin": margin}}


def is_encoded_image(trace: Mapping[str, Any]) -> bool:
    return trace.get("type") == "image" and "source" in trace and not trace.keys() & {"x0", "y0", "dx", "dy"}


def build_image_overlay(trace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a layout image that covers the image `trace`, which plotly would export at the screen's resolution."""
    width, height = decode_image_data_url(trace["source"]).size
    return build_layout_image(trace, trace["source"], width, height)


def estimate_legend_height(content: Mapping[str, Any], width: int) -> int:
    """Returns the height of a horizontal legend whose entries wrap at `width` pixels."""
    items = [*content["data"], *content["layout"].get("shapes", ())]
    entries = [item["name"].split("<br>") for item in items if item.get("showlegend") and item.get("name")]
    row_count, used_width = 0, math.inf
    for lines in entries:
        entry_width = LEGEND_ENTRY_PADDING + max(estimate_text_width(line, 11) for line in lines)
        if (used_width := used_width + entry_width) > width:
            row_count, used_width = row_count + 1, entry_width
    return 10 + LEGEND_LINE_HEIGHT * row_count + 14 * sum(len(lines) - 1 for lines in entries)


def write_figure_files(figures: Mapping[Path, dict[str, Any]], overwrite: bool) -> None:
    """Renders the results of `lay_out_for_print` in one browser, and moves them to their paths in one directory."""
    for path in figures:
        raise_unless(
            get_file_format(path) in get_args(FigureFormat),
            f"Cannot save a figure as {path.name}: the suffix must be .pdf, .png or .svg.",
        )
        require_writable_file(path, overwrite)
    import kaleido
    from kaleido.errors import BrowserClosedError, BrowserFailedError, ChromeNotFoundError, KaleidoError

    with (
        open_output_directory(next(iter(figures)).parent) as directory,
        tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_directory,
    ):
        staged_paths = {path: Path(staging_directory, path.name) for path in figures}
        jobs = [
            {"fig": figures[path], "path": staged_path, "opts": build_render_options(path)}
            for path, staged_path in staged_paths.items()
        ]
        try:
            # By default kaleido downloads MathJax, which would also typeset a token such as "$x$".
            kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
        except ChromeNotFoundError as error:
            raise CutawayError(
                "Saving a figure requires Chrome or Chromium, and neither was found. Install one, run "
                "'kaleido_get_chrome', or set the environment variable BROWSER_PATH to the browser's executable."
            ) from error
        except (BrowserClosedError, BrowserFailedError, KaleidoError, TimeoutError) as error:
            raise CutawayError(f"The browser could not render the figure: {get_error_first_line(error)}") from error
        for path, staged_path in staged_paths.items():
            if get_file_format(path) == "png":  # records the resolution, so that a document imports it at `width`
                Image.open(io.BytesIO(staged_path.read_bytes())).save(
                    staged_path, dpi=[OUTPUT_UNITS_PER_INCH["png"]] * 2
                )
            staged_path.replace(path)


def require_writable_file(path: Path, overwrite: bool) -> None:
    raise_unless(not os.path.isdir(path), f"{path} is a directory. Choose another output path.")
    raise_unless(
        overwrite or not os.path.lexists(path), f"{path} exists. Choose another output path, or pass `overwrite=True`."
    )


def get_file_format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def build_render_options(path: Path) -> dict[str, Any]:
    file_format = get_file_format(path)
    return {"format": file_format, "scale": OUTPUT_UNITS_PER_INCH[file_format] / LAYOUT_PIXELS_PER_INCH}
