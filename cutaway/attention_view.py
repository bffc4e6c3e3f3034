"""`plot_attention`: chosen heads' attention on a few inputs, as a view for a notebook or a file."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, raise_unless
from cutaway.evaluation.attention import HeadIndex, check_attention_memory, list_attention_layers, parse_heads
from cutaway.evaluation.attention_maps import RecordedAttention, record_attention
from cutaway.files import expand_user_path
from cutaway.formatting import format_list, quote_parameter
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.models.registers import RegisterNeurons
from cutaway.report.attention import ColorScaleName, build_attention_payload, format_map_titles
from cutaway.report.attention_figures import plot_attention_maps
from cutaway.report.chart import Chart
from cutaway.report.export import FigureFormat, get_file_format, require_writable_file, save_figure
from cutaway.report.page import build_notebook_frame, render_report, write_page
from cutaway.report.section import COLUMN_WIDTH, Section
from cutaway.runtime.analysis import reset_torch_modes
from cutaway.runtime.config import TOKEN_ID_OPTIONS, ModelConfig
from cutaway.runtime.context import RunContext

LOADING_OPTIONS = ("device", *ModelConfig.get_field_names(), "max_length", *TOKEN_ID_OPTIONS)
PAGE_FORMATS = ("html", "htm")
MAX_INPUT_COUNT, MAX_VIEW_BYTES = 16, 16_000_000
MAX_SIMULTANEOUS_HEADS = 32  # more are shown one layer at a time


def plot_attention(
    model: ModelSource,
    inputs: Any,
    heads: Sequence[str | HeadIndex] | None = None,
    *,
    layer: int | None = None,
    rollout: bool = False,
    query: int | None = None,
    scale: ColorScaleName | None = None,
    neurons: str | Any = None,
    **options: Any,
) -> "AttentionView":
    """Shows the attention of chosen heads side by side, or of a whole layer as thumbnails.

    Hooks and registers that are added to the model apply.

    Args:
        model: A hub name, a directory, a weights file or a live model.
        inputs: A text, a tuple of two texts for a sentence pair, token ids, or an image or its path. A list of
            several is compared on one color scale.
        heads: Heads such as '3.0' or '3.*'. By default all, one layer at a time.
        layer: Show all heads of this layer, or end the rollout at it. A negative index counts from the end.
        rollout: Show attention rollout: the product over layers of the mean attention, averaged with the identity.
        query: The position of the query to pin. An image's default is its first token, usually the class token.
        scale: The color scale: 'linear' up to 100% (the default for text), 'log' (for images), or 'fit', which is
            linear up to the largest weight shown (for rollout).
        neurons: Add a test-time register: the run directory, neurons.json or result of `cutaway registers`.
        options: `device`, `max_length`, and the options of `cutaway.load`, such as `tokenizer` and `image_size`.

    Returns:
        A view that displays itself in a notebook, and saves as HTML, PDF, PNG or SVG.

    Raises:
        CutawayError: If an option is invalid, the model or `inputs` cannot be read, the model has no attention, or the
            maps would exceed 16 MB.
    """
    for name in options.keys() - LOADING_OPTIONS:
        valid_names = [*list(inspect.signature(plot_attention).parameters)[2:-1], *LOADING_OPTIONS]
        raise CutawayError(f"Unknown option {quote_parameter(name)}. The options are {format_list(valid_names)}.")
    raise_unless(
        scale in (None, *get_args(ColorScaleName)), f"`scale` must be 'linear', 'log' or 'fit', got {scale!r}."
    )
    raise_unless(inputs is not None, "`inputs` must be a text, token ids or an image, got None.")
    raise_unless(heads is None or layer is None or rollout, "Pass `heads` or `layer`, not both.")
    context = RunContext.from_options({**options, "data": inputs})
    with reset_torch_modes():
        network = context.load_model(model)
        head_indices, rollout_layers = select_maps(network, heads, layer, rollout)
        data = context.load_data(network, wrap_single_input(network, inputs))
        raise_unless(
            len(data) <= MAX_INPUT_COUNT, f"`inputs` has {len(data):,} items, and a view takes {MAX_INPUT_COUNT}."
        )
        check_attention_memory(network, data)
        byte_budget = MAX_VIEW_BYTES // len(data)
        with nullcontext() if neurons is None else RegisterNeurons.load(neurons).added_to(network):
            records = [
                record_attention(network, data, index, head_indices, rollout_layers, query, byte_budget)
                for index in range(len(data))
            ]
    notes = [note for notes in context.note_lists for note in notes]
    if not isinstance(data, TextDataset) and len(records[0].maps.queries) < records[0].weights.shape[-1]:
        notes.append("Only a grid of the patches can be queries. Choose fewer heads for all of them.")
    scale = scale or ("fit" if rollout else None)
    has_many_heads = heads is None or len(head_indices) > MAX_SIMULTANEOUS_HEADS
    is_grouped_by_layer = has_many_heads and len({head_layer for head_layer, _ in head_indices}) > 1
    return AttentionView(network.name, head_indices, rollout_layers, records, scale, query, notes, is_grouped_by_layer)


def select_maps(
    model: Model, heads: Sequence[str | HeadIndex] | None, layer: int | None, rollout: bool
) -> tuple[list[HeadIndex], list[int]]:
    """Returns the heads to show, and the last layer of each rollout to show."""
    attention_layers = list_attention_layers(model)
    if layer is not None:
        raise_unless(
            layer in range(-model.depth, model.depth) and layer % model.depth in attention_layers,
            f"`layer` must be a layer with attention, from {attention_layers[0]} to {attention_layers[-1]}, "
            f"got {layer!r}.",
        )
        layer %= model.depth
    if heads is None:
        heads = [] if rollout else [f"{'*' if layer is None else layer}.*"]
    elif not isinstance(heads, Sequence) or (isinstance(heads, tuple) and all(type(item) is int for item in heads)):
        heads = [heads]
    raise_unless(heads or rollout, "`heads` is empty. Name heads such as '3.0', or omit it to show all.")
    rollout_layers = [attention_layers[-1] if layer is None else layer] if rollout else []
    return list(dict.fromkeys(parse_heads(model, heads))), rollout_layers


def wrap_single_input(model: Model, inputs: Any) -> Any:
    """Returns `inputs` as a data source. A text model's string is a text, and never the name of a file or a task."""
    if model.vision:
        return inputs[None] if getattr(inputs, "ndim", None) == 3 and inputs.shape[0] <= 4 else inputs
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], int | dict):  # token ids, or a chat
        return [inputs]
    if isinstance(inputs, str) or (isinstance(inputs, tuple) and len(inputs) == 2):
        return [inputs]
    return inputs[None] if getattr(inputs, "ndim", None) == 1 else inputs


