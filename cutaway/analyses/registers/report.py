"""Builds the report sections, the summary and the checkpoint trends of `registers` from its tables."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from cutaway.analyses.registers.token_maps import build_token_map_section, format_attention_source
from cutaway.formatting import format_count, format_list, format_percent
from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart, build_error_bars, build_heatmap_chart, build_log_ticks
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    CONTROL_COLOR,
    MEASURED_COLOR,
    ORANGE,
    PINK,
    SEQUENTIAL_COLORSCALE,
    SKY,
    TARGET_COLOR,
    TEXT_COLOR,
    TREATMENT_COLOR,
    apply_opacity,
)

# Each condition and token type has the same color in every chart.
SERIES_COLORS = {
    "original": MEASURED_COLOR,
    "register": TREATMENT_COLOR,
    "random": CONTROL_COLOR,
    "outlier": TARGET_COLOR,
    "outliers": TARGET_COLOR,
    "normal patch": SKY,
    "class token": TEXT_COLOR,
    "first token": TEXT_COLOR,
    "trained registers": PINK,
    "added register": TREATMENT_COLOR,
}
PROBE_LABELS = {
    "class": ("Image class", "accuracy"),
    "shuffled class": ("Control: shuffled classes", "accuracy"),
    "position": ("Patch position", "accuracy"),
    "coordinates": ("Patch row and column", "error, in patches"),
    "pixels": ("Patch pixels", "error, in input units"),
}
PROBE_METHOD_STYLES = {"centroid": ("nearest centroid", ORANGE), "ridge": ("ridge regression", MEASURED_COLOR)}
MIN_RELIABLE_SAMPLES = 200

Tables = Mapping[str, pd.DataFrame]


def build_sections(result: Result) -> Iterator[Section]:
    """Yields the report's sections. An optional section appears only if its table or example exists."""
    yield from (build_token_map_section(result.examples), build_norm_section(result))
    builders = {
        "dimensions": build_outlier_position_section,
        "attention": build_attention_section,
        "cure": build_intervention_section,
        "neurons": build_register_neuron_usage_section,
        "similarity": build_probe_section,
    }
    yield from (
        build_section(result) for name, build_section in builders.items() if name in result.tables | result.examples
    )
    yield Section(
        "All blocks",
        "Low and high bound a 95% interval of the fraction. A ratio is an input's largest norm over its median.",
        table=result.tables["outliers"],
    )


def build_norm_section(result: Result) -> Section:
    table, unit = result.tables["outliers"], result.examples["about"]["unit"]
    fraction_chart = Chart("block", f"fraction of {unit}{'es' if unit == 'patch' else 's'}", "Outliers", 330)
    fraction_chart.update_layout(yaxis={"tickformat": ".2~%", "rangemode": "tozero"})
    if not table.fraction.any():
        fraction_chart.update_layout(yaxis_range=[-0.0005, 0.01])
    charts = {"fraction": fraction_chart}
    for condition, rows in table.groupby("condition", sort=False):
        fraction_chart.add_confidence_band(
            rows.layer, rows, "fraction", condition * (len(rows) < len(table)), SERIES_COLORS[condition]
        )
        charts[f"{condition}_norms"] = plot_norm_distribution(result, condition)
    caption = (
        "The residual stream after each block, before the final norm. "
        f"An outlier has {result.examples['about']['rule']}. "
        f"Shading shows the histogram of {unit} norms, on a logarithmic scale."
    )
    return Section("Norms by block", caption, charts, columns=3)


