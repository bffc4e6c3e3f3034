"""Builds the report sections and the summary of `probe_layers` from its tables."""

from collections.abc import Iterator, Mapping

import pandas as pd

from cutaway.formatting import format_count
from cutaway.report.chart import Chart, build_heatmap_chart
from cutaway.report.result import Result, Section
from cutaway.report.style import CONTROL_COLOR, ORANGE, PINK

MAX_PLOTTED_CLASSES = 20
LAYER_AXIS_TITLE = "layer (-1 is the input)"
SITE_NAMES = {
    "stream": "residual stream",
    "attention": "attention output",
    "mlp": "MLP output",
    "neurons": "MLP neurons",
}


def build_sections(result: Result) -> Iterator[Section]:
    """Yields the report's sections."""
    scores = pd.concat([result.tables["embedding"], result.tables["probes"]], ignore_index=True)
    control = (
        "gives each distinct word a random label, so it shows how much a probe can memorize about word identity"
        if result.examples["unit"] == "word"
        else "shuffles the labels"
    )
    yield Section(
        "Probe accuracy by layer",
        f"Held-out accuracy of logistic regression. The control task {control}. The untrained model has the same "
        "architecture and random weights. Chance always predicts the most frequent class. Bands span a 95% interval "
        "over groups. A probe shows that a label can be decoded, not that the model uses it.",
        {"accuracy": plot_accuracy(scores), "gain": plot_gains(scores)},
    )
    yield Section(
        "Recall by class",
        f"The fraction of each class that the probe predicts correctly, for up to {MAX_PLOTTED_CLASSES} of the most "
        "frequent classes.",
        {"recall": plot_class_recall(result.tables["classes"])},
    )
    yield Section("All layers", table=scores[["layer", "accuracy", "low", "high", "control", "random", "chance"]])


def plot_accuracy(scores: pd.DataFrame) -> Chart:
    chart = Chart(LAYER_AXIS_TITLE, "accuracy", "Probe accuracy", yaxis_rangemode="tozero")
    chart.add_confidence_band(scores.layer, scores, "accuracy", "probe")
    if scores["random"].notna().any():
        chart.add_confidence_band(scores.layer, scores, "random", "untrained model", ORANGE)
    chart.add_confidence_band(scores.layer, scores, "control", "control task", PINK)
    return chart.add_hline(scores.chance.iloc[0])


def plot_gains(scores: pd.DataFrame) -> Chart:
    chart = Chart(LAYER_AXIS_TITLE, "difference in accuracy", "Accuracy above the controls")
    if scores.gain.notna().any():
        chart.add_confidence_band(scores.layer, scores, "gain", "over the untrained model", ORANGE)
    chart.add_confidence_band(scores.layer, scores, "selectivity", "over the control task", PINK)
    return chart.add_hline(0, "", CONTROL_COLOR)


def plot_class_recall(classes: pd.DataFrame) -> Chart:
    labels = classes.drop_duplicates("label").nlargest(MAX_PLOTTED_CLASSES, "samples").label
    grid = classes.pivot(index="label", columns="layer", values="recall").loc[labels].reset_index(drop=True)
    height = max(260, 120 + 18 * len(grid))
    chart = build_heatmap_chart(grid, LAYER_AXIS_TITLE, "class", "recall", title="Recall", limits=(0, 1), height=height)
    return chart.set_ticks("y", grid.index, labels)


def format_summary_lines(tables: Mapping[str, pd.DataFrame], description: Mapping[str, str]) -> list[str]:
    """Returns the lines of the finding. `description` has the "unit", "pool" and "site" of the probes."""
    probes, samples = tables["probes"].dropna(subset="accuracy"), tables["predictions"]
    setup = (
        f"Probed the {SITE_NAMES[description['site']]} ({description['pool']} pooling) on "
        f"{format_count(len(samples), description['unit'])} with {samples.label.nunique():,} classes, in "
        f"{format_count(samples.group.nunique(), 'group')} and {samples.fold.nunique()} folds."
    )
    if probes.empty:
        return ["No block's activations are finite, so none can be probed.", setup]
    best, embedding = probes.loc[probes.accuracy.idxmax()], tables["embedding"].iloc[0]
    score = f"{best.accuracy:.1%} ({best.low:.1%} to {best.high:.1%})"
    headline = (
        f"The label is decoded best at layer {best.layer:.0f}, with accuracy {score}; chance is {best.chance:.1%}."
        if best.low > best.chance
        else f"No layer is clearly above chance, {best.chance:.1%}: the best, layer {best.layer:.0f}, has {score}."
    )
    controls = f"There, the control task has {best.control:.1%}"
    if pd.notna(best["random"]):
        verdict = (
            "clearly lower"
            if best.gain_low > 0
            else "clearly higher"
            if best.gain_high < 0
            else "not clearly different"
        )
        controls += f", and an untrained model {best['random']:.1%}, which is {verdict}"
    return [headline, f"{controls}. The first block's input has {embedding.accuracy:.1%}.", setup]
