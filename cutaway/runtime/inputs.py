"""Reading a data source in the form that a given model takes: texts, images or tensors."""

from typing import Any

from torch import Tensor

from cutaway.data.batching import InputDataset
from cutaway.data.images import read_images
from cutaway.data.rows import normalize_column_name
from cutaway.data.samples import Samples, load_array_file, read_samples, stack_rows
from cutaway.data.tensors import TensorInputDataset
from cutaway.data.text_sources import TEXT_COLUMNS
from cutaway.data.texts import DEFAULT_WINDOW_SIZE, TextDataset, get_special_token_ids, read_texts
from cutaway.data.token_ids import TOKEN_KEYS, TokenLabeler, build_token_dataset, shift_labels
from cutaway.errors import CutawayError, format_truncated_list, raise_unless
from cutaway.models.model import Model
from cutaway.runtime.config import TEXT_OPTIONS, TOKEN_ID_OPTIONS, DataConfig

SAMPLING_OPTIONS = ("count", "seed", "label_column", "split")


def read_inputs(
    model: Model, source: Any, config: DataConfig, *, default_task: str = "prose", windows: bool = False
) -> InputDataset:
    """Reads `source`, batched for the device and memory footprint of `model`. See `RunContext.load_data`."""
    for name in config.to_kwargs(*(TEXT_OPTIONS if model.vision else ["image_column"])):
        raise CutawayError(f"`{name}` does not apply to the inputs of {model.name}.")
    source = model.default_data if source is None else source
    data: InputDataset
    if samples := _read_numeric_source(model, source, config):
        data = _build_numeric_dataset(model, samples, config)
        data.labels = samples.labels
    elif model.vision:
        raise_unless(not model.vision.error_message, model.vision.error_message)
        data = read_images(source, model.vision.transform, **config.to_kwargs("image_column", *SAMPLING_OPTIONS))
    else:
        data = _read_text_inputs(model, source, config, default_task, windows)
    data.device, data.memory_estimator = model.device, model.memory_estimator
    return data


def read_example(source: Any) -> Tensor | dict[str, Tensor] | None:
    """Returns a small batch of `source` to trace a module on, or None if `source` does not hold numbers."""
    if not (samples := read_samples(load_array_file(source), count=2)):
        return None
    first_rows = samples.main_input
    if (
        (len(samples.inputs) == 1 or "input_ids" in samples.inputs)
        and first_rows[0].ndim == 1
        and not first_rows[0].is_floating_point()
    ):
        return first_rows[0][None, :DEFAULT_WINDOW_SIZE].long()
    return samples.stack_inputs()


def find_tokenizer(model: Model) -> Any:
    """Returns the tokenizer of `model`, or None if it has none."""
    try:
        return model.tokenizer
    except CutawayError:
        return None


def _read_numeric_source(model: Model, source: Any, config: DataConfig) -> Samples | None:
    """Returns the inputs in `source` if they are numbers. A table with texts too is read as texts, if it can be."""
    columns = {normalize_column_name(str(name)) for name in getattr(source, "column_names", None) or ()}
    if (config.text_column or not columns.isdisjoint(TEXT_COLUMNS)) and columns and find_tokenizer(model):
        return None
    return read_samples(load_array_file(source), config.count, config.seed)


def _build_numeric_dataset(model: Model, samples: Samples, config: DataConfig) -> InputDataset:
    tokenizer = find_tokenizer(model)
    special_ids = [*(config.special_ids or ()), *(get_special_token_ids(tokenizer) if tokenizer else ())]
    # Further arguments, such as position ids, may be of any shape, so they cannot be padded.
    other_keys = [name for name, rows in samples.inputs.items() if rows[0].ndim and name not in TOKEN_KEYS]
    raise_unless(
        not (other_keys and model.text and model.is_plain),
        f"`data` has the keys {other_keys}, but token ids take only {', '.join(TOKEN_KEYS[1:])} and labels.",
    )
    if not model.text or other_keys:
        for name in config.to_kwargs("max_length", *TOKEN_ID_OPTIONS[bool(model.text) :]):
            raise CutawayError(f"`{name}` does not apply to the tensors given.")
        input_name = "input" if isinstance(model.example, Tensor) else next(iter(model.example))
        targets = None if samples.targets is None else stack_rows("target", samples.targets).cpu()
        tensors = TensorInputDataset(samples.stack_inputs(), targets, input_name, samples.source_indices)
        tensors.special_ids = special_ids
        return tensors
    labels: Any = config.token_labels
    if labels is not None or tokenizer is None:
        tokenizer = TokenLabeler(str if labels is None else labels if callable(labels) else labels.__getitem__)
    dataset = build_token_dataset(samples, tokenizer, special_ids, model.text.context_length, config.max_length)
    if samples.target_key == "labels" and dataset.token_targets is not None and model.task == "causal":
        dataset.token_targets = shift_labels(dataset)
    return _fit_to_model(dataset, model)


def _fit_to_model(texts: TextDataset, model: Model) -> TextDataset:
    """Checks that `model` takes the tokens of `texts`, and sets how they are padded."""
    assert model.text
    token_counts = {row.shape[1] for row in texts.token_rows}
    model.validate_token_ids(max(int(row[0].max()) for row in texts.token_rows), token_counts)
    texts.pad_id = model.text.pad_id or 0
    texts.allows_padding = len(token_counts) == 1 or model.is_padding_invariant
    return texts


def _read_text_inputs(model: Model, source: Any, config: DataConfig, default_task: str, windows: bool) -> TextDataset:
    if model.text is None:
        raise CutawayError(
            f"{model.name} reads neither text nor images. In Python, pass data=inputs or data=(inputs, targets)."
        )
    for name in config.to_kwargs(*TOKEN_ID_OPTIONS):
        raise CutawayError(f"`{name}` applies only if `data` holds token ids.")
    options = config.to_kwargs(*TEXT_OPTIONS, *SAMPLING_OPTIONS)
    has_text_labels = len(model.output_shape) < 3 and model.task != "features"
    if windows and has_text_labels:  # a label belongs to a whole text, not to each of its windows
        windows, options = False, {"max_length": model.text.context_length} | options
    windows = windows or (source is None and not options.get("max_length"))  # the default task must always fit
    source = default_task if source is None else source
    texts = read_texts(source, model.tokenizer, context=model.text.context_length, windows=windows, **options)
    raise_unless(
        not (texts.unused_columns and has_text_labels),
        f"{texts.source} has additional text columns: {format_truncated_list(texts.unused_columns)}. "
        "A classifier may expect sentence pairs. Pass `text_column`, and for pairs also `pair_column`.",
    )
    return _fit_to_model(texts, model)


def tokenize_for_model(model: Model, items: list[Any], max_length: int | None = None) -> TextDataset:
    """Tokenizes `items` for `model`. A text of more than `max_length` tokens is split into windows."""
    texts = read_inputs(model, items, DataConfig(max_length=max_length), windows=True)
    assert isinstance(texts, TextDataset)
    return texts
