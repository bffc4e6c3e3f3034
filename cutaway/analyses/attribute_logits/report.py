"""Builds the report sections and the summary of `attribute_logits` from its tables."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from cutaway.formatting import format_count, format_list
from cutaway.report.chart import Chart, build_error_bars, build_heatmap_chart, format_plot_label
from cutaway.report.result import Result, Section
from cutaway.report.style import COMPONENT_COLORS, CONTROL_COLOR

PLOTTED_COMPONENT_COUNT = 12
LENS_POSITION_COUNT = 24  # the figure shows at most this many of a long text's positions
LENS_LAYER_COUNT = 6  # and this many layers, so that each cell has room for its token
SIGNIFICANCE_LEVEL = 0.05
COLOR_BY_COMPONENT = {
    "head": COMPONENT_COLORS["attention"],
    "attention": COMPONENT_COLORS["attention"],
    "mlp": COMPONENT_COLORS["MLP"],
}


def select_reported_columns(contributions: pd.DataFrame) -> pd.DataFrame:
    """Returns `contributions`, with the centered values as its main columns if it has them."""
    if "centered" not in contributions:
        return contributions
    names = {"centered": "contribution", **{f"centered_{name}": name for name in ("low", "high", "q_value")}}
    return contributions.drop(columns=names.values()).rename(columns=names)


def rank_components(contributions: pd.DataFrame) -> pd.DataFrame:
    """Returns the reported columns of the heads and MLPs, in descending order of magnitude."""
    rows = select_reported_columns(contributions).query("component not in ('bias', 'embedding')")
    return rows.sort_values("contribution", key=abs, ascending=False, kind="stable")


def format_component(row: Any) -> str:
    return (
        f"{row.layer}.{row.head}" if row.component == "head" else f"{row.component.replace('mlp', 'MLP')} {row.layer}"
    )


def build_sections(result: Result) -> Iterator[Section]:
    """Yields the report's sections. A post-norm model has only the logit lens."""
    tables, examples = result.tables, result.examples
    if "contributions" in tables:
        rows, measure = select_reported_columns(tables["contributions"]), tables["totals"].measure.iloc[-1]
        ranked = rank_components(rows)[:PLOTTED_COMPONENT_COUNT]
        figures = {"heads": plot_heads(rows, measure)} if (rows.component == "head").any() else {}
        yield Section(
            "Direct logit attribution",
            f"What each component's output adds to the {measure}, through the final norm at its measured scale. A "
            "random direction adds 0 on average. Effects through later layers are not counted. Error bars span a 95% "
            "interval over inputs.",
            figures | {"largest": plot_largest(ranked, measure), "layers": plot_layers(rows, measure)},
            columns=3,
        )
        yield Section(
            "Promoted tokens",
            f"The logits that the largest components raise and lower most for the input: {examples['input']:.300}",
            table=build_token_table(ranked, tables["promoted"]),
        )
    if "attention" in examples:
        yield Section("Attention of the largest heads", widget="attention_view", payload=examples["attention"])
    if "lens" in tables:
        figures = {"answer": plot_answer_lens(tables["output_lens"])}
        if "grid" in examples:
            figures |= plot_patch_lens(tables["lens"], *examples["grid"])
        elif "input_token" in tables["lens"]:
            rows = select_plotted_positions(tables["lens"], tables["output_lens"].position[0])
            figures = {"lens": plot_top_tokens(rows), "ranks": plot_answer_ranks(rows), **figures}
        yield Section(
            "Logit lens",
            "The model's output head, applied after each block. The head was not trained for that, so a layer may "
            f"encode more than this shows. The input is: {examples['input']:.300}",
            figures,
            tables["output_lens"][["layer", "token", "probability", "answer_probability", "answer_rank"]],
        )
    if "contributions" in tables:
        yield Section("All components", table=tables["contributions"])


def plot_heads(rows: pd.DataFrame, measure: str) -> Chart:
    heads = rows.query("component == 'head'").astype({"layer": int, "head": int})
    grid = heads.pivot(index="layer", columns="head", values="contribution")
    return build_heatmap_chart(
        grid, "head", "layer", measure, title="Contribution of each head", signed=True
    ).link_cells("head", "layer")


