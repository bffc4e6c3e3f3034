"""Builds the convolutional networks of `depth`, trains them by SGD and measures their errors and layer statistics."""

import copy
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.precision import get_training_dtype, to_float64
from cutaway.data.classification import ClassificationDataset, LabeledImages
from cutaway.models.nets.convnet import INIT_GAINS, ConvConfig, ConvNet, pad_with_identity_layers
from cutaway.runtime.arms import ArmResult, format_arm_name
from cutaway.training.loop import MetricsRow, fork_seeded_rng, train_model

EVAL_SAMPLE_SIZE = 256  # images per split in every evaluation except the last, which uses all
EVAL_BATCH_SIZE = 64


class ConvNetRunSpec(NamedTuple):
    network: str  # "plain" or "residual"; or a key of INIT_GAINS, for a plain network without BatchNorm
    depth: int
    seed: int

    def build_config(self, base_config: ConvConfig) -> ConvConfig:
        if self.network in INIT_GAINS:
            return replace(base_config, depth=self.depth, residual=False, batch_norm=False, init=self.network)
        return replace(base_config, depth=self.depth, residual=self.network == "residual")


@dataclass(frozen=True)
class ConvNetTrainer:
    """Trains every arm with the same data and hyperparameters. Arms with the same seed see the same batches."""

    base_config: ConvConfig
    images: ClassificationDataset
    steps: int
    batch_size: int
    learning_rate: float
    device: torch.device

    def build_network(self, arm: ConvNetRunSpec, weights: dict[str, Tensor] | None = None) -> ConvNet:
        """Builds a network in evaluation mode, with `weights` if given and otherwise initialized from `arm.seed`."""
        with fork_seeded_rng(arm.seed):
            network = ConvNet(arm.build_config(self.base_config))
        if weights is not None:
            network.load_state_dict(weights)
        return network.eval()

    def fit(self, arm: ConvNetRunSpec, checkpoint: Path | None) -> ArmResult:
        """Trains `arm`, and returns its training curve, its initial and final layer statistics, and its weights."""
        network = self.move_to_device(self.build_network(arm))
        # Without BatchNorm, only a lower learning rate and gradient clipping keep the updates bounded.
        learning_rate, max_grad_norm = (
            (self.learning_rate, None) if network.config.batch_norm else (self.learning_rate / 20, 5.0)
        )

        def compute_loss(step: int) -> Tensor:
            pixels, labels = self.prepare_batch(self.images.train.select_images(self.get_batch_indices(arm.seed, step)))
            return F.cross_entropy(network(pixels).float(), labels)

        def measure_layers(step: int) -> list[MetricsRow]:
            rows = compute_activation_and_gradient_statistics(
                network, *self.prepare_batch(self.images.train.sample_images(EVAL_BATCH_SIZE))
            )
            return [{"step": step, **row} for row in rows]

        initial_layer_rows = measure_layers(0)
        history = train_model(
            network,
            torch.optim.SGD(network.parameters(), learning_rate, 0.9, weight_decay=1e-4, fused=True),
            compute_loss,
            steps=self.steps,
            seed=arm.seed,
            max_grad_norm=max_grad_norm,
            dtype=get_training_dtype(self.device),
            evaluate=lambda step: [
                self.compute_error_rates_and_losses(network, EVAL_SAMPLE_SIZE if step < self.steps else None)
            ],
            eval_interval=-(-self.steps // 8),
            checkpoint=checkpoint,
            label=format_arm_name(arm),
        )
        previous_step = 0
        for row in history.rows:
            losses = history.losses[previous_step : row["step"]]
            row["batch_loss"] = sum(losses) / len(losses) if losses else math.nan
            row["seconds"] = math.fsum(history.seconds[: row["step"]])
            previous_step = row["step"]
        weights = {name: value.cpu() for name, value in network.state_dict().items()}
        return {"training": history.rows, "layers": initial_layer_rows + measure_layers(self.steps), "weights": weights}

    def evaluate_identity_padded_network(
        self, arm: ConvNetRunSpec, weights: dict[str, Tensor], depth: int
    ) -> MetricsRow:
        """Computes the errors of the trained shallow network `arm` after padding it to `depth` with identity layers."""
        network = self.move_to_device(pad_with_identity_layers(self.build_network(arm, weights), depth))
        return ConvNetRunSpec("padded", depth, arm.seed)._asdict() | self.compute_error_rates_and_losses(network)

    @torch.no_grad()
    def compute_error_rates_and_losses(self, network: ConvNet, sample_size: int | None = None) -> MetricsRow:
        """Computes the error and the loss on both splits, or NaN if `network` has diverged.

        The network runs in evaluation mode and full precision, as it does when it is loaded from its checkpoint.
        """
        row: MetricsRow = {}
        for split, images in {"train": self.images.train, "test": self.images.test}.items():
            images = images.sample_images(sample_size) if sample_size else images
            batch_indices = torch.arange(len(images.class_indices)).split(EVAL_BATCH_SIZE)
            logits = torch.cat(
                [network(self.prepare_batch(images.select_images(indices))[0]) for indices in batch_indices]
            ).cpu()
            error = (logits.argmax(1) != images.class_indices).double().mean()
            loss = F.cross_entropy(logits, images.class_indices)
            for metric, value in {"error": error, "loss": loss}.items():
                row[f"{split}_{metric}"] = value.item() if logits.isfinite().all() else math.nan
        return row

    def get_batch_indices(self, seed: int, step: int) -> Tensor:
        """Returns the indices of the training images for `step`. Each epoch has a separate permutation."""
        image_count = len(self.images.train.class_indices)
        epoch, index = divmod(step, max(image_count // self.batch_size, 1))
        return _get_epoch_permutation(image_count, seed, epoch)[index * self.batch_size : (index + 1) * self.batch_size]

    def move_to_device(self, network: ConvNet) -> ConvNet:
        return network.to(device=self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare_batch(self, images: LabeledImages) -> tuple[Tensor, Tensor]:
        """Returns the normalized pixels and the labels of `images`, on the training device."""
        pixels = self.base_config.normalize_pixels(images.pixels.to(self.device))
        return pixels.contiguous(memory_format=torch.channels_last), images.class_indices.to(self.device)


@lru_cache(1)
def _get_epoch_permutation(image_count: int, seed: int, epoch: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(image_count))


def compute_activation_and_gradient_statistics(network: ConvNet, pixels: Tensor, labels: Tensor) -> list[MetricsRow]:
    """Computes each layer's activation and gradient statistics in one training step, on a copy of `network`."""
    network, outputs = copy.deepcopy(network).train(), []

    def record_output(layer: object, args: object, output: Tensor) -> Tensor:
        outputs.append(output)
        return output.clone()  # the next ReLU modifies its input in place

    for layer in network.list_weight_layers():
        layer.register_forward_hook(record_output)
    loss = F.cross_entropy(network(pixels), labels)
    gradients = torch.autograd.grad(loss, [*outputs, *(layer.weight for layer in network.list_weight_layers())])
    return [
        {
            "layer": index,
            "activation_variance": to_float64(output.detach()).var().item(),
            "gradient_variance": to_float64(gradients[index]).var().item(),
            "gradient_norm": to_float64(gradients[len(outputs) + index]).norm().item(),
        }
        for index, output in enumerate(outputs)
    ]
