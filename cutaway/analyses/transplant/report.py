"""Builds the report sections and the summary of `transplant` (head transfer) from its tables."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from cutaway.analyses.heads.report import plot_head_scores
from cutaway.formatting import format_count
from cutaway.report.attention import MASKED_KEY_CODE
from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart, build_heatmap_chart
from cutaway.report.result import Result, Section
from cutaway.report.style import GRAY, MEASURED_COLOR, ORANGE, TREATMENT_COLOR

MODEL_COLORS = {"transplanted": TREATMENT_COLOR, "embeddings": GRAY, "fresh": ORANGE, "donor": MEASURED_COLOR}
MAX_LABELED_TOKENS = 17
MIN_RETENTION = 0.85  # a head has transferred if it keeps this fraction of the donor head's score


def build_sections(result: Result) -> list[Section]:
    comparison, head_table = result.tables["comparison"], result.tables["heads"]
    first_heads = comparison[comparison.slot == comparison.groupby("role").slot.transform("min")]
    rows_by_title = {
        f"{role} on {dataset}": rows for (role, dataset), rows in first_heads.groupby(["role", "data"], sort=False)
    }
    is_circuit = "induction" in set(comparison.role)
    example_caption = (
        "A previous-token head attends just below the diagonal; an induction head, to the token after an earlier copy."
        if is_circuit
        else "A duplicate-token (association) head attends to other copies of a token; a local head, near the diagonal."
    )
    patterns = ("previous", "induction", "association") if is_circuit else ("variable", "association", "local")
    scored_patterns = set(head_table.dropna(subset="score").pattern)
    sections = [
        Section(
            "Scores of the transferred heads",
            "The fraction of attention that each layer's new head puts on its targets, on held-out inputs, with 95% "
            "intervals. Fresh is the same head before the transfer.",
            {title: plot_scores_by_layer(rows, title) for title, rows in rows_by_title.items()},
            columns=3 if comparison.data.nunique() == 3 else 2,
        ),
        Section(
            "Example attention patterns",
            f"Attention at the start of one held-out input; rows are queries and columns are keys. {example_caption}",
            {
                f"{metadata['model']} {metadata['kind']}": plot_attention_example(result, metadata)
                for metadata in result.examples["pictures"]
            },
            columns=3,
        ),
        Section(
            "All heads of the recipient",
            f"Scores on held-out {comparison.data.iloc[0]}; dots mark detected heads.",
            {
                pattern: plot_head_scores(pattern, head_table[head_table.pattern == pattern])
                for pattern in patterns
                if pattern in scored_patterns
            },
            columns=3,
        ),
        Section("Heads initialized in each layer", table=result.tables["given"].dropna(axis=1, how="all")),
        Section("All scores", table=comparison),
    ]
    if "kl" in first_heads:
        charts = {
            f"divergence of {title}": plot_divergence_by_layer(rows.dropna(subset="kl"), title)
            for title, rows in rows_by_title.items()
        }
        caption = "The loss that mimic minimizes. An exact 1,2,4,2,1 window has 0 here, but scores only 0.6 on local."
        sections.insert(1, Section("KL divergence from the target pattern", caption, charts))
    if "copying" in result.tables:
        caption = "Top-1 accuracy on the second copy of a random token sequence, before any training."
        sections.insert(0, Section("Copying", caption, table=result.tables["copying"]))
    return [*build_training_sections(result.tables), *sections] if "training" in result.tables else sections


def build_training_sections(tables: Mapping[str, pd.DataFrame]) -> list[Section]:
    curves, scores = tables["training"], tables["training_heads"]
    loss_chart = plot_runs(curves, "loss", Chart("step", "held-out loss, nats per token", "loss", 340))
    mean_scores = (
        scores.groupby(["role", "model", "seed", "step"], sort=False)[["score", "chance"]].mean().reset_index()
    )
    score_charts = {}
    for role, rows in mean_scores.groupby("role", sort=False):
        chart = plot_runs(rows, "score", Chart("step", "score", str(role), yaxis_range=FRACTION_AXIS_RANGE))
        score_charts[f"{role} over training"] = (
            chart.add_hline(rows.chance.mean()) if rows.chance.notna().any() else chart
        )
    return [
        Section(
            "Held-out loss over training",
            "One line per seed. The models of a seed see the same batches. Embeddings is the control that has "
            "everything but the heads. Steps to match is when a run first reaches the fresh model's final loss.",
            {"loss over training": loss_chart},
            table=tables["savings"],
        ),
        Section(
            "Head scores over training",
            "The new heads' scores on held-out windows, averaged over layers, beside the same heads of the controls.",
            score_charts,
        ),
    ]


def plot_runs(rows: pd.DataFrame, column: str, chart: Chart) -> Chart:
    for (model, seed), run in rows.groupby(["model", "seed"], sort=False):
        chart.add_line(run.step, run[column], model, MODEL_COLORS[model], hovertext=f"seed {seed}", marker_size=4)
    return chart


def plot_scores_by_layer(rows: pd.DataFrame, title: str) -> Chart:
    """Plots the recipient's scores before and after the transfer, with the donor head's as a reference line."""
    recipient_rows, donor_row = rows[rows.model != "donor"], rows[rows.model == "donor"].iloc[0]
    has_chance = recipient_rows.chance.notna().any()  # a single-offset head has no chance level
    y_label = f"score on {donor_row.pattern}" if has_chance else "attention at the offset"
    chart = Chart("recipient's layer", y_label, title, 270, yaxis_range=FRACTION_AXIS_RANGE)
    for model, model_rows in recipient_rows.groupby("model", sort=False):
        chart.add_confidence_band(model_rows.layer, model_rows, "score", model, MODEL_COLORS[model])
    chart.add_hline(donor_row.score, f"donor's {donor_row.layer}.{donor_row['head']}", MODEL_COLORS["donor"], "dot")
    return chart.add_hline(recipient_rows.chance.mean()) if has_chance else chart


def plot_divergence_by_layer(rows: pd.DataFrame, title: str) -> Chart:
    chart = Chart("layer", "KL divergence, nats", title, 270, yaxis_rangemode="tozero")
    return chart.add_grouped_lines(rows, "layer", "kl", "model", MODEL_COLORS)


def plot_attention_example(result: Result, metadata: dict) -> Chart:
    """Plots the first tokens, by name. A circuit's input is shown whole, because its repeat starts halfway."""
    is_circuit = metadata["kind"] in ("previous", "induction")
    shown = slice(None if is_circuit else MAX_LABELED_TOKENS)
    codes, tokens = result.examples[f"{metadata['model']} {metadata['kind']}"][shown, shown], metadata["tokens"][shown]
    attention = np.where(codes == MASKED_KEY_CODE, np.nan, (codes / (MASKED_KEY_CODE - 1)) ** 2).round(4)
    title = f"{metadata['kind']}: {metadata['model']} {metadata['head']}"
    chart = build_heatmap_chart(attention, "key", "query", "attention", title=title, limits=(0, 1), height=350)
    if is_circuit:
        return chart
    chart.set_ticks("x", range(len(codes)), tokens, tickfont_size=10, tickangle=-90)
    return chart.set_ticks("y", range(len(codes)), tokens, tickfont_size=10)


