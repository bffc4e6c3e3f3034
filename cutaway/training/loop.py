"""Trains a model with a progress bar, periodic evaluation, checkpoints and bit-exact resuming."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from cutaway.errors import raise_unless

MetricsRow = dict[str, Any]  # plain Python values only, so that a checkpoint loads with `weights_only=True`
WARMUP_FRACTION = 0.05  # of the steps
MAX_PENDING_LOSSES = 20  # losses are read in batches, because each read synchronizes with the device
_get_gpu_count = cache(torch.accelerator.device_count)


@dataclass
class TrainingHistory:
    """Holds the losses, evaluation results and step durations of one training run."""

    losses: list[Any] = field(default_factory=list)  # one per step: a float, or a list for a stack of models
    rows: list[MetricsRow] = field(default_factory=list)  # the results of `evaluate`, each with its `step`
    seconds: list[float] = field(default_factory=list)  # one per step, excluding evaluation


def train_model(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[int], Tensor],
    *,
    steps: int,
    seed: int = 0,
    schedule: Callable[[float], float] | None = None,
    max_grad_norm: float | None = None,
    dtype: torch.dtype = torch.float32,
    evaluate: Callable[[int], list[MetricsRow]] | None = None,
    eval_interval: int = 100,
    checkpoint: Path | None = None,
    checkpoint_seconds: float = 20.0,
    label: str = "training",
) -> TrainingHistory:
    """Minimizes `loss` with a learning rate schedule, and leaves `model` in evaluation mode.

    Torch's generator is reseeded from (`seed`, step) before each call to `loss`. If `loss` samples its batch from that
    generator or from the step index, a resumed run is bit-identical to an uninterrupted one.

    Args:
        model: The module to train.
        optimizer: Its learning rates are the base rates of the schedule.
        loss: Maps the step index, counted from 0, to a scalar loss. If `model` is a `ModuleList` of independent
            models, to one loss for each; their gradients are then clipped separately.
        steps: The number of optimizer steps.
        seed: The seed from which each step's seed is derived.
        schedule: Maps the progress in (0, 1] to a factor on the base rates; `compute_lr_factor` by default.
        max_grad_norm: The threshold for clipping the global gradient norm.
        dtype: The autocast dtype of `loss`. The weights keep their dtype. See `get_training_dtype`.
        evaluate: Called with the number of completed steps: at 0, at multiples of `eval_interval` and at the end. It
            runs in evaluation mode, without gradients.
        eval_interval: The number of steps between evaluations.
        checkpoint: The file to save the training state in, and to resume from if it exists. No other run may use it.
            The caller deletes it.
        checkpoint_seconds: The interval between writes of `checkpoint`.
        label: Text of the progress bar.

    Returns:
        The history of all steps, including those before resuming.

    Raises:
        CutawayError: If `steps` is negative or `eval_interval` is less than 1.
    """
    raise_unless(
        steps >= 0 and eval_interval >= 1,
        f"`steps` must be at least 0 and `eval_interval` at least 1, got {steps} and {eval_interval}.",
    )
    base_rates = [group["lr"] for group in optimizer.param_groups]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]

    def run_evaluation(step: int) -> None:
        if evaluate is not None:
            model.eval()
            with fork_seeded_rng(seed, step, 1), torch.no_grad():
                history.rows += [{"step": step, **row} for row in evaluate(step)]
        model.train()

    def run_step(step: int) -> Tensor:
        for group, base_rate in zip(optimizer.param_groups, base_rates, strict=True):
            group["lr"] = base_rate * (schedule or compute_lr_factor)((step + 1) / steps)
        optimizer.zero_grad()
        with fork_seeded_rng(seed, step), autocast_to(dtype, weights[0].device):
            step_loss = loss(step)
        step_loss.sum().backward()
        if max_grad_norm is not None:
            for clipped in [member.parameters() for member in model.children()] if step_loss.ndim else [weights]:
                nn.utils.clip_grad_norm_(clipped, max_grad_norm, foreach=True)
        optimizer.step()
        torch.clear_autocast_cache()  # an enclosing autocast, even a disabled one, would cache stale weights
        return step_loss.detach()

    if checkpoint is not None and checkpoint.exists():
        history = _load_checkpoint(checkpoint, model.train(), optimizer)
    else:
        history = TrainingHistory()
        run_evaluation(0)
    last_save_time, start_step, pending_losses = time.monotonic(), len(history.losses), []
    with tqdm(
        range(start_step + 1, steps + 1), label, steps, initial=start_step, leave=False, disable=None
    ) as progress_bar:
        for completed_steps in progress_bar:
            step_start_time = time.monotonic()
            pending_losses.append(run_step(completed_steps - 1))
            should_evaluate = completed_steps % eval_interval == 0 or completed_steps == steps
            should_save = checkpoint is not None and step_start_time - last_save_time >= checkpoint_seconds
            if should_evaluate or should_save or len(pending_losses) == MAX_PENDING_LOSSES:
                history.losses += torch.stack(pending_losses).tolist()
                pending_losses.clear()
                progress_bar.set_postfix_str(f"loss {np.mean(history.losses[-1]):.3f}", refresh=False)
            history.seconds.append(time.monotonic() - step_start_time)
            if should_evaluate:
                run_evaluation(completed_steps)
            if checkpoint and should_save:
                _save_checkpoint(checkpoint, model, optimizer, history)
                last_save_time = time.monotonic()
    model.eval()
    return history


@contextmanager
def fork_seeded_rng(*keys: int) -> Iterator[None]:
    """Seeds torch's random number generators from `keys`, and restores their previous state on exit."""
    # torch.manual_seed formats a traceback for each kind of GPU that is absent, which costs 5% of a small step.
    set_seed = torch.manual_seed if _get_gpu_count() else torch.default_generator.manual_seed
    with torch.random.fork_rng(devices=range(_get_gpu_count())):
        set_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))
        yield


def compute_lr_factor(progress: float) -> float:
    """Returns the learning rate multiplier at `progress` in (0, 1]: linear warmup times cosine decay to 0.02."""
    return min(1.0, progress / WARMUP_FRACTION) * (0.51 + 0.49 * math.cos(math.pi * progress))


def compute_cosine_factor(progress: float) -> float:
    """Returns a learning rate multiplier that decays to 0 along a cosine, without warmup."""
    return 0.5 + 0.5 * math.cos(math.pi * progress)


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Returns an autocast context for `dtype`, which is disabled for float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def _save_checkpoint(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, history: TrainingHistory) -> None:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": vars(history)}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.partial")
    with temporary_path.open("wb") as file:
        torch.save(state, file)
    temporary_path.replace(path)  # atomic, so a killed process never leaves a truncated checkpoint


def _load_checkpoint(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> TrainingHistory:
    state = torch.load(path, map_location="cpu", weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return TrainingHistory(**state["history"])
