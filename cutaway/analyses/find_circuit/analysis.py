"""Circuit discovery: ranks every edge by attribution patching, and tests the top edges on held-out pairs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.find_circuit.report import MAX_DRAWN_EDGES, format_summary
from cutaway.analyses.heads.analysis import heads as score_heads
from cutaway.data.batching import InputDataset
from cutaway.data.pairs import PairDataset
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.evaluation.answers import estimate_effects, tally_effects
from cutaway.evaluation.attention_maps import record_attention
from cutaway.evaluation.paired_runs import PairRunner, build_baseline_table, tally_baselines
from cutaway.evaluation.sweep import check_draw_count
from cutaway.hooks.sweep import ScaledMemoryEstimator
from cutaway.interventions.circuits import CircuitModel, EdgeCircuitModel, NodeCircuitModel
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.stats import Estimate, widen_interval_by_draw_variance
from cutaway.report.attention import build_attention_payload
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis, run_nested_analysis
from cutaway.runtime.config import ModelConfig
from cutaway.runtime.context import RunContext
from cutaway.runtime.pairs import PAIR_OPTIONS, load_pairs

Method = Literal["eap-ig", "eap"]
EDGE_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
MAX_STEPS, SIZES_PER_SEARCH_ROUND = 1000, 3
DETECTION_TASKS, DETECTION_COUNT = ("lego", "induction"), 16
NODE_PATTERN = re.compile(r"(?P<kind>[am])(?P<layer>\d+)(?:\.h(?P<head>\d+))?")


@analysis(options=(*ModelConfig.get_field_names(), *PAIR_OPTIONS))
def find_circuit(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    methods: Sequence[Method] = ("eap-ig", "eap"),
    steps: int = 5,
    faithfulness: float = 0.85,
    holdout: float = 0.5,
    draws: int = 3,
    level: Literal["auto", "edges", "nodes"] = "auto",
    detect_on: str | Any = None,
) -> Result:
    """Scores every edge between heads and MLPs by attribution patching, and finds a small circuit that does the task.

    A circuit's faithfulness is the fraction of the difference between clean and corrupted inputs that remains when
    every other edge carries its corrupted value. It is measured on held-out pairs, beside random circuits.

    Args:
        model: A hub name, a directory or a weights file.
        data: 'ioi' (the default), 'ioi-abc', 'greater-than', 'induction', 'lego', or a table with the columns clean,
            corrupted, answer and optionally distractor.
        methods: Edge attribution patching with integrated gradients (eap-ig), or with one gradient (eap). The first
            gives the column 'score' and the circuit.
        steps: The number of embeddings between the two inputs over which eap-ig averages the gradient.
        faithfulness: The faithfulness that the circuit must reach on the pairs that ranked the edges.
        holdout: The fraction of the distinct pairs that is held out from ranking and used to measure faithfulness.
        draws: The number of random circuits of each size.
        level: A circuit of 'edges', or of 'nodes': heads and MLPs. 'auto' uses edges if the model is pre-norm.
        detect_on: The data on which 'cutaway heads' names the heads' patterns. By default LEGO sentences, repeated
            words and the clean inputs.

    Returns:
        A result with the tables 'edges', 'faithfulness', 'circuit', 'nodes', 'areas' and 'baseline'.

    Raises:
        CutawayError: If an option is invalid, the model or data cannot be loaded, or `level='edges'` does not apply.
    """
    method_names = list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    validate_options(method_names, steps, faithfulness, holdout, level)
    check_draw_count(draws)
    network = context.load_model(model)
    detection_data = None if detect_on is None else context.load_secondary_data(network, detect_on)
    pairs = load_pairs(context, network, data)
    circuits, notes = build_circuit_model(PairRunner(network, pairs), level)
    ranking_indices, test_indices = split_pairs(pairs, holdout, context.seed)
    experiment = CircuitExperiment(context, circuits)

    with context.time_stage("attributing"):
        weights = {"eap-ig": [(step + 0.5) / steps for step in range(steps)], "eap": [1.0]}
        scores = experiment.score_edges({method: weights[method] for method in method_names}, ranking_indices)
    ranks = {method: rank_by_magnitude(values) for method, values in scores.items()}
    main_ranks = ranks[method_names[0]]
    with context.time_stage("searching"):
        size = experiment.find_smallest_size(main_ranks, faithfulness, ranking_indices)
        is_in_circuit = circuits.prune_edges(main_ranks < size)
    with context.time_stage("testing"):
        tables = experiment.test_circuits(ranks, is_in_circuit, draws, test_indices)
    edges = pd.DataFrame({"source": circuits.sources, "target": circuits.targets, "score": scores[method_names[0]]})
    edges = edges.assign(**{f"score_{method.replace('-', '_')}": scores[method] for method in method_names[1:]})
    edges = edges.assign(in_circuit=is_in_circuit).iloc[main_ranks.argsort()].reset_index(drop=True)
    nodes = build_node_table(edges)
    with context.time_stage("describing"):
        sources = [detection_data] if detection_data else [*DETECTION_TASKS * bool(network.text), pairs.clean]
        nodes = add_head_patterns(context, network, sources, nodes, notes)
        attention = record_circuit_attention(network, pairs.clean, test_indices[0], edges, notes)
    settings = {
        "metric": pairs.metric,
        "method": method_names[0],
        "target": faithfulness,
        "unit": "edge" if isinstance(circuits, EdgeCircuitModel) else "node",
        "pair_counts": [len(ranking_indices), len(test_indices)],
        "is_held_out": ranking_indices != test_indices,
    }
    tables = {"edges": edges, **tables, "nodes": nodes}
    return Result(format_summary(tables, settings), tables, settings | attention, notes)


def validate_options(methods: Sequence[str], steps: int, faithfulness: float, holdout: float, level: str) -> None:
    raise_unless(methods and {*methods} <= {"eap-ig", "eap"}, f"`methods` must be eap-ig, eap or both, got {methods}.")
    raise_unless(1 <= steps <= MAX_STEPS, f"`steps` must be between 1 and {MAX_STEPS:,}, got {steps}.")
    raise_unless(0 < faithfulness <= 1, f"`faithfulness` must be above 0 and at most 1, got {faithfulness}.")
    raise_unless(0 <= holdout < 1, f"`holdout` must be at least 0 and below 1, got {holdout}.")
    raise_unless(level in ("auto", "edges", "nodes"), f"`level` must be 'auto', 'edges' or 'nodes', got {level!r}.")


def build_circuit_model(runner: PairRunner, level: str) -> tuple[CircuitModel, list[str]]:
    """Returns the graph for `level`, and a note if "auto" has to use nodes."""
    if level == "nodes":
        return NodeCircuitModel(runner), []
    try:
        return EdgeCircuitModel(runner), []
    except UnsupportedModelError as error:
        reason = f"{runner.model.name} has no graph of edges: {error}."
        if level == "edges":
            raise UnsupportedModelError(f"{reason} Pass `level='nodes'`.") from error
        return NodeCircuitModel(runner), [f"{reason} The circuit consists of heads and MLPs."]


def split_pairs(pairs: PairDataset, holdout: float, seed: int) -> tuple[list[int], list[int]]:
    """Returns the indices of the ranking pairs and of the held-out ones. Equal pairs stay on one side.

    With `holdout` 0, or a single distinct pair, both are all pairs.
    """
    keys = list(dict.fromkeys(pairs.source_keys))
    if not holdout or len(keys) == 1:
        return list(range(len(pairs))), list(range(len(pairs)))
    held_count = min(max(round(holdout * len(keys)), 1), len(keys) - 1)
    held_keys = {keys[index] for index in np.random.default_rng(seed).permutation(len(keys))[:held_count]}
    is_held = np.array([key in held_keys for key in pairs.source_keys])
    return np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()


def rank_by_magnitude(scores: np.ndarray) -> np.ndarray:
    """Returns each score's rank, with 0 for the largest absolute value."""
    return (-np.abs(scores)).argsort(kind="stable").argsort()


