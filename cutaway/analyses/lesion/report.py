"""Builds the report sections and the summary of `lesion` (layer ablation) from its tables."""

from collections.abc import Callable, Iterator, Mapping
from itertools import cycle

import pandas as pd

from cutaway.formatting import format_count, format_number
from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart, build_heatmap_chart, choose_integer_tick_step
from cutaway.report.measures import (
    FALSE_DISCOVERY_RATE,
    METRIC_NAMES,
    compute_degradation,
    get_metric_axis_titles,
    get_metric_names,
)
from cutaway.report.result import Result, Section
from cutaway.report.style import COMPONENT_COLORS, CONTROL_COLOR, MEASURED_COLOR, ORANGE, PALETTE, TREATMENT_COLOR

INPUT_INTERVAL_CAPTION = "Bars span a 95% interval over inputs."
DRAW_INTERVAL_CAPTION = "The line is the mean of the draws, with its 95% interval over both inputs and draws."
COLOR_SCALE_CAPTION = "Darker is further from the baseline. A single-hue scale saturates for the worst 10% of cells."
CHANGE_COLUMNS = ["change", "change_low", "change_high"]


def build_sections(result: Result) -> Iterator[Section]:
    return BlockAblationReport(result).iter_sections()


class BlockAblationReport:
    """Plots each experiment of one result against its baseline."""

    def __init__(self, result: Result) -> None:
        self.tables, self.examples = result.tables, result.examples
        self.baseline, self.depth = result.tables["deletions"].iloc[0], len(result.tables["blocks"])
        self.metric_names = get_metric_names(result.run)
        change_label = f"change in {self.metric_names[self.examples['measure']]}"
        self.axis_labels = get_metric_axis_titles(result.run) | {"change": change_label}
        self.reshaping_blocks = result.tables["blocks"].query("reshapes").block

    def iter_sections(self) -> Iterator[Section]:
        tables, measures = self.tables, self.examples["shown"]
        if "removals" in tables:
            yield Section(
                "Layer pruning on held-out inputs",
                "Greedy removes, in each round, the block with the least effect on the other half of the inputs. "
                f"Last removes blocks from the end. {INPUT_INTERVAL_CAPTION} The random band also covers the draws.",
                self.plot_measures("removals", self.plot_pruning),
                tables["pruned"][["strategy", "blocks", *measures]].assign(inputs="all"),
            )
        if "order" in tables:
            order_rows = pd.concat([tables["deletions"][:1].assign(order="intact"), tables["order"]])
            yield Section("Custom block order", table=order_rows[["order", *measures, *CHANGE_COLUMNS]])
        if len(tables["deletions"]) > 1:
            note = (
                " A block that reshapes the residual stream keeps its projection." if len(self.reshaping_blocks) else ""
            )
            caption = f"Each point is the model without that block. {INPUT_INTERVAL_CAPTION}{note}"
            yield Section("Single-layer ablation", caption, self.plot_measures("deletions", self.plot_deletions, 4))
        section_specs = {
            "sublayers": ("Attention or MLP ablation", INPUT_INTERVAL_CAPTION, self.plot_sublayer_deletions),
            "random": ("Random layer ablation", DRAW_INTERVAL_CAPTION, self.plot_random_deletions),
            "runs": (
                "Contiguous layer ablation",
                f"Each cell is the model without one run of consecutive blocks. {COLOR_SCALE_CAPTION}",
                self.plot_contiguous_deletions,
            ),
            "swaps": (
                "Layer swaps",
                f"Only blocks of the same shape can be swapped. {COLOR_SCALE_CAPTION}",
                self.plot_block_swaps,
            ),
            "shuffles": (
                "Layer shuffling",
                "More random swaps lower Kendall's tau, which is 1 for the original order. Each mean is over the "
                "draws with one number of swaps, and its bar spans a 95% interval over both inputs and draws.",
                self.plot_block_shuffles,
            ),
            "repeats": (
                "Layer repetition",
                f"The block is applied again to its output. {INPUT_INTERVAL_CAPTION}",
                self.plot_block_repeats,
            ),
        }
        for table_name, (title, caption, plot_rows) in section_specs.items():
            if table_name in tables:
                yield Section(title, caption, self.plot_measures(table_name, plot_rows))
        hint = " Set `experiments` to 'all' for the other ablations." if "runs" not in tables else ""
        block_rows = tables["deletions"].merge(tables["blocks"].astype({"parameters": "Int64"}), how="left")
        yield Section(
            "All blocks",
            f"Block -1 is the baseline. The last columns are the {self.axis_labels['change']}.{hint}",
            table=block_rows[["block", "path", "parameters", *measures, *CHANGE_COLUMNS]],
        )

    def plot_measures(
        self, table_name: str, plot_rows: Callable[[pd.DataFrame, str], Chart], max_charts: int = 2
    ) -> dict[str, Chart]:
        """Plots one table once for each of the first `max_charts` measures."""
        measures = self.examples["shown"]
        if max_charts < len(measures) and measures[:2] == ["accuracy", "agreement"]:  # these are largely redundant
            measures = [name for name in measures if name != "agreement"]
        # The loss varies far more between inputs than between ablations, so its paired change is plotted.
        paired_measures = {self.examples["measure"]} & {"loss", "metric"}
        return {
            f"{table_name} {measure}": plot_rows(
                self.tables[table_name], "change" if measure in paired_measures else measure
            )
            for measure in measures[:max_charts]
        }

    def create_chart(self, x_label: str, measure: str, baseline: pd.Series | None = None) -> Chart:
        """Returns an empty chart of `measure`, with lines at the baseline and at chance where they apply."""
        chart = Chart(x_label, self.axis_labels[measure])
        if measure == "kl":
            return chart.update_layout(yaxis_rangemode="tozero")
        chart.add_hline((self.baseline if baseline is None else baseline)[measure], "baseline")
        if measure in ("accuracy", "agreement"):
            chart.update_layout(yaxis_range=FRACTION_AXIS_RANGE)
            if chance := self.examples["chance"]:
                chart.add_hline(chance, dash="dot")
        return chart

    def configure_block_axis(self, chart: Chart, measure: str) -> Chart:
        chart.update_layout(
            xaxis={
                "range": [-0.6, self.depth - 0.4],
                "dtick": choose_integer_tick_step(self.depth, 16 - 6 * (self.depth > 16)),
            }
        )
        return chart.set_log_or_linear_y() if measure == "kl" else chart

    def plot_deletions(self, rows: pd.DataFrame, measure: str) -> Chart:
        chart, is_reshaping = self.create_chart("block deleted", measure), rows.block.isin(self.reshaping_blocks)
        same_shape_rows, reshaping_rows = rows[~is_reshaping & (rows.block >= 0)], rows[is_reshaping]
        chart.add_error_bar_points(
            same_shape_rows.block, same_shape_rows, measure, "keeps the shape" if len(reshaping_rows) else ""
        )
        if len(reshaping_rows):
            chart.add_error_bar_points(
                reshaping_rows.block, reshaping_rows, measure, "reshapes", ORANGE, marker_symbol="diamond"
            )
        return self.configure_block_axis(chart, measure)

    def plot_sublayer_deletions(self, rows: pd.DataFrame, measure: str) -> Chart:
        chart = self.create_chart("block", measure)
        for sublayer, x_offset in (("attention", -0.13), ("MLP", 0.13)):
            sublayer_rows = rows[rows.part == sublayer.lower()]
            chart.add_error_bar_points(
                sublayer_rows.block + x_offset,
                sublayer_rows,
                measure,
                f"without {sublayer}",
                COMPONENT_COLORS[sublayer],
            )
        return self.configure_block_axis(chart, measure)

    def plot_block_repeats(self, rows: pd.DataFrame, measure: str) -> Chart:
        chart, groups = self.create_chart("block repeated", measure), rows.groupby("times")
        for index, ((count, count_rows), color) in enumerate(zip(groups, cycle(PALETTE))):
            x_offset = 0.5 * ((index + 0.5) / len(groups) - 0.5)
            chart.add_error_bar_points(count_rows.block + x_offset, count_rows, measure, f"run {count} times", color)
        return self.configure_block_axis(chart, measure)

    def plot_random_deletions(self, rows: pd.DataFrame, measure: str) -> Chart:
        chart, draws = self.create_chart("blocks deleted", measure), self.tables["random_draws"]
        return chart.add_random_draws(draws.deleted, draws[measure], draws.blocks).add_confidence_band(
            rows.deleted, rows, measure, "mean"
        )

    def plot_block_shuffles(self, rows: pd.DataFrame, measure: str) -> Chart:
        chart, draws = self.create_chart("Kendall's tau", measure), self.tables["shuffle_draws"]
        rows = pd.concat([self.tables["deletions"][:1].assign(tau=1.0, swaps=0), rows]).sort_values("tau")
        chart.add_random_draws(draws.tau, draws[measure], draws.order).update_layout(xaxis_autorange="reversed")
        labels = rows.swaps.astype(str) + " swaps"
        return chart.add_error_bar_points(
            rows.tau, rows, measure, "mean", MEASURED_COLOR, mode="lines+markers", hovertext=labels
        )

    def plot_pruning(self, rows: pd.DataFrame, measure: str) -> Chart:
        chart, draws = self.create_chart("blocks removed", measure, rows.iloc[0]), self.tables["removal_draws"]
        random_rows = rows[rows.strategy.isin(["intact", "random"])]
        chart.add_confidence_band(random_rows.deleted, random_rows, measure, "random", CONTROL_COLOR).add_random_draws(
            draws.deleted, draws[measure], draws.blocks
        )
        for strategy, color in {"last": ORANGE, "greedy": TREATMENT_COLOR}.items():
            strategy_rows = rows[rows.strategy.isin(["intact", strategy])]
            labels = strategy_rows.blocks.fillna("")
            chart.add_error_bar_points(
                strategy_rows.deleted, strategy_rows, measure, strategy, color, mode="lines+markers", hovertext=labels
            )
        return chart

    def plot_contiguous_deletions(self, rows: pd.DataFrame, measure: str) -> Chart:
        grid = rows.pivot(index="length", columns="start", values=measure)
        return self.plot_effect_heatmap(grid, "first block", "blocks deleted", measure)

    def plot_block_swaps(self, rows: pd.DataFrame, measure: str) -> Chart:
        blocks = range(self.depth)
        grid = rows.pivot(index="first", columns="second", values=measure).reindex(index=blocks, columns=blocks)
        return self.plot_effect_heatmap(grid.fillna(grid.T), "block", "swapped with", measure)

    def plot_effect_heatmap(self, values: pd.DataFrame, x_label: str, y_label: str, measure: str) -> Chart:
        """Plots a heatmap. A sequential scale saturates for the worst 10%, to preserve contrast among the rest."""
        cells, baseline = values.stack().astype(float), self.baseline[measure]
        changes = (cells - baseline).dropna()
        if min(changes.max(), -changes.min()) > 0.2 * changes.abs().quantile(0.9):  # large changes of both signs
            label = self.axis_labels["change"] if measure == "change" else f"change in {self.metric_names[measure]}"
            return build_heatmap_chart(values - baseline, x_label, y_label, label, signed=True, height=380)
        is_decrease = bool(cells.mean() < baseline)
        limits = (cells.quantile(0.1), baseline) if is_decrease else (baseline, cells.quantile(0.9))
        return build_heatmap_chart(
            values, x_label, y_label, self.axis_labels[measure], limits=limits, height=380, reversescale=is_decrease
        )


