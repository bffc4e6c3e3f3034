"""Calls a module, and extracts the one tensor to analyze from whatever it returns."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from cutaway.errors import UnsupportedModelError
from cutaway.hooks.stacking import Inputs


def call_module(module: nn.Module, inputs: Inputs) -> Tensor:
    return extract_output_tensor(module(inputs) if isinstance(inputs, Tensor) else module(**inputs))


def extract_output_tensor(output: Any) -> Tensor:
    """Returns the logits in a model's `output`, the last of a backbone's feature maps, or else its first tensor."""
    while not isinstance(output, Tensor):
        if isinstance(output, Mapping) and (names := output.keys() & {"logits", "prediction_logits"}):
            output = output[min(names)]
        elif isinstance(output, Mapping) and type(output) not in (dict, OrderedDict) and output:
            output = next(iter(output.values()))  # transformers puts the main output first
        elif getattr(output, "logits", None) is not None:
            output = output.logits
        elif isinstance(output, Mapping | tuple | list) and output:
            values = list(output.values() if isinstance(output, Mapping) else output)
            is_pyramid = all(isinstance(value, Tensor) and value.ndim == 4 for value in values)
            candidates = [
                value for value in values if value is not None and getattr(value, "ndim", None) != 0
            ]  # not a loss
            output = values[-1] if is_pyramid else (candidates or values)[0]
        else:
            raise UnsupportedModelError(
                f"The model's output of type {type(output).__name__} contains no tensor. Return a tensor, a tuple, a "
                "mapping, or an object with the attribute 'logits'."
            )
    return output