@dataclass
class CircuitExperiment:
    """Runs the loops over the pairs of `circuits`."""

    context: RunContext
    circuits: CircuitModel

    @property
    def sizes(self) -> list[int]:
        """The edge counts at which faithfulness is measured."""
        return sorted({max(round(fraction * len(self.circuits.sources)), 1) for fraction in EDGE_FRACTIONS})

    def score_edges(self, weights_by_method: dict[str, list[float]], indices: list[int]) -> dict[str, np.ndarray]:
        """Returns each method's mean score of every edge over the pairs at `indices`."""
        model, pairs = self.circuits.model, self.circuits.runner.pairs

        def measure_batch(batch: Any) -> dict[str, Any]:
            pair, scores = self.circuits.score_edges(batch, weights_by_method)
            return {"baseline": tally_baselines(pair.clean_scores, pair.corrupted_scores, batch), "scores": scores}

        # The gradients at the targets are about three times as many as the sources' outputs.
        pairs.memory_estimator = ScaledMemoryEstimator(model.memory_estimator, 4 * self.circuits.stream_count, True)
        sums = self.context.sum_batches(pairs, measure_batch, "edges", input_indices=indices)
        build_baseline_table(sums["baseline"], model)  # raises if the output is not finite
        return {method: total.numpy() / len(indices) for method, total in sums["scores"].items()}

    def measure_faithfulness(
        self, masks: Sequence[np.ndarray], indices: list[int], pooled_rows: Sequence[Sequence[int]] = ()
    ) -> tuple[Tensor, pd.DataFrame]:
        """Returns the (mean or low or high, circuit) faithfulness of `masks`, and the baseline table.

        The mean over each of `pooled_rows`, which are equally long lists of indices into `masks`, is a further circuit.
        """
        model, pairs = self.circuits.model, self.circuits.runner.pairs
        rows_by_mask = {mask.tobytes(): mask for mask in masks}
        rows = [list(rows_by_mask).index(mask.tobytes()) for mask in masks]
        distinct_masks = torch.from_numpy(np.stack(list(rows_by_mask.values()))).to(model.device)
        row_indices, pools = (
            torch.tensor(items, dtype=torch.long, device=model.device) for items in (rows, pooled_rows)
        )

        def measure_batch(batch: Any) -> dict[str, Tensor]:
            pair, scores = self.circuits.score_circuits(batch, distinct_masks)
            changes = scores[row_indices] - pair.corrupted_scores
            changes = torch.cat([changes, changes[pools].mean(1)]) if pooled_rows else changes
            return {
                "baseline": tally_baselines(pair.clean_scores, pair.corrupted_scores, batch),
                "effects": tally_effects(changes.T, pair.clean_scores - pair.corrupted_scores, batch.clusters),
            }

        pairs.memory_estimator = ScaledMemoryEstimator(model.memory_estimator, 2 * self.circuits.stream_count)
        sums = self.context.sum_batches(pairs, measure_batch, "circuits", input_indices=indices)
        return torch.stack(estimate_effects(sums["effects"])), build_baseline_table(sums["baseline"], model)

    def find_smallest_size(self, ranks: np.ndarray, target: float, indices: list[int]) -> int:
        """Returns a number of top edges that reaches `target`, while one fewer and all smaller sizes tried do not."""
        failing_size, passing_size, sizes = 0, len(ranks), self.sizes[:-1]
        while sizes:
            values = self.measure_faithfulness([ranks < size for size in sizes], indices)[0][0].tolist()
            if any(map(np.isnan, values)):  # the two inputs score the same
                break
            passing_size = next(
                (size for size, value in zip(sizes, values, strict=True) if value >= target), passing_size
            )
            failing_size = max([failing_size, *(size for size in sizes if size < passing_size)])
            candidates = np.linspace(failing_size, passing_size, SIZES_PER_SEARCH_ROUND + 2).round().astype(int)
            sizes = sorted(set(candidates.tolist()) - {failing_size, passing_size})
        return passing_size

    def test_circuits(
        self, ranks: dict[str, np.ndarray], is_in_circuit: np.ndarray, draws: int, indices: list[int]
    ) -> dict[str, pd.DataFrame]:
        """Returns the tables 'faithfulness', 'circuit', 'areas' and 'baseline', on the pairs at `indices`."""
        edge_count, circuit_size = len(is_in_circuit), int(is_in_circuit.sum())
        keys = [(method, size) for method in ranks for size in self.sizes]
        masks = [*(ranks[method] < size for method, size in keys), is_in_circuit]
        random_sizes, first_random = [*self.sizes, circuit_size], len(masks)
        random_ranks = [
            np.random.default_rng([self.context.seed, draw]).permutation(edge_count) for draw in range(draws)
        ]
        masks += [draw_ranks < size for size in random_sizes for draw_ranks in random_ranks]
        pooled_rows = np.arange(first_random, len(masks)).reshape(-1, draws)
        values, baseline = self.measure_faithfulness(masks, indices, pooled_rows.tolist())
        random_values = widen_interval_by_draw_variance(Estimate(*values[:, len(masks) :]), values[0][pooled_rows.T])
        keys += [(next(iter(ranks)), circuit_size), *(("random", size) for size in random_sizes)]
        table = pd.DataFrame(keys, columns=["method", "edge_count"])
        table[["faithfulness", "low", "high"]] = torch.cat(
            [values[:, :first_random], torch.stack(random_values)], 1
        ).T.numpy()
        table["fraction"] = table.edge_count / edge_count
        is_circuit_row = table.index.isin([first_random - 1, len(table) - 1])
        curves, circuit = (table[mask].reset_index(drop=True) for mask in (~is_circuit_row, is_circuit_row))
        return {"faithfulness": curves, "circuit": circuit, "areas": build_area_table(curves), "baseline": baseline}