def plot_norm_distribution(result: Result, condition: str) -> Chart:
    """Plots each block's norm histogram, with curves for the largest norm and for the non-patch tokens."""
    examples, outliers, special_tokens = result.examples, result.tables["outliers"], result.tables.get("other_tokens")
    counts, bin_centers = examples[f"{condition}_histogram"].T, examples["histogram_norms"]
    min_norm = bin_centers[examples["original_histogram"].any(0).argmax()]
    plotted_norms = np.r_[min_norm, outliers.max_norm, [] if special_tokens is None else special_tokens.norm]
    y_range = np.array([plotted_norms[plotted_norms > 0].min() / 1.3, np.nanmax(plotted_norms) * 1.3])
    title = "Norms with the added register" if condition == "register" else "Norms"
    chart = Chart("block", "norm", title, 330, yaxis={"type": "log", "range": np.log10(y_range)})
    chart.update_layout(yaxis=build_log_ticks(y_range, max_ticks=10))
    nonempty_bins = np.flatnonzero(counts.any(1))
    bin_range = slice(nonempty_bins[0], nonempty_bins[-1] + 1)
    counts, bin_centers = counts[bin_range], bin_centers[bin_range]
    chart.add_trace(
        "heatmap",
        z=np.where(counts > 0, np.log10(counts.clip(1)), np.nan).round(3),
        y=np.r_[bin_centers / 2 ** (1 / 16), bin_centers[-1] * 2 ** (1 / 16)],
        customdata=counts,
        colorscale=[[0, "#cfe4f3"], *SEQUENTIAL_COLORSCALE[1:]],
        showscale=False,
        xgap=1,
        hovertemplate="block %{x}, norm %{y:.3g}: %{customdata}<extra></extra>",
        hoverongaps=False,
    )
    rows = outliers[outliers.condition == condition]
    chart.add_line_without_markers(rows.layer, rows.max_norm, f"largest {examples['about']['unit']}", TARGET_COLOR)
    if special_tokens is not None:
        for token, token_rows in special_tokens[special_tokens.condition == condition].groupby("token", sort=False):
            name = "trained registers" if token.startswith("register") else token
            chart.add_line_without_markers(
                token_rows.layer, token_rows.norm, name, SERIES_COLORS.get(name, CONTROL_COLOR)
            )
    return chart


def build_outlier_position_section(result: Result) -> Section:
    tables, peak_layer = result.tables, result.examples["about"]["peak"]
    positions, dimensions = tables["positions"], tables["dimensions"].query(f"layer == {peak_layer}")
    if "row" in positions:
        grid = positions.pivot(index="row", columns="column", values="fraction")
        position_chart = build_heatmap_chart(
            grid, "column", "row", "fraction of images", title="Positions", colorbar_tickformat=".0%"
        )
        position_chart.make_cells_square(*grid.shape)
    else:
        position_chart = Chart("position", "fraction of texts", "Positions", 330, yaxis_tickformat=".0%")
        position_chart.add_bars(positions.position, positions.fraction, color=TARGET_COLOR)
    dimension_chart = Chart(
        "dimension", "fraction of squared norm", "Dimensions", xaxis_type="category", yaxis_tickformat=".0%"
    )
    dimension_chart.add_bars(dimensions.dimension, dimensions["share"], "outliers", TARGET_COLOR)
    dimension_chart.add_bars(dimensions.dimension, dimensions["normal_share"], "others", SKY)
    caption = (
        f"At block {peak_layer}: how often each position is an outlier, and the dimensions that dominate outlier norms."
    )
    charts = {"positions": position_chart, "dimensions": dimension_chart}
    return Section("Outlier positions and dimensions", caption, charts, tables.get("tokens"))


def build_attention_section(result: Result) -> Section:
    metadata, table, charts = result.examples["about"], result.tables["attention"], {}
    y_axis = {"tickformat": ".0%", "range": np.array([-0.03, 1.05]) * table[["attention", "high"]].max(axis=None)}
    for condition, condition_rows in table.groupby("condition", sort=False):
        title = "With the added register" if condition == "register" else "Original"
        title = title if len(metadata["conditions"]) > 1 else ""
        chart = charts[f"{condition}_attention"] = Chart("block", "fraction of attention", title, yaxis=y_axis)
        for target, rows in condition_rows.groupby("target", sort=False):
            chart.add_confidence_band(rows.layer, rows, "attention", f"to the {target}", SERIES_COLORS[target])
            chart.add_line_without_markers(
                rows.layer, rows.chance, "", SERIES_COLORS[target], line_dash="dash", line_width=1.5
            )
    sample_clause = f" in {metadata['watched']} images" if "watched" in metadata else ""
    caption = (
        f"The targets of {format_attention_source(metadata)} attention{sample_clause}, averaged over heads, with 95% "
        "intervals. Dashed lines show uniform attention. Here a token counts as an outlier if it is one at any block."
    )
    return Section("Attention sinks", caption, charts)


