"""Trains the arms of an experiment. An arm is one model to train: a named tuple whose last field is its seed."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch

from cutaway.runtime.context import RunContext

ArmT = TypeVar("ArmT", bound=tuple)
ArmResult = dict[str, Any]  # a trained arm's lists of table rows, and its weights


def format_arm_name(arm: tuple) -> str:
    """Joins the fields of `arm`, as in "plain-20-seed0"."""
    return "-".join([*map(str, arm[:-1]), f"seed{arm[-1]}"])


def train_arms(
    context: RunContext,
    arms: Sequence[ArmT],
    train: Callable[[ArmT, Path | None], ArmResult],
    dtype: torch.dtype,
    input_count: int = 0,
) -> dict[ArmT, ArmResult]:
    """Trains `arms`, distributed over the processes and resumable.

    Args:
        context: The running analysis.
        arms: The models to train.
        train: Trains one arm, given the path of its resume checkpoint, or None if the run is not resumable.
        dtype: The training precision, for run.json.
        input_count: The size of the dataset, if there is one, for run.json.

    Returns:
        The result of each arm.
    """
    scratch_directory = context.runner.make_scratch_directory()
    context.metadata.update(seed=arms[0][-1], training_dtype=str(dtype).removeprefix("torch."))

    def train_arm(arm: ArmT) -> ArmResult:
        return train(arm, scratch_directory and scratch_directory / f"{format_arm_name(arm)}.ckpt")

    with context.time_stage("training"):
        results = context.runner.map_items(arms, train_arm, "arms", input_indices=[range(input_count)] * len(arms))
    return dict(zip(arms, results, strict=True))


def build_arm_table(results: Mapping[Any, ArmResult], table_name: str) -> pd.DataFrame:
    """Concatenates the rows `table_name` of every arm's result, with the arm's fields as the first columns."""
    return pd.DataFrame(arm._asdict() | row for arm, result in results.items() for row in result[table_name])
