"""The options of `lego`, and their resolution from the preset, the task and the model into a `TrainingConfig`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch

from cutaway.backends.precision import get_training_dtype
from cutaway.errors import CutawayError, raise_unless
from cutaway.formatting import quote_parameter
from cutaway.runtime.config import Config, check_positive
from cutaway.tasks.lego import LEGO_GROUPS, WORDS_PER_CLAUSE, ChainBatch, sample_chains, validate_lego_task

PAPER_SENTENCE_COUNT, PAPER_EPOCH_COUNT, PAPER_BATCH_SIZE, PAPER_BATCH_SIZE_AFTER_MIMIC = 120_000, 200, 1000, 400
PRESETS = ("quick", "looped", "gpu", "paper")
SMALL_TRANSFORMER_PRESETS = ("quick", "looped")
SIZE_OPTIONS = ("width", "heads", "depth")
ARMS = ("random", "embeddings", "graft", "plant", "mimic", "pin", "held", "pretrained")

UNSHARED_BLOCKS = {"depth": 12, "shared": False, "qk_from": "stream", "embedding_std": 0.02, "random_depth": False}
# The LEGO authors' recipe: BERT-base, and no aids to training.
PAPER_PRESET = UNSHARED_BLOCKS | {
    "width": 768,
    "heads": 12,
    "batch_size": PAPER_BATCH_SIZE,
    "mimic_batch_size": PAPER_BATCH_SIZE_AFTER_MIMIC,
    "learning_rate": 5e-5,
    "skew": 0.0,
    "mimic_steps": 1000,
    "test_count": 12_000,
}
# The paper's task and depth at a third of its width, with the operator curriculum.
GPU_PRESET: dict[str, Any] = UNSHARED_BLOCKS | {
    "width": 256,
    "steps": 3000,
    "batch_size": 128,
    "test_count": 2000,
    "stack": True,
}


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Config):
    """The options of the task and the optimizer."""

    variables: Annotated[int | None, "Chain length; 8 by default, or 12 with another `preset`."] = None
    supervised: Annotated[int | None, "Number of labeled variables, from the chain's start; half by default."] = None
    steps: Annotated[
        int | None, "Training steps; by default 200 per supervised link, or with `model` 100 per link and 200 more."
    ] = None
    batch_size: Annotated[int | None, "Sentences per step."] = None
    learning_rate: Annotated[float | None, "Peak learning rate."] = None
    skew: Annotated[
        float | None, "Operator curriculum: the initial fraction of operators set to the identity; 0.7 by default."
    ] = None
    skew_until: Annotated[float | None, "Fraction of the steps over which `skew` decays to 0; 0.6 by default."] = None
    test_count: Annotated[int | None, "Number of test sentences, which have uniform operators; 500 by default."] = None
    dtype: Annotated[Literal["float32", "bfloat16"] | None, "Compute precision; bfloat16 where that is fast."] = None
    stack: Annotated[
        bool | None, "Train all arms and seeds of a standard encoder as one batched model; on with `preset='gpu'`."
    ] = None


@dataclass(frozen=True, kw_only=True)
class HeadInitializationOptions(Config):
    """The options of the arms that initialize heads."""

    gains: Annotated[
        Sequence[float] | None,
        "Multipliers of the attention scores of the donor's duplicate-token and local heads. By default 2 and 0.2, "
        "which widens a local head to a window; with `offsets`, 2 and 1.",
    ] = None
    copies: Annotated[int | None, "Duplicate-token heads per layer; 1, or a quarter with `model` or 'looped'."] = None
    offsets: Annotated[
        Sequence[int] | None, "Create one local head for each offset; 2 and 3 with `model` or `preset='looped'`."
    ] = None
    embeddings: Annotated[
        bool | None, "The arms 'graft' and 'plant' also initialize the embeddings; on except in the default model."
    ] = None
    values: Annotated[bool | None, "These arms also initialize the heads' values and outputs; off by default."] = None
    hold: Annotated[
        float | None, "Weight of a KL loss that holds the heads to their target patterns; 0, or 1 with the arm 'held'."
    ] = None
    mimic_steps: Annotated[int | None, "Steps of pattern imitation before the arm 'mimic' trains on the task."] = None


@dataclass(frozen=True, kw_only=True)
class SmallTransformerOptions(Config):
    """The options of the built-in models, which cannot be combined with `model`."""

    width: Annotated[int | None, "Hidden size of the built-in model."] = None
    heads: Annotated[int | None, "Heads per layer of the built-in model; `width` / 32 by default."] = None
    depth: Annotated[int | None, "Layers of the built-in model; by default three per supervised link."] = None
    shared: Annotated[bool | None, "Share one block's weights across all layers; on by default."] = None
    normalize_stream: Annotated[
        bool | None, "Normalize the residual stream before each layer; on with `preset='looped'`."
    ] = None
    qk_from: Annotated[
        Literal["embedding", "stream"] | None, "Input of queries and keys: the embedding (default) or residual stream."
    ] = None
    embedding_std: Annotated[
        float | None, "Initial standard deviation of the embeddings; 1 by default. Smaller ones learn and drift faster."
    ] = None
    random_depth: Annotated[bool | None, "Skip up to a quarter of the layers in each training step; on by default."] = (
        None
    )
    overrun: Annotated[
        int | None,
        "Late in training, every other step first runs up to this many extra layers, without gradients; twice the "
        "depth by default, and 0 with `random_depth=False`.",
    ] = None
    test_depths: Annotated[
        Sequence[int] | None, "Additional depths to test at; 2, 4 and 6 times the depth by default."
    ] = None


@dataclass(frozen=True, kw_only=True)
class LegoConfig(SmallTransformerOptions, HeadInitializationOptions, TrainingOptions):
    """The options of `lego` whose defaults depend on the preset, the task or the model."""


@dataclass(frozen=True)
class TrainingConfig:
    """The resolved settings that all arms have in common. `LegoConfig` documents the fields."""

    variables: int
    supervised: int
    group: str
    steps: int
    batch_size: int
    learning_rate: float
    skew: float
    skew_until: float
    hold: float
    mimic_steps: int
    test_count: int
    dtype: torch.dtype
    stack: bool
    embeddings: bool | None
    values: bool
    is_paper_recipe: bool  # Adam without warm-up or clipping, dropout, and epochs over fixed sentences
    is_small_transformer: bool  # otherwise a standard encoder: `model`, or a BERT of the next three sizes
    mimic_batch_size: int  # of the task's steps in the arm 'mimic'
    mimic_task_steps: int
    width: int
    heads: int
    depth: int
    # Only for the small transformer:
    shared: bool
    normalize_stream: bool
    qk_from: str
    embedding_std: float
    random_depth: bool
    overrun: int
    test_depths: tuple[int, ...]

    @property
    def min_depth(self) -> int | None:
        return self.depth - self.depth // 4 if self.random_depth else None

    @property
    def chance_accuracy(self) -> float:
        return 1 / len(LEGO_GROUPS[self.group])

    @property
    def uses_fixed_sentences(self) -> bool:
        return self.is_paper_recipe and not self.skew

    def adapt_to_arm(self, arm: str) -> "TrainingConfig":
        """Returns the settings of `arm`. Only the paper's recipe has an exception: smaller batches after 'mimic'."""
        return replace(self, batch_size=self.mimic_batch_size, steps=self.mimic_task_steps) if arm == "mimic" else self

    def compute_annealed_skew(self, step: int) -> float:
        return self.skew * max(0.0, 1 - step / (self.skew_until * self.steps))

    def sample_extra_depth(self, step: int) -> int:
        """Samples a number of extra layers from torch's generator, on odd steps after the first 40% of training.

        The delay lets the model learn the chain first. Without the extra layers, a shared block that is iterated after
        it has solved the chain corrupts the first variables.
        """
        is_due = step % 2 and step >= 0.4 * self.steps
        return int(torch.randint(self.overrun + 1, ())) if is_due and self.overrun else 0

    def sample_chains(self, count: int, *seed: int, skew: float = 0.0) -> ChainBatch:
        return sample_chains(count, variables=self.variables, group=self.group, seed=seed, skew=skew)


