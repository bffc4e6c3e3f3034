"""The `gpt` analysis: trains character-level transformers, and compares their token mixers and optimizers."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, get_args

import pandas as pd

from cutaway.analyses.gpt.report import format_summary
from cutaway.analyses.gpt.search import POPULATION_SIZE
from cutaway.analyses.gpt.training import (
    SEARCH_MODEL_CONFIG,
    GPTConfig,
    GPTRunSpec,
    build_loss_table,
    run_weight_search_trials,
    train_character_model,
)
from cutaway.backends.devices import resolve_device
from cutaway.backends.memory import require_memory
from cutaway.backends.precision import get_training_dtype
from cutaway.data.characters import CharacterDataset, load_default_corpus
from cutaway.errors import raise_unless
from cutaway.files import read_text_file
from cutaway.models.adapters.transformers_files import save_checkpoint
from cutaway.models.sampling import sample
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.arms import ArmResult, build_arm_table, format_arm_name, train_arms
from cutaway.runtime.config import check_positive, validate_seeds
from cutaway.runtime.context import RunContext

Mixer = Literal["none", "mean", "matrix", "attention"]
MIXERS = get_args(Mixer)


@analysis(options=())
def gpt(
    run_context: RunContext,
    data: str | Path | None = None,
    *,
    mixers: Sequence[Mixer] = MIXERS,
    steps: int = 1500,
    width: int = 96,
    depth: int = 3,
    heads: int = 4,
    context: int = 64,
    batch_size: int = 16,
    learning_rate: float = 6e-3,
    seeds: Sequence[int] = (0,),
    prompt: str | None = None,
    temperatures: Sequence[float] = (0.3, 0.7, 1.0, 1.5),
    length: int = 300,
    budget: int = 4800,
) -> Result:
    """Trains a small character-level transformer on a text, samples from it, and compares token mixers.

    Args:
        data: A UTF-8 text file, whose last 10% is held out. By default, Python's language reference.
        mixers: Token mixers, one model each. The last one generates the samples.
        steps: Training steps of each model.
        width: Width of the residual stream.
        depth: Number of blocks.
        heads: Attention heads per block.
        context: Context length, in characters.
        batch_size: Text windows per training step.
        learning_rate: Peak learning rate of AdamW.
        seeds: Random seeds; every model is trained once per seed.
        prompt: Text that the samples continue; by default a newline.
        temperatures: Sampling temperatures, one sample each; 0 is greedy decoding.
        length: Characters per sample.
        budget: Forward passes for each of random search, evolution and gradient descent; 0 skips them.

    Returns:
        The tables "losses", "training", "samples" and, unless `budget` is 0, "search". A saved run also holds the
        sampled model, a checkpoint of every model, and the held-out text.

    Raises:
        CutawayError: If an option is out of range, `data` is not a long enough text file, `prompt` has characters
            that the text lacks, or training does not fit in memory.
    """
    from cutaway.models.nets.transformer import build_character_tokenizer

    mixers, seeds = list(dict.fromkeys(mixers)), validate_seeds(seeds)
    device = resolve_device(run_context.run_config.device)
    config = GPTConfig(width, depth, heads, context)
    raise_unless(
        mixers and set(mixers) <= set(MIXERS), f"`mixers` must be one or more of {', '.join(MIXERS)}, got {mixers}."
    )
    check_positive(**vars(config), steps=steps, length=length, batch_size=batch_size, learning_rate=learning_rate)
    raise_unless(
        temperatures and all(0 <= temperature < math.inf for temperature in temperatures),
        f"`temperatures` must be finite and 0 or more, got {temperatures}.",
    )
    raise_unless(
        budget == 0 or budget >= POPULATION_SIZE,
        f"`budget` must be 0 or at least {POPULATION_SIZE}, the cost of one generation, got {budget}.",
    )
    raise_unless(
        data is None or (isinstance(data, str | Path) and not os.path.isdir(data)),
        "`data` must be the path of one text file.",
    )

    text = load_default_corpus() if data is None else read_text_file(data)
    require_memory(50 * len(text), f"Counting the n-grams of {data}", "Pass a shorter text as `data`.")
    tokenizer = build_character_tokenizer(text)
    tokenizer.model_max_length, vocabulary = context, tokenizer.get_vocab()
    dataset = CharacterDataset.from_text(text, vocabulary, max(context, SEARCH_MODEL_CONFIG.context))
    prompt = prompt or ("\n" if "\n" in vocabulary else text[0])
    raise_unless(
        set(prompt) <= set(vocabulary),
        f"`prompt` contains {sorted(set(prompt) - set(vocabulary))}, which the training text does not.",
    )
    weight_count = width * (8 * width * depth + 2 * len(vocabulary)) + depth * heads * context**2
    activation_count = batch_size * context * (depth * (16 * width + 3 * heads * context) + 3 * len(vocabulary))
    required_bytes = 4 * ((4 + len(mixers) * len(seeds)) * weight_count + activation_count)
    require_memory(required_bytes, "Training this model", "Lower `width`, `depth`, `context` or `batch_size`.", device)
    run_context.metadata["data"] = {"source": str(data or "Python's language reference"), "characters": len(text)}

    def train_arm(arm: GPTRunSpec, checkpoint: Path | None) -> ArmResult:
        model = config.build_model(arm, len(vocabulary)).to(device)
        return train_character_model(model, arm, dataset, steps, batch_size, learning_rate, checkpoint)

    arm_results = train_arms(
        run_context,
        [GPTRunSpec(mixer, seed) for mixer in mixers for seed in seeds],
        train_arm,
        get_training_dtype(device),
    )
    sampled_arm = GPTRunSpec(mixers[-1], seeds[0])
    sampled_model = config.build_model(sampled_arm, len(vocabulary), arm_results[sampled_arm]["weights"]).to(device)
    with run_context.time_stage("sampling"):
        prompt_ids = [vocabulary[character] for character in prompt]
        sampled_ids = sample(
            sampled_model,
            prompt_ids,
            temperatures,
            length,
            seed=sampled_arm.seed,
            banned=[tokenizer.unk_token_id],
        )
    samples = [prompt + "".join(tokenizer.convert_ids_to_tokens(row)) for row in sampled_ids.tolist()]
    has_finite_loss = arm_results[sampled_arm]["losses"].isfinite().all()
    tables = {
        "losses": build_loss_table(dataset, context, arm_results),
        "training": build_arm_table(arm_results, "training"),
        "samples": pd.DataFrame({"temperature": temperatures, "text": samples if has_finite_loss else None}),
    }
    if budget:
        with run_context.time_stage("search"):
            tables["search"] = run_weight_search_trials(run_context, dataset, seeds, budget, device)

    def save_checkpoints(directory: Path) -> None:
        for arm, arm_result in arm_results.items():
            save_checkpoint(
                config.build_model(arm, len(vocabulary), arm_result["weights"]),
                tokenizer,
                directory / format_arm_name(arm),
            )
        save_checkpoint(config.build_model(sampled_arm, len(vocabulary)), tokenizer, directory / "untrained")

    # Each line fits the context length, so that other commands can read the file without truncation.
    held_out_text = "\n".join(re.findall(f".{{1,{context}}}", text[-len(dataset.held_out_ids) :]))
    file_writers: dict[str, Callable[[Path], object]] = {
        "model": lambda directory: save_checkpoint(sampled_model, tokenizer, directory),
        "checkpoints": save_checkpoints,
        "held_out.txt": lambda path: path.write_text(held_out_text, encoding="utf-8"),
    }
    has_diverged = tables["losses"]["loss"].isna().any()
    notes = ["Some models diverged, so their loss is missing. Lower `learning_rate`."] if has_diverged else []
    return Result(format_summary(tables, sampled_arm.mixer), tables, notes=notes, files=file_writers)
