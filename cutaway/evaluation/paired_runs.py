"""Runs a model on both inputs of each pair, and reports whether it does the task at all."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.data.pairs import PairBatch, PairDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, NonFiniteError
from cutaway.evaluation.answers import AnswerScorer
from cutaway.hooks.cache import Cache
from cutaway.hooks.manager import freeze_parameters
from cutaway.hooks.prefix import PrefixCache, can_skip_prefix
from cutaway.hooks.stacking import Inputs
from cutaway.models.model import Model
from cutaway.probes.stats import estimate, tally


class PairRunner(AnswerScorer):
    """Runs and records `model` on `pairs`.

    Raises:
        UnsupportedModelError: If the blocks cannot be replayed.
    """

    def __init__(self, model: Model, pairs: PairDataset) -> None:
        model.validate_no_added_registers()
        model.validate_replay()
        super().__init__(model, pairs.metric)
        self.pairs = pairs
        # A convolutional or hierarchical network has no positions that all blocks have in common.
        shapes = {shape[:-1] for block in model.blocks for shape in (block.input_shape, block.output_shape)}
        self.has_token_stream = len(shapes) == 1 and len(model.blocks[0].input_shape) == 3
        self.can_skip_prefix = model.is_causal and can_skip_prefix(model)

    @cached_property
    def first_changed_tokens(self) -> np.ndarray:
        """For each pair, the first token at which an activation can differ between its inputs."""
        return np.array(self.pairs.first_differences) * self.model.is_causal

    def record_pass(
        self, inputs: Inputs, batch: PairBatch, names: Collection[str], prefix: PrefixCache | None = None
    ) -> tuple[Tensor, Cache]:
        """Returns the (batch,) scores of `inputs` and the activations at `names`. Fills `prefix`, if it can be used."""
        with (
            prefix.record_pass() if prefix and self.can_skip_prefix else nullcontext(),
            self.model.record(*names) as cache,
        ):
            return self.score_inputs(inputs, batch), cache

    @contextmanager
    def record_graph(self, names: Collection[str]) -> Iterator[Cache]:
        """Records `names` for `Cache.gradients`, without the weights' part of the autograd graph."""
        with freeze_parameters(self.model.module), torch.enable_grad(), self.model.record(*names, grad=True) as cache:
            yield cache

    def decode_tokens(self, index: int) -> tuple[list[str], list[str]]:
        """Returns the labels of the clean and the corrupted tokens of pair `index`."""
        clean, corrupted = self.pairs.clean, self.pairs.corrupted
        if isinstance(clean, TextDataset) and isinstance(corrupted, TextDataset):
            return clean.decode_tokens(index), corrupted.decode_tokens(index)
        labels = [str(position) for position in range(self.token_count)]
        if self.patch_layout:
            prefix_length, (_, column_count) = self.patch_layout
            patches = (
                "patch {},{}".format(*divmod(patch, column_count)) for patch in range(len(labels) - prefix_length)
            )
            labels = [*(f"prefix {position}" for position in range(prefix_length)), *patches]
        return labels, labels

    @cached_property
    def token_count(self) -> int:
        """The number of tokens in the stream of the first input; 0 without `has_token_stream`."""
        return self.model(self.pairs.load_batch([0]).inputs, stop=0).shape[1] if self.has_token_stream else 0

    @cached_property
    def patch_layout(self) -> tuple[int, tuple[int, int]] | None:
        """The number of tokens before a vision transformer's patches, and their grid. None for other models."""
        if not (self.model.vision and self.has_token_stream):
            return None
        try:
            self.model.validate_image_size(self.pairs.load_batch([0]).inputs)
            return self.model.layout.prefix, self.model.layout.grid
        except CutawayError:
            return None


def tally_baselines(clean_scores: Tensor, corrupted_scores: Tensor, batch: PairBatch) -> Tensor:
    """Computes the sufficient statistics for `build_baseline_table`."""
    return tally(
        torch.stack([clean_scores, corrupted_scores, clean_scores - corrupted_scores], 1), None, batch.clusters
    )


def build_baseline_table(sums: Tensor, model: Model) -> pd.DataFrame:
    """Returns the metric on the clean and the corrupted inputs, and their paired difference.

    Raises:
        NonFiniteError: If the metric is NaN or infinite.
    """
    mean, low, high = estimate(sums)
    if not mean.isfinite().all():
        raise NonFiniteError(f"The output of {model.name} on these pairs is not finite in {model.dtype}.")
    return pd.DataFrame({"input": ["clean", "corrupted", "difference"], "value": mean, "low": low, "high": high})
