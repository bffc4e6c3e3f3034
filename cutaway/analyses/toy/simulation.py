"""Utilities that the toy simulations share: batched random numbers, staged execution and table construction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.runtime.context import RunContext

Tables = dict[str, pd.DataFrame]


def build_grid_table(axes: Mapping[str, Any], **columns: Any) -> pd.DataFrame:
    """Builds a table with one row per point of the product of `axes`. Each column is broadcast over that grid."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    shape = tuple(map(len, axes.values()))
    arrays = {name: value.cpu() if torch.is_tensor(value) else value for name, value in columns.items()}
    flat_columns = {name: np.broadcast_to(value, shape).ravel() for name, value in arrays.items()}
    return pd.DataFrame(flat_columns, index).reset_index().replace([np.inf, -np.inf], np.nan)


def run_stages_and_merge_tables(context: RunContext, label: str, stages: Mapping[str, Callable[[], Tables]]) -> Tables:
    """Runs independent `stages` on `context.runner`, and concatenates the tables that have the same name."""

    def run_stage(stage: str) -> dict[str, Any]:
        with context.time_stage(stage):
            return {name: table.to_dict("list") for name, table in stages[stage]().items()}

    stage_outputs = context.runner.map_items(list(stages), run_stage, label)
    table_names = dict.fromkeys(name for output in stage_outputs for name in output)
    return {
        name: pd.concat([pd.DataFrame(output[name]) for output in stage_outputs if name in output], ignore_index=True)
        for name in table_names
    }


class BatchedRNG:
    """Samples tensors with a leading seed axis. Each seed has a separate generator, so batching changes no run."""

    def __init__(self, seeds: Sequence[int], device: torch.device | str = "cpu") -> None:
        self.generators = [np.random.default_rng(seed) for seed in seeds]
        self.seeds, self.device = list(seeds), device

    def sample_normal(self, *shape: int) -> Tensor:
        return self._stack_samples(lambda generator: generator.standard_normal(shape, dtype=np.float32))

    def sample_uniform(self, *shape: int) -> Tensor:
        return self._stack_samples(lambda generator: generator.random(shape, dtype=np.float32))

    def sample_signs(self, *shape: int) -> Tensor:
        return torch.where(self.sample_uniform(*shape) < 0.5, -1.0, 1.0)

    def sample_indices(self, upper_bound: int, *shape: int) -> Tensor:
        return self._stack_samples(lambda generator: generator.integers(upper_bound, size=shape))

    def sample_sphere(self, dimension: int) -> Tensor:
        """Returns a uniform direction as (seed, 1, dimension), which broadcasts over a grid of settings."""
        return project_to_sphere(self.sample_normal(1, dimension))

    def _stack_samples(self, sample_array: Callable[[np.random.Generator], np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack([sample_array(generator) for generator in self.generators])).to(self.device)


def project_to_sphere(x: Tensor) -> Tensor:
    """Scales each vector along the last axis so that the mean square of its entries is 1."""
    return x * x.square().mean(-1, keepdim=True).rsqrt()
