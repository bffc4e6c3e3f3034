"""The command-line interface. Each analysis's signature and docstring generate one subcommand."""

import atexit
import gc
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click
import docstring_parser

import cutaway
from cutaway.errors import CutawayError, raise_unless
from cutaway.files import escape_invalid_utf8, expand_user_path
from cutaway.registry import ANALYSES, format_command_name, get_analysis_description

SAVE_OPTIONS = ("width", "title", "overwrite")


class CommaSeparatedType(click.ParamType):
    """A comma-separated list of values of `item_type`."""

    def __init__(self, item_type: click.ParamType) -> None:
        self.item_type = item_type
        self.name = f"{'name' if isinstance(item_type, click.Choice) else item_type.name},..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return [self.item_type.convert(item.strip(), param, ctx) for item in value.split(",") if item.strip()]


def iter_union_members(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from iter_union_members(member)
    else:
        yield annotation


def infer_click_type(annotation: Any) -> click.ParamType | None:
    """Returns the click type of the first member of `annotation` that has one, or None for a Python-only type."""
    scalar_types = {bool: click.BOOL, int: click.INT, float: click.FLOAT, str: click.STRING, Path: click.STRING}
    for member in iter_union_members(annotation):
        if member in scalar_types:
            return scalar_types[member]
        if get_origin(member) is Literal:
            return click.Choice(get_args(member), case_sensitive=False)
        if get_origin(member) in (Sequence, list, tuple) and (item_type := infer_click_type(get_args(member)[0])):
            return CommaSeparatedType(item_type)
    return None


def get_parameter_descriptions(function: Callable[..., Any]) -> dict[str, str]:
    return {arg.arg_name: arg.description or "" for arg in docstring_parser.parse(function.__doc__ or "").params}


def build_click_option(name: str, click_type: click.ParamType, default: Any, description: str) -> click.Option:
    """Returns the option for a Python parameter. Its value is None unless it is given."""
    flag, help_text = name.replace("_", "-"), " ".join(description.split())
    if default is not None and default != ():
        default_text = ",".join(map(str, default)) if isinstance(default, tuple) else default
        help_text += f"  [default: {default_text}]"
    if click_type is click.BOOL:
        return click.Option([f"--{flag}/--no-{flag}"], default=None, help=help_text)
    return click.Option([f"--{flag}"], type=click_type, help=help_text)


def build_click_options(function: Callable[..., Any], names: Sequence[str]) -> Iterator[click.Option]:
    """Yields an option for each of the parameters `names` of `function`."""
    parameters, descriptions = inspect.signature(function).parameters, get_parameter_descriptions(function)
    for name in names:
        if click_type := infer_click_type(parameters[name].annotation):
            yield build_click_option(name, click_type, parameters[name].default, descriptions.get(name, ""))


def build_click_parameters(function: Callable[..., Any]) -> Iterator[click.Parameter]:
    """Yields a click argument or option for each parameter of the analysis `function` that has a click type."""
    from cutaway.runtime.analysis import get_analysis_definition

    descriptions = get_parameter_descriptions(function)
    for name, parameter in inspect.signature(function).parameters.items():
        click_type, default = infer_click_type(parameter.annotation), parameter.default
        if click_type is None:
            continue
        if name == "model" and get_analysis_definition(function).series:
            yield click.Argument([name], nargs=-1, required=True, metavar="MODEL...")
        elif parameter.kind is not parameter.KEYWORD_ONLY and name != "data":
            yield click.Argument([name], type=click_type, required=default is parameter.empty)
        else:
            yield build_click_option(name, click_type, default, descriptions.get(name, ""))


def drop_omitted_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def make_run_slug(source: str | list[str]) -> str:
    """Returns a slug for the default output directory. A generic name, such as checkpoint-500, includes its parent."""
    if isinstance(source, list):
        return f"{make_run_slug(source[0])}-series"
    path = Path(source).absolute()
    is_generic = re.match(r"(checkpoint|model|step|epoch|last|best|final)", path.name)
    return re.sub(r"[^\w.]+", "-", f"{path.parent.name}-{path.name}" if is_generic else path.name).strip("-")


def rewrite_parameters_as_cli_options(text: str, command: click.Command) -> str:
    """Rewrites `image_size`, `count=3` or `cure=False` in `text` as the corresponding options of `command`."""
    parameters = {parameter.name: parameter for parameter in command.params}

    def format_option(match: re.Match[str]) -> str:
        parameter, value = parameters.get(match[1]), match[2]
        if parameter is None:
            return match[0]
        if isinstance(parameter, click.Argument):
            return match[1].upper()
        if value == "False" and parameter.secondary_opts:
            return parameter.secondary_opts[0]
        return parameter.opts[0] if value in (None, "True") else parameter.opts[0] + " " + value.strip("'")

    return re.sub(r"`(\w+)(?:=([^`]+))?`", format_option, text)


class AnalysisCommand(click.Command):
    """A command that rewrites Python parameter names as options in its help and its errors."""

    def get_help(self, ctx: click.Context) -> str:
        self.help = rewrite_parameters_as_cli_options(self.help or "", self)
        for parameter in self.params:
            if isinstance(parameter, click.Option):
                parameter.help = rewrite_parameters_as_cli_options(parameter.help or "", self)
        return super().get_help(ctx)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CutawayError as error:
            raise click.ClickException(rewrite_parameters_as_cli_options(str(error), self)) from error


def run_analysis(name: str, parsed_options: dict[str, Any]) -> None:
    """Runs and saves the analysis `name`. Rank 0 prints its finding and the path of its report."""
    from cutaway.runtime.allocator import OwnedProcessMemoryPolicy
    from cutaway.runtime.analysis import get_analysis_definition
    from cutaway.runtime.output import DefaultOutput

    options = drop_omitted_options(parsed_options)
    if isinstance(models := options.get("model"), tuple):
        options["model"] = models[0] if len(models) == 1 else list(models)
    sources = [value for key, value in options.items() if key in ("model", "model_a", "model_b", "donor", "name")]
    default_output = DefaultOutput(Path("runs", "-".join([format_command_name(name), *map(make_run_slug, sources)])))
    with cutaway.across_processes() as rank:
        definition = get_analysis_definition(getattr(cutaway, name))
        result = definition.run_request({"out": default_output} | options, OwnedProcessMemoryPolicy())
    if rank == 0:
        summary = rewrite_parameters_as_cli_options(str(result), click.get_current_context().command)
        click.echo(
            escape_invalid_utf8(f"{summary}\nReport: {Path(options.get('out', default_output.path), 'report.html')}")
        )


def save_attention_view(model: str, inputs: tuple[str, ...], pair: str | None, out: str, **parsed_options: Any) -> None:
    """Save attention maps as HTML, PDF, PNG or SVG.

    MODEL: A hub name, a directory or a weights file.

    INPUTS: Texts, or paths of images.
    """
    from cutaway.attention_view import validate_view_path

    options = drop_omitted_options(parsed_options)
    save_options = {name: options.pop(name) for name in SAVE_OPTIONS if name in options}
    validate_view_path(out, save_options.get("overwrite", False))
    view = cutaway.plot_attention(model, [text if pair is None else (text, pair) for text in inputs], **options)
    click.echo(escape_invalid_utf8(f"{view}\nSaved: {view.save(out, **save_options)}"))


def build_attention_parameters() -> Iterator[click.Parameter]:
    from cutaway.attention_view import LOADING_OPTIONS, AttentionView
    from cutaway.runtime.analysis import SHARED_CONFIGS, list_config_fields

    yield from (click.Argument(["model"]), click.Argument(["inputs"], nargs=-1, required=True))
    yield click.Option(["--pair"], help="A second text, which forms a sentence pair with each of INPUTS.")
    yield from build_click_options(cutaway.plot_attention, ["heads", "layer", "rollout", "query", "scale", "neurons"])
    yield click.Option(["--out"], default="attention.html", show_default=True, help="A .html, .pdf, .png or .svg file.")
    yield from build_click_options(AttentionView.save, SAVE_OPTIONS)
    for name, (annotation, description) in list_config_fields(*SHARED_CONFIGS).items():
        if name in LOADING_OPTIONS and (click_type := infer_click_type(annotation)):
            yield build_click_option(name, click_type, None, description)


def save_run_figures(
    run: str, names: tuple[str, ...], out: str | None, list_names: bool, **parsed_options: Any
) -> None:
    """Save the figures of a run as PDF, PNG or SVG.

    RUN: A run directory. Neither its model nor its data is loaded.

    NAMES: The figures to save; all by default.
    """
    result, options = cutaway.open_run(run), drop_omitted_options(parsed_options)
    if list_names:
        lines: Sequence[object] = result.figure_names
    elif out and (suffix := Path(out).suffix[1:].lower()) in ("pdf", "png", "svg"):
        raise_unless(len(names) == 1, f"{out} can hold one figure, so name exactly one. --list prints the names.")
        raise_unless(options.pop("format", suffix) == suffix, f"`format` contradicts the suffix of {out}.")
        lines = [result.save_figure(names[0], out, **options)]
    else:
        raise_unless("title" not in options, "`title` applies to one figure, so `out` must be a file.")
        lines = result.save_figures(out or get_run_directory(run) / "figures", names or None, **options)
    click.echo(escape_invalid_utf8("\n".join(map(str, lines))))


def build_figure_parameters() -> Iterator[click.Parameter]:
    yield from (click.Argument(["run"]), click.Argument(["names"], nargs=-1))
    yield click.Option(["--list", "list_names"], is_flag=True, help="Print the names of the figures, and save nothing.")
    yield click.Option(
        ["--out"], help="A directory, or a .pdf, .png or .svg file for one figure. RUN/figures by default."
    )
    yield from build_click_options(cutaway.Result.save_figures, ["format"])
    yield from build_click_options(cutaway.Result.save_figure, SAVE_OPTIONS)


def get_run_directory(run: str) -> Path:
    path = expand_user_path(run)
    return path if path.is_dir() else path.parent


# The callback of each command that is not an analysis, and a function that imports what its parameters need.
FIGURE_COMMANDS: dict[str, tuple[Callable[..., None], Callable[[], Iterator[click.Parameter]]]] = {
    "plot-attention": (save_attention_view, build_attention_parameters),
    "save-figures": (save_run_figures, build_figure_parameters),
}


class LazyAnalysisGroup(click.Group):
    """Imports an analysis only when its command is requested, so that the top-level --help starts fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*map(format_command_name, ANALYSES), *FIGURE_COMMANDS, *self.commands]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(format_command_name(name), get_analysis_description(name)) for name in ANALYSES]
        rows += [(name, (callback.__doc__ or "").partition("\n")[0]) for name, (callback, _) in FIGURE_COMMANDS.items()]
        rows += [(name, command.get_short_help_str(60)) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        cmd_name = format_command_name(cmd_name)
        if cmd_name in FIGURE_COMMANDS:
            callback, build_parameters = FIGURE_COMMANDS[cmd_name]
            return AnalysisCommand(cmd_name, params=list(build_parameters()), callback=callback, help=callback.__doc__)
        if (name := cmd_name.replace("-", "_")) not in ANALYSES:
            return self.commands.get(cmd_name)
        function = getattr(cutaway, name)
        parameters = list(build_click_parameters(function))
        docstring = docstring_parser.parse(function.__doc__)
        argument_names = {parameter.name for parameter in parameters if isinstance(parameter, click.Argument)}
        argument_descriptions = [
            f"{arg.arg_name.upper()}: {arg.description}" for arg in docstring.params if arg.arg_name in argument_names
        ]
        return AnalysisCommand(
            cmd_name,
            params=parameters,
            callback=lambda **options: run_analysis(name, options),
            help="\n\n".join([docstring.description or "", *argument_descriptions]),
        )


@click.group(cls=LazyAnalysisGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="cutaway")
def command_group() -> None:
    """Analyze a model checkpoint and write a report. `cutaway COMMAND --help` lists a command's options."""


@command_group.command(cls=AnalysisCommand)
@click.argument("runs", nargs=-1, required=True)
@click.option("--out", help="Output HTML file. By default a single run's report.html, else runs/side-by-side.html.")
@click.option("--brief", is_flag=True, help="Include only each run's finding and a link to its report.")
def show(runs: tuple[str, ...], out: str | None, brief: bool) -> None:
    """Render the reports of saved runs, side by side if several.

    Loads neither the models nor the data.
    """
    page = out or (
        get_run_directory(runs[0]) / "report.html" if len(runs) == 1 and not brief else "runs/side-by-side.html"
    )
    click.echo(f"Report: {cutaway.side_by_side(runs, page, brief=brief)}")


def enable_gc_freeze_on_import() -> None:
    """Excludes objects that imports create from garbage collection.

    The dependencies create about a million long-lived objects, and scanning them would add two seconds to a command.
    """
    module_count = 0

    def freeze_after_imports(phase: str, gc_info: dict[str, int]) -> None:
        nonlocal module_count
        if len(sys.modules) != module_count and gc_info["generation"] < 2:
            module_count = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_after_imports)
    atexit.register(skip_final_collection)


def skip_final_collection() -> None:
    """Leaves all objects to the operating system at exit, because collecting them would take another two seconds.

    Extension modules that use nanobind, such as triton, would then list their objects as leaks on file descriptor 2.
    That descriptor is discarded for the interpreter's teardown, and Python's own messages go to a duplicate of it.
    """
    gc.freeze()
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the CLI on `arguments`, by default `sys.argv`. Exits with 2 on a user error and 130 on an interrupt."""
    if arguments is None:  # running as the program, so process-wide settings may be changed
        enable_gc_freeze_on_import()
    # The libraries' loading logs would obscure the finding. Model loading checks for the problems that they report.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not (sys.argv[1:] if arguments is None else arguments):
        arguments = ["--help"]  # from 8.2 on, click treats an empty command line as a usage error
    try:
        command_group.main(arguments, "cutaway", standalone_mode=False)
    except (click.ClickException, CutawayError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"cutaway: {message}", err=True)
        sys.exit(2)
    except click.Abort:
        click.echo("cutaway: interrupted. Run the same command again to resume.", err=True)
        sys.exit(130)
