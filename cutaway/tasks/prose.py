"""The prose task: short paragraphs of plain English, written for this package."""

from importlib.resources import files

from cutaway.tasks.base import Example


def load_sample_prose() -> list[str]:
    return (files("cutaway.tasks") / "prose.txt").read_text(encoding="utf-8").splitlines()


class ProseTask:
    description = "built-in prose"

    def generate_examples(self, count: int | None, seed: int) -> list[Example]:
        return [Example(text) for text in load_sample_prose()]