def build_probe_section(result: Result) -> Section:
    similarity_chart = Chart(
        "cosine to neighbors", "fraction of patches", "At the first block's input", yaxis_tickformat=".0%"
    )
    for token, counts in zip(result.tables["similarity"].token, result.examples["similarity_histogram"], strict=True):
        fractions, step_style = counts / max(counts.sum(), 1), {"line_shape": "hv", "fill": "tozeroy"}
        edges, color = np.linspace(-1, 1, len(counts) + 1), SERIES_COLORS[token]
        similarity_chart.add_line_without_markers(
            edges, np.r_[fractions, fractions[-1]], token, color, fillcolor=apply_opacity(color, 0.25), **step_style
        )
    charts, table = {"similarity": similarity_chart}, result.tables.get("probes")
    caption = f"Outliers are identified at block {result.examples['about']['peak']}."
    if table is not None:
        charts |= {
            f"{probe.replace(' ', '_')}_probe": plot_probe_scores(probe, rows)
            for probe in PROBE_LABELS
            if len(rows := table[table.probe == probe])
        }
        layer = result.run.get("options", {}).get("layer")
        caption += (
            f" Probes read one token of {'the final features' if layer is None else f'block {layer}'}, and are "
            "tested on held-out images. Error bars span a 95% interval. For position and pixels, outliers and "
            "normal patches come from the same positions, and the class token predicts the outlier's target. "
            "Compare each error with its chance level, since the pixels differ."
        )
        if table.samples.max() < MIN_RELIABLE_SAMPLES:
            caption += f" With only {table.samples.max()} tokens of each type, the probes are weak: pass more `data`."
    return Section("Outlier probes", caption, charts, table, columns=2 if len(charts) == 4 else 3)


def plot_probe_scores(probe: str, rows: pd.DataFrame) -> Chart:
    title, measure = PROBE_LABELS[probe]
    chart = Chart("probed token", measure, title, yaxis_rangemode="tozero", scattermode="group", scattergap=0.5)
    chance_marker = {"symbol": "line-ew", "size": 18, "line": {"width": 2, "color": CONTROL_COLOR}}
    for method, scores in rows.groupby("method", sort=False):
        chart.add_scatter(scores.token, scores.chance, "chance", marker=chance_marker, offsetgroup=method)
        label, color = PROBE_METHOD_STYLES.get(method, (method, MEASURED_COLOR))
        chart.add_error_bar_points(scores.token, scores, "score", label, color, offsetgroup=method)
    chart.update_layout(yaxis_tickformat=".1~%" if measure == "accuracy" else "", xaxis_showgrid=False)
    return chart.update_layout(yaxis_range=FRACTION_AXIS_RANGE) if probe.endswith("class") else chart


def build_intervention_section(result: Result) -> Section:
    table = result.tables["cure"]
    labels = ["register<br>neurons", *(f"random<br>draw {draw}" for draw in table.draw[1:])]
    charts = {"outliers_left": plot_remaining_outliers(table, labels), "cosines": plot_feature_cosines(table, labels)}
    caption = (
        "Each selected neuron is zeroed in the image's tokens, and activated in one added token instead. The control "
        f"also adds the token, and moves as many random neurons of the same blocks, on {table.images.iloc[-1]} of "
        "the images. Outliers are counted in every block. Error bars span a 95% interval."
    )
    if "search" in result.tables:
        search_table, image_count = result.tables["search"], result.tables["images"].chose_neurons.sum()
        chart = Chart("neurons moved", "remaining outliers", "On the selection images", yaxis_rangemode="tozero")
        charts["search"] = chart.update_layout(xaxis_type="category").add_line(
            search_table.neurons, search_table.outliers, color=TREATMENT_COLOR
        )
        caption += f" The neurons were selected on {image_count} of the images."
    display_table = table.drop(columns=table.filter(regex="_(low|high)$").columns).dropna(axis=1, how="all")
    return Section("Test-time register (cure)", caption, charts, display_table, columns=3)


def plot_remaining_outliers(table: pd.DataFrame, labels: list[str]) -> Chart:
    chart = Chart(
        "neurons moved", "fraction of baseline", "Remaining outliers", xaxis_tickangle=0, yaxis_tickformat=".0%"
    )
    rows = 1 - pd.DataFrame({"remaining": table.removed, "low": table.removed_high, "high": table.removed_low})
    colors = table.condition.map(SERIES_COLORS).tolist()
    error_bars = build_error_bars(rows, "remaining") | {"color": TEXT_COLOR}
    chart.add_bars(labels, rows.remaining, "", colors, error_y=error_bars)
    count_label = f"{table.outliers_after[0]:,} of {table.outliers_before[0]:,}"
    chart.add_annotation(0, rows.high.fillna(rows.remaining).fillna(0)[0], count_label, yshift=14)
    return chart.add_hline(1, "baseline")


