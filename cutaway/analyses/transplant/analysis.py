"""Head transfer: initializes a new model with a donor's heads, and measures their scores and their effect."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from cutaway.analyses.heads.analysis import heads
from cutaway.analyses.transplant.evaluation import HeadEvaluation, build_tables_and_examples
from cutaway.analyses.transplant.recipient import RecipientFactory, parse_config_overrides, save_recipient
from cutaway.analyses.transplant.report import format_summary
from cutaway.analyses.transplant.splits import MAX_CODE_CONTEXT, DataSplits, get_context_limit
from cutaway.analyses.transplant.training import TrainingCorpus, TrainingOptions, compare_training
from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.evaluation.attention import list_attention_layers, parse_heads
from cutaway.interventions.graft import DonorHeads
from cutaway.interventions.head_specs import build_head_specs, select_source_heads
from cutaway.interventions.head_transfer import CODE_METHODS, DONOR_METHODS, HeadInitializer
from cutaway.interventions.imitation import MimicConfig
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.report.result import Result
from cutaway.runtime import distributed
from cutaway.runtime.analysis import analysis, run_nested_analysis
from cutaway.runtime.context import RunContext

METHODS = ("graft", "plant", "mimic", "copy")


@dataclass(repr=False, kw_only=True)
class TransplantResult(Result):
    """The result of `transplant`, with the recipient after (`model`) and before (`control`) the transfer."""

    model: nn.Module
    control: nn.Module


@analysis
def transplant(
    context: RunContext,
    donor: ModelSource,
    data: str | Any = None,
    *,
    into: ModelSource | Any = None,
    method: Literal["graft", "plant", "mimic", "copy"] = "graft",
    circuit: Literal["induction"] | None = None,
    association: Sequence[str] = (),
    local: Sequence[str] = (),
    layers: Sequence[int] = (),
    gains: Sequence[float] = (2.0, 1.0),
    copies: int = 1,
    offsets: Sequence[int] = (),
    config: Sequence[str] | Mapping[str, Any] = (),
    keep_weights: bool = False,
    embeddings: bool | None = None,
    values: bool = False,
    quiet_branches: bool = True,
    steps: int = 300,
    train_data: str | Any = None,
    training: TrainingOptions,
) -> Result:
    """Transfers a donor's heads to a new model, and saves it as a standard checkpoint beside its untouched control.

    The heads work on inputs of up to `max_length` tokens: by default the recipient's context, up to 1,024. Without
    `embeddings` each position uses one dimension of its residual stream, so the default is a quarter of its width.

    Args:
        donor: A hub name, a directory or a weights file.
        data: Texts or token ids to use instead of the built-in prose. Half are for the fit; half are held out.
        into: The recipient's architecture and tokenizer; the donor's by default. Any model, or a function that builds
            one, also as file.py:function.
        method: 'graft' reproduces the donor's heads; 'plant' builds ideal ones; 'mimic' trains toward target patterns;
            'copy', the control, copies the donor's weights.
        circuit: Transfer a previous-token head and an induction head as a working pair, in place of the duplicate-token
            and local heads. They go into the first two `layers`.
        association: The donor's duplicate-token heads, or the induction head of `circuit`, as LAYER.HEAD; by default
            the best.
        local: The donor's local heads, or the previous-token head of `circuit`; by default the best.
        layers: The recipient's layers that receive the heads; all by default.
        gains: Multipliers of the attention scores of the `association` and the `local` heads. Below 1 widens a pattern.
        copies: Copies of each duplicate-token head per layer.
        offsets: Create one local head for each of these offsets, which attends to that relative position alone.
        config: Overrides of the recipient's config, such as hidden_size=256,num_attention_heads=4.
        keep_weights: Start from a copy of the weights of `into`, and change only the new heads' queries and keys.
        embeddings: Initialize the embeddings with token and position codes, which the heads read. On by default for
            'graft' and 'plant', if the recipient allows it.
        values: Also initialize the values and outputs of duplicate-token and local heads.
        quiet_branches: Scale down randomly initialized residual branches if they dominate the embedding, as in GPT-2.
        steps: Training steps, for `method='mimic'`.
        train_data: Text or token ids on which to train the transplanted model and its controls, to compare them.

    Returns:
        A result with the modules `model` and `control`, which it saves under those names, and the tables 'comparison',
        'given', 'heads' and 'offsets'. `circuit` adds 'copying'; `train_data` adds 'training', 'training_heads' and
        'savings'.

    Raises:
        CutawayError: If an option is invalid, a model or the data cannot be loaded, or `method` does not support the
            donor or the recipient.
    """
    raise_unless(method in METHODS, f"`method` must be one of {', '.join(METHODS)}, got {method!r}.")
    raise_unless(
        context.model_config.dtype in (None, "float32"),
        f"`dtype` must be float32, in which the recipient is fitted and saved, got {context.model_config.dtype!r}.",
    )
    raise_unless(steps >= 1, f"`steps` must be at least 1, got {steps}.")
    raise_unless(
        not (keep_weights and config), "`config` changes the architecture, so it cannot be used with `keep_weights`."
    )
    raise_unless(not (offsets and method == "copy"), "`method='copy'` cannot shift a head's pattern. Omit `offsets`.")
    raise_unless(
        not (keep_weights and (embeddings or values or circuit)),
        "`keep_weights` changes only queries and keys, so it cannot be used with `embeddings`, `values` or `circuit`.",
    )
    raise_unless(train_data is not None or training == TrainingOptions(), "The training options need `train_data`.")
    uses_donor, seed = method in DONOR_METHODS, context.seed
    raise_unless(
        uses_donor or not (association or local),
        f"`method={method!r}` uses no donor heads. Omit `association` and `local`.",
    )
    overrides = parse_config_overrides(config)
    donor_model = context.load_model(donor, "donor", dtype="float32")
    if donor_model.text is None:
        raise UnsupportedModelError(f"`donor` must be a text model, but {donor_model.name} does not read text.")
    sources = parse_heads(donor_model, association), parse_heads(donor_model, local)
    head_specs = build_head_specs(gains, copies, offsets, *sources, circuit=circuit)
    factory = RecipientFactory(into, donor_model, overrides, keep_weights)

    def build_initializer(model_seed: int, context_length: int | None = None) -> HeadInitializer:
        model = factory.build_model(model_seed)
        length = context_length or min(get_context_limit(model), MAX_CODE_CONTEXT)
        options: dict[str, Any] = {"embeddings": False if keep_weights else embeddings, "values": values}
        return HeadInitializer(method, model, head_specs, resolve_target_layers(model, layers), length, **options)

    with context.time_stage("building"):
        initializer = build_initializer(seed)
    recipient, data_config = initializer.recipient, context.data_config
    initializer.check_donor(donor_model)
    table_free_config = replace(data_config, text_column=None, pair_column=None, split=None)
    corpus = None
    if train_data is not None:  # the table options describe `data`, if that is given
        corpus = TrainingCorpus(train_data, recipient, training, data_config if data is None else table_free_config)
        data_config = table_free_config if data is None else data_config
    splits = DataSplits(
        data, donor_model, recipient, data_config, has_codes=initializer.sets_embeddings, is_circuit=bool(circuit)
    )
    initializer.context_length = splits.context_length
    with context.time_stage("choosing"):
        selection_data = splits.load_selection_data()
        donor_scores = run_nested_analysis(context, heads, donor_model, selection_data)
        initializer.head_specs = head_specs = select_source_heads(head_specs, donor_scores.tables, recipient.is_causal)
    recipient_tokenizer = recipient.tokenizer if splits.reads_text else None
    donor_heads = DonorHeads(donor_model, head_specs, recipient_tokenizer, selection_data) if uses_donor else None
    scratch_directory = context.runner.make_scratch_directory() if distributed.get_rank() == 0 else None

    def initialize_model(target: HeadInitializer, name: str, model_seed: int) -> bool:
        """Turns a fresh model into the model `name`. Returns whether its residual branches were scaled."""
        target.initialize_embeddings(donor_heads, model_seed)
        is_scaled = quiet_branches and not keep_weights and target.scale_residual_branches()
        load_texts = partial(splits.load_calibration_data, target.recipient)
        if name == "transplanted" and method == "mimic":
            texts, mimic_config = load_texts(), MimicConfig(steps)
            batches = texts.make_batch_indices(mimic_config.batch_size)
            checkpoint = scratch_directory and scratch_directory / f"mimic-{model_seed}.pt"
            target.train_heads(
                lambda step: texts.load_batch(batches[int(torch.randint(len(batches), ()))]).inputs,
                mimic_config,
                model_seed,
                checkpoint,
            )
        elif name == "transplanted":
            target.initialize_heads(load_texts, donor_heads, model_seed)
        return is_scaled

    with context.time_stage("judging"):
        evaluations = {
            name: HeadEvaluation(context, model, splits, initializer)
            for name, model in (("donor", donor_model), ("fresh", recipient))
        }
    with context.time_stage("fitting"):
        control = copy.deepcopy(recipient.module)
        is_scaled = initialize_model(initializer, "transplanted", seed)
    with context.time_stage("judging"):
        evaluations["transplanted"] = HeadEvaluation(context, recipient, splits, initializer)
    tables, examples = build_tables_and_examples(evaluations, initializer)
    context.metadata["recipient"] = recipient.get_metadata()
    context.metadata["data"] = {
        "source": splits.source,
        "inputs": sum(map(len, splits.items.values())) or len(selection_data),
    }

    notes = [*factory.notes, *splits.notes, *list_notes(initializer, donor_heads, layers, is_scaled)]
    if method in CODE_METHODS and embeddings is None and not (keep_weights or initializer.sets_embeddings):
        notes.append(
            f"The embeddings stay random, because of {initializer.embedding_obstacle}. The heads are fitted to them "
            "by regression, which generalizes less well and does not last through training."
        )
    if corpus:

        def build_model(name: str, model_seed: int) -> HeadInitializer:
            target = build_initializer(model_seed, splits.context_length)
            if name != "fresh":
                initialize_model(target, name, model_seed)
            return target

        names = ["fresh", *["embeddings"] * initializer.sets_embeddings, "transplanted"]
        tables |= compare_training(context, corpus, names, build_model, recipient.device)
        context.metadata |= {"seed": seed, "train_data": {"source": corpus.source, "tokens": corpus.token_count}}
        epochs = training.train_steps * training.train_batch_size * corpus.length / len(corpus.training_windows)
        notes += [f"Training passes over `train_data` {epochs:.1f} times, so it may overfit."] * (epochs > 2)
    modules = {"model": recipient.module, "control": control}
    files = {name: partial(save_recipient, module, factory.tokenizer) for name, module in modules.items()}
    return TransplantResult(
        format_summary(tables, method), tables, examples, notes, {**files}, model=recipient.module, control=control
    )


def list_notes(
    initializer: HeadInitializer, donor: DonorHeads | None, requested_layers: Sequence[int], is_scaled: bool
) -> list[str]:
    """Returns what else the transfer changed, and what it left out."""
    notes, weights = [], initializer.head_weights.get(initializer.layers[0])
    for head in dict.fromkeys(initializer.head_indices):
        if weights and (siblings := ", ".join(map(str, weights.find_heads_sharing_key(head)))):
            notes.append(f"Head {head} shares its keys with {siblings}, whose patterns therefore changed too.")
    if requested_layers and len(initializer.layers) > len(set(requested_layers)):
        notes.append(f"Layers {', '.join(map(str, initializer.layers))} share their weights, so all changed.")
    if is_scaled:
        notes.append(
            "The recipient's residual branches dominated its embedding, so they are scaled to 10% of its norm."
        )
    if donor and not initializer.sets_embeddings and any(has_bias for _, has_bias in donor.score_terms.values()):
        notes.append("The donor adds terms to its attention scores, such as a position bias. They are not transferred.")
    if initializer.method != "copy":
        notes.append(f"The heads are fitted for up to {initializer.context_length} tokens; `max_length` changes that.")
    return notes


def resolve_target_layers(recipient: Model, requested_layers: Sequence[int]) -> list[int]:
    """Returns the layers that will change: `requested_layers`, and those that share weights with them."""
    attention_layers = list_attention_layers(recipient)
    for layer in requested_layers:
        raise_unless(
            layer in attention_layers,
            f"Invalid `layers`: the recipient has no attention at layer {layer}; "
            f"it has layers 0 to {recipient.depth - 1}.",
        )
    modules = [recipient.blocks[layer].module for layer in requested_layers or attention_layers]
    return [layer for layer in attention_layers if recipient.blocks[layer].module in modules]
