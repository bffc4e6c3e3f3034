"""Draws the simulations of several seeds."""

import pandas as pd

from cutaway.report.chart import Chart


def add_seed_scatter(chart: Chart, table: pd.DataFrame, x: str, y: str, name: str, color: str) -> Chart:
    """Adds a large marker for the mean over seeds, and a small one for each seed."""
    means = table.groupby(x)[y].mean()
    chart.add_scatter(means.index, means, name, color, marker_size=8)
    return chart.add_scatter(table[x], table[y], name, color, marker_size=4, opacity=0.35)


def add_seed_curves(chart: Chart, table: pd.DataFrame, x: str, y: str, name: str, color: str) -> None:
    """Adds a thin line for each seed."""
    for _, rows in table.groupby("seed"):
        chart.add_line_without_markers(rows[x], rows[y], name, color, line_width=1, opacity=0.45)
