"""Paired LEGO: flipping the operator of variable #1 flips the value of variable #2, which is defined from it."""

from dataclasses import replace

import numpy as np

from cutaway.errors import raise_unless
from cutaway.tasks.lego import LEGO_GROUPS, LEGO_VOCABULARY, WORDS_PER_CLAUSE, sample_chains
from cutaway.tasks.paired import QUERY_POSITION, PairedExample, PairedTask, PromptConstraints

FLIPPED_VARIABLE, QUERIED_VARIABLE = 1, 2
DEFAULT_VARIABLE_COUNT, MAX_VARIABLE_COUNT = 4, 26
# The named positions, as (variable, word of its clause). In `c = not a , f = val c ,` they are c, not, a, val, c and f.
NAMED_WORDS = {
    "definition": (FLIPPED_VARIABLE, 0),
    "flipped operator": (FLIPPED_VARIABLE, 2),
    "first argument": (FLIPPED_VARIABLE, 3),
    "second operator": (QUERIED_VARIABLE, 2),
    "use": (QUERIED_VARIABLE, 3),
    QUERY_POSITION: (QUERIED_VARIABLE, 0),
}


class LegoPairsTask(PairedTask):
    """Chains over Z2. A token classifier answers at the queried variable; a language model continues "NAME =".

    A token classifier with a short context, as `cutaway lego` trains, gets chains that fill it.
    """

    description = "LEGO (Z2, one operator flipped)"

    def generate_pairs(self, count: int, seed: int, constraints: PromptConstraints) -> list[PairedExample]:
        variable_count = (constraints.max_tokens or 0) // WORDS_PER_CLAUSE
        if not (constraints.classifies_tokens and 0 < variable_count <= MAX_VARIABLE_COUNT):
            variable_count = DEFAULT_VARIABLE_COUNT
        raise_unless(
            variable_count > QUERIED_VARIABLE,
            f"Paired LEGO needs chains of {QUERIED_VARIABLE + 1} variables, but the model takes {variable_count}.",
        )
        chains = sample_chains(count, variables=variable_count, seed=seed)
        operator_indices = np.arange(count), chains.definition_positions[:, FLIPPED_VARIABLE] + 2
        flipped_ids = chains.word_ids.copy()
        operator_id_sum = sum(map(LEGO_VOCABULARY.index, LEGO_GROUPS["Z2"].operators))
        flipped_ids[operator_indices] = operator_id_sum - flipped_ids[operator_indices]
        pairs = []
        for clean, corrupted in zip(
            chains.to_sentences(), replace(chains, word_ids=flipped_ids).to_sentences(), strict=True
        ):
            masks = {}
            for name, (variable, word_index) in NAMED_WORDS.items():
                start = clean.definition_offsets[variable]
                masks[name] = [start + sum(len(word) + 1 for word in clean.text[start:].split()[:word_index])]
            question = "" if constraints.classifies_tokens else f" {clean.text[masks[QUERY_POSITION][0]]} ="
            masks |= {"END": [len(clean.text + question) - 1]} if question else {}
            value = clean.labels[QUERIED_VARIABLE]
            pairs.append(
                PairedExample(
                    clean.text + question,
                    corrupted=corrupted.text + question,
                    answers=[str(value)],
                    distractors=[str(1 - value)],
                    masks=masks,
                )
            )
        return pairs
