"""Compares two models' weights tensor by tensor, and measures a model's sensitivity to weight perturbation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from cutaway.backends.precision import to_float64
from cutaway.data.batching import InputDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.scorer import Scorer
from cutaway.evaluation.sweep import Condition, build_effect_table, score_conditions
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import RESID_POST, RESID_PRE
from cutaway.models.adapters.sentence_head import get_sentence_head
from cutaway.models.model import Model
from cutaway.runtime.context import RunContext

PACKED_PARAMS_SUFFIX = "_packed_params._packed_params"
# "noise": the standard deviation, relative to each matrix's root mean square. "zeros": the fraction of entries zeroed.
PERTURBATION_LEVELS = {"noise": (0.1, 0.3, 0.6, 1.0), "zeros": (0.05, 0.2, 0.5, 0.8)}

PerturbationType = Literal["noise", "zeros"]


def compare_weights(model_a: Model, model_b: Model) -> pd.DataFrame:
    """Returns one row for each tensor of either model, with the type and the size of its difference."""
    loaders_a, loaders_b = build_tensor_loaders(model_a), build_tensor_loaders(model_b)
    rows = []
    for name, (_, layer) in (loaders_a | loaders_b).items():
        if name in loaders_a and name in loaders_b:
            comparison = compare_tensors(loaders_a[name][0](), loaders_b[name][0]())
        else:
            comparison = {"difference": f"only in {'A' if name in loaders_a else 'B'}"}
        rows.append({"tensor": name, "layer": layer, **comparison})
    table = pd.DataFrame(rows, columns=["tensor", "layer", "difference", "relative_error"])
    return table.astype({"layer": "Int64", "relative_error": float})


def build_tensor_loaders(model: Model) -> dict[str, tuple[Callable[[], Tensor], int | None]]:
    """Returns (loader, block index) for each state-dict tensor, keyed by a name independent of the task head."""
    base_prefix = getattr(model.module, "base_model_prefix", "") + "."
    loaders: dict[str, tuple[Callable[[], Tensor], int | None]] = {}
    visited_ids, state_dict = set(), model.module.state_dict(keep_vars=True)
    if head := get_sentence_head(model.module):
        state_dict |= head.layers.state_dict(prefix="sentence_head.", keep_vars=True)
    block_tensor_ids = [set(map(id, block.module.state_dict(keep_vars=True).values())) for block in model.blocks]
    for name, tensor in dequantize_state_dict(state_dict).items():
        if id(tensor) not in visited_ids and not name.endswith("num_batches_tracked"):
            visited_ids.add(id(tensor))  # tied weights count once
            layers = (
                layer
                for layer, block in enumerate(block_tensor_ids)
                if id(tensor) in block or name.startswith(f"{model.blocks[layer].path}.")
            )
            loader = partial(load_offloaded_tensor, model.module, name) if tensor.is_meta else tensor.detach
            # A TransformerLens bridge nests each submodule under `_original_component`.
            loaders[name.removeprefix(base_prefix).replace("._original_component", "")] = (loader, next(layers, None))
    return loaders


def dequantize_state_dict(state_dict: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors of `state_dict`, with each dynamically quantized linear layer as a float weight and bias."""
    for name in [name for name in state_dict if name.endswith(PACKED_PARAMS_SUFFIX)]:
        prefix, (weight, bias) = name.removesuffix(PACKED_PARAMS_SUFFIX), state_dict[name]
        state_dict |= {
            f"{prefix}weight": weight.dequantize(),
            f"{prefix}bias": bias,
            f"{prefix}scale": None,
            f"{prefix}zero_point": None,
        }
    return {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}


def load_offloaded_tensor(module: nn.Module, name: str) -> Tensor:
    """Loads a tensor that Accelerate has offloaded to the host or to disk."""
    from accelerate.utils import align_module_device

    path, _, attribute = name.rpartition(".")
    with align_module_device(submodule := module.get_submodule(path), torch.device("cpu")):
        return getattr(submodule, attribute).detach()


