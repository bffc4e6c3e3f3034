"""Induction: a list of random words starts to repeat, and continues with the word that followed before."""

import random
from contextlib import suppress
from string import ascii_lowercase

from cutaway.errors import CutawayError
from cutaway.tasks.paired import PairedExample, PairedTask, PromptConstraints

WORDS = (
    "apple army bird blood boat bread bridge chair cloud coffee desk doctor door dream engine field fire fish forest "
    "garden glass gold horse ice island king lake milk money moon music night paper queen rain river road salt ship "
    "snow stone storm sugar table tower train tree wall wheel window winter wood"
)
LIST_LENGTH, REPEATED_LENGTH = 10, 5


class InductionTask(PairedTask):
    """In the corrupted prompt, another word takes the answer's position in the list. That word is the distractor."""

    description = "induction (repeated random words)"

    def generate_pairs(self, count: int, seed: int, constraints: PromptConstraints) -> list[PairedExample]:
        generator, pairs = random.Random(seed), []
        vocabulary = None
        with suppress(CutawayError):
            vocabulary = constraints.select_single_tokens(WORDS.split(), 2 * LIST_LENGTH, "words")
        vocabulary = vocabulary or constraints.select_single_tokens(ascii_lowercase, LIST_LENGTH + 1, "letters")
        for _ in range(count):
            distractor, *words = generator.sample(vocabulary, LIST_LENGTH + 1)
            corrupted_words = [*words[:REPEATED_LENGTH], distractor, *words[REPEATED_LENGTH + 1 :]]
            # The list follows a period, because a word at the start of a text may be another token.
            clean, corrupted = (" ".join([".", *items, *words[:REPEATED_LENGTH]]) for items in (words, corrupted_words))
            pairs.append(
                PairedExample(clean, corrupted=corrupted, answers=[words[REPEATED_LENGTH]], distractors=[distractor])
            )
        return pairs
