"""The `analysis` decorator: it adds the shared options to a function, builds its context, and saves its result."""

import functools
import inspect
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, get_args, get_type_hints, overload

import torch

from cutaway.backends.precision import disable_tf32
from cutaway.data.sources import validate_data_source
from cutaway.report.result import Result
from cutaway.report.storage import replace_run
from cutaway.report.transaction import UNFINISHED_DIRECTORY
from cutaway.runtime import distributed
from cutaway.runtime.config import MODEL_AND_DATA_OPTIONS, OUTPUT_OPTIONS, Config, DataConfig, ModelConfig, RunConfig
from cutaway.runtime.context import RunContext
from cutaway.runtime.output import acquire_output_directory, compute_run_id
from cutaway.runtime.request import (
    compute_digest,
    compute_file_metadata_digest,
    compute_request_digest,
    is_plain_data,
    list_input_paths,
    serialize_load_arguments,
    serialize_options,
)
from cutaway.runtime.runner import MemoryPolicy, Runner
from cutaway.runtime.series import SeriesSpec, analyze_checkpoint_series, list_checkpoints

Analysis = Callable[..., Result]
RECORDED_LIBRARIES = ("cutaway", "torch", "transformers", "timm", "numpy")
SHARED_CONFIGS = (RunConfig, ModelConfig, DataConfig)


@overload
def analysis(function: Analysis, /) -> Analysis: ...
@overload
def analysis(*, options: Collection[str] = ..., series: SeriesSpec | None = ...) -> Callable[[Analysis], Analysis]: ...
def analysis(
    function: Analysis | None = None,
    /,
    *,
    options: Collection[str] = MODEL_AND_DATA_OPTIONS,
    series: SeriesSpec | None = None,
) -> Any:
    """Turns `function(context, ...) -> Result` into an analysis, which callers call without `context`.

    The analysis takes the shared options as keyword arguments, saves its result to `out`, and resumes after a kill.

    Args:
        function: Its first parameter receives the `RunContext`. A parameter that is annotated with a `Config`
            subclass is replaced by that class's fields.
        options: The model and data options that it takes; all by default. It always takes `out`, `overwrite` and
            `device`.
        series: Lets it take several checkpoints as its `model`, and says what to follow across them.

    Returns:
        The analysis, or a decorator if `function` is not given.

    Raises:
        TypeError: If the first parameter of `function` is not named `context` or `run_context`.
    """
    if function is None:
        return functools.partial(analysis, options=options, series=series)
    definition = AnalysisDefinition.from_function(function, options, series)

    @functools.wraps(function)
    def call_analysis(*args: Any, **kwargs: Any) -> Result:
        return definition.run_request(definition.signature.bind(*args, **kwargs).arguments)

    call_analysis.__doc__ = definition.docstring
    vars(call_analysis).update(__signature__=definition.signature, definition=definition)
    return call_analysis


def get_analysis_definition(function: Analysis) -> "AnalysisDefinition":
    """Returns the definition of a function that `analysis` decorated."""
    return vars(function)["definition"]


def run_nested_analysis(context: RunContext, function: Analysis, *args: Any, **kwargs: Any) -> Result:
    """Calls an analysis from inside another. It resumes with its parent, but takes none of its parent's options."""
    definition = get_analysis_definition(function)
    return definition.run_in_new_context(context.runner, definition.signature.bind(*args, **kwargs).arguments)