def compare_tensors(a: Tensor, b: Tensor) -> dict[str, Any]:
    """Classifies how `b` differs from `a`. Includes the relative error if both are finite and of equal shape."""
    b = b.to(a.device)
    if a.shape != b.shape:
        return {"difference": f"shape {tuple(a.shape)} against {tuple(b.shape)}"}
    if non_finite_labels := [label for label, tensor in (("A", a), ("B", b)) if not is_finite(tensor)]:
        return {"difference": f"not finite in {' and '.join(non_finite_labels)}"}
    if a.dtype == b.dtype and torch.equal(a, b):
        return {"difference": "none", "relative_error": 0.0}
    a_float32, delta = a.float(), b.float() - a.float()
    norm, error = compute_frobenius_norm(a_float32), compute_frobenius_norm(delta)
    if torch.equal(a.to(b.dtype), b) or torch.equal(a, b.to(a.dtype)):
        difference = "rounding" if error else "none"
    elif a.ndim == 2 and a.shape == b.T.shape and torch.equal(a_float32, b.float().T):
        difference = "transposed"
    else:
        row_products = torch.einsum("...i,...i", flatten_to_matrix(a_float32), flatten_to_matrix(delta))
        coefficient = float(to_float64(row_products).sum() / norm**2)  # of the projection of `delta` onto `a`
        is_scaled = a.numel() > 1 and compute_frobenius_norm(delta.sub_(a_float32, alpha=coefficient)) < 1e-3 * error
        difference = f"scaled by {1 + coefficient:.4g}" if is_scaled else "changed"
    return {"difference": difference, "relative_error": float(error / norm)}


def flatten_to_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)


def compute_frobenius_norm(tensor: Tensor) -> Tensor:
    """Combines float32 row norms in float64, which is as accurate as a float64 copy and much faster."""
    return to_float64(torch.linalg.vector_norm(flatten_to_matrix(tensor), dim=1)).norm()


def is_finite(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() and tensor.numel()) or bool(torch.stack(tensor.aminmax()).isfinite().all())


def measure_perturbation_sensitivity(
    context: RunContext, model: Model, data: InputDataset, perturbations: Sequence[PerturbationType]
) -> tuple[pd.DataFrame, str]:
    """Scores `model` with one block's weights perturbed at a time.

    Returns:
        A table with a row for the baseline and for each perturbation, layer and level, and the name of the measure in
        its "change" column.
    """
    raise_unless(
        not any(weight.is_meta for weight in model.module.parameters()),
        "`damage` cannot perturb offloaded weights. Load the model on one device.",
    )
    scorer, perturber = Scorer(context, model, data), WeightPerturber(model, context.seed)
    scorer.conv_bn_fusion.fused_forwards = {}  # fused copies of the weights would not be perturbed
    conditions = [
        Condition(
            {"harm": perturbation, "layer": layer, "level": level},
            [perturber.build_variant(layer, perturbation, level)],
        )
        for perturbation in dict.fromkeys(perturbations)
        for layer in range(model.depth)
        for level in PERTURBATION_LEVELS[perturbation]
    ]
    baseline = Condition({"harm": "none", "layer": -1, "level": 0.0}, [Variant()])
    try:
        rows = score_conditions(scorer, [baseline, *conditions], "perturbation", stacked=False)
    finally:
        perturber.restore_weights()
    return build_effect_table(rows), scorer.resolve_measure(None)


class WeightPerturber:
    """Swaps in perturbed copies of a block's weight matrices while the block runs. The originals are not modified."""

    def __init__(self, model: Model, seed: int) -> None:
        self.model, self.seed = model, seed
        self.original_weights: list[tuple[Tensor, Tensor]] = []
        self.noise_cache: dict[tuple[int, str], list[Tensor]] = {}

    def build_variant(self, layer: int, perturbation: str, level: float) -> Variant:
        """Returns a variant whose hooks perturb the weights before block `layer` and restore them after it."""
        return Variant(
            edits={
                f"blocks.{layer}.{RESID_PRE}": lambda value, site: self.perturb_weights(layer, perturbation, level),
                f"blocks.{layer}.{RESID_POST}": lambda value, site: self.restore_weights(),
            }
        )

    def perturb_weights(self, layer: int, perturbation: str, level: float) -> None:
        """Replaces the block's matrices. All levels use one random draw, which is cached for one block at a time."""
        weights = [weight for weight in self.model.blocks[layer].module.parameters() if weight.ndim > 1]
        if (layer, perturbation) not in self.noise_cache:
            generator = torch.Generator().manual_seed(self.seed * self.model.depth + layer)
            sample_noise = torch.randn if perturbation == "noise" else torch.rand
            self.noise_cache = {
                (layer, perturbation): [
                    sample_noise(weight.shape, generator=generator).to(weight.device) for weight in weights
                ]
            }
        for weight, noise in zip(weights, self.noise_cache[layer, perturbation], strict=True):
            original = weight.data
            self.original_weights.append((weight, original))
            if perturbation == "noise":
                rms = torch.linalg.vector_norm(original, dtype=torch.float32) / original.numel() ** 0.5
                weight.data = torch.addcmul(original, noise, level * rms).to(original.dtype)
            else:
                weight.data = original * (noise >= level)

    def restore_weights(self) -> None:
        for weight, original in self.original_weights:
            weight.data = original
        self.original_weights = []
