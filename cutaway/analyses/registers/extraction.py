"""Reduces a forward pass to the token norms and features that `registers` needs, and caches them on disk."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import prod

import torch
from safetensors.torch import load, save
from torch import Tensor

from cutaway.data.batching import Batch
from cutaway.errors import NonFiniteError, raise_unless
from cutaway.hooks.manager import HookCallback
from cutaway.hooks.sites import RESID_POST, RESID_PRE, Site
from cutaway.models.model import Model
from cutaway.models.registers import RegisterNeurons
from cutaway.probes.norms import OutlierRule, neighbour_similarity, token_norms

MAX_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class NormRecord:
    """The result of one forward pass. The `token` axis covers only patches for images, and every token for text."""

    norms: Tensor  # (batch, layer, token); NaN on padding
    outliers: Tensor  # (batch, layer, token)
    special_token_norms: Tensor  # (batch, layer, special token): the prefix tokens, then the added register, if any
    features: Tensor  # (batch, prefix + token, width)
    predicted_classes: Tensor  # (batch,): a classifier's top class; -1 for other models
    neighbor_cosines: Tensor  # (batch, token): a patch's cosine to its neighbors before the first block; NaN for text
    finite_mask: Tensor  # (batch,): whether the norm of every non-padding token is finite

    def select_rows(self, rows: list[int]) -> "NormRecord":
        return NormRecord(**{name: value[rows] for name, value in vars(self).items()})


@dataclass(frozen=True)
class NormExtractor:
    """Runs a model with a fixed outlier rule and feature layer, and returns a `NormRecord` per batch."""

    model: Model
    outlier_rule: OutlierRule
    feature_layer: int | None = None  # the block whose output is read as features; None reads after the final norm

    def __post_init__(self) -> None:
        depth, name = self.model.depth, self.model.name
        raise_unless(
            self.feature_layer is None or 0 <= self.feature_layer < depth,
            f"`layer` must be between 0 and {depth - 1}, got {self.feature_layer}.",
        )
        raise_unless(self.model.vision or self.model.text, f"{name} takes neither text nor images as input.")
        shapes = {block.output_shape[1:] for block in self.model.blocks}
        if self.prefix_length == 0:  # for an image model, reading `prefix_length` has validated the token layout
            raise_unless(
                len(shapes) == 1 and len(shapes.pop()) == 2,
                f"The blocks of {name} do not all output a residual stream of one shape (token, width).",
            )

    @property
    def prefix_length(self) -> int:
        return self.model.layout.prefix if self.model.vision else 0

    @property
    def token_noun(self) -> str:
        return "patch" if self.model.vision else "token"

    def run_forward(
        self,
        batch: Batch,
        register_neurons: RegisterNeurons | None = None,
        extra_hooks: Mapping[str, HookCallback] | None = None,
        check_finite: bool = True,
    ) -> NormRecord:
        """Runs the model on `batch`, and records its token norms and features.

        Args:
            batch: Inputs on the model's device.
            register_neurons: Neurons to move to a test-time register.
            extra_hooks: Additional hooks. They receive the residual stream without the added register, and attention
                patterns with it.
            check_finite: Validate the norms, which synchronizes with the device. If False, the caller must pass
                `NormRecord.finite_mask` to `validate_finite` later.
        """
        model, last_layer = self.model, self.model.depth - 1
        model.validate_image_size(batch.inputs)
        layer_norms: list[Tensor] = []
        features: list[Tensor] = []
        similarities: list[Tensor] = []
        final_norm_site = model.layout.final_norm if model.vision and self.feature_layer is None else None
        feature_site = (
            final_norm_site or f"blocks.{last_layer if self.feature_layer is None else self.feature_layer}.{RESID_POST}"
        )

        def record_norms(hidden_states: Tensor, site: Site) -> None:
            layer_norms.append(token_norms(hidden_states))

        def compare_neighbors(hidden_states: Tensor, site: Site) -> None:
            patches = hidden_states[:, -prod(model.layout.grid) :].unflatten(1, model.layout.grid)
            similarities.append(neighbour_similarity(patches).flatten(1).to(model.device))

        with (
            nullcontext({}) if register_neurons is None else register_neurons.added_to(model) as register_states,
            model.hooks({f"blocks.*.{RESID_POST}": record_norms}),
            model.hooks({feature_site: lambda value, site: features.append(value.to(model.device))}),
            model.hooks({f"blocks.0.{RESID_PRE}": compare_neighbors} if model.vision else {}),
            model.hooks(extra_hooks or {}),
        ):
            output = model(batch.inputs, stop=None if model.vision else last_layer)
        all_norms = torch.stack([values.to(model.device) for values in layer_norms], 1)
        special_norms, norms = all_norms[..., : self.prefix_length], all_norms[..., self.prefix_length :]
        token_mask = torch.ones_like(norms[:, 0], dtype=torch.bool) if batch.real is None else batch.real
        finite_mask = (norms.isfinite() | ~token_mask[:, None]).flatten(1).all(1)
        if check_finite:
            self.validate_finite(finite_mask)
        if register_states:
            register_norms = torch.stack([token_norms(state).to(model.device) for state in register_states.values()], 1)
            special_norms = torch.cat([special_norms, register_norms], -1)
        norms = norms.masked_fill(~token_mask[:, None], torch.nan)
        is_classifier = model.vision and model.task == "classifier"
        predictions = (
            output.argmax(-1).to(norms.device) if is_classifier else norms.new_full((len(norms),), -1, dtype=torch.long)
        )
        neighbor_cosines = similarities[0] if similarities else norms[:, 0] * torch.nan
        return NormRecord(
            norms, self.outlier_rule(norms), special_norms, features[0], predictions, neighbor_cosines, finite_mask
        )

    def validate_finite(self, finite_mask: Tensor) -> None:
        """Raises NonFiniteError unless every entry of `finite_mask` is true."""
        if not finite_mask.all():
            model = self.model
            raise NonFiniteError(
                model.nan_description
                or f"The activations of {model.name} overflow or are NaN in {model.dtype}. Try `dtype='float32'`."
            )


class ActivationDiskCache:
    """Caches the scan's records, so that the probes and the register evaluation need not repeat its forward passes.

    Records go to a temporary file until it reaches min(MAX_CACHE_BYTES, 25% of the free disk space).
    """

    def __init__(self, enabled: bool) -> None:
        self.remaining_bytes = 0
        self.extents: dict[int, tuple[int, int]] = {}  # by image index: the offset and size of its record in the file
        if enabled:
            with suppress(OSError):
                self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self.file.close)
                self.remaining_bytes = min(MAX_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)

    def put(self, batch: Batch, record: NormRecord) -> None:
        """Stores each image's row of `record`, unless the cache is full. A failed write is ignored."""
        for row, index in enumerate(batch.index if self.remaining_bytes > 0 else ()):
            serialized = save({name: value.contiguous() for name, value in vars(record.select_rows([row])).items()})
            self.remaining_bytes -= len(serialized)
            with suppress(OSError):
                offset = self.file.seek(0, 2)
                if self.file.write(serialized) == len(serialized):
                    self.extents[index] = offset, len(serialized)

    def get(self, batch: Batch) -> NormRecord | None:
        """Returns the record of `batch`, or None if any of its images is not cached."""
        if not self.extents.keys() >= set(batch.index):
            return None
        rows = []
        for offset, size in (self.extents[index] for index in batch.index):
            self.file.seek(offset)
            rows.append(load(self.file.read(size)))
        return NormRecord(**{name: torch.cat([row[name] for row in rows]) for name in rows[0]})
