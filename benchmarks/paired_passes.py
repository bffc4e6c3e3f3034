"""Pairs of prompts with a chosen first difference, and the plain PyTorch passes that patching and circuits need."""

from dataclasses import dataclass, replace

import pandas as pd
import torch
from inputs import TEMPORARY_DIRECTORY
from random_models import VOCABULARY
from torch import Tensor

import cutaway
from cutaway.evaluation.paired_runs import PairRunner
from cutaway.hooks.manager import freeze_parameters
from cutaway.interventions.circuits import EdgeCircuitModel
from cutaway.runtime.pairs import read_pairs

TOKEN_COUNT, STEP_COUNT = 15, 5
WORD_IDS = torch.tensor([index for index, word in enumerate(VOCABULARY) if word.isalpha() and word.isascii()])


@dataclass(frozen=True)
class Pairs:
    """The file of some pairs, and their token ids. `answers` is (pair, answer or distractor)."""

    path: str
    clean: Tensor
    corrupted: Tensor
    answers: Tensor
    first_difference: int

    def select_first(self, count: int) -> "Pairs":
        return replace(self, clean=self.clean[:count], corrupted=self.corrupted[:count], answers=self.answers[:count])

    def compute_logit_difference(self, logits: Tensor) -> Tensor:
        return -logits[:, -1].gather(1, self.answers.to(logits.device)).diff().mean()


def write_pairs(count: int, first_difference: int) -> Pairs:
    """Writes `count` pairs of random words, in which every token from `first_difference` on differs."""
    generator = torch.Generator().manual_seed(0)
    ids = WORD_IDS[torch.rand(count, len(WORD_IDS), generator=generator).argsort(1)]
    clean, corrupted = ids[:, :TOKEN_COUNT].clone(), ids[:, TOKEN_COUNT : 2 * TOKEN_COUNT].clone()
    corrupted[:, :first_difference] = clean[:, :first_difference]
    answers = torch.stack([clean[:, -1], corrupted[:, -1]], 1)  # a random model with tied weights repeats its input
    columns = {"clean": clean, "corrupted": corrupted, "answer": answers[:, :1], "distractor": answers[:, 1:]}
    path = TEMPORARY_DIRECTORY / f"{count}-pairs-from-{first_difference}.csv"
    texts = {
        name: [" ".join(VOCABULARY[index] for index in row) for row in rows.tolist()] for name, rows in columns.items()
    }
    pd.DataFrame(texts).to_csv(path, index=False)
    return Pairs(str(path), clean, corrupted, answers, first_difference)


@torch.inference_mode()
def run_blocks(model: cutaway.Model, row_count: int, token_count: int, first_layer: int = 0) -> None:
    """Runs GPT-2's blocks from `first_layer` on, on a random stream."""
    stream = torch.randn(row_count, token_count, model.module.config.n_embd, device=model.device)
    for rows in stream.split(1024 // token_count):
        for block in model.blocks[first_layer:]:
            rows = block.module(rows)


def run_patching_passes(model: cutaway.Model, pairs: Pairs, component: str) -> None:
    """Runs both prompts, and for each cell that can have an effect, the tokens and blocks that it can change."""
    pair_count, changed_count = len(pairs.clean), TOKEN_COUNT - pairs.first_difference
    run_blocks(model, 2 * pair_count, TOKEN_COUNT)
    for layer, block in enumerate(model.blocks):
        if component == "head":
            run_blocks(model, pair_count * block.head_count, changed_count, layer)
        else:  # the positions have on average this many tokens left
            run_blocks(model, pair_count * changed_count, (changed_count + 1) // 2, layer)


def run_circuit_passes(model: cutaway.Model, pairs: Pairs, circuit_count: int) -> None:
    run_blocks(model, len(pairs.clean) * circuit_count, TOKEN_COUNT - pairs.first_difference)


def run_attribution_passes(model: cutaway.Model, pairs: Pairs) -> None:
    """Runs EAP-IG's two forward passes, and its forward and backward passes, with no gradients of weights."""
    module, (clean, corrupted) = model.module, (ids.to(model.device) for ids in (pairs.clean, pairs.corrupted))
    options = {"use_cache": False, "logits_to_keep": 1}
    with torch.no_grad():
        module(clean, **options), module(corrupted, **options)
    with freeze_parameters(module):
        for _ in range(STEP_COUNT):
            embeddings = module.transformer.wte(clean).requires_grad_()
            torch.autograd.grad(
                pairs.compute_logit_difference(module(inputs_embeds=embeddings, **options).logits), embeddings
            )


def score_edges(model: cutaway.Model, pairs: Pairs) -> None:
    """Runs the attribution stage of `find_circuit` alone: from the file to EAP-IG's score of every edge."""
    dataset = read_pairs(model, pairs.path)
    circuits = EdgeCircuitModel(PairRunner(model, dataset))
    weights = {"eap-ig": [(step + 0.5) / STEP_COUNT for step in range(STEP_COUNT)]}
    for batch in map(dataset.load_batch, dataset.make_batch_indices()):
        circuits.score_edges(batch.to(model.device), weights)
