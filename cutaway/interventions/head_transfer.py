"""The entry point for head initialization, which `transplant` and `lego` both use."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from cutaway.data.texts import TextDataset
from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.evaluation.attention import list_attention_layers
from cutaway.hooks.head_weights import find_head_weights, validate_query_key_sites
from cutaway.hooks.sites import ATTN_OUT, RESID_PRE
from cutaway.hooks.weight_rows import (
    EmbeddingTables,
    WeightRows,
    find_branch_writers,
    find_embedding_tables,
    find_untied_unembedding,
)
from cutaway.interventions.code_heads import CodeHeadBuilder, CodeTargets, split_output_rows, write_code_heads
from cutaway.interventions.codes import CodeLayout, build_token_codes, reserve_code_dimensions, write_embeddings
from cutaway.interventions.graft import DonorHeads, read_token_embedding
from cutaway.interventions.head_profiles import build_ideal_profile
from cutaway.interventions.head_specs import HeadSpec, select_target_heads
from cutaway.interventions.imitation import MimicConfig, train_attention_patterns
from cutaway.interventions.regression import fit_head_weights
from cutaway.models.model import Model

DONOR_METHODS, CODE_METHODS = ("graft", "copy"), ("graft", "plant")
QUIET_BRANCH_FRACTION = 0.1  # of the embedding's norm


class HeadInitializer:
    """Initializes `head_specs` in the recipient's `layers` using `method`.

    Args:
        method: 'graft', 'plant', 'mimic' or 'copy'. Any other name only selects the heads.
        recipient: The model to modify.
        head_specs: The heads of each layer, or the two heads of a circuit, which go into the first two `layers`.
        layers: The layers to modify.
        context_length: The heads must work on inputs of up to this many tokens. It may change until they are set.
        embeddings: Replace the embeddings with codes. None does so wherever the method and the model allow it.
        values: Set the values and outputs of the heads. A circuit always has them.

    Raises:
        CutawayError: If the recipient is causal and a spec has a positive offset, or the options conflict.
        UnsupportedModelError: If a layer has fewer usable heads than `len(head_specs)`, or the embeddings, values or
            outputs are required and cannot be set.
    """

    def __init__(
        self,
        method: str,
        recipient: Model,
        head_specs: Sequence[HeadSpec],
        layers: Sequence[int],
        context_length: int,
        *,
        embeddings: bool | None = False,
        values: bool = False,
    ) -> None:
        self.method, self.recipient, self.head_specs, self.context_length = (
            method,
            recipient,
            head_specs,
            context_length,
        )
        self.is_circuit = any(spec.kind == "induction" for spec in head_specs)
        self.layers, self.sets_values = list(layers)[: 2 if self.is_circuit else None], values or self.is_circuit
        raise_unless(
            not recipient.is_causal or all((spec.offset or 0) <= 0 for spec in head_specs),
            "The recipient is causal, so it cannot attend to later tokens. `offsets` must be negative, "
            f"got {[spec.offset for spec in head_specs if spec.offset]}.",
        )
        self.head_weights = {} if method not in ("plant", *DONOR_METHODS) else find_head_weights(recipient, self.layers)
        first_weights = self.head_weights.get(self.layers[0])
        self.head_indices = [0, 0] if self.is_circuit else select_target_heads(head_specs, recipient, first_weights)
        self.embedding_obstacle = "`embeddings=False`" if embeddings is False else self._find_embedding_obstacle()
        if self.embedding_obstacle and (embeddings or self.sets_values):
            option = "circuit" if self.is_circuit else "values" if values else "embeddings"
            raise UnsupportedModelError(
                f"`{option}` needs to initialize the embeddings, which is ruled out by {self.embedding_obstacle}."
            )
        if self.sets_values:
            self._validate_value_circuits()

    @property
    def sets_embeddings(self) -> bool:
        return not self.embedding_obstacle

    def get_layers(self, spec: HeadSpec) -> list[int]:
        """Returns the layers that receive `spec`."""
        return [self.layers[spec.kind == "induction"]] if self.is_circuit else self.layers

    @cached_property
    def embedding_tables(self) -> EmbeddingTables | None:
        assert self.recipient.text
        return find_embedding_tables(self.recipient, self.recipient.text.vocabulary_size)

    @cached_property
    def branch_writers(self) -> dict[str, list[WeightRows]]:
        return find_branch_writers(self.recipient, list_attention_layers(self.recipient))

    @cached_property
    def builder(self) -> CodeHeadBuilder:
        return CodeHeadBuilder(self._build_layout(), self.recipient.is_causal)

    def _build_layout(self) -> CodeLayout:
        return CodeLayout.from_heads(self.head_weights.values(), self.context_length, self.is_circuit)

    def _find_embedding_obstacle(self) -> str:
        """Returns why the embeddings cannot hold codes, or an empty string if they can."""
        if self.method not in CODE_METHODS:
            return f"`method={self.method!r}`"
        if (head_size := min(weights.head_size for weights in self.head_weights.values())) < 4:
            return f"the recipient's head size of {head_size}, which is below 4"
        layout, tables = self._build_layout(), self.embedding_tables
        if layout.size >= layout.width - 1:
            return f"the recipient's width of {layout.width}"
        if not tables:
            return "the recipient's embeddings, which are not tables that add up to the first block's input"
        if not layout.is_rotary and not tables.positions:
            return "the recipient's positions, which are neither learned nor rotary"
        return ""

    def _validate_value_circuits(self) -> None:
        key_weights = {weights.key_rows[0].weight for weights in self.head_weights.values()}
        raise_unless(
            not self.is_circuit or (len(key_weights) == 2 and self.recipient.is_causal),
            "`circuit` needs a causal recipient, and two `layers` that do not share weights.",
        )
        for layer, weights in self.head_weights.items():
            output_rows = split_output_rows(
                self.branch_writers.get(f"blocks.{layer}.{ATTN_OUT}", []), weights.head_size
            )
            if not weights.value_rows or len(output_rows) != len(weights.value_rows):
                raise UnsupportedModelError(
                    f"The values and outputs of block {layer} cannot be set: they are not one linear map each."
                )

    def check_donor(self, donor: Model) -> None:
        """Raises CutawayError if the heads of `donor` cannot be read, or the recipient cannot represent them."""
        raise_unless(
            self.method != "graft" or self.recipient.is_causal or not donor.is_causal,
            f"{donor.name} is causal and the recipient is not, so the donor's attention to later tokens is undefined. "
            "Use an encoder as the donor, or the method 'plant'.",
        )
        if self.method not in DONOR_METHODS or self.sets_embeddings:  # codes need only the donor's patterns
            return
        source_layers = sorted({spec.source[0] for spec in self.head_specs if spec.source})
        layers = source_layers if all(spec.source for spec in self.head_specs) else list_attention_layers(donor)
        validate_query_key_sites(donor, layers)
        # 'graft' accepts any queries and keys, unless they must match the recipient's rotary embedding.
        constrained = [weights for weights in self.head_weights.values() if weights.is_rotary or self.method == "copy"]
        for donor_weights, recipient_weights in product(
            find_head_weights(donor, layers).values() if constrained else [], constrained
        ):
            if self.method == "copy":
                donor_shape, recipient_shape = (
                    (weights.head_size, weights.query_rows[0].width) for weights in (donor_weights, recipient_weights)
                )
                raise_unless(
                    donor_shape == recipient_shape,
                    f"`method='copy'` needs equal shapes, but (head size, width) is {donor_shape} in the donor and "
                    f"{recipient_shape} in the recipient. Use `method='graft'`.",
                )
            elif donor_weights.head_size != recipient_weights.head_size or not torch.allclose(
                donor_weights.rotation_step, recipient_weights.rotation_step, atol=1e-4
            ):
                raise UnsupportedModelError(
                    "The recipient rotates its queries and keys by position (RoPE), and the donor does not apply the "
                    "same rotation, so the recipient cannot represent the donor's heads with the embeddings that "
                    "it has. Use the method 'plant'."
                )

    def initialize_embeddings(self, donor: DonorHeads | None, seed: int) -> None:
        """Writes the codes, if `sets_embeddings`. The method 'graft' derives the token codes from the donor's."""
        if not self.sets_embeddings:
            return
        layout, tables = self.builder.layout, self.embedding_tables
        assert tables
        embedding, donor_ids = donor.shared_embedding if donor and self.method == "graft" else (None, {})
        token_count = len(tables.tokens.row_indices)
        donor_ids = {token_id: donor_id for token_id, donor_id in donor_ids.items() if token_id < token_count}
        unembedding = (
            find_untied_unembedding(self.recipient, tables, self.recipient.convert_to_logits)
            if self.is_circuit
            else None
        )
        write_embeddings(
            layout, build_token_codes(layout, token_count, seed, embedding, donor_ids), tables, unembedding
        )
        reserve_code_dimensions(layout, (rows for writers in self.branch_writers.values() for rows in writers))

    def scale_residual_branches(self) -> bool:
        """Scales residual branches to at most 10% of the embedding's norm, if any of them exceeds that norm.

        In a randomly initialized GPT-2 or Llama, the branch outputs dominate the residual stream, so that no linear map
        can recover tokens and positions from it.

        Returns:
            Whether the weights changed.
        """
        model, embedding_name = self.recipient, f"blocks.0.{RESID_PRE}"
        with model.record(embedding_name, *self.branch_writers) as activations:
            model(model.example)
        ratios = {name: float(activations[name].norm() / activations[embedding_name].norm()) for name in activations}
        if max(ratios.values()) <= 1:
            return False
        divisors = {
            rows.weight: (max(ratios[name] / QUIET_BRANCH_FRACTION, 1), rows.offset)
            for name, writers in self.branch_writers.items()
            for rows in writers
        }
        for weight, (divisor, offset) in divisors.items():
            weight.detach().add_(offset).div_(divisor).sub_(offset)
        return True

    def initialize_heads(self, load_texts: Callable[[], TextDataset], donor: DonorHeads | None, seed: int) -> None:
        """Sets the heads by 'graft', 'plant' or 'copy'. Only a fit without codes calls `load_texts`."""
        model, weights, head_indices = self.recipient, self.head_weights, self.head_indices
        if donor and self.method == "copy":
            donor.copy_head_weights(weights, head_indices)
        elif donor and self.method == "graft" and not self.sets_embeddings:
            fit_head_weights(model, weights, head_indices, load_texts(), donor)
        elif self.sets_embeddings:
            is_graft = donor and self.method == "graft"
            profiles = donor.profiles if donor and is_graft else list(map(build_ideal_profile, self.head_specs))
            heads = list(zip(head_indices, self.head_specs, profiles, strict=True))
            heads_by_layer = {layer: [head for head in heads if layer in self.get_layers(head[1])] for layer in weights}
            writers = self.branch_writers if self.sets_values else None
            write_code_heads(model, self.builder, weights, heads_by_layer, writers, seed)
        else:
            head_size = weights[self.layers[0]].head_size
            raise_unless(head_size >= 4, f"The method 'plant' needs a head size of at least 4, got {head_size}.")
            ideal_heads = [(spec, build_ideal_profile(spec)) for spec in self.head_specs]
            targets = CodeTargets(self.builder, ideal_heads, read_token_embedding(model), seed)
            fit_head_weights(model, weights, head_indices, load_texts(), targets)

    def train_heads(
        self,
        sample_inputs: Callable[[int], Mapping[str, Tensor]],
        config: MimicConfig,
        seed: int,
        checkpoint: Path | None,
    ) -> None:
        """Sets the heads by 'mimic'. `sample_inputs` returns the batch of a step."""
        train_attention_patterns(
            self.recipient, self.head_specs, self.layers, self.head_indices, sample_inputs, config, seed, checkpoint
        )
