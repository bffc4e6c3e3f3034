"""Test-time and learnable register tokens for a vision transformer that was trained without registers."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from cutaway.errors import CutawayError, UnsupportedModelError, get_error_first_line, raise_unless
from cutaway.files import expand_user_path
from cutaway.hooks.manager import HookCallback
from cutaway.hooks.sites import NEURONS, RESID_POST, RESID_PRE, SCORES, Site
from cutaway.hooks.validation import outputs_match
from cutaway.models.loading import load
from cutaway.models.model import Model

# Maps each layer to the added tokens' (batch, token, width) output in the latest forward pass.
RegisterStates = dict[int, Tensor]

_validated_models: WeakSet[Model] = WeakSet()  # the models that have passed `validate_token_insertion`


class Neuron(NamedTuple):
    layer: int
    number: int
    sign: int = 1  # -1 for a gated MLP's neuron that causes outliers through large negative activations


class RegisterNeurons:
    """The MLP neurons that cause a model's high-norm patches, which a test-time register can take over.

    Args:
        neurons: (layer, number) or (layer, number, sign) for each neuron. `number` is its index in the MLP.
        found_in: `describe_mlps` of the source model. A model with other MLP widths is then rejected.
    """

    def __init__(self, neurons: Iterable[Sequence[int]], found_in: Mapping[str, Any] | None = None) -> None:
        self.neurons = [Neuron(*map(int, neuron)) for neuron in neurons]
        self.found_in = dict(found_in or {})

    def __len__(self) -> int:
        return len(self.neurons)

    def __repr__(self) -> str:
        return f"RegisterNeurons({[tuple(neuron) for neuron in self.neurons]})"

    def to_json(self) -> dict[str, Any]:
        return {"found_in": self.found_in, "neurons": [neuron._asdict() for neuron in self.neurons]}

    def save(self, file: str | Path) -> None:
        """Writes the neurons as JSON that `load` reads.

        Args:
            file: The output path.
        """
        expand_user_path(file).write_text(json.dumps(self.to_json(), indent=1), encoding="utf-8")

    @classmethod
    def load(cls, source: Any) -> Self:
        """Loads saved register neurons.

        Args:
            source: A `neurons.json` file, or the run directory or `Result` of `cutaway registers`.

        Returns:
            The neurons; `source` itself if it already is a `RegisterNeurons`.

        Raises:
            CutawayError: If `source` cannot be read, or its run selected no neurons.
        """
        if isinstance(source, cls):
            return source
        try:
            if hasattr(source, "examples"):
                raise_unless("neurons" in source.examples, "The run selected no register neurons.")
                saved = source.examples["neurons"]
            else:
                path = expand_user_path(source)
                saved = json.loads((path / "neurons.json" if path.is_dir() else path).read_bytes())
            return cls([Neuron(**neuron) for neuron in saved["neurons"]], saved.get("found_in"))
        except CutawayError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CutawayError(
                f"Cannot read register neurons from {source}: {get_error_first_line(error)}. "
                "Give the neurons.json that `cutaway registers` writes."
            ) from error

    def validate_model(self, model: Model) -> None:
        """Raises CutawayError if `model`'s MLP widths show that these neurons come from another model."""
        widths = get_mlp_widths(model)
        raise_unless(
            self.found_in.get("widths", widths) == widths,
            f"These neurons were found in {self.found_in.get('name')}, whose MLP widths differ from those of "
            f"{model.name}. Run `cutaway registers` on this model.",
        )
        for layer, number, sign in self.neurons:
            is_valid = 0 <= layer < len(widths) and 0 <= number < widths[layer] and sign in (1, -1)
            raise_unless(is_valid, f"{model.name} has no neuron {number} (sign {sign}) in block {layer}.")

    def added_to(self, model: Model | nn.Module) -> AbstractContextManager[RegisterStates]:
        """Returns a context manager that adds a test-time register to `model`: one token, initialized to zero.

        Each neuron is zeroed in the image's tokens, and set in the new token to its peak activation in that image.

        Args:
            model: A vision transformer.

        Returns:
            A context manager. It yields a dict from each layer to the register's (batch, 1, width) output in the latest
            forward pass.

        Raises:
            CutawayError: If the neurons do not fit `model`; on entry, if `model` cannot take an added token.
        """
        loaded_model = load(model)
        self.validate_model(loaded_model)
        position = loaded_model.layout.prefix

        def redirect_activations(activations: Tensor, site: Site) -> Tensor:
            layer_neurons = [neuron for neuron in self.neurons if neuron.layer == site.layer]
            neuron_indices = [neuron.number for neuron in layer_neurons]
            signs = activations.new_tensor([neuron.sign for neuron in layer_neurons])
            image_activations = remove_tokens(activations[..., neuron_indices], position, 1)
            edited = activations.clone()
            edited[..., neuron_indices] = 0
            edited[:, position, neuron_indices] = (image_activations * signs).amax(1) * signs
            return edited

        edits = {f"blocks.{neuron.layer}.{NEURONS}": redirect_activations for neuron in self.neurons}
        return insert_register_tokens(loaded_model, torch.zeros(1, get_stream_width(loaded_model)), edits)