def format_summary(tables: Mapping[str, pd.DataFrame], method: str) -> str:
    """Returns the finding: any training result, the weakest transfer, then one line for each role and dataset."""
    comparison = tables["comparison"]
    lines = [*format_training_summary(tables["savings"], tables["training"].step.max())] if "savings" in tables else []
    lines.append(format_weakest_transfer(comparison, method))
    if "copying" in tables:
        accuracies = ", ".join(f"{row.model} {row.accuracy:.0%}" for row in tables["copying"][::-1].itertuples())
        lines.append(f"Accuracy at copying repeated random tokens, before any training: {accuracies}.")
    for (role, dataset), rows in comparison.groupby(["role", "data"], sort=False):
        donor, before, after = (rows[rows.model == model] for model in ("donor", "fresh", "transplanted"))
        kl_clause = (
            f"; KL to the target {format_score_range(after.kl)}, from {format_score_range(before.kl)}"
            if "kl" in rows
            else ""
        )
        sources = ", ".join(dict.fromkeys(f"{row.layer}.{row.head}" for row in donor.itertuples()))
        lines.append(
            f"{role} on {dataset}: {format_score_range(after.score)}; fresh {format_score_range(before.score)}; "
            f"donor head {sources}: {format_score_range(donor.score)}{kl_clause}."
        )
    return "\n".join(lines)


def format_weakest_transfer(comparison: pd.DataFrame, method: str) -> str:
    """Counts the heads that transferred on every dataset, and names the weakest score relative to the donor's."""
    rows, fresh = (comparison[comparison.model == model].reset_index() for model in ("transplanted", "fresh"))
    donor = rows[["data", "role", "slot"]].merge(comparison[comparison.model == "donor"], "left")
    retention = rows.score / donor.score
    if method == "mimic":  # an exact 1,2,4,2,1 window does not score 1 on 'local'
        is_transferred = rows.kl <= fresh.kl / 4
    else:  # a donor head at chance has nothing to transfer
        is_above_chance = rows.score > 2 * fresh.score
        is_transferred = ((retention >= MIN_RETENTION) & is_above_chance) | donor.score.isna()
    transferred_by_head = is_transferred.groupby([rows.role, rows.slot, rows.layer]).all()
    count, transferred_count = len(transferred_by_head), transferred_by_head.sum()
    quantifier = "all" if transferred_count == count else f"{transferred_count or 'none'} of the"
    weakest = retention.fillna(np.inf).idxmin()
    return (
        f"With {method}, {quantifier} {count} heads transferred, in {format_count(rows.layer.nunique(), 'layer')}. "
        f"The weakest is {rows.role[weakest]} on held-out {rows.data[weakest]}: {rows.score[weakest]:.2f} in layer "
        f"{rows.layer[weakest]}, against {donor.score[weakest]:.2f} in the donor and {fresh.score[weakest]:.2f} before."
    )


def format_training_summary(savings: pd.DataFrame, step_count: int) -> Iterator[str]:
    """Yields a headline on the transplanted model, then each model's final loss by seed."""
    matching_steps = savings.steps_to_match[savings.model == "transplanted"]
    step_list = ", ".join("never" if pd.isna(step) else f"{step:.0f}" for step in matching_steps)
    yield (
        f"The transplanted model reaches the fresh model's final held-out loss in {matching_steps.notna().sum()} of "
        f"{format_count(len(matching_steps), 'seed')}; steps needed, of {step_count}: {step_list}."
    )
    losses = (
        f"{model} {', '.join(f'{loss:.2f}' if np.isfinite(loss) else 'diverged' for loss in rows.final_loss)}"
        for model, rows in savings.groupby("model", sort=False)
    )
    yield f"Final held-out loss, by seed: {'; '.join(losses)}."


def format_score_range(values: pd.Series) -> str:
    bounds = dict.fromkeys(f"{bound:.2f}" for bound in (values.min(), values.max()))
    return " to ".join(bounds) if values.notna().any() else "not measurable"
