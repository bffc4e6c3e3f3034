"""The colors and the plotly template of every figure."""

from collections.abc import Sequence

from plotly.colors import hex_to_rgb, sample_colorscale

# The Okabe-Ito palette, which is colorblind-safe.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW = PALETTE = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8A900",
)  # fmt: skip
TEXT_COLOR, GRAY = "#1c2430", "#7b8594"
# Semantic colors, which are the same in every report.
MEASURED_COLOR, TREATMENT_COLOR, CONTROL_COLOR, TARGET_COLOR = BLUE, GREEN, GRAY, RED
COMPONENT_COLORS = {"stream": MEASURED_COLOR, "attention": GREEN, "MLP": PINK, "branch": PINK}
SEQUENTIAL_COLORSCALE = [[0, "#ecf2f8"], [0.35, "#9ccbe9"], [0.7, BLUE], [1, "#04284a"]]
IMAGE_COLORSCALE = [[0, "#000004"], [0.25, "#57106e"], [0.5, "#bc3754"], [0.75, "#f98e09"], [1, "#fcffa4"]]  # inferno
IMAGE_OUTLINE_COLOR = "#56e0ff"
DIVERGING_COLORSCALE = [[0, BLUE], [0.5, "#f0f0f0"], [1, RED]]

LEGEND_ROW_HEIGHT = 30  # pixels; page.js increases a figure's height if its legend has more than one row
AXIS_STYLE = {
    "gridcolor": "#e9ecf0",
    "zeroline": False,
    "automargin": True,
    "ticks": "",
    "autotickangles": [0, -45, -90],  # a positive angle would clip the last label
    "ticklabelstandoff": 4,
    "exponentformat": "power",
    "title": {"standoff": 8, "font": {"size": 13}},
}
COLORBAR_STYLE = {
    "thickness": 10,
    "outlinewidth": 0,
    "xpad": 4,
    "ypad": 0,
    "title": {"side": "right", "font": {"size": 12}},
}
BOTTOM_LEFT_ANCHOR = {"xref": "container", "x": 0, "xanchor": "left", "yref": "container", "y": 0, "yanchor": "bottom"}
PLOTLY_TEMPLATE = {
    "layout": {
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": TEXT_COLOR},
        "title": {"font": {"size": 14, "weight": 600}, "x": 0, "xanchor": "left", "yref": "paper", "y": 1},
        "colorway": PALETTE,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": AXIS_STYLE,
        "yaxis": AXIS_STYLE,
        "margin": {"l": 52, "r": 14, "t": 12, "b": 44},
        "legend": {"orientation": "h", "tracegroupgap": 0, "maxheight": 2000, **BOTTOM_LEFT_ANCHOR},
    },
    "data": {kind: [{"colorbar": COLORBAR_STYLE}] for kind in ("heatmap", "contour")},
}


def apply_opacity(hex_color: str, opacity: float) -> str:
    return f"rgba{(*hex_to_rgb(hex_color), opacity)}"


def sample_colors(scale: Sequence[str], count: int) -> list[str]:
    """Returns `count` evenly spaced hex colors from `scale`; its last color if `count` is 1."""
    colors = sample_colorscale(list(scale), max(count, 2), colortype="tuple")[-count:]
    return ["#" + bytes(round(255 * channel) for channel in color).hex() for color in colors]
