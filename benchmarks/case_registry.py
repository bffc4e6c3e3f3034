"""The types that define a benchmark case, and the registry of cases that table.py runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import cutaway


@dataclass(frozen=True)
class Peer:
    """Another implementation of a workload, to compare with cutaway's.

    Attributes:
        name: The text of the "peer" column.
        run: Runs the workload.
        extract_values: Extracts from cutaway's result the values that `run` returns. None if they are not comparable.
    """

    name: str
    run: Callable[[], Any]
    extract_values: Callable[[cutaway.Result], Any] | None = None


@dataclass(frozen=True)
class Workload:
    """One call of an analysis, which is timed both as a Python function and as a CLI command.

    Attributes:
        analysis: The name of the analysis.
        description: A short description of the model and the input.
        run_lower_bound: Runs only the unavoidable passes, in plain PyTorch, on preprocessed inputs. Its duration is
            the "floor" column.
        model_names: Hub names or directories. The function receives the loaded models.
        arguments: The positional arguments after the models.
        options: Keyword arguments that have a command-line form: paths, numbers, booleans and lists.
        peer: The implementation to compare with, if any.
    """

    analysis: str
    description: str
    run_lower_bound: Callable[[], object]
    model_names: Sequence[str] = ()
    arguments: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    peer: Peer | None = None


WorkloadBuilder = Callable[[int], Workload]  # takes `scale`, the multiplier of the input size
CASES: dict[str, WorkloadBuilder] = {}


def register_case(name: str) -> Callable[[WorkloadBuilder], WorkloadBuilder]:
    """Returns a decorator that adds a builder to `CASES`. `name` is an analysis name, with an optional `_suffix`."""

    def register_builder(builder: WorkloadBuilder) -> WorkloadBuilder:
        CASES[name] = builder
        return builder

    return register_builder


load_cached_model = cache(cutaway.load)
