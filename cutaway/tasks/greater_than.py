"""Greater-than (Hanna et al., arXiv 2305.00586): end a span of years with a later year than it starts with."""

import random

from cutaway.errors import raise_unless
from cutaway.tasks.paired import PairedExample, PairedTask, PromptConstraints

TEMPLATE = "The {event} went on from the year {century}{year:02} until the year {century}"
EVENTS = "alliance blockade conflict dispute drought expedition famine feud occupation rebellion reign siege truce war"
CENTURIES, YEARS, CORRUPTED_YEAR = range(11, 18), range(2, 99), 1


class GreaterThanTask(PairedTask):
    """The corrupted prompt starts in the year 01. The metric is p(later years) - p(the other years)."""

    description = "greater-than (years)"
    metric = "probability_difference"

    def generate_pairs(self, count: int, seed: int, constraints: PromptConstraints) -> list[PairedExample]:
        def is_split_after_century(century: int, year: int) -> bool:
            tokens = constraints.tokenize(f"year {century}{year:02}")
            return constraints.tokenize is str.split or tokens[-2:] == [str(century), f"{year:02}"]

        start_years = [
            (century, year)
            for century in CENTURIES
            if is_split_after_century(century, CORRUPTED_YEAR)
            for year in YEARS
            if is_split_after_century(century, year)
        ]
        raise_unless(
            start_years,
            "greater-than needs a tokenizer that splits a year into two pairs of digits, as GPT-2's does. "
            f"This one splits 1732 into {constraints.tokenize('1732')}.",
        )
        generator, pairs = random.Random(seed), []
        events = constraints.select_single_tokens(EVENTS.split(), 1, "nouns")
        for _ in range(count):
            (century, year), event = generator.choice(start_years), generator.choice(events)
            pairs.append(
                PairedExample(
                    TEMPLATE.format(event=event, century=century, year=year),
                    corrupted=TEMPLATE.format(event=event, century=century, year=CORRUPTED_YEAR),
                    answers=[f"{end_year:02}" for end_year in range(year + 1, 100)],
                    distractors=[f"{end_year:02}" for end_year in range(year + 1)],
                )
            )
        return pairs
