"""Report sections and the finding of `gpt`."""

import math

import pandas as pd

from cutaway.formatting import format_unless_nan
from cutaway.report.chart import Chart
from cutaway.report.measures import aggregate_groups_propagating_nan
from cutaway.report.result import Result, Section
from cutaway.report.style import BLUE, CONTROL_COLOR, GREEN, ORANGE, PINK, RED, SKY, TEXT_COLOR, YELLOW

LOSS_AXIS_LABEL = "held-out loss, nats per character"
MIXER_COLORS = {"none": PINK, "mean": ORANGE, "matrix": GREEN, "attention": BLUE}
SEARCH_METHOD_COLORS = {"random search": YELLOW, "evolution": SKY, "gradient descent": RED}
BASELINE_DASH_STYLES = {"uniform": "dot", "unigram": "dashdot", "bigram": "dash", "trigram": "dot"}


def build_sections(result: Result) -> list[Section]:
    tables = result.tables
    ngram_losses = tables["losses"].query("kind == 'n-gram'").set_index("model")["loss"]
    samples = (
        f"── temperature {row.temperature:g} ──\n{row.text.strip()}" for row in tables["samples"].dropna().itertuples()
    )
    sections = [
        Section(
            "Loss by token mixer",
            "Lower is better; gray bars are n-gram baselines. With no mixer a model sees one character, as a bigram "
            "does. The mean averages all earlier positions, the matrix learns a weight for each pair of positions, and "
            "attention computes the weights from the characters. Error bars are 95% intervals over text windows, for "
            "each seed. On a long text, the curves use a sample of the held-out windows.",
            {
                "losses": plot_final_losses(tables["losses"]),
                "training": plot_training_curves(tables["training"], ngram_losses),
            },
        ),
        Section(
            "Samples",
            "A low temperature favors the most likely characters; at 1 the model's distribution is unchanged.",
            text="\n\n".join(samples),
        ),
    ]
    if "search" in tables:
        caption = (
            "A one-block model of width 8. Cost is counted in forward passes over a batch, and a gradient step as "
            "three. Each method runs at three scales; the thick line has the lowest final training loss."
        )
        charts = {"search": plot_search_curves(tables["search"], ngram_losses)}
        sections.append(Section("Random search, evolution and gradient descent", caption, charts))
    return sections


def plot_final_losses(losses: pd.DataFrame) -> Chart:
    means = aggregate_groups_propagating_nan(losses.groupby("model")["loss"], "mean").sort_values(ascending=False)
    chart = Chart(LOSS_AXIS_LABEL, "model", "After training", 380).update_layout(yaxis_autorange="reversed")
    chart.set_ticks(
        "y", range(len(means)), [f"{name} {format_unless_nan(loss, '.2f', 'diverged')}" for name, loss in means.items()]
    )
    chart.add_bars(
        means, range(len(means)), "", [MIXER_COLORS.get(name, CONTROL_COLOR) for name in means.index], orientation="h"
    )
    error_bars = {"array": losses["high"] - losses["loss"], "thickness": 1}
    return chart.add_scatter(
        losses["loss"], means.index.get_indexer(losses["model"]), "", TEXT_COLOR, marker_size=4, error_x=error_bars
    )


def plot_training_curves(training: pd.DataFrame, ngram_losses: pd.Series) -> Chart:
    chart = Chart("step", "loss, nats per character", "Held out; training is dotted", 350)
    for (mixer, _), rows in training[training["step"] > 0].groupby(["mixer", "seed"], sort=False):
        chart.add_line(rows["step"], rows["held_out_loss"], mixer, MIXER_COLORS[mixer])
        chart.add_line_without_markers(
            rows["step"], rows["train_loss"], mixer, MIXER_COLORS[mixer], line_dash="dot", line_width=1
        )
    return add_baseline_lines(chart, ngram_losses[["bigram", "trigram"]])


def plot_search_curves(searches: pd.DataFrame, ngram_losses: pd.Series) -> Chart:
    chart = Chart("cost, in forward passes", LOSS_AXIS_LABEL, height=360)
    # The legend takes its style from a method's first trace, so the best scale comes first.
    sorted_rows = searches.sort_values("best", ascending=False, kind="stable")
    for (method, _, _, is_best), rows in sorted_rows.groupby(["method", "scale", "seed", "best"], sort=False):
        style = {"line_width": 3} if is_best else {"line_width": 1, "opacity": 0.6}
        chart.add_line_without_markers(
            rows["cost"], rows["held_out_loss"], method, SEARCH_METHOD_COLORS[method], **style
        )
    return add_baseline_lines(chart, ngram_losses[["uniform", "unigram", "bigram"]])


def add_baseline_lines(chart: Chart, baseline_losses: pd.Series) -> Chart:
    for name, loss in baseline_losses.items():
        chart.add_hline(loss, name, dash=BASELINE_DASH_STYLES[name])
    return chart


def format_summary(tables: dict[str, pd.DataFrame], mixer: str) -> str:
    """Compares the model that uses `mixer` with the trigram baseline, and lists the other losses."""
    losses = tables["losses"]
    means = aggregate_groups_propagating_nan(losses.groupby(["kind", "model"], sort=False)["loss"], "mean")
    mixer_losses, ngram_losses, mixer_rows = means["transformer"], means["n-gram"], losses[losses["model"] == mixer]
    comparison = "beats" if (mixer_rows["gain_low"] > 0).all() else "does not clearly beat"
    comparison = "loses to" if (mixer_rows["gain_high"] < 0).all() else comparison

    def format_losses(values: pd.Series) -> str:
        return ", ".join(f"{name} {format_unless_nan(loss, '.2f', 'diverged')}" for name, loss in values.items())

    lines = [
        f"The model with mixer '{mixer}' diverged."
        if math.isnan(mixer_losses[mixer])
        else f"With mixer '{mixer}' the character model {comparison} the trigram baseline on held-out text: "
        f"{mixer_losses[mixer]:.2f} nats per character against {ngram_losses['trigram']:.2f}.",
        f"By mixer: {format_losses(mixer_losses)}. N-gram baselines: {format_losses(ngram_losses)}.",
    ]
    if "search" in tables:
        final_rows = select_last_evaluations(tables["search"].query("best"))
        method_losses = format_losses(final_rows.groupby("method", sort=False)["held_out_loss"].mean())
        lines.append(f"A tiny model, at a cost of {final_rows['cost'].max():,} forward passes: {method_losses}.")
    return "\n".join(lines)


def select_last_evaluations(searches: pd.DataFrame) -> pd.DataFrame:
    """Returns the last evaluation of each search in the "search" table."""
    return searches.groupby(["method", "scale", "seed"]).tail(1)