def plot_largest(ranked: pd.DataFrame, measure: str) -> Chart:
    rows = ranked.sort_values("contribution")
    labels = [format_component(row) for row in rows.itertuples()]
    chart = Chart(measure, "head or MLP", "Largest contributions", 330)
    chart.add_bars(
        rows.contribution,
        np.arange(len(rows)),
        color=rows.component.map(COLOR_BY_COMPONENT).tolist(),
        orientation="h",
        error_x=build_error_bars(rows, "contribution"),
        hovertext=labels,
        hovertemplate="%{hovertext}: %{x:.3g}<extra></extra>",
    )
    return chart.set_ticks("y", range(len(rows)), labels).add_vline(0, "", dash="solid")


def plot_layers(rows: pd.DataFrame, measure: str) -> Chart:
    """Plots each block's attention and MLP. The attention's bias counts as attention."""
    blocks = rows.dropna(subset="layer").astype({"layer": int})
    chart = Chart("layer", measure, "Contribution of each layer")
    for name, selected in (
        ("attention", blocks[blocks.component != "mlp"]),
        ("MLP", blocks[blocks.component == "mlp"]),
    ):
        if len(sums := selected.groupby("layer").contribution.sum(min_count=1)):
            chart.add_bars(sums.index, sums, name, COMPONENT_COLORS[name])
    running_sums = blocks.groupby("layer").contribution.sum().cumsum() + rows[rows.layer.isna()].contribution.sum()
    return chart.add_line(running_sums.index, running_sums, "running sum", CONTROL_COLOR)


def build_token_table(ranked: pd.DataFrame, promoted: pd.DataFrame) -> pd.DataFrame:
    names = pd.Series([format_component(row) for row in promoted.itertuples()], promoted.index, dtype=str)
    tokens = promoted.token.map(repr).groupby([names, promoted.direction]).agg(", ".join).to_dict()
    return pd.DataFrame(
        {
            "component": (name := format_component(row)),
            "mean contribution": row.contribution,
            **{direction: tokens.get((name, direction), "") for direction in ("promoted", "suppressed")},
        }
        for row in ranked.itertuples()
    )


def plot_answer_lens(rows: pd.DataFrame) -> Chart:
    chart = Chart("layer", "probability", "Logit lens at the output", yaxis_rangemode="tozero")
    chart.add_line(rows.layer, rows.answer_probability, "answer")
    return chart.add_line(
        rows.layer, rows.probability, "top prediction", CONTROL_COLOR, line_dash="dot", hovertext=rows.token
    )