def build_area_table(curves: pd.DataFrame) -> pd.DataFrame:
    """Returns the area under each method's faithfulness (CPR), and between it and 1 (CMD), over the edge fraction."""

    def integrate(values: pd.Series, rows: pd.DataFrame) -> float:
        return float((values.rolling(2).mean() * rows.fraction.diff()).iloc[1:].sum(skipna=False))

    return pd.DataFrame(
        {
            "method": method,
            "cpr": integrate(rows.faithfulness, rows),
            "cmd": integrate((1 - rows.faithfulness).abs(), rows),
        }
        for method, rows in curves.groupby("method", sort=False)
    )


def build_node_table(edges: pd.DataFrame) -> pd.DataFrame:
    """Returns one row per source: the sum of its edges' scores, and the number of its edges in the circuit."""
    nodes = edges.groupby("source").agg(score=("score", "sum"), circuit_edges=("in_circuit", "sum"))
    nodes = nodes.sort_values("score", key=abs, ascending=False).rename_axis("node").reset_index()
    fields = nodes.node.str.extract(NODE_PATTERN)
    return pd.concat([nodes[["node"]], fields[["layer", "head"]].astype(float), nodes.drop(columns="node")], axis=1)


def add_head_patterns(
    context: RunContext, model: Model, sources: Sequence[Any], nodes: pd.DataFrame, notes: list[str]
) -> pd.DataFrame:
    """Adds the column "pattern": the first that `heads` detects in each head on `sources`.

    Most heads are attention sinks wherever their pattern has no target, so any other pattern takes precedence.
    """
    role_tables, errors = [], []
    for source in sources:
        options = {"count": DETECTION_COUNT} if isinstance(source, str) else {}
        try:
            role_tables.append(run_nested_analysis(context, score_heads, model, source, **options).tables["roles"])
        except CutawayError as error:  # a built-in task may not fit the tokenizer or the context
            errors.append(error)
    if not role_tables:
        notes.append(f"The heads' patterns are missing: {errors[-1]}")
        return nodes.assign(pattern=np.nan)
    roles = pd.concat(role_tables)[["layer", "head", "role"]].dropna().astype({"layer": float, "head": float})
    roles = roles.sort_values("role", key=lambda role: role == "broadcast", kind="stable")
    return nodes.merge(roles.drop_duplicates(["layer", "head"]).rename(columns={"role": "pattern"}), how="left")


def record_circuit_attention(
    model: Model, data: InputDataset, index: int, edges: pd.DataFrame, notes: list[str]
) -> dict[str, Any]:
    """Returns the attention on input `index` of the heads in the circuit diagram, as entries of `Result.examples`."""
    drawn = edges[edges.in_circuit][:MAX_DRAWN_EDGES]
    fields = pd.concat([drawn.source, drawn.target]).str.extract(NODE_PATTERN).dropna()
    heads = sorted({(int(layer), int(head)) for layer, head in zip(fields.layer, fields["head"], strict=True)})
    try:
        maps = record_attention(model, data, index, heads).maps if heads else None
    except CutawayError as error:
        notes.append(f"The heads' attention is not shown: {error}")
        return {}
    return {"attention": build_attention_payload([maps], heads)} if maps else {}
