"""Builds the report sections and the summary of `find_circuit` from its tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cutaway.formatting import format_count, format_percent
from cutaway.report.chart import Chart, build_heatmap_chart
from cutaway.report.pairs import add_baseline_lines, format_estimate
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    BLUE,
    CONTROL_COLOR,
    GREEN,
    ORANGE,
    PINK,
    RED,
    SKY,
    TEXT_COLOR,
    YELLOW,
    apply_opacity,
)

MAX_DRAWN_EDGES, MAX_LISTED_NODES, MAX_LISTED_EDGES = 60, 10, 5
METHOD_NAMES = {"eap-ig": "EAP-IG", "eap": "EAP", "random": "random"}
METHOD_COLORS = {"eap-ig": BLUE, "eap": ORANGE, "random": CONTROL_COLOR}
# By the patterns of `heads`: the field's name, and the color of a head's node.
PATTERN_STYLES = {
    "association": ("duplicate-token head", GREEN),
    "induction": ("induction head", PINK),
    "previous": ("previous-token head", SKY),
    "next": ("next-token head", YELLOW),
    "local": ("local head", ORANGE),
    "broadcast": ("attention sink", CONTROL_COLOR),
}
HOVER_TEXT = "%{hovertext}<extra></extra>"
INPUT_DASHES = {"q": "solid", "k": "dash", "v": "dot", "": "solid"}


def build_sections(result: Result) -> list[Section]:
    tables, settings = result.tables, result.examples
    edges, nodes, unit = tables["edges"], tables["nodes"], settings["unit"]
    circuit, sections = edges[edges.in_circuit], []
    if len(circuit):
        caption = (
            f"The {min(len(circuit), MAX_DRAWN_EDGES)} largest of the circuit's {format_count(len(circuit), unit)}, "
            "from the input at the bottom. Red raises the metric, and blue lowers it. "
        )
        caption += "A dashed edge enters a head's key, and a dotted one its value. " * (unit == "edge")
        caption += "A head's color is its pattern from 'cutaway heads'." + " Click it for its attention." * (
            "attention" in settings
        )
        chart = plot_circuit(circuit[:MAX_DRAWN_EDGES], nodes)
        sections.append(Section("Circuit", caption, {"circuit": chart}, columns=1))
    if "attention" in settings:
        caption = "The heads of the diagram, on one clean input."
        sections.append(
            Section("Attention in the circuit", caption, widget="attention_view", payload=settings["attention"])
        )
    charts = {"faithfulness": plot_faithfulness(tables, settings)}
    if len(head_rows := nodes.dropna(subset="head")):
        grid = head_rows.astype({"layer": int, "head": int}).pivot(index="layer", columns="head", values="score")
        chart = build_heatmap_chart(grid, "head", "layer", "total score", signed=True)
        charts["head scores"] = chart.link_cells("head", "layer")
    caption = (
        f"The {unit}s with the largest scores are kept, and all others carry their corrupted values. Bands span a 95% "
        f"interval over the {'held-out ' * settings['is_held_out']}pairs, and for random circuits also over draws."
    )
    return [
        *sections,
        Section("Faithfulness", caption, charts, tables["faithfulness"]),
        Section("Heads and MLPs", "The score is the sum over the edges that leave a node.", table=nodes),
        Section("Edges", table=edges),
    ]


def format_node_label(node: str) -> str:
    """Returns "9.9" for the head "a9.h9", and any other name unchanged."""
    return node[1:].replace(".h", ".") if ".h" in node else node


def arrange_nodes(edges: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Returns the nodes of `edges`, by name, with coordinates: a row for each layer's heads, and one for its MLP."""
    names = pd.concat([edges.source, edges.node]).unique()
    drawn = nodes.set_index("node").reindex(names)
    depths = (drawn.layer + 0.5 * drawn.index.str.startswith("m")).fillna(np.inf).where(drawn.index != "input", -1)
    drawn = drawn.assign(y=depths.rank(method="dense") - 1).sort_values(["y", "head"])
    rows = drawn.groupby("y").y
    # Rows are staggered, so that an edge rarely passes through a node between its ends.
    offsets = 0.3 * np.sin(2.4 * drawn.y) * (drawn.y > 0) * (drawn.y < drawn.y.max())
    return drawn.assign(x=(rows.cumcount() + 0.5 + offsets) / rows.transform("size"))


def plot_circuit(edges: pd.DataFrame, nodes: pd.DataFrame) -> Chart:
    """Draws `edges` from the bottom up. A circuit of nodes has no edges to draw, so only its nodes are shown."""
    targets = edges.target.str.extract(r"(?P<node>[^<]+)<?(?P<role>[qkv]?)")
    edges = pd.concat([edges, targets], axis=1)
    drawn = arrange_nodes(edges, nodes).drop("residual", errors="ignore")
    chart = Chart("", "", height=int(max(260, 60 + 36 * drawn.y.nunique())), margin={"l": 4, "r": 4, "t": 4, "b": 4})
    add_edges(chart, edges[edges.node != "residual"][::-1], drawn)
    add_nodes(chart, drawn)
    return chart.update_layout(
        xaxis={"visible": False, "range": [0, 1.05]},
        yaxis={"visible": False, "range": [drawn.y.min() - 0.5, drawn.y.max() + 0.5]},
        hovermode="closest",
    )