def plot_feature_cosines(table: pd.DataFrame, labels: list[str]) -> Chart:
    chart = Chart("neurons moved", "cosine to the original", "Feature similarity", scattermode="group", scattergap=0.5)
    for column, token in (("class_cosine", "class token"), ("patch_cosine", "normal patch")):
        if table[column].notna().any():
            chart.add_error_bar_points(labels, table, column, token, SERIES_COLORS[token], offsetgroup=token)
    y_min = min(table.filter(like="cosine").min(axis=None) - 0.01, 0.9)
    return chart.update_layout(yaxis_range=[y_min, 1 + (1 - y_min) / 25], xaxis={"tickangle": 0, "showgrid": False})


def build_register_neuron_usage_section(result: Result) -> Section:
    return Section(
        "Register neurons",
        "They are saved beside this report. Inside the with statement, outputs keep their shapes, at any batch size.",
        text='with cutaway.RegisterNeurons.load("neurons.json").added_to(model):\n    output = model(pixel_values)',
        table=result.tables.get("neurons"),
    )


def format_summary(tables: Tables, metadata: Mapping[str, Any], input_count: int) -> str:
    """Returns the finding, with one line for each topic that `tables` cover."""
    peak_layer, is_vision = metadata["peak"], metadata["unit"] == "patch"
    baseline_tables = {
        name: table[table.condition == "original"] if "condition" in table else table for name, table in tables.items()
    }
    lines = [
        format_outlier_summary(baseline_tables["outliers"], metadata, input_count),
        format_outlier_dimension_summary(baseline_tables, peak_layer),
        format_trained_register_summary(baseline_tables)
        if is_vision
        else format_outlier_token_summary(baseline_tables),
        format_attention_sink_summary(baseline_tables, metadata),
        format_probe_summary(tables),
        format_intervention_summary(tables["cure"]) if "cure" in tables else "",
    ]
    return "\n".join(line for line in lines if line)


def format_outlier_summary(layers: pd.DataFrame, metadata: Mapping[str, Any], input_count: int) -> str:
    units, input_noun = ("patches", "image") if metadata["unit"] == "patch" else ("tokens", "text")
    inputs_text = format_count(input_count, input_noun)
    if not layers.fraction.any():
        return (
            f"No high-norm {units}: in {inputs_text}, no {metadata['unit']} of any block has {metadata['rule']}. "
            f"The largest is {layers.max_ratio.max():.1f} times its {input_noun}'s median."
        )
    peak = layers.iloc[metadata["peak"]]
    blocks_text = format_block_ranges(layers.layer[layers.fraction > 0].tolist())
    return (
        f"{format_percent(peak.fraction)} of {units} are high-norm outliers at block {peak.layer}, with up to "
        f"{peak.max_ratio:,.{int(peak.max_ratio < 10)}f} times the median norm.\n"
        f"An outlier has {metadata['rule']}. They occur in {blocks_text}, "
        f"and at block {peak.layer} in {round(peak.inputs_affected * input_count):,} of {inputs_text}."
    )


def format_outlier_dimension_summary(tables: Tables, peak_layer: int) -> str:
    """Names the dimensions that account for 80% of the outliers' squared norm, or the top 4 if more are needed."""
    if "dimensions" not in tables:
        return ""
    rows = tables["dimensions"].query(f"layer == {peak_layer}")
    top_rows = rows.head(min(int((rows["share"].cumsum() < 0.8).sum()) + 1, 4))
    template = "Dimensions {} account for" if len(top_rows) > 1 else "Dimension {} accounts for"
    first = next(top_rows.itertuples())
    return (
        f"{template.format(format_list(top_rows.dimension))} {top_rows['share'].sum():.0%} of their squared norm: "
        f"{first.dimension} averages {first.mean:,.1f} in outliers and {first.normal_mean:,.1f} elsewhere."
    )


def format_trained_register_summary(tables: Tables) -> str:
    special_tokens = tables.get("other_tokens")
    if (
        special_tokens is None
        or not (registers := special_tokens[special_tokens.token.str.startswith("register")]).size
    ):
        return ""
    ratios = registers.norm / tables["outliers"].median_norm.to_numpy()[registers.layer]
    top_row = registers.loc[ratios.idxmax()]
    return (
        f"The {registers.token.nunique()} trained registers are counted separately from the patches: {top_row.token} "
        f"has {ratios.max():.1f} times the median patch norm at block {top_row.layer}."
    )