@dataclass(frozen=True)
class AnalysisDefinition:
    """An analysis's function, with the signature and docstring that callers see."""

    function: Analysis
    signature: inspect.Signature
    docstring: str
    shared_options: frozenset[str]
    config_parameters: Mapping[str, type[Config]]
    series: SeriesSpec | None

    @classmethod
    def from_function(
        cls, function: Analysis, options: Collection[str], series: SeriesSpec | None
    ) -> "AnalysisDefinition":
        declared = dict(inspect.signature(function, eval_str=True).parameters)
        if (context_name := next(iter(declared), "")) not in ("context", "run_context"):
            raise TypeError(f"The first parameter of {function.__name__}() must be `context: cutaway.RunContext`.")
        del declared[context_name]
        configs = {
            name: declared.pop(name).annotation
            for name, parameter in list(declared.items())
            if inspect.isclass(parameter.annotation) and Config in parameter.annotation.__mro__
        }
        fields = list_config_fields(*configs.values())
        shared_options = frozenset({*options, *RunConfig.get_field_names()} - {*declared, *fields})
        fields |= {name: hint for name, hint in list_config_fields(*SHARED_CONFIGS).items() if name in shared_options}
        # The default is None, not the field's, so that run.json tells an omitted option from a given one.
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, (annotation, _) in fields.items()
        ]
        signature = inspect.Signature([*declared.values(), *added], return_annotation=Result)
        docstring = _add_parameter_docs(
            inspect.getdoc(function) or "", {name: doc for name, (_, doc) in fields.items()}
        )
        return cls(function, signature, docstring, shared_options, configs, series)

    def run_request(self, given: Mapping[str, Any], memory_policy: MemoryPolicy | None = None) -> Result:
        """Runs a top-level call with the arguments `given`, and saves the result if they include `out`."""
        runner, config = Runner(memory_policy=memory_policy or MemoryPolicy()), RunConfig.from_options(given)
        arguments = self._apply_defaults(given)
        if self.function.__module__.startswith("cutaway."):  # a user's analysis may read any format
            for name in ("data", "train_data", "test_data", "reference"):
                validate_data_source(arguments.get(name))
        metadata = self._describe_request(given)
        if config.out is None:
            return self.run_in_new_context(runner, given, metadata)
        input_paths = list_input_paths(arguments)
        metadata["input_files"] = compute_file_metadata_digest(input_paths)
        with acquire_output_directory(config.out, metadata, input_paths, config.overwrite) as directory:
            resume_directory = (
                directory / UNFINISHED_DIRECTORY / f"{compute_run_id(metadata)}-{compute_digest(metadata)}"
            )
            if is_plain_data(arguments):
                resume_directory.mkdir(parents=True, exist_ok=True)
                runner.resume_directory = resume_directory
            result = self.run_in_new_context(runner, given, metadata)
            distributed.all_gather(None)  # a barrier: no rank still reads the files that are replaced next
            if distributed.get_rank() == 0:
                replace_run(result, directory, input_paths)
                shutil.rmtree(resume_directory, ignore_errors=True)
        return result

    def run_in_new_context(
        self, runner: Runner, given: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> Result:
        """Runs the function in a new context on `runner`. The result's `run` starts with `metadata`."""
        shared = {name: value for name, value in given.items() if name in (*self.shared_options, "data")}
        context = RunContext.from_options(shared, runner)
        with context.time_stage("total"), reset_torch_modes():
            if self.series and (checkpoints := list_checkpoints(given["model"])):
                self.series.reject_file_options(given)
                result = analyze_checkpoint_series(
                    context,
                    self.function.__name__,
                    self.series,
                    checkpoints,
                    lambda checkpoint: replace(self, series=None).run_in_new_context(
                        runner, {**given, "model": checkpoint}
                    ),
                )
            else:
                result = self._call_function(context, given)
        result.finding = "\n".join([*dict.fromkeys(context.warnings), result.finding])
        result.notes = list(dict.fromkeys([*(note for notes in context.note_lists for note in notes), *result.notes]))
        result.run = {
            **(metadata or {}),
            **context.metadata,
            **result.run,
            "timings": context.timings,
            "inputs_per_process": runner.inputs_per_process or [0] * distributed.get_world_size(),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        return result

    def _call_function(self, context: RunContext, given: Mapping[str, Any]) -> Result:
        declared = inspect.signature(self.function).parameters
        configs = {name: config.from_options(given) for name, config in self.config_parameters.items()}
        return self.function(context, **{name: value for name, value in given.items() if name in declared}, **configs)

    def _apply_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the value of every parameter except `OUTPUT_OPTIONS`."""
        parameters = self.signature.parameters
        return {name: given.get(name, parameters[name].default) for name in parameters if name not in OUTPUT_OPTIONS}

    def _describe_request(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the entries of run.json that are known before the analysis runs."""
        arguments, parameters = self._apply_defaults(given), self.signature.parameters.values()
        options = serialize_options(arguments)
        return {
            "command": self.function.__name__,
            "options": options,
            "load_arguments": serialize_load_arguments(arguments),
            "given": [name for name in arguments if name in given],
            "arguments": [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY],
            "seed": options.get("seed") or 0,
            "versions": {library: version(library) for library in RECORDED_LIBRARIES},
            "request": compute_request_digest(self.function.__name__, arguments),
        }


@contextmanager
def reset_torch_modes() -> Iterator[None]:
    """Suspends a caller's no_grad, inference mode, autocast and TF32 settings, which would change the results."""
    with torch.inference_mode(False), disable_tf32(), ExitStack() as stack:
        # Only where enabled: inside any autocast block, the cached weights of an inner one outlive it.
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def list_config_fields(*configs: type[Config]) -> dict[str, tuple[Any, ...]]:
    """Returns the type and the help text of each field, by name."""
    hints = (get_type_hints(config, include_extras=True) for config in configs)
    return {name: get_args(hint) for config_hints in hints for name, hint in config_hints.items()}


def _add_parameter_docs(docstring: str, descriptions: Mapping[str, str]) -> str:
    """Appends `descriptions` to the Args section of `docstring`, which precedes any Returns section."""
    head, separator, tail = docstring.partition("\n\nReturns:")
    head += "" if "\nArgs:" in head else "\n\nArgs:"
    return head + "".join(f"\n    {name}: {text}" for name, text in descriptions.items()) + separator + tail