def select_spaced_layers(lens: pd.DataFrame, count: int) -> np.ndarray:
    """Returns up to `count` evenly spaced layers, which include the last."""
    layers = lens.layer.unique()
    step = -(-len(layers) // count)
    return layers[(len(layers) - 1) % step :: step]


def select_plotted_positions(lens: pd.DataFrame, output_position: int) -> pd.DataFrame:
    """Returns the rows of up to `LENS_POSITION_COUNT` positions, which end shortly after `output_position`."""
    first_position = max(min(output_position + 4, lens.position.max()) + 1 - LENS_POSITION_COUNT, 0)
    return lens[lens.position.between(first_position, first_position + LENS_POSITION_COUNT - 1)]


def plot_lens_grid(rows: pd.DataFrame, column: str, label: str, title: str, **options: Any) -> Chart:
    """Plots `column` with one row for each position. Hovering shows the top token and its probability."""
    hover_texts = (rows.token.map(repr) + rows.probability.map(": {:.3g}".format)).map(format_plot_label)
    values, texts = (
        rows.assign(hover=hover_texts).pivot(index="position", columns="layer", values=name)
        for name in (column, "hover")
    )
    chart = build_heatmap_chart(
        values,
        "layer",
        "input token",
        label,
        title=title,
        height=max(260, 120 + 20 * len(values)),
        customdata=texts.to_numpy().tolist(),
        hovertemplate="top prediction %{customdata}<extra></extra>",
        **options,
    )
    inputs = rows.drop_duplicates("position")
    return chart.set_ticks("y", inputs.position, inputs.input_token.str[:16])


def plot_top_tokens(lens: pd.DataFrame) -> Chart:
    layers = select_spaced_layers(lens, LENS_LAYER_COUNT)
    rows = lens[lens.layer.isin(layers)].assign(layer=lambda selected: np.searchsorted(layers, selected.layer))
    tokens = rows.pivot(index="position", columns="layer", values="token")
    texts = tokens.map(lambda token: format_plot_label((str(token).strip() or repr(token))[:7])).to_numpy().tolist()
    style = {"limits": (0, 1), "text": texts, "texttemplate": "%{text}", "textfont_size": 10}
    return plot_lens_grid(rows, "probability", "probability", "Top prediction", **style).set_ticks(
        "x", range(len(layers)), layers
    )


def plot_answer_ranks(lens: pd.DataFrame) -> Chart:
    rows = lens.assign(log_rank=np.log10(lens.answer_rank.astype(float)))
    return plot_lens_grid(rows, "log_rank", "log10 of the rank", "Rank of the answer", reversescale=True)


def plot_patch_lens(lens: pd.DataFrame, row_count: int, column_count: int) -> dict[str, Chart]:
    """Plots the answer's probability from each patch of an image, at three layers."""
    charts = {}
    for layer in select_spaced_layers(lens, 3):
        values = lens[lens.layer == layer].answer_probability.to_numpy()[-row_count * column_count :]
        chart = build_heatmap_chart(
            values.reshape(row_count, -1),
            "patch column",
            "patch row",
            "probability",
            title=f"The answer after layer {layer}",
            limits=(0, np.nanmax(values)),
        )
        charts[f"patches {layer}"] = chart
    return charts


def format_summary_lines(tables: Mapping[str, pd.DataFrame], examples: Mapping[str, Any]) -> list[str]:
    """Returns the lines of the finding."""
    lines = [examples["reason"]] if examples["reason"] else format_contribution_lines(tables, examples["input_count"])
    if "output_lens" in tables:
        lens = tables["output_lens"]
        answer = repr(examples["answers"][0]) if len(examples["answers"]) == 1 else "an answer"
        is_top_to_end = lens.answer_rank.eq(1).fillna(False)[::-1].cummin()[::-1].astype(bool)
        lines.append(
            f"In the logit lens of one input, {answer} is the top prediction "
            f"from layer {lens.layer[is_top_to_end].min()} on."
            if is_top_to_end.any()
            else f"In the logit lens of one input, {answer} ends at rank {lens.answer_rank.iloc[-1]}."
        )
    return lines


def format_contribution_lines(tables: Mapping[str, pd.DataFrame], input_count: int) -> list[str]:
    rows, total = select_reported_columns(tables["contributions"]), tables["totals"].iloc[-1]
    if rows.contribution.isna().any():
        return ['Some contributions are NaN or infinite; run "cutaway diff" to locate the cause.']
    heads = rows.query("component == 'head'")
    candidates = (heads if len(heads) else rank_components(rows)).sort_values("contribution")
    largest, smallest = (
        f"{'head ' * (row.component == 'head')}{format_component(row)} ({row.contribution:+.3g})"
        for row in candidates.iloc[[-1, 0]].itertuples()
    )
    sums = rows.groupby("component", sort=False).contribution.sum()
    nouns = {"embedding": "the embedding", "head": "heads", "attention": "attention", "mlp": "MLPs", "bias": "biases"}
    interval = f" ({total.low:.3g} to {total.high:.3g})" if pd.notna(total.low) else ""
    lines = [
        f"The largest direct contribution to the {total.measure} is from {largest}, and the "
        f"{'most negative' if candidates.contribution.iloc[0] < 0 else 'smallest'} from {smallest}.",
        f"Over {format_count(input_count, 'input')}, the model's {total.measure} is {total.model:.3g}{interval}. The "
        f"contributions sum to {total['sum']:.3g}: "
        f"{format_list(f'{nouns[name]} {value:+.3g}' for name, value in sums.items())}.",
    ]
    if heads.q_value.notna().any():
        lines[-1] += (
            f" {(heads.q_value < SIGNIFICANCE_LEVEL).sum()} of {len(heads)} heads differ from the chance level of 0, "
            f"at a false discovery rate of {SIGNIFICANCE_LEVEL:.0%}."
        )
    return lines