def format_outlier_token_summary(tables: Tables) -> str:
    if "tokens" not in tables:
        return ""
    first, top_tokens = tables["positions"].iloc[0], tables["tokens"].head(3)
    counts = [f"{row.token!r} ({row.outliers:,} of {row.occurrences:,})" for row in top_tokens.itertuples()]
    return (
        f"The first token is an outlier in {first.fraction:.0%} of the texts at block {first.layer:.0f}. "
        f"Most frequent outliers, at any block: {format_list(counts)}."
    )


def format_attention_sink_summary(tables: Tables, metadata: Mapping[str, Any]) -> str:
    """Describes the block and key group whose attention most exceeds uniform attention."""
    if "attention" not in tables or not len(rows := tables["attention"].dropna(subset="attention")):
        return ""
    top_row = rows.loc[(rows.attention - rows.chance).idxmax()]
    source = "the class token's" if metadata.get("class_token") else "all"
    return (
        f"At block {top_row.layer}, {top_row.attention:.0%} of {source} attention goes to the {top_row.target}; "
        f"uniform attention would give {format_percent(top_row.chance)}."
    )


def format_probe_summary(tables: Tables) -> str:
    sentences = []
    if "similarity" in tables:
        outlier_cosine, normal_cosine = tables["similarity"].cosine
        sentences.append(
            f"At the input, outliers have a cosine of {outlier_cosine:.2f} to their neighbors, "
            f"normal patches {normal_cosine:.2f}."
        )
    if "probes" in tables and len(rows := tables["probes"].query("probe == 'class' and method == 'linear'")):
        scores = format_list(
            [f"{row.score:.0%} from one {row.token}".replace("one class", "the class") for row in rows.itertuples()]
        )
        sentences.append(
            f"A linear probe's class accuracy is {scores}; chance is {format_percent(rows.chance.iloc[0])}."
        )
    return " ".join(sentences)


def format_intervention_summary(table: pd.DataFrame) -> str:
    """Describes the test-time register's effect on outliers, features and predictions, and the best control's."""
    register_row, control_fractions = table.iloc[0], table.removed[1:].dropna()
    images_text = format_count(register_row.images, "test image")
    text = f"Moving {register_row.neurons} neurons to a test-time register "
    if register_row.outliers_before:
        text += f"{format_outlier_reduction(register_row.removed, 'the outliers')} in {images_text}."
        if len(control_fractions):
            text += (
                f" Moving as many random neurons {format_outlier_reduction(control_fractions.max(), 'them')}, "
                f"in the best of {len(control_fractions)} draws."
            )
    else:
        text += f"leaves {register_row.outliers_after} outliers in {images_text}, which had none."
    cosines = {"the class token": register_row.class_cosine, "normal patches": register_row.patch_cosine}
    cosine_phrases = [f"{value:.3f} for {name}" for name, value in cosines.items() if pd.notna(value)]
    text += f" Cosine to the original: {format_list(cosine_phrases)}." if cosine_phrases else ""
    if pd.notna(register_row.accuracy):
        text += f" Accuracy goes from {register_row.accuracy_before:.1%} to {register_row.accuracy:.1%}."
    elif pd.notna(register_row.agreement):
        text += f" The top class is unchanged for {register_row.agreement:.1%}."
    return text


def format_outlier_reduction(removed_fraction: float, noun_phrase: str) -> str:
    # Rounds down, so that "100%" means that every outlier was removed.
    return (
        f"removes {int(1000 * removed_fraction + 1e-9) / 10:g}% of {noun_phrase}"
        if removed_fraction >= 0
        else f"adds {-removed_fraction:.0%} to {noun_phrase}"
    )


def format_block_ranges(layers: Sequence[int]) -> str:
    """Formats sorted block indices with consecutive ones as ranges, such as "blocks 1-3 and 5"."""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return f"block{'s' * (len(layers) > 1)} " + format_list(
        f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs
    )


def build_trend_rows(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Returns the values to track across checkpoints: each layer's outlier fraction and largest relative norm."""
    rows = tables["outliers"].query("condition == 'original'")
    rows = rows.assign(where="layer " + rows.layer.astype(str))
    return pd.concat(
        [
            rows.assign(measure="outlier fraction", value=rows.fraction),
            rows.assign(measure="largest norm / median", value=rows.max_norm / rows.median_norm),
        ]
    ).drop(columns=["low", "high"], errors="ignore")