def reject_built_in_model_options(options: LegoConfig) -> None:
    for name in options.to_kwargs(*SmallTransformerOptions.get_field_names()):
        raise CutawayError(f"{quote_parameter(name)} configures the built-in model, so it cannot be used with `model`.")


def build_training_config(
    preset: str, group: str, options: LegoConfig, model_width: int | None, device: torch.device
) -> TrainingConfig:
    """Fills the unset `options` from `preset`. `model_width` is that of `model`, if there is one.

    Raises:
        CutawayError: If a value or a combination is invalid.
    """
    raise_unless(preset in PRESETS, f"`preset` must be one of {', '.join(PRESETS)}, got {preset!r}.")
    settings: dict[str, Any] = {
        "group": group,
        "skew_until": 0.6,
        **{name: value for name, value in options.to_kwargs().items() if name in TrainingConfig.__annotations__},
    }
    model_options = options.to_kwargs(*SmallTransformerOptions.get_field_names())
    raise_unless(not (model_width and preset == "looped"), "`preset='looped'` cannot be used with `model`.")
    is_small_transformer = not model_width and (
        preset in SMALL_TRANSFORMER_PRESETS or not set(model_options) <= set(SIZE_OPTIONS)
    )
    raise_unless(
        settings.get("dtype") in (None, "float32", "bfloat16"),
        f"`dtype` must be float32 or bfloat16, got {settings.get('dtype')!r}.",
    )
    settings["dtype"] = getattr(torch, settings["dtype"]) if "dtype" in settings else get_training_dtype(device)
    variables = settings.setdefault("variables", 8 if preset == "quick" else 12)
    validate_lego_task(variables, group)
    raise_unless(variables >= 2, f"`variables` must be at least 2, got {variables}.")
    supervised = settings.setdefault("supervised", variables // 2)
    raise_unless(1 <= supervised <= variables, f"`supervised` must be between 1 and {variables}, got {supervised}.")
    defaults = _build_quick_preset(variables, supervised, is_small_transformer, model_width)
    presets = {"looped": _build_looped_preset(supervised), "gpu": GPU_PRESET, "paper": PAPER_PRESET}
    defaults |= presets.get(preset, {})
    defaults |= {"is_small_transformer": is_small_transformer, "is_paper_recipe": preset == "paper"}
    defaults["mimic_batch_size"] = settings.get("batch_size", defaults.get("mimic_batch_size", defaults["batch_size"]))
    if preset == "paper":
        sentence_count = PAPER_SENTENCE_COUNT * PAPER_EPOCH_COUNT
        defaults["steps"] = sentence_count // max(settings.get("batch_size", PAPER_BATCH_SIZE), 1)
        defaults["mimic_task_steps"] = settings.get("steps", sentence_count // max(defaults["mimic_batch_size"], 1))
    settings = defaults | settings
    settings.setdefault("mimic_task_steps", settings["steps"])
    settings.setdefault("heads", max(settings["width"] // 32, 2))
    depth, has_shared_block = settings["depth"], settings["shared"] and is_small_transformer
    settings.setdefault("overrun", 2 * depth if has_shared_block and settings["random_depth"] else 0)
    test_depths = settings.get("test_depths", (2 * depth, 4 * depth, 6 * depth) if has_shared_block else ())
    settings["test_depths"] = tuple(sorted({depth, *test_depths}))
    config = TrainingConfig(**settings)

    check_positive(
        **{name: settings[name] for name in ("steps", "batch_size", "mimic_steps", "width", "heads", "depth")}
    )
    raise_unless(config.test_count >= 10, f"`test_count` must be at least 10, got {config.test_count}.")
    raise_unless(
        0 < config.learning_rate < 10, f"`learning_rate` must be between 0 and 10, got {config.learning_rate}."
    )
    raise_unless(
        0 <= config.skew <= 1 and 0 < config.skew_until <= 1,
        f"`skew` must be in [0, 1] and `skew_until` in (0, 1], got {config.skew} and {config.skew_until}.",
    )
    raise_unless(
        not (config.stack and (is_small_transformer or config.hold)),
        "`stack` needs a standard encoder, and no `hold`. Pass `stack=False`.",
    )
    raise_unless(0 <= config.hold < float("inf"), f"`hold` must be finite and at least 0, got {config.hold}.")
    raise_unless(
        0 < config.embedding_std < 100, f"`embedding_std` must be between 0 and 100, got {config.embedding_std}."
    )
    raise_unless(
        config.overrun >= 0 and (has_shared_block or not config.overrun),
        f"`overrun` must be at least 0, and exactly 0 without a shared block, got {config.overrun}.",
    )
    raise_unless(config.test_depths[0] >= 1, f"`test_depths` must each be at least 1, got {config.test_depths[0]}.")
    raise_unless(
        has_shared_block or config.test_depths[-1] == depth,
        f"`test_depths` cannot exceed `depth={depth}` without a shared block, got {config.test_depths[-1]}.",
    )
    return config


def _build_quick_preset(
    variables: int, supervised: int, is_small_transformer: bool, model_width: int | None
) -> dict[str, Any]:
    return {
        "steps": 200 * max(supervised - 1, 2) if is_small_transformer else 100 * (supervised + 1),
        "batch_size": 32 if is_small_transformer else 24,
        "learning_rate": 3e-3 if is_small_transformer else 0.128 / (model_width or GPU_PRESET["width"]),
        "skew": 0.7,
        "hold": 0.0,
        "stack": False,
        "embeddings": False if is_small_transformer else None,
        "values": False,
        "mimic_steps": 300,
        "test_count": 500,
        "width": -(-(WORDS_PER_CLAUSE * variables + 42) // 32) * 32,  # one dimension per position and per word
        "depth": max(3 * supervised - 2, 2),  # one link of the chain needs up to three layers
        "shared": True,
        "normalize_stream": False,
        "qk_from": "embedding",
        "embedding_std": 1.0,
        "random_depth": True,
    }


def _build_looped_preset(supervised: int) -> dict[str, Any]:
    """Returns the settings that differ from 'quick'. Codes need no dimension per word, so the model is narrower."""
    return {
        "steps": 100 * max(supervised, 4),
        "learning_rate": 5e-3,
        "skew": 0.9,
        "embeddings": None,
        "width": 64,
        "heads": 4,
        "depth": 2 * supervised + 2,  # with heads at a clause's offsets, one link of the chain needs two layers
        "normalize_stream": True,
    }
