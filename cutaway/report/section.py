"""The unit from which reports are built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from cutaway.report.chart import Chart

COLUMN_WIDTH = 3.25  # inches: the default width of a saved figure


@dataclass
class Section:
    """One section of a report. Every field except `title` is optional.

    Args:
        title: The heading.
        caption: A short explanation of how to read the section.
        figures: Plotly figures by name, laid out in a grid.
        table: Rendered as a sortable table.
        text: Rendered verbatim, in a monospace font.
        widget: The name of a script in cutaway/report/assets, which is called with a DOM element and `payload`.
        payload: JSON-serializable data for `widget`.
        columns: The maximum number of figures in a row.
        widget_figures: What `widget` shows, for saving as figures: by name, a function of the width in pixels.
    """

    title: str
    caption: str = ""
    figures: dict[str, "Chart | Figure"] = field(default_factory=dict)
    table: pd.DataFrame | None = None
    text: str = ""
    widget: str = ""
    payload: Any = None
    columns: int = 2
    widget_figures: dict[str, Callable[[int], "Chart"]] = field(default_factory=dict)
