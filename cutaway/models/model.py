"""`Model`: a hooked network plus what tracing cannot infer, namely its name, input format and output type."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cutaway.errors import (
    CutawayError,
    UnsupportedModelError,
    format_truncated_list,
    get_error_first_line,
    raise_unless,
)
from cutaway.hooks.head_order import detect_head_order
from cutaway.hooks.network import Inputs, Network
from cutaway.hooks.sweep import list_input_tensors
from cutaway.hooks.validation import outputs_match
from cutaway.models.outputs import OutputTask, get_final_operation, has_output_layer, infer_vector_task
from cutaway.models.vision import ImagePreprocessor, TokenLayout, infer_token_layout

EXAMPLE_TOKEN_COUNT = 7


@dataclass
class TextInputSpec:
    """The text input format of a model."""

    vocabulary_size: int
    context_length: int | None  # maximum number of tokens per input
    load_tokenizer: Callable[[], Any]
    pad_id: int | None = None
    example_token_count: int = EXAMPLE_TOKEN_COUNT
    has_unknown_limits: bool = False  # only a forward pass shows whether the model takes a given length

    def __post_init__(self) -> None:
        if not 0 <= (self.pad_id or 0) < self.vocabulary_size:  # configs hold -1, or an id past the embedding
            self.pad_id = None

    def make_example_inputs(self) -> dict[str, Tensor]:
        """Returns a batch of two short sequences without padding, for tracing."""
        token_count = min(self.example_token_count, self.context_length or self.example_token_count)
        ids = (self.vocabulary_size // 3 + torch.arange(2 * token_count).view(2, token_count)) % self.vocabulary_size
        ids[ids == self.pad_id] = ((self.pad_id or 0) + 1) % self.vocabulary_size
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@dataclass
class ModelSpec:
    """A library adapter's description of a module, from which a `Model` is built."""

    module: nn.Module
    example: Inputs
    forward: Callable[[Any], Tensor] | None = None
    text: TextInputSpec | None = None
    vision: ImagePreprocessor | None = None
    labels: list[str] | None = None  # a classifier's class names, in logit order
    has_head: bool | None = True  # None if only tracing can tell
    has_dummy_targets: bool = False  # `forward` passes zeros as targets
    task: OutputTask | None = None  # what the output means, if the user or the config says
    inference_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    name: str = ""
    revision: str | None = None
    notes: list[str] = field(default_factory=list)
    blocks: Sequence[str] | None = None  # module paths of the blocks, if tracing cannot infer them
    peft_model: nn.Module | None = None  # the wrapper of an activated LoRA, which `forward` calls
    default_data: str | None = None  # name of a built-in dataset that replaces the global default


def restore_batch_axis(forward: Callable[[Any], Tensor], inputs: Inputs) -> Tensor:
    """Calls `forward`, and undoes a `squeeze()` that removed the axis of a batch of one."""
    output = forward(inputs)
    return output[None] if len(list_input_tensors(inputs)[0]) == 1 and output.shape[:1] != (1,) else output