def format_summary(tables: Mapping[str, pd.DataFrame], measure: str, chance: float | None) -> list[str]:
    """Returns the lines of the finding, one for each experiment that could be measured."""
    baseline = tables["deletions"][measure].iloc[0]
    measure_name, lines = METRIC_NAMES[measure], []

    def rank_rows(table_name: str) -> pd.DataFrame:
        """Returns the measured rows of a table, by increasing degradation."""
        rows = tables.get(table_name, pd.DataFrame(columns=[measure])).dropna(subset=measure)
        rows = rows[rows.block >= 0] if table_name == "deletions" else rows
        return rows.loc[
            compute_degradation(rows.assign(change=rows[measure] - baseline), measure).sort_values(kind="stable").index
        ]

    def format_range(rows: pd.DataFrame) -> str:
        low, high = format_number(rows[measure].min()), format_number(rows[measure].max())
        return low if low == high else f"{low} to {high}"

    if len(rows := rank_rows("removals")):
        final_rows = rows[rows.deleted == rows.deleted.max()].set_index("strategy")
        values = final_rows[measure].reindex(["greedy", "last", "random"]).map(format_number)
        held_out_baseline, count = rows[rows.deleted == 0][measure].max(), rows.deleted.max()
        blocks = tables["search"].query("chosen").block.sort_values().astype(str)
        lines.append(
            f"Removing block{'s' * int(count > 1)} {', '.join(blocks)} changes {measure_name} on held-out inputs from "
            f"{format_number(held_out_baseline)} to {values.greedy}; the last {count} would give {values['last']}, "
            f"and {count} at random {values.random}."
        )
    if len(rows := rank_rows("order")):
        lines.append(
            f"In the order {rows.order.iloc[0]}, {measure_name} goes from {format_number(baseline)} "
            f"to {format_range(rows)}."
        )
    if len(rows := rank_rows("deletions")):
        range_clause = f"; without any other single block it is {format_range(rows[:-1])}" if len(rows) > 1 else ""
        chance_clause = f" (chance is {chance:.2g})" if chance else ""
        lines.append(
            f"Without block {rows.block.iloc[-1]}, {measure_name} goes from {format_number(baseline)} "
            f"to {format_range(rows[-1:])}{chance_clause}{range_clause}."
        )
        if (rows.change_q > FALSE_DISCOVERY_RATE).all():
            lines[-1] = f"No single deletion has a significant effect on these inputs. {lines[-1]}"
    if len(rows := rank_rows("random").sort_index()):
        levels = rows.iloc[sorted({0, len(rows) // 2, len(rows) - 1})]
        means = ", ".join(
            f"{format_number(value)} without {count}"
            for count, value in zip(levels.deleted, levels[measure], strict=True)
        )
        lines.append(f"With blocks deleted at random, {measure_name} averages {means}.")
    if len(rows := rank_rows("swaps")):
        lines.append(
            f"After one swap, {measure_name} is {format_range(rows)}; "
            f"the worst pair is {rows['first'].iloc[-1]} and {rows.second.iloc[-1]}."
        )
    if len(rows := rank_rows("shuffles").sort_index()):
        endpoints = rows.iloc[sorted({0, len(rows) - 1})].to_dict("records")
        means = " and ".join(
            f"{format_number(row[measure])} after {format_count(row['swaps'], 'swap')} (Kendall's tau {row['tau']:.2f})"
            for row in endpoints
        )
        lines.append(f"With blocks shuffled at random, {measure_name} averages {means}.")
    if len(rows := rank_rows("repeats")):
        lines.append(
            f"With one block repeated, {measure_name} is {format_range(rows)}; "
            f"the worst is block {rows.block.iloc[-1]}."
        )
    if len(rows := rank_rows("runs")):
        rows = rows[rows.length == min(max(2, rows.length.max() // 4), rows.length.max())]
        start, length = rows.start.iloc[0], rows.length.iloc[0]
        lines.append(
            f"Of the runs of {length} blocks, deleting {start} to {start + length - 1} degrades least: "
            f"{measure_name} is {format_range(rows[:1])}."
        )
    if len(rows := rank_rows("sublayers")):
        attention_range, mlp_range = (format_range(rows[rows.part == sublayer]) for sublayer in ("attention", "mlp"))
        lines.append(
            f"Without one block's attention, {measure_name} is {attention_range}; without its MLP, {mlp_range}."
        )
    return lines or [f"No layer ablation could be measured. At baseline, {measure_name} is {format_number(baseline)}."]


def build_trend_rows(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Returns the effect of deleting each block, and the baseline, for a series of checkpoints."""
    table = tables.get("deletions", pd.DataFrame(columns=["step", "block"]))
    baseline_rows, deletion_rows = table[table.block == -1], table[table.block >= 0]
    trends = [(deletion_rows, name, f"{name} after a deletion") for name in ("kl", "loss", "mse", "deviation")]
    trends += [(baseline_rows, name, f"intact {name}") for name in ("loss", "accuracy")]
    if "kl" not in table or table.kl.isna().all():  # a model with no output head
        trends.append(
            (deletion_rows.assign(distance=1 - deletion_rows.get("cosine", float("nan"))), "distance", "1 - cosine")
        )
    return pd.concat(
        rows[["step"]].assign(
            measure=measure,
            layer=rows.block,
            where=rows.block.map(lambda block: f"block {block}" if block >= 0 else "the intact model"),
            value=rows.get(column),
            low=rows.get(f"{column}_low"),
            high=rows.get(f"{column}_high"),
        )
        for rows, column, measure in trends
    )