class LearnableRegisters(nn.Module):
    """Register tokens to fine-tune together with a model. They are this module's only parameter, `tokens`.

    Args:
        model: The vision transformer, which determines the tokens' width and device.
        count: Number of tokens.
        seed: Seed of their random initialization.

    Raises:
        CutawayError: If `count` is not between 1 and 4096.
    """

    def __init__(self, model: Model | nn.Module, count: int = 4, *, seed: int = 0) -> None:
        super().__init__()
        raise_unless(0 < count <= 4096, f"`count` must be between 1 and 4096, got {count}.")
        loaded_model = load(model)
        # Random initialization breaks symmetry: identical tokens would always get identical gradients.
        noise = torch.randn(count, get_stream_width(loaded_model), generator=torch.Generator().manual_seed(seed))
        self.tokens = nn.Parameter(0.02 * noise.to(loaded_model.device))

    def added_to(self, model: Model | nn.Module, *, in_stream: bool = False) -> AbstractContextManager[RegisterStates]:
        """Returns a context manager that adds these tokens to `model`.

        Args:
            model: A vision transformer.
            in_stream: Leave the tokens in the hidden states from the first block to the last. Gradient checkpointing
                requires this.

        Returns:
            A context manager. It yields a dict from layer to the tokens' (batch, count, width) output in the latest
            forward pass. With `in_stream`, the dict has only the last layer.

        Raises:
            CutawayError: On entry, if `model` has another width or cannot take added tokens.
        """
        return insert_register_tokens(load(model), self.tokens, {}, in_stream)


@contextmanager
def insert_register_tokens(
    model: Model, tokens: Tensor, edits: Mapping[str, HookCallback], in_stream: bool = False
) -> Iterator[RegisterStates]:
    """Inserts the (token, width) `tokens` just before each image's patches, where trained registers would be.

    Unless `in_stream` is set, they are removed after each block and reinserted before the next, so that hidden states,
    dense heads and pooling get the token count that they expect. `edits` are additional hooks.
    """
    width = get_stream_width(model)
    raise_unless(
        tokens.shape[1] == width,
        f"The register tokens have width {tokens.shape[1]}, but {model.name} has width {width}.",
    )
    model.validate_no_added_registers()
    if model not in _validated_models:
        validate_token_insertion(model)
        _validated_models.add(model)
    position, register_states = model.layout.prefix, RegisterStates()

    def insert_registers(hidden_states: Tensor, site: Site) -> Tensor:
        raise_unless(
            in_stream or torch._C._current_graph_task_id() < 0,
            "Gradient checkpointing reruns blocks. Use `LearnableRegisters.added_to(..., in_stream=True)`.",
        )
        if site.layer == 0 or model.is_replaying:
            register_states.clear()
        registers = (
            next(reversed(register_states.values()), tokens).to(hidden_states).expand(len(hidden_states), -1, -1)
        )
        return torch.cat([hidden_states[:, :position], registers, hidden_states[:, position:]], 1)

    def extract_registers(hidden_states: Tensor, site: Site) -> Tensor:
        raise_unless(not model.is_replaying, "Blocks cannot be deleted, reordered or swept while registers are added.")
        register_states[site.layer or 0] = hidden_states[:, position : position + len(tokens)].clone()
        return remove_tokens(hidden_states, position, len(tokens))

    first_layer, last_layer = (0, model.depth - 1) if in_stream else ("*", "*")
    boundary_hooks = {
        f"blocks.{first_layer}.{RESID_PRE}": insert_registers,
        f"blocks.{last_layer}.{RESID_POST}": extract_registers,
    }
    model.has_added_registers = True
    try:
        with model.hooks({**boundary_hooks, **edits}, optional=True):
            yield register_states
    finally:
        model.has_added_registers = False


def validate_token_insertion(model: Model) -> None:
    """Raises UnsupportedModelError if inserting a token that is masked from attention changes block 0's output.

    Rotary and relative position encodings can fail this check.
    """
    position = model.layout.prefix

    def insert_zero_token(hidden_states: Tensor, site: Site) -> Tensor:
        return torch.cat(
            [hidden_states[:, :position], torch.zeros_like(hidden_states[:, :1]), hidden_states[:, position:]], 1
        )

    def mask_inserted_token(scores: Tensor, site: Site) -> Tensor:
        return scores.index_fill(-1, torch.tensor(position, device=scores.device), -torch.inf)

    error_prefix = f"{model.name} cannot take an added token, since its blocks depend on token positions"
    with model.suspend_hooks():
        expected = model(model.example, stop=0)
        try:
            with model.hooks({f"blocks.0.{RESID_PRE}": insert_zero_token, f"blocks.0.{SCORES}": mask_inserted_token}):
                actual = remove_tokens(model(model.example, stop=0), position, 1)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise UnsupportedModelError(f"{error_prefix}: {get_error_first_line(error)}") from error
    if not outputs_match(actual, expected, model.dtype):
        raise UnsupportedModelError(f"{error_prefix}.")


def remove_tokens(hidden_states: Tensor, start: int, count: int) -> Tensor:
    return torch.cat([hidden_states[:, :start], hidden_states[:, start + count :]], 1)


def get_stream_width(model: Model) -> int:
    return model.blocks[0].input_shape[-1]


def get_mlp_widths(model: Model) -> list[int]:
    """Returns the number of MLP neurons in each block."""
    widths = [block.neuron_count for block in model.blocks]
    if not all(widths):
        raise UnsupportedModelError(f"{model.name} has blocks without a standard MLP, so it has no register neurons.")
    return widths


def describe_mlps(model: Model) -> dict[str, Any]:
    """Returns the model's name and MLP widths, for `RegisterNeurons.found_in`."""
    return {"name": model.name, "widths": get_mlp_widths(model)}
