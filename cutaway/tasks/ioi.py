"""Indirect object identification (Wang et al., arXiv 2211.00593): continue with the name that is not repeated.

In "When Anna and Tom reached the park, Tom handed the map to", Anna is the indirect object (IO), and Tom is the
subject, at the positions S1 and S2.
"""

import random

from cutaway.tasks.paired import PairedExample, PairedTask, PromptConstraints, fill_template

TEMPLATES = (
    "When {first} and {second} reached the {place}, {subject} handed the {item} to",
    "After {first} and {second} left the {place}, {subject} gave the {item} to",
    "While {first} and {second} were waiting at the {place}, {subject} passed the {item} to",
    "Once {first} and {second} got back from the {place}, {subject} offered the {item} to",
)
NAMES = (
    "Adam Alice Amy Andrew Anna Ben Brian Carl Claire Daniel David Emily Emma Eric Frank George Grace Henry Jack James "
    "Jane John Julia Kate Kevin Laura Lisa Lucy Mark Martin Mary Paul Peter Rachel Robert Ryan Sam Sarah Simon Tom"
)
PLACES = "airport bank beach church farm hotel library market museum office park school station"
ITEMS = "bag ball book bottle box camera coat key letter map pen phone ticket"


class IoiTask(PairedTask):
    """The corrupted prompt has the indirect object at S2, so its answer is the clean prompt's distractor."""

    description = "indirect object identification (subject swapped)"
    replaces_all_names = False

    def generate_pairs(self, count: int, seed: int, constraints: PromptConstraints) -> list[PairedExample]:
        generator, pairs = random.Random(seed), []
        names = constraints.select_single_tokens(NAMES.split(), 5, "first names")
        for index in range(count):
            template = TEMPLATES[index // 2 % len(TEMPLATES)]
            indirect_object, subject, *unrelated_names = generator.sample(names, 5)
            object_field, subject_field = ("first", "second") if index % 2 else ("second", "first")
            values = {object_field: indirect_object, subject_field: subject, "subject": subject}
            values |= {"place": generator.choice(PLACES.split()), "item": generator.choice(ITEMS.split())}
            changes = {"subject": indirect_object}
            if self.replaces_all_names:
                changes = dict(zip(("first", "second", "subject"), unrelated_names, strict=True))
            text, offsets = fill_template(template, **values)
            positions = {
                "IO": offsets[object_field],
                "S1": offsets[subject_field],
                "S1+1": offsets[subject_field] + len(subject) + 1,
                "S2": offsets["subject"],
                "S2+1": offsets["subject"] + len(subject) + 1,
                "END": len(text) - 1,
            }
            pairs.append(
                PairedExample(
                    text,
                    corrupted=template.format(**values | changes),
                    answers=[indirect_object],
                    distractors=[subject],
                    masks={name: [offset] for name, offset in positions.items()},
                )
            )
        return pairs


class IoiAbcTask(IoiTask):
    """The same clean prompts. The corrupted prompt has three unrelated names: the paper's ABC distribution."""

    description = "indirect object identification (three unrelated names)"
    replaces_all_names = True
