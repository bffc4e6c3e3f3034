"""Measures how initializing duplicate-token and local heads affects training on the LEGO reasoning task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

import pandas as pd
from safetensors.torch import save_file

from cutaway.analyses.heads.analysis import heads
from cutaway.analyses.lego.config import (
    ARMS,
    PAPER_SENTENCE_COUNT,
    SMALL_TRANSFORMER_PRESETS,
    LegoConfig,
    TrainingConfig,
    build_training_config,
    reject_built_in_model_options,
)
from cutaway.analyses.lego.models import HEAD_SELECTION_SPLIT, Arm, ArmModelBuilder
from cutaway.analyses.lego.report import build_extrapolation_table, format_summary, summarize_run
from cutaway.analyses.lego.training import ArmTrainer, train_stack
from cutaway.backends.devices import resolve_device
from cutaway.errors import raise_unless
from cutaway.evaluation.attention import parse_heads
from cutaway.interventions.graft import DonorHeads
from cutaway.interventions.head_specs import HeadSpec, build_head_specs, select_source_heads
from cutaway.models.adapters.transformers_files import save_checkpoint
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.arms import ArmResult, build_arm_table, train_arms
from cutaway.runtime.config import validate_seeds
from cutaway.runtime.context import RunContext
from cutaway.runtime.inputs import tokenize_for_model


@analysis(options=())
def lego(
    context: RunContext,
    *,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    group: Literal["Z2", "D3"] = "Z2",
    model: ModelSource | None = None,
    preset: Literal["quick", "looped", "gpu", "paper"] = "quick",
    donor: ModelSource = "google-bert/bert-base-uncased",
    association: Sequence[str] = (),
    local: Sequence[str] = (),
    save_models: bool = False,
    settings: LegoConfig,
) -> Result:
    """Trains one architecture on LEGO with and without duplicate-token and local heads, over several seeds.

    Args:
        arms: Any of random, embeddings, graft, plant, mimic, pin, held and, with `model`, pretrained. By default random
            and graft, and what `model` (embeddings, pretrained) or `preset` (embeddings, mimic) adds. The controls
            'embeddings' and 'held' have random heads, with the embeddings of 'graft' or with the loss term `hold`.
        seeds: Random seeds. Each arm is trained once per seed.
        group: The group of the operators, Z2 or the non-commutative D3.
        model: An encoder whose architecture all arms use, instead of the built-in small transformer.
        preset: 'quick' scales the model and the training to the task, for a laptop. The others have the paper's 12
            variables: 'looped' on a shared block with heads at a clause's offsets, also for a laptop; 'gpu' on a
            narrower 12-layer BERT; and 'paper' with the authors' recipe, which needs hours on a GPU.
        donor: The model whose heads the arm 'graft' transfers.
        association: The donor's duplicate-token heads, as LAYER.HEAD; the top-scoring one by default.
        local: The donor's local heads; the top-scoring one by default.
        save_models: Save each trained model as models/ARM-SEED.

    Returns:
        A result with the tables 'runs', 'accuracy', 'extrapolation', 'probes', 'heads', 'losses', 'arms' and 'recipe'.

    Raises:
        CutawayError: If an option is invalid, a model cannot be loaded, or the architecture does not support an arm.
    """
    has_default_arms = not arms
    if has_default_arms:
        arms = [
            "random",
            *["embeddings"] * (model is not None or preset in ("looped", "gpu")),
            *["mimic"] * (preset not in SMALL_TRANSFORMER_PRESETS),
            "graft",
        ]
        arms += ["pretrained"] * (model is not None)
    arms = [arms] if isinstance(arms, str) else list(arms)
    arms, seeds, device = list(dict.fromkeys(arms)), validate_seeds(seeds), resolve_device(context.run_config.device)
    for arm in arms:
        raise_unless(arm in ARMS, f"Unknown arm {arm!r} in `arms`. Choose from {', '.join(ARMS)}.")
    raise_unless(model is not None or "pretrained" not in arms, "The arm 'pretrained' needs `model`.")

    @cache
    def load_donor() -> Model:
        loaded_model = context.load_model(donor, "donor", device=device, dtype="float32")
        raise_unless(loaded_model.text, f"`donor` must be a text model, but {loaded_model.name} does not read text.")
        return loaded_model

    if model is not None:
        reject_built_in_model_options(settings)
    base_model = None if model is None else context.load_model(model, device=device)
    raise_unless(
        base_model is None or (base_model.text and hasattr(base_model.module, "base_model")),
        f"`model` must be a text encoder from transformers, got {base_model and base_model.name}.",
    )
    # A control turns on what it controls for.
    if "held" in arms and settings.hold is None:
        settings = replace(settings, hold=1.0)
    if "embeddings" in arms and settings.embeddings is None and not has_default_arms:
        settings = replace(settings, embeddings=True)
    config = build_training_config(
        preset, group, settings, base_model.blocks[0].input_shape[-1] if base_model else None, device
    )
    raise_unless(config.hold or "held" not in arms, "The arm 'held' equals 'random' with `hold=0`. Set `hold` above 0.")
    # A standard encoder and the preset 'looped' have few layers per link, so their heads cross a clause in one layer.
    head_count = base_model.blocks[0].head_count if base_model else config.heads
    head_budget = head_count if preset == "looped" or (preset == "quick" and base_model) else 0
    offsets, copies = settings.offsets, settings.copies
    offsets = ((2, 3) if head_budget >= 3 else ()) if offsets is None else offsets
    copies = max(head_budget // 4, 1) if copies is None else copies
    sources = (parse_heads(load_donor(), names) if names and "graft" in arms else [] for names in (association, local))
    head_specs = build_head_specs(settings.gains or (2.0, 1.0 if offsets else 0.2), copies, offsets, *sources)
    builder = ArmModelBuilder(config, base_model, head_specs, device)
    # Raises for an unsupported arm before any training.
    initializers = {
        arm: builder.build_classifier(Arm(arm, 0)).head_initializer
        for arm in arms
        if not (has_default_arms and arm == "embeddings")
    }
    code_initializer = initializers.get("graft") or initializers.get("plant")
    builder.sets_embeddings = bool(code_initializer and code_initializer.sets_embeddings)
    if has_default_arms and not builder.sets_embeddings:
        arms = [arm for arm in arms if arm != "embeddings"]
    stacks = group_into_stacks([Arm(arm, seed) for arm in arms for seed in seeds], config)
    builder.check_memory(max(map(len, stacks.values())))
    if initializer := initializers.get("graft"):
        initializer.check_donor(donor_model := load_donor())
        with context.time_stage("choosing"):
            texts = tokenize_for_model(donor_model, config.sample_chains(24, HEAD_SELECTION_SPLIT).to_sentences())
            builder.head_specs = select_source_heads(head_specs, heads(donor_model, texts).tables)
        builder.donor = DonorHeads(donor_model, builder.head_specs, builder.tokenizer, texts)

    def train(first_arm: Arm, checkpoint: Path | None) -> ArmResult:
        trainers = [ArmTrainer(builder, arm, checkpoint) for arm in stacks[first_arm]]
        return {"members": train_stack(trainers, checkpoint, save_models)}

    results = {
        arm: arm_result
        for first_arm, stack_result in train_arms(context, list(stacks), train, config.dtype).items()
        for arm, arm_result in zip(stacks[first_arm], stack_result["members"], strict=True)
    }
    arm_results = {Arm(arm, seed): results[Arm(arm, seed)] for arm in arms for seed in seeds}
    context.timings.update(
        {f"{arm} {seed}": round(arm_result["seconds"], 1) for (arm, seed), arm_result in arm_results.items()}
    )

    def write_models(directory: Path) -> None:
        for arm, arm_result in arm_results.items():
            classifier, model_directory = builder.build_classifier(arm), directory / f"{arm.arm}-{arm.seed}"
            classifier.load_state_dict(arm_result["weights"])
            save_checkpoint(classifier.body, builder.tokenizer, model_directory)
            save_file(classifier.readout.state_dict(), model_directory / "readout.safetensors")

    result = build_lego_result(arm_results, builder)
    result.files = {"models": write_models} if save_models else {}
    return result


def group_into_stacks(arms: Sequence[Arm], config: TrainingConfig) -> dict[Arm, list[Arm]]:
    """Returns the runs that train together, by the first of them. The hooks of 'pin' cannot be stacked."""
    stacks: dict[object, list[Arm]] = {}
    for arm in arms:
        stacks.setdefault(config.adapt_to_arm(arm.arm) if config.stack and arm.arm != "pin" else arm, []).append(arm)
    return {members[0]: members for members in stacks.values()}


def build_lego_result(arm_results: Mapping[Arm, ArmResult], builder: ArmModelBuilder) -> Result:
    """Builds the tables, the finding and the notes from the trained arms."""
    config = builder.training_config
    depth = builder.base_model.depth if builder.base_model else config.depth
    tables = {name: build_arm_table(arm_results, name) for name in ("accuracy", "probes", "heads", "losses")}
    runs = pd.DataFrame(
        {"arm": arm, "seed": seed, **summarize_run(rows, depth, config)}
        for (arm, seed), rows in tables["accuracy"].groupby(["arm", "seed"], sort=False)
    )
    runs = runs.astype({name: "Int64" for name in runs if name.endswith(("_to_fit", "_at"))})
    extrapolation = build_extrapolation_table(tables["accuracy"], runs, config)
    treatments = pd.DataFrame({"arm": arm, "treatment": describe_treatment(arm, builder)} for arm in runs.arm.unique())
    tables |= {"runs": runs, "extrapolation": extrapolation, "arms": treatments, "recipe": build_config_table(builder)}
    diverged_runs = runs[runs.supervised_accuracy.isna()]
    notes = [f"{row.arm}, seed {row.seed}, diverged. Lower `learning_rate`." for row in diverged_runs.itertuples()]
    metadata = {"supervised": config.supervised, "depth": depth, "chance": config.chance_accuracy}
    return Result(format_summary(runs, extrapolation, config), tables, metadata, notes)


def describe_treatment(arm: str, builder: ArmModelBuilder) -> str:
    """Returns the cell 'treatment' of the table 'arms'."""

    def describe_donor_head(spec: HeadSpec) -> str:
        return f"{spec.role} from {spec.source_name} (scores x {spec.gain:g})"

    config, roles = builder.training_config, ", ".join(spec.role for spec in builder.head_specs)
    code_clause = "; with their own embeddings" * builder.sets_embeddings + ", values and outputs" * config.values
    kl_clause = f"; held by a KL term of weight {config.hold:g}" * bool(config.hold)
    if arm == "graft" and builder.donor:
        donor_heads = ", ".join(map(describe_donor_head, builder.head_specs))
        return f"heads of {builder.donor.model.name}: {donor_heads}{code_clause}{kl_clause}"
    lego_attention = "the paper's LEGO attention: pinned association and broadcast heads, and a depthwise convolution"
    return {
        "random": "none",
        "plant": f"ideal heads: {roles}{code_clause}{kl_clause}",
        "embeddings": "token and position codes in reserved dimensions, with random heads",
        "mimic": f"{config.mimic_steps} steps towards ideal patterns: {roles}{kl_clause}",
        "held": f"random weights, for the heads {roles}{kl_clause}",
        "pin": f"patterns fixed throughout: {roles}" if not config.is_small_transformer else lego_attention,
        "pretrained": f"the weights of {builder.base_model and builder.base_model.name}",
    }[arm]


def build_config_table(builder: ArmModelBuilder) -> pd.DataFrame:
    """Returns the table 'recipe': the settings that all arms have in common."""
    config = builder.training_config
    blocks = "one shared block" if config.shared else "separate blocks"
    blocks += ", a normalized stream" * config.normalize_stream
    size = f"width {config.width}, {config.heads} heads, depth {config.depth}"
    architecture = f"{size}, {blocks}, q and k from the {config.qk_from}, embeddings of size {config.embedding_std:g}"
    if not config.is_small_transformer:
        name = f"that of {builder.base_model.name}" if builder.base_model else f"BERT, {size}"
        architecture = f"{name}, {'with' if config.is_paper_recipe else 'without'} dropout"
    sentences = f"of {PAPER_SENTENCE_COUNT:,} fixed" if config.uses_fixed_sentences else "new"
    training = f"{config.steps} steps of {config.batch_size} {sentences} sentences, the same for each arm of a seed"
    if config.mimic_batch_size != config.batch_size:
        training += f", except {config.mimic_task_steps} steps of {config.mimic_batch_size} after mimic"
    rate = f"{config.learning_rate:g}"
    end_step = round(config.skew_until * config.steps)
    curriculum = f"{config.skew:g} of the operators set to the identity, falling to 0 by step {end_step}"
    settings = {
        "architecture": architecture,
        "task": f"{config.group}, {config.variables} variables, the first {config.supervised} supervised",
        "training": training,
        "optimiser": f"Adam at {rate}, cosine decay"
        if config.is_paper_recipe
        else f"AdamW at {rate}, warm-up and cosine decay, gradients clipped to 1",
        "precision": str(config.dtype).removeprefix("torch."),
        "lopsided start": curriculum if config.skew else "off",
        "random depth": f"{config.min_depth} to {config.depth} layers"
        if config.random_depth and config.is_small_transformer
        else "off",
        "overrun": f"up to {config.overrun} more layers, late in training" if config.overrun else "off",
        "test": f"{config.test_count} sentences with uniform operators",
    }
    return pd.DataFrame({"setting": list(settings), "value": list(settings.values())})
