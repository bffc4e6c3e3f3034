"""The registry of built-in tasks. Its keys are valid values of `data`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # they import numpy, which checking a name does not need
    from cutaway.tasks.base import Task
    from cutaway.tasks.paired import PairedTask

PAIRED_TASKS = {
    "ioi": "cutaway.tasks.ioi:IoiTask",
    "ioi-abc": "cutaway.tasks.ioi:IoiAbcTask",
    "greater-than": "cutaway.tasks.greater_than:GreaterThanTask",
    "induction": "cutaway.tasks.induction:InductionTask",
    "lego": "cutaway.tasks.lego_pairs:LegoPairsTask",
}
# An analysis of single texts gets a paired task's clean prompts, unless the name has a task of its own here.
TASKS = PAIRED_TASKS | {
    "lego": "cutaway.tasks.lego:LegoTask",
    "prose": "cutaway.tasks.prose:ProseTask",
}


def load_task(name: str) -> "Task":
    return resolve_name(TASKS[name])()


def load_paired_task(name: str) -> "PairedTask":
    return resolve_name(PAIRED_TASKS[name])()