def validate_view_path(path: str | Path, overwrite: bool) -> Path:
    """Returns `path` with "~" expanded. Raises CutawayError unless a view can be saved there."""
    path = expand_user_path(path)
    raise_unless(
        get_file_format(path) in (*PAGE_FORMATS, *get_args(FigureFormat)),
        f"Cannot save a view as {path.name}: the suffix must be .html, .pdf, .png or .svg.",
    )
    require_writable_file(path, overwrite)
    return path


@dataclass(repr=False)
class AttentionView:
    """The result of `plot_attention`. It holds no reference to the model.

    Attributes:
        model_name: The model's name.
        heads: The (layer, head) of each map. Those of the rollout follow them.
        rollout_layers: The last layer of the rollout, if there is one.
        records: The maps of each input.
        scale: The initial color scale.
        query: The position of the initially pinned query.
        notes: What was truncated or left out.
        is_grouped_by_layer: The page shows one layer at a time.
    """

    model_name: str
    heads: list[HeadIndex]
    rollout_layers: list[int]
    records: list[RecordedAttention]
    scale: ColorScaleName | None = None
    query: int | None = None
    notes: list[str] = field(default_factory=list)
    is_grouped_by_layer: bool = False

    @property
    def attention(self) -> list[np.ndarray]:
        """For each input, the unrounded (map, query, key) weights. A masked key's weight is 0."""
        return [record.weights for record in self.records]

    @property
    def queries(self) -> list[list[int]]:
        """For each input, the position of each query of `attention`. Only a large view of an image omits some."""
        return [list(record.maps.queries) for record in self.records]

    @property
    def tokens(self) -> list[list[str]]:
        """For each input, its tokens. For an image, the names of those that precede its patches."""
        return [list(record.maps.tokens) for record in self.records]

    @property
    def finding(self) -> str:
        return f"Attention in {self.model_name}"

    @property
    def run(self) -> dict[str, Any]:
        return {"command": "plot_attention", "model": {"name": self.model_name}}

    @cached_property
    def sections(self) -> list[Section]:
        payload = build_attention_payload(
            [record.maps for record in self.records],
            self.heads,
            rollout_layers=self.rollout_layers,
            scale=self.scale,
            query=self.query,
            is_grouped_by_layer=self.is_grouped_by_layer,
        )
        return [Section("Attention", widget="attention_view", payload=payload)]

    def build_chart(self, width: int) -> Chart:
        titles = dict(enumerate(format_map_titles(self.heads, self.rollout_layers)))
        maps = [record.maps for record in self.records]
        return plot_attention_maps(maps, titles, width, title=self.finding, scale=self.scale, query=self.query or 0)

    def html(self) -> str:
        """Renders the view.

        Returns:
            A self-contained HTML page, which needs no network access.
        """
        return render_report([self], compact=True)

    def save(
        self, path: str | Path, *, width: float = COLUMN_WIDTH, title: str | None = None, overwrite: bool = False
    ) -> Path:
        """Saves the interactive page, or a figure of all its maps.

        Args:
            path: The file to write. Its suffix selects the format: .html, .pdf, .png or .svg.
            width: A figure's printed width in inches; one column of a paper by default.
            title: Replaces a figure's title. An empty string removes it.
            overwrite: Replace an existing file.

        Returns:
            The path of the file.

        Raises:
            CutawayError: As `save_figure` does.
        """
        path = validate_view_path(path, overwrite)
        if get_file_format(path) in PAGE_FORMATS:
            return write_page(self.html(), path)
        return save_figure(self.build_chart, path, width=width, title=title, overwrite=overwrite)

    def __repr__(self) -> str:
        return "\n".join([self.finding, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        return build_notebook_frame(self.html(), fits_content=True)