def add_edges(chart: Chart, edges: pd.DataFrame, drawn: pd.DataFrame) -> None:
    """Adds a line for each edge. Its hover text is at its midpoint, since its ends belong to the nodes."""
    starts, ends = (drawn.loc[names, ["x", "y"]].to_numpy(float) for names in (edges.source, edges.node))
    weights = (edges.score / edges.score.abs().max()).abs().fillna(0)
    for edge, start, end, weight in zip(edges.itertuples(), starts, ends, weights, strict=True):
        color = apply_opacity(RED if edge.score > 0 else BLUE, round(0.4 + 0.5 * weight**0.5, 2))
        style = {"line_width": 1 + 6 * weight, "line_dash": INPUT_DASHES[edge.role], "hoverinfo": "skip"}
        chart.add_line_without_markers([start[0], end[0]], [start[1], end[1]], color=color, **style)
    texts = [f"{edge.source} to {edge.target}: {edge.score:+.3g}" for edge in edges.itertuples()]
    if texts:
        x, y = (starts + ends).T / 2
        chart.add_scatter(x, y, marker={"symbol": "square", "opacity": 0}, hovertext=texts, hovertemplate=HOVER_TEXT)


def add_nodes(chart: Chart, drawn: pd.DataFrame) -> None:
    """Adds a labeled marker for each node. A head has the color of its pattern, and links to its attention."""
    patterns = drawn.pattern.astype(object).fillna("other").where(drawn["head"].notna(), "")
    for pattern, rows in drawn.groupby(patterns, sort=False):
        name, color = PATTERN_STYLES.get(pattern, ("head without a pattern" if pattern else "", "white"))
        texts = [
            ", ".join(filter(None, [node, name, f"total score {score:+.3g}" * (not np.isnan(score))]))
            for node, score in rows.score.items()
        ]
        marker = {"size": 13, "symbol": "circle" if pattern else "square", "line": {"color": TEXT_COLOR, "width": 1.2}}
        chart.add_scatter(rows.x, rows.y, name, color, marker=marker, hovertext=texts, hovertemplate=HOVER_TEXT)
        if pattern:
            chart.link_points(rows[["layer", "head"]].astype(int))
    for node, row in drawn.iterrows():
        chart.add_annotation(
            row.x, row.y, format_node_label(node), xanchor="left", xshift=8, bgcolor="rgba(255,255,255,0.8)"
        )


def plot_faithfulness(tables: Mapping[str, pd.DataFrame], settings: Mapping[str, Any]) -> Chart:
    chart = Chart(f"{settings['unit']}s in the circuit", "faithfulness", height=330, xaxis_type="log")
    hover = {"hovertemplate": f"%{{x:,}} {settings['unit']}s: %{{y:.2f}}"}
    for method, rows in tables["faithfulness"].groupby("method", sort=False):
        chart.add_confidence_band(
            rows.edge_count, rows, "faithfulness", METHOD_NAMES[method], METHOD_COLORS[method], **hover
        )
    if (circuit := tables["circuit"][:1]).edge_count.item():
        style = {"marker_symbol": "diamond", "marker_size": 11} | hover
        chart.add_error_bar_points(circuit.edge_count, circuit, "faithfulness", "the circuit", RED, **style)
    return chart.add_hline(settings["target"], "target")


def format_summary(tables: Mapping[str, pd.DataFrame], settings: Mapping[str, Any]) -> str:
    """Returns the finding: the circuit beside random ones, its largest nodes and edges, and the baseline."""
    edges, nodes, unit = tables["edges"], tables["nodes"], settings["unit"]
    circuit, control = tables["circuit"].itertuples()
    ranking_count, test_count = settings["pair_counts"]
    test_pairs = format_count(test_count, "held-out pair") if settings["is_held_out"] else "the pairs that ranked them"
    heads = nodes.dropna(subset="head")[:MAX_LISTED_NODES]
    mlps = nodes[nodes.node.str.startswith("m")][:MAX_LISTED_EDGES]
    lines = [
        f"A circuit of {circuit.edge_count:,} of {format_count(len(edges), unit)} ({format_percent(circuit.fraction)}) "
        f"has a faithfulness of {format_estimate(circuit.faithfulness, circuit.low, circuit.high)} on {test_pairs}; "
        f"equally many random {unit}s have {round(control.faithfulness, 2) + 0:.2f}.",
        f"It is the smallest found that reaches {settings['target']:g} on the {format_count(ranking_count, 'pair')} on "
        f"which {METHOD_NAMES[settings['method']]} ranked the {unit}s.",
    ]
    direct = edges[(edges.target == "logits") & edges.source.str.startswith("a")].rename(columns={"source": "node"})
    rows_by_title = {
        "Heads with the largest total scores": heads,
        "Heads with the largest edges to the logits": direct[:MAX_LISTED_EDGES],
        "MLPs with the largest total scores": mlps,
    }
    for title, rows in rows_by_title.items():
        scores = ", ".join(f"{format_node_label(row.node)} {row.score:+.2g}" for row in rows.itertuples())
        lines += [f"{title}: {scores}."] * bool(scores)
    if unit == "edge":
        largest = (f"{row.source} to {row.target} {row.score:+.2g}" for row in edges[:MAX_LISTED_EDGES].itertuples())
        lines.append(f"Largest edges: {', '.join(largest)}.")
    return add_baseline_lines(lines, tables["baseline"], settings["metric"], test_count)
