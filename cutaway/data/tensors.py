"""A dataset of preprocessed tensors, for a module that takes neither text nor image files."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.data.batching import Batch, InputDataset, resolve_key_collisions, split_into_batches
from cutaway.errors import raise_unless

SAMPLED_ELEMENTS = 16  # elements per input that are compared first, to rule out duplicates without hashing


class TensorInputDataset(InputDataset):
    """Inputs stacked along the first axis of one or more tensors.

    Args:
        inputs: A tensor, or a mapping of keyword arguments to tensors.
        targets: (input, ...) class indices or values. A negative index is not scored.
        input_name: The keyword under which a single tensor is passed to the model.
        source_indices: Each input's index in the user's data.
    """

    def __init__(
        self, inputs: Tensor | Mapping[str, Tensor], targets: Tensor | None, input_name: str, source_indices: list[int]
    ) -> None:
        self.inputs: dict[str, Tensor] = dict(inputs) if isinstance(inputs, Mapping) else {input_name: inputs}
        self.source, self.notes, self.source_indices, self.targets = "the tensors given", [], source_indices, targets
        self.special_ids: list[int] = []
        self.names = [f"input {source_index}" for source_index in source_indices]

    @cached_property
    def source_keys(self) -> Sequence[Hashable]:
        flat_tensors = [tensor.detach().reshape(len(tensor), -1) for tensor in self.inputs.values()]

        def hash_input(index: int) -> bytes:
            buffers = (tensor[index].cpu().contiguous().view(torch.uint8).numpy().data for tensor in flat_tensors)
            return hashlib.sha256(b"".join(buffers)).digest()

        samples = flat_tensors[0][:, :: flat_tensors[0].shape[1] // SAMPLED_ELEMENTS + 1].tolist()
        return resolve_key_collisions(list(map(tuple, samples)), hash_input)

    def group_into_batches(self, indices: Sequence[int], batch_size: int | None) -> list[list[int]]:
        first_tensor = next(iter(self.inputs.values()))
        backend = get_device_tuning_parameters(self.device)
        max_elements = 3 * backend.pixels_per_batch if first_tensor.is_floating_point() else backend.tokens_per_batch
        return split_into_batches(
            indices, batch_size or min(max_elements // first_tensor[0].numel(), backend.max_batch_size)
        )

    def load_batch(self, indices: Sequence[int]) -> Batch:
        inputs = {name: tensor[list(indices)] for name, tensor in self.inputs.items()}
        if "input_ids" not in inputs:
            return Batch(inputs, list(indices))
        token_mask = inputs.get("attention_mask", inputs["input_ids"] >= 0).bool()
        raise_unless(
            not (token_mask[:, 1:] > token_mask[:, :-1]).any(),
            "'input_ids' has padding before a token. Pad on the right, or pass the texts instead.",
        )
        special_mask = torch.isin(inputs["input_ids"], inputs["input_ids"].new_tensor(self.special_ids))
        return Batch(inputs, list(indices), token_mask, special_mask & token_mask)
