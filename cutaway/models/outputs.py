"""Infers what the output of a module from no known library means, from the operations that compute it."""

import re
from collections.abc import Sequence
from typing import Literal

from cutaway.hooks.graph import COPY_OPERATIONS, OperationNode
from cutaway.hooks.network import Network

OutputTask = Literal["causal", "masked", "classifier", "multi_label", "regression", "features"]
# The values of `problem_type` in a transformers config.
PROBLEM_TYPES: dict[str | None, OutputTask] = {"multi_label_classification": "multi_label", "regression": "regression"}
CLASSIFIER_NAME_PATTERN = re.compile("classif|logit", re.IGNORECASE)
IMAGE_CLASSIFIER_NAME_PATTERN = re.compile(r"(^|\.)(head|heads|mlp_head|fc)(\.|$)")  # timm's and torchvision's names


def get_final_operation(operations: Sequence[OperationNode]) -> str:
    """Returns the name of the last of `operations`, which come latest first, that changes values."""
    names = (node.name.rstrip("_") for node in operations)
    return next((name for name in names if name not in (*COPY_OPERATIONS, "transpose", "permute", "__getitem")), "")


def has_output_layer(network: Network) -> bool:
    """Returns whether weights map the last block's stream to the output, and the result is not normalized."""
    operations = network.readout_operations
    has_weights = any(node.kind in ("weights", "matmul", "einsum") for node in operations)
    return has_weights and get_final_operation(operations) != "normalize"


def infer_vector_task(network: Network, reads_images: bool) -> tuple[OutputTask | None, str]:
    """Returns the meaning of an output layer's one vector per input, or None if nothing shows it.

    Also returns the name that it was inferred from, if the only evidence is a name.
    """
    if (operation := get_final_operation(network.readout_operations)) in ("softmax", "log_softmax", "sigmoid"):
        return "multi_label" if operation == "sigmoid" else "classifier", ""
    for module in network.module.modules():
        if task := PROBLEM_TYPES.get(getattr(getattr(module, "config", None), "problem_type", None)):
            return task, ""
    paths = [call.path for call in network.readout_calls if any(weight.ndim > 1 for weight in call.module.parameters())]
    for name in (*paths[-1:], type(network.module).__name__):
        if CLASSIFIER_NAME_PATTERN.search(name) or (reads_images and IMAGE_CLASSIFIER_NAME_PATTERN.search(name)):
            return "classifier", name
    return None, ""