class Model(Network):
    """An instrumented network with its tokenizer or image preprocessing, as returned by `cutaway.load`.

    Args:
        spec: The module and its input format, from a library adapter.
        blocks: Module paths of the blocks, or of their list. Overrides `spec.blocks`.

    Raises:
        UnsupportedModelError: If the module fails on the example input, or cannot be instrumented.
    """

    def __init__(self, spec: ModelSpec, blocks: Sequence[str] | None = None) -> None:
        self.name, self.revision = spec.name or type(spec.module).__name__, spec.revision
        self.text, self.vision, self.labels, self.notes = spec.text, spec.vision, spec.labels, spec.notes
        self.peft_model, self.stated_task, self.is_plain = spec.peft_model, spec.task, spec.has_head is None
        self._spec, self.default_data = spec, spec.default_data
        self.load_arguments: dict[str, Any] = {}  # those of `load`, if it read a name or a path
        self.has_added_registers = False  # True inside a `with` block that adds register tokens
        self.has_dummy_targets, self.task_evidence = spec.has_dummy_targets, ""
        forward = partial(restore_batch_axis, spec.forward) if self.is_plain and spec.forward else spec.forward
        try:
            super().__init__(spec.module, spec.example, blocks or spec.blocks, forward)
            if self.is_plain:
                detect_head_order(self)
        except CutawayError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise UnsupportedModelError(
                f"{self.name} fails on the example input: {get_error_first_line(error)}"
            ) from error
        raise_unless(
            len(self.unused_layers) < self.depth,
            f"The output of {self.name} is computed before its first block. Wrap it in a module that returns the "
            "tensor to analyze.",
        )
        if self.is_plain and (
            feeding := [str(layer) for layer, block in enumerate(self.blocks) if block.feeds_later_blocks]
        ):
            self.notes.append(
                f"Blocks {format_truncated_list(feeding)} pass more than the stream to later blocks. "
                "A deletion keeps those values."
            )
        if self.unused_layers:
            self.notes.append(
                f"The output is computed before block {self.unused_layers[0]}, so later blocks have no effect."
            )
        raise_unless(
            spec.task not in ("causal", "masked") or (self.text and len(self.output_shape) == 3),
            f"`task={spec.task!r}` needs a module that takes only token ids, and returns logits for each token. "
            f"{self.name} takes {'those' if self.text else 'other tensors'}, and its output has "
            f"shape {self.output_shape}.",
        )
        self.nan_description = ""
        if self.has_nan_output:
            weights = ((name, weight) for name, weight in self.module.named_parameters() if not weight.is_meta)
            non_finite_names = [name for name, weight in weights if not weight.isfinite().all()]
            cause = (
                f": {format_truncated_list(non_finite_names)} holds values that are not finite"
                if non_finite_names
                else f" in {self.dtype}"
            )
            self.nan_description = f"{self.name} outputs NaN{cause}."

    @contextmanager
    def configure_inference(self) -> Iterator[None]:
        with super().configure_inference(), self._spec.inference_context():
            yield

    @cached_property
    def tokenizer(self) -> Any:
        """Returns the tokenizer, which is loaded on first access.

        Raises:
            CutawayError: If the model does not read text, or has no tokenizer.
        """
        if self.text is None:
            raise CutawayError(f"{self.name} does not read text.")
        return self.text.load_tokenizer()

    @cached_property
    def layout(self) -> TokenLayout:
        """Returns the positions of a vision transformer's patch, class and register tokens.

        Raises:
            UnsupportedModelError: If the model is not a vision transformer with one patch grid in all blocks.
        """
        return infer_token_layout(self, self.vision, self.name)

    def validate_no_added_registers(self) -> None:
        raise_unless(
            not self.has_added_registers,
            f"{self.name} already has added registers from an enclosing `with` block. Exit that block first.",
        )

    def validate_image_size(self, inputs: Mapping[str, Tensor]) -> None:
        """Raises CutawayError unless the images in `inputs` have the shape that the model was loaded for.

        Code that maps tokens to image positions needs this: another shape may give as many tokens on a different grid.
        """
        if self.vision and isinstance(self.example, Mapping):
            actual, expected = (tuple(images["pixel_values"].shape[1:]) for images in (inputs, self.example))
            raise_unless(
                actual == expected,
                f"The images have shape {actual}, but the model was loaded for {expected}. Pass `image_size`.",
            )

    @cached_property
    def task(self) -> OutputTask | None:
        """Returns what the output means, or None if nothing in the model shows it and `task` was not given."""
        if self.stated_task:
            return self.stated_task
        shape, is_plain = self.output_shape, self.is_plain
        if not (has_output_layer(self) if is_plain else self._spec.has_head):
            return "features"
        if self.text and len(shape) == 3 and shape[-1] >= self.text.vocabulary_size:
            return "causal" if self.is_causal else "masked"
        if is_plain and self.text and len(shape) == 3:
            return None  # logits over a part of the vocabulary, a tagger's classes, or values
        if len(shape) > 2 or (len(shape) < 2 and not is_plain):
            return "features"
        if not is_plain or self.predicts_last_position:
            return "classifier"
        task, self.task_evidence = infer_vector_task(self, reads_images=self.vision is not None)
        return None if task == "classifier" and torch.Size(shape[1:]).numel() == 1 else task

    @property
    def predicts_last_position(self) -> bool:
        """Returns whether the output is one vector of logits over the vocabulary for each input."""
        return bool(self.is_plain and self.text and self.output_shape[1:] == (self.text.vocabulary_size,))

    def convert_to_logits(self, output: Tensor) -> Tensor:
        """Inverts a final softmax or sigmoid, for a module that returns probabilities."""
        operation = get_final_operation(self.readout_operations)
        if operation not in ("softmax", "sigmoid") or self.task in ("regression", "features"):
            return output
        output, limits = output.float(), torch.finfo(torch.float32)
        return output.clamp(min=limits.tiny).log() if operation == "softmax" else output.logit(limits.eps)

    def move_to_device(self, inputs: Any) -> Any:
        """Returns `inputs` as tensors on `device`. A text, a list of texts and lists of token ids are accepted too."""
        return super().move_to_device(self._encode_inputs(inputs) if isinstance(inputs, str | list) else inputs)

    def _encode_inputs(self, inputs: str | list[Any]) -> dict[str, Tensor]:
        """Tokenizes texts, or takes token ids, and pads them on the right."""
        if self.text is None or not inputs:
            raise CutawayError(f"{self.name} takes a tensor or a mapping of tensors here, got {inputs!r:.60}.")
        items = [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
        id_lists = self.tokenizer(items, verbose=False)["input_ids"] if isinstance(items[0], str) else items
        rows = [torch.as_tensor(ids, dtype=torch.long) for ids in id_lists]
        self.validate_token_ids(int(torch.cat(rows).max()), lengths := {len(row) for row in rows})
        raise_unless(
            len(lengths) == 1 or self.is_padding_invariant,
            f"Padding changes the output of {self.name}, so pass one input at a time, or inputs of equal length.",
        )
        return {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=self.text.pad_id or 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        }

    def validate_token_ids(self, max_token_id: int, token_counts: Collection[int]) -> None:
        """Raises CutawayError unless the model takes ids up to `max_token_id`, in inputs of `token_counts` tokens."""
        assert self.text
        raise_unless(
            max_token_id < self.text.vocabulary_size,
            f"The inputs have token id {max_token_id}, but {self.name} has {self.text.vocabulary_size} tokens. "
            "Check that `tokenizer` and `data` match the model.",
        )
        raise_unless(
            max(token_counts) <= (self.text.context_length or max(token_counts)),
            f"An input has {max(token_counts):,} tokens, more than the model's context of {self.text.context_length}.",
        )
        for token_count in {min(token_counts), max(token_counts)} if self.text.has_unknown_limits else ():
            try:
                with self.suspend_hooks():
                    self({"input_ids": torch.zeros(1, token_count, dtype=torch.long)})
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                raise CutawayError(
                    f"{self.name} fails on an input of {token_count:,} tokens: {get_error_first_line(error)}. It works "
                    f"on {self.text.example_token_count}. Pass inputs of a length that it takes, or set `max_length`."
                ) from error

    @cached_property
    def is_causal(self) -> bool:
        """Returns whether attention is causal, measured by changing the last token and comparing earlier positions."""
        if self.text is None:
            return False
        inputs = self.text.make_example_inputs()
        first_ids, second_ids = inputs["input_ids"]
        second_ids[:-1] = first_ids[:-1]
        if second_ids[-1] == first_ids[-1]:  # the vocabulary size divides the length
            second_ids[-1] = (first_ids[-1] + 1) % self.text.vocabulary_size
        with self.suspend_hooks():
            for layer in reversed(range(self.depth)):  # a diverged model's last blocks give NaN
                first, second = self(inputs, stop=layer).float()
                if (difference := (first - second).abs().amax(-1)).isfinite().all():
                    return bool(difference[:-1].max() <= 1e-5 * difference[-1])
        return any(getattr(submodule, "is_causal", False) is True for submodule in self.module.modules())

    @cached_property
    def is_padding_invariant(self) -> bool:
        """Returns whether padding leaves a text's output unchanged. If not, only texts of equal length are batched."""
        if self.text is None:
            return True
        padded = self.text.make_example_inputs()
        unpadded = {name: value[1:, :-3].clone() for name, value in padded.items()}
        padded["input_ids"][1, -3:], padded["attention_mask"][1, -3:] = self.text.pad_id or 0, 0
        try:
            with self.suspend_hooks():
                expected = self(unpadded)
                with self.hooks({"*": lambda value, site: value}):
                    output = self(padded)[1:]
                    output = output[:, : expected.shape[1]] if output.ndim > 2 else output
        except (RuntimeError, ValueError, IndexError):
            return False
        return outputs_match(output, expected, self.dtype, 1e-4)

    def get_metadata(self) -> dict[str, Any]:
        """Returns the model's entry in run.json, which the report also shows."""
        return {
            "name": self.name,
            "revision": self.revision,
            "class": type(self.module).__name__,
            "blocks": self.depth,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "preprocessing": self.vision.description if self.vision else None,
        }

    def __repr__(self) -> str:
        kinds = (site.kind for name, site in self.sites.items() if name.startswith(f"blocks.{self.depth - 1}."))
        return f"<Model {self.name}: {self.depth} blocks, each with {', '.join(kinds)}>"
