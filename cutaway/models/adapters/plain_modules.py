"""The adapter for a module from no known library: it finds out by trial how the module is called."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cutaway.errors import CutawayError, UnsupportedModelError, get_error_first_line
from cutaway.hooks.manager import disable_shortcuts, list_shortcut_modules
from cutaway.hooks.network import eval_mode
from cutaway.hooks.outputs import call_module, extract_output_tensor
from cutaway.hooks.stacking import Inputs
from cutaway.models.adapters.image_libraries import build_image_model_spec
from cutaway.models.model import EXAMPLE_TOKEN_COUNT, ModelSpec, TextInputSpec
from cutaway.models.vision import ImagePreprocessor

TOKENIZER_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids")
PADDING_MASK_NAMES = ("src_key_padding_mask", "key_padding_mask")  # torch's names for a mask that is true on padding
TARGET_NAMES = ("targets", "target", "labels", "y")
START_POSITION_NAMES = ("start_pos", "start_position", "past_length")
CALL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError, AssertionError)


def adapt_plain_module(
    module: nn.Module, tokenizer: Any, vision: ImagePreprocessor | None, example: Inputs | None
) -> ModelSpec:
    """Describes `module` as a model of images, of tokens or of other tensors.

    Raises:
        UnsupportedModelError: If no way to call it is found.
    """
    is_image = isinstance(example, Tensor) and example.ndim == 4 and example.shape[1] in (1, 3)
    if isinstance(example, Tensor) and is_image and example.is_floating_point():
        vision = vision or build_placeholder_preprocessor(example.shape[1:])
    if vision:
        return replace(build_image_model_spec(module, vision), has_head=None)
    is_tokenized = isinstance(example, Mapping) and example.keys() <= set(TOKENIZER_OUTPUTS)
    token_ids = example.get("input_ids") if isinstance(example, Mapping) and is_tokenized else example
    is_text = isinstance(token_ids, Tensor) and token_ids.ndim == 2 and token_ids.dtype in (torch.int64, torch.int32)
    if example is None or tokenizer is not None or is_text:
        token_count = token_ids.shape[1] if isinstance(token_ids, Tensor) and is_text else None
        try:
            return adapt_token_module(module, tokenizer, token_count)
        except UnsupportedModelError:
            if example is None or tokenizer is not None:
                raise
    assert example is not None

    constants = {}
    if isinstance(example, Mapping):
        constants = {name: value for name, value in example.items() if not isinstance(value, Tensor)}
        example = {name: value for name, value in example.items() if name not in constants}

    def forward(inputs: Any) -> Tensor:
        if isinstance(example, Tensor):
            return call_module(module, inputs if isinstance(inputs, Tensor) else next(iter(inputs.values())))
        return call_module(module, inputs if isinstance(inputs, Tensor) else constants | dict(inputs))

    if isinstance(example, Tensor) and example.ndim == 3 and example.is_floating_point():
        reject_sequence_first_inputs(module, example)
    return ModelSpec(module, example, forward, has_head=None)


def reject_sequence_first_inputs(module: nn.Module, example: Tensor) -> None:
    """Raises UnsupportedModelError if `module` mixes its input along axis 0, and not along axis 1."""
    weight = next(module.parameters(), example)
    inputs = example[:1].to(weight).repeat(2, 1, 1)
    changed_inputs = inputs.clone()
    changed_inputs[0, 0] += torch.linspace(1, 2, inputs.shape[2]).to(inputs)
    try:
        with run_trial(module):
            output, changed_output = call_module(module, inputs), call_module(module, changed_inputs)
    except CALL_ERRORS:  # tracing reports a failure on the example itself
        return
    is_unchanged = torch.isclose(output, changed_output, 1e-3, 1e-5, equal_nan=True)
    has_token_outputs = output.shape[:2] == inputs.shape[:2]
    pools_axis_0 = output.shape[:1] == inputs.shape[1:2] != (2,)
    if pools_axis_0 or (has_token_outputs and is_unchanged[:, 1:].all() and not is_unchanged[1].all()):
        raise UnsupportedModelError(
            f"{type(module).__name__} takes (token, batch, width) inputs, but `data` and `example` must have the batch "
            "on axis 0. Wrap it in a module that transposes its input and its output."
        )


def build_placeholder_preprocessor(shape: torch.Size) -> ImagePreprocessor:
    """Returns a preprocessor that gives tensors of `shape`, for a module whose images come as tensors."""

    def convert_image(image: Image.Image) -> Tensor:
        pixels = torch.tensor(bytearray(image.convert("RGB").tobytes())).view(image.height, image.width, 3)
        return F.interpolate(pixels.permute(2, 0, 1)[None, : shape[0]] / 255, shape[1:])[0]

    message = "The model was loaded from an example tensor, so it cannot read image files. Pass `transform`."
    return ImagePreprocessor(convert_image, f"tensors of shape {tuple(shape)}, as given", message)


@dataclass(frozen=True)
class TokenCall:
    """One way to call a module on token ids. It takes batch-first inputs, and gives a batch-first output.

    Attributes:
        module: The module.
        takes_mapping: Pass the tokenizer's outputs as one dict.
        is_sequence_first: Pass the ids as (token, batch).
        target_name: The parameter to pass placeholder targets to, without which the module computes logits for the last
            position only.
    """

    module: nn.Module
    takes_mapping: bool = False
    is_sequence_first: bool = False
    target_name: str | None = None

    def __call__(self, inputs: Inputs) -> Tensor:
        fields = {"input_ids": inputs} if isinstance(inputs, Tensor) else dict(inputs)
        ids = fields["input_ids"]
        fields = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)} | fields
        parameters = inspect.signature(self.module.forward).parameters
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        kwargs: dict[str, Any] = {
            name: fields[name]
            for name in TOKENIZER_OUTPUTS[1:]
            if name in parameters or (has_var_keyword and isinstance(inputs, Mapping) and name in inputs)
        }
        # An optional mask is left to its default, which may be computed from the ids. Such inputs are not padded.
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        kwargs |= dict.fromkeys(required.intersection(PADDING_MASK_NAMES), fields["attention_mask"] == 0)
        kwargs |= dict.fromkeys(required.intersection(START_POSITION_NAMES), 0)
        first_argument = ids.T.contiguous() if self.is_sequence_first else ids
        target_names = required.intersection(TARGET_NAMES).union(filter(None, [self.target_name]))
        kwargs |= {name: torch.zeros_like(first_argument) for name in target_names}
        if self.takes_mapping:
            output = self.module(fields)
        elif any(item.kind not in (item.KEYWORD_ONLY, item.VAR_KEYWORD) for item in parameters.values()):
            output = self.module(first_argument, **kwargs)
        else:
            output = self.module(input_ids=first_argument, **kwargs)
        return self.reshape_output(extract_output_tensor(output), *ids.shape)

    def reshape_output(self, output: Tensor, batch_size: int, token_count: int) -> Tensor:
        """Returns `output` as (batch, token, width), or as (batch, width) if it has one position."""
        if output.ndim == 2 and token_count > 1 and len(output) == batch_size * token_count:
            output = output.unflatten(0, (-1, batch_size) if self.is_sequence_first else (batch_size, -1))
        if output.ndim == 3 and self.is_sequence_first and output.shape[1] == batch_size:
            output = output.transpose(0, 1)
        return output[:, 0] if output.ndim == 3 and output.shape[1] == 1 < token_count else output


def adapt_token_module(module: nn.Module, tokenizer: Any, token_count: int | None) -> ModelSpec:
    """Describes a module that takes token ids. `token_count` is tried too, in case it takes only that length."""
    name, first_error = type(module).__name__, None
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), torch.device("cpu"))
    lengths = dict.fromkeys([EXAMPLE_TOKEN_COUNT, token_count or EXAMPLE_TOKEN_COUNT, 4, 3])
    expects_batch = "batch" in inspect.signature(module.forward).parameters
    for length, takes_mapping, is_sequence_first in product(lengths, (expects_batch, not expects_batch), (False, True)):
        call = TokenCall(module, takes_mapping, is_sequence_first)
        # Only ids 0 and 1 are sure to be valid. The batch size differs from every length, to tell the axes apart.
        ids = (torch.arange((5 if length == 2 else 2) * length, device=device).view(-1, length) % 3 == 0).long()
        try:
            with run_trial(module):
                with TableWatcher(module, ids) as watcher:
                    output = call(ids)
                changed_output = call(torch.cat([1 - ids[:1], ids[1:]]))
                if output.shape[:1] != ids.shape[:1] or not torch.allclose(
                    output[1:], changed_output[1:], 1e-2, 1e-4, equal_nan=True
                ):
                    raise ValueError(f"its output of shape {tuple(output.shape)} does not have one row for each input")
                call = request_all_positions(call, ids, output)
        except CALL_ERRORS as error:
            first_error = first_error or error
            continue
        if watcher.vocabulary_size or hasattr(tokenizer, "__len__"):
            limits = [limit for limit in (watcher.context_length, getattr(tokenizer, "model_max_length", 0)) if limit]
            text = TextInputSpec(
                watcher.vocabulary_size or len(tokenizer),
                min((limit for limit in limits if limit < 1e9), default=None),
                build_tokenizer_loader(name, tokenizer),
                example_token_count=length,
                has_unknown_limits=watcher.context_length is None or length != EXAMPLE_TOKEN_COUNT,
            )
            return ModelSpec(
                module,
                text.make_example_inputs(),
                call,
                text=text,
                has_head=None,
                has_dummy_targets=bool(call.target_name),
            )
        first_error = first_error or ValueError("it does not look the ids up in an embedding table")
    raise UnsupportedModelError(
        f"{name} is not from a supported library, and {name}.forward{inspect.signature(module.forward)} fails on token "
        f"ids of shape (batch, token): {get_error_first_line(first_error or ValueError())}. If it reads images, pass "
        "`transform`. Otherwise pass tensors as `data`, or one small input as `example`: a tensor or a dict of keyword "
        "arguments, with the batch on axis 0. If it needs a mask, wrap it in a module that builds one from the ids."
    ) from first_error


def request_all_positions(call: TokenCall, ids: Tensor, output: Tensor) -> TokenCall:
    """Returns a call that also passes targets, if that makes the module extend `output` to every position."""
    parameters = inspect.signature(call.module.forward).parameters
    for name in (name for name in TARGET_NAMES if name in parameters and output.ndim == 2):
        with suppress(*CALL_ERRORS):
            logits = (extended_call := replace(call, target_name=name))(ids)
            if logits.shape[:-1] == ids.shape and torch.allclose(logits[:, -1], output, 1e-2, 1e-3, equal_nan=True):
                return extended_call
    return call


def build_tokenizer_loader(model_name: str, tokenizer: Any) -> Callable[[], Any]:
    def load_tokenizer() -> Any:
        if tokenizer is None:
            raise CutawayError(f"{model_name} has no tokenizer. Pass token ids as `data`, or pass `tokenizer`.")
        return tokenizer

    return load_tokenizer


@contextmanager
def run_trial(module: nn.Module) -> Iterator[None]:
    """Runs `module` eagerly, in evaluation mode and without gradients."""
    with eval_mode(module), disable_shortcuts(list_shortcut_modules(module)), torch.no_grad():
        yield


class TableWatcher(TorchFunctionMode):
    """Finds the vocabulary size and the context length from the tables that a forward pass on `ids` indexes."""

    def __init__(self, module: nn.Module, ids: Tensor) -> None:
        super().__init__()
        self.sorted_ids, self.token_count = ids.flatten().sort().values.tolist(), ids.shape[1]
        self.table_ids = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self.vocabulary_size: int | None = None
        self.context_length: int | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "embedding" and len(args) > 1:
            self.record_lookup(args[0], len(args[1]))
        elif name == "one_hot":
            self.record_lookup(args[0], kwargs.get("num_classes", args[-1]))
        elif name == "__getitem__" and id(args[0]) in self.table_ids:
            indices = [index for index in (args[1] if isinstance(args[1], tuple) else args[1:]) if index is not None]
            for index, size in zip(indices, args[0].shape, strict=False):
                if index is Ellipsis:
                    break
                self.record_lookup(index, size)
        return function(*args, **kwargs)

    def record_lookup(self, index: Any, size: Any) -> None:
        """Records that `index` selects from `size` entries. Raises IndexError where a GPU would abort the process."""
        if isinstance(index, slice) and not index.start and index.stop == self.token_count:
            self.context_length = min(self.context_length or size, size)
        elif isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32) and isinstance(size, int):
            values = index.flatten().sort().values.tolist()
            if values and values[-1] >= size > 0:
                raise IndexError(f"index {values[-1]} is out of range for a table of {size} entries")
            if values == self.sorted_ids:
                self.vocabulary_size = self.vocabulary_size or max(size, 0)
            elif (
                values
                and values[0] >= 0
                and sorted(set(values)) == list(range(values[0], values[0] + self.token_count))
            ):
                self.context_length = min(self.context_length or size, size - values[0])
