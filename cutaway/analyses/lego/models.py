"""Builds the model of each arm of `lego`: one architecture, with the arm's head initialization."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutaway.analyses.lego.config import TrainingConfig
from cutaway.analyses.transplant.recipient import create_random_module, load_model_config
from cutaway.backends.kernels import enable_onednn_linear
from cutaway.backends.memory import require_memory
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.attention import list_attention_layers
from cutaway.interventions.graft import DonorHeads
from cutaway.interventions.head_specs import HeadSpec
from cutaway.interventions.head_transfer import CODE_METHODS, HeadInitializer
from cutaway.interventions.imitation import (
    MimicConfig,
    compute_mean_divergence,
    override_attention_patterns,
    record_pattern_divergence,
)
from cutaway.models.adapters.sentence_head import set_sentence_head
from cutaway.models.loading import load
from cutaway.models.model import Model
from cutaway.runtime.inputs import tokenize_for_model
from cutaway.tasks import lego
from cutaway.training.loop import fork_seeded_rng

# Each split is sampled with its index in the seed, so the splits are independent.
TRAINING_SPLIT, TEST_SPLIT, CALIBRATION_SPLIT, PROBE_SPLIT, HEAD_SELECTION_SPLIT = range(5)
CALIBRATION_SENTENCE_COUNT, PAPER_MIMIC_BATCH_SIZE = 96, 200


class Arm(NamedTuple):
    """Identifies one training run."""

    arm: str  # one of ARMS
    seed: int


class LegoClassifier(nn.Module):
    """An encoder with a linear classifier head, applied to each variable in the clause that defines it."""

    def __init__(self, arm: str, model: Model, config: TrainingConfig, initializer: HeadInitializer | None) -> None:
        super().__init__()
        self.arm, self.model = arm, model
        self.is_small_transformer, self.head_initializer = config.is_small_transformer, initializer
        self.uses_dropout = config.is_paper_recipe
        self.body: Any = model.module
        self.readout = nn.Linear(model.output_shape[-1], len(lego.LEGO_GROUPS[config.group])).to(model.device)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. A standard encoder stays in evaluation mode, without dropout, unless `uses_dropout`."""
        super().train(mode)
        self.body.train(mode and (self.is_small_transformer or self.uses_dropout))
        return self

    def install_arm_hooks(self) -> AbstractContextManager[None]:
        """Returns a context with the arm's hooks installed. Only 'pin' on a standard encoder has any."""
        initializer = self.head_initializer if self.arm == "pin" else None
        return (
            override_attention_patterns(self.model, initializer.head_specs, initializer.head_indices)
            if initializer
            else nullcontext()
        )

    def prepare_inputs(self, batch: lego.EncodedChains) -> dict[str, Tensor]:
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        return self.model.move_to_device({name: tensor for name, tensor in inputs.items() if tensor is not None})

    def forward(self, batch: lego.EncodedChains, *, has_hooks: bool = False, **depth_options: int) -> Tensor:
        """Returns (batch, variable, class) logits. Only the small transformer uses `depth_options`."""
        inputs = self.prepare_inputs(batch)
        if self.is_small_transformer:
            states = self.body(inputs["input_ids"], reuse_pattern=not has_hooks, **depth_options).last_hidden_state
        else:
            with self.install_arm_hooks(), enable_onednn_linear():
                states = self.model.forward(inputs)
        return self.readout(gather_variable_states(states, batch)).float()

    def compute_logits_by_depth(self, batch: lego.EncodedChains, depths: Sequence[int]) -> Tensor:
        """Returns the small transformer's (depth, batch, variable, class) logits, from one pass to `max(depths)`."""
        layer_states: list[Tensor] = []
        with ExitStack() as stack:
            for block in self.body.blocks:
                stack.enter_context(
                    block.register_forward_hook(
                        lambda *hook_args: layer_states.append(gather_variable_states(hook_args[2], batch))
                    )
                )
            self(batch, depth=max(depths))
        return torch.stack([self.readout(self.body.norm(layer_states[depth - 1])) for depth in depths]).float()

    def compute_loss(
        self, batch: lego.EncodedChains, supervised_count: int, kl_weight: float, no_grad_depth: int
    ) -> Tensor:
        """Returns the cross-entropy of the supervised variables. Its gradient includes that of the weighted KL loss."""
        initializer = self.head_initializer if kl_weight and self.arm != "pin" else None
        with ExitStack() as stack:
            if initializer:
                layers = initializer.layers[: self.body.config.min_depth if self.is_small_transformer else None]
                divergences = stack.enter_context(
                    record_pattern_divergence(
                        self.model, layers, initializer.head_indices, initializer.head_specs, self.prepare_inputs(batch)
                    )
                )
            logits = self(batch, has_hooks=initializer is not None, no_grad_depth=no_grad_depth)[:, :supervised_count]
        task_loss = F.cross_entropy(
            logits.flatten(0, 1), batch.labels[:, :supervised_count].flatten().to(logits.device)
        )
        if not initializer:
            return task_loss
        kl_loss = kl_weight * compute_mean_divergence(divergences)
        return task_loss + (kl_loss - kl_loss.detach())  # adds only the gradient, so that all arms log the same loss


class ArmModelBuilder:
    """Builds each arm's classifier. For one seed, all arms except 'pretrained' start from the same random weights."""

    def __init__(
        self, config: TrainingConfig, base_model: Model | None, head_specs: Sequence[HeadSpec], device: torch.device
    ) -> None:
        from cutaway.models.nets.transformer import SmallConfig, build_word_tokenizer

        self.training_config, self.base_model, self.head_specs, self.device = config, base_model, head_specs, device
        self.donor: DonorHeads | None = None
        self.sets_embeddings = False  # in the arms 'graft' and 'plant'
        self.tokenizer = base_model.tokenizer if base_model else build_word_tokenizer(lego.LEGO_VOCABULARY)
        self.encoder = lego.ChainEncoder(self.tokenizer, config.group)
        self.token_count = self.encoder(config.sample_chains(500, TEST_SPLIT)).input_ids.shape[1]
        if base_model:
            self.model_config = load_model_config(base_model)
            context_length = (base_model.text and base_model.text.context_length) or self.token_count
            raise_unless(
                self.token_count <= context_length,
                f"`variables={config.variables}` needs {self.token_count} tokens, "
                f"but the context length of {base_model.name} is {context_length}.",
            )
            raise_unless(
                not base_model.is_causal,
                f"{base_model.name} is causal, but LEGO's clauses come in any order. Pass an encoder as `model`.",
            )
        elif not config.is_small_transformer:
            from transformers import BertConfig

            self.model_config = BertConfig(
                vocab_size=len(self.tokenizer),
                hidden_size=config.width,
                num_attention_heads=config.heads,
                num_hidden_layers=config.depth,
                intermediate_size=4 * config.width,
                pad_token_id=self.tokenizer.pad_token_id,
            )
        else:
            self.model_config = SmallConfig(
                vocab_size=len(self.tokenizer),
                max_position_embeddings=self.token_count,
                hidden_size=config.width,
                num_attention_heads=config.heads,
                num_hidden_layers=config.depth,
                shared=config.shared,
                normalize_stream=config.normalize_stream,
                qk_from=config.qk_from,
                embedding_std=config.embedding_std,
                min_depth=config.min_depth,
            )
        raise_unless(
            not config.stack or self.encoder.token_id_table is not None,
            "`stack` needs sentences of equal length, but the tokenizer splits LEGO's words. Pass `stack=False`.",
        )

    def check_memory(self, stack_size: int) -> None:
        """Raises CutawayError if the estimated memory of a training step or of the test set is not available."""
        config, base_model = self.training_config, self.base_model
        width, head_count, depth = config.width, config.heads, config.depth
        if base_model:
            first_block = base_model.blocks[0]
            width, head_count, depth = first_block.input_shape[-1], first_block.head_count, base_model.depth
        activation_bytes = (
            config.batch_size * self.token_count * depth * 2 * (16 * width + 2 * head_count * self.token_count)
        )
        weight_bytes = 16 * 12 * width**2 * (1 if config.shared and not base_model else depth)
        require_memory(
            stack_size * (activation_bytes + weight_bytes),
            "A training step",
            "Lower `batch_size`, or the model's size.",
            self.device,
        )
        require_memory(1000 * config.test_count * config.variables, "The test set", "Lower `test_count`.")

    def build_classifier(self, arm: Arm) -> LegoClassifier:
        """Builds the classifier before head initialization. Raises if the architecture does not support `arm`."""
        from transformers import BertModel

        from cutaway.models.nets.transformer import SmallTransformer

        (arm_name, seed), config = arm, self.training_config
        body: Any = self.base_model.module.base_model if self.base_model else None
        if arm_name == "pretrained":
            module = copy.deepcopy(body).float().requires_grad_()
            set_sentence_head(module, None)  # the classifier head needs per-token features
        else:
            built_in_class = SmallTransformer if config.is_small_transformer else BertModel
            module = create_random_module(self.model_config, seed, type(body) if self.base_model else built_in_class)
        uses_lego_mixer = arm_name == "pin" and config.is_small_transformer
        if uses_lego_mixer:
            attention_module, model_config = module, load_model_config(self.model_config, {"mixer": "lego"})
            module = create_random_module(model_config, seed, SmallTransformer)
            module.load_state_dict(attention_module.state_dict(), strict=False)
        model = load(module.to(self.device), tokenizer=self.tokenizer)
        has_head_specs = arm_name not in ("random", "pretrained") and not uses_lego_mixer
        initializer, is_control = None, arm_name == "embeddings"
        if has_head_specs:
            method = ("graft" if self.donor else "plant") if is_control else arm_name
            sets_codes = method in CODE_METHODS
            initializer = HeadInitializer(
                method,
                model,
                self.head_specs,
                list_attention_layers(model),
                self.token_count,
                embeddings=is_control or (sets_codes and config.embeddings),
                values=sets_codes and config.values,
            )
        with fork_seeded_rng(seed, 1):
            return LegoClassifier(arm_name, model, config, initializer)

    def build_initialized_classifier(self, arm: Arm, checkpoint: Path | None) -> LegoClassifier:
        """Builds the classifier, and applies the initialization of `arm`, if it has one."""
        classifier, config = self.build_classifier(arm), self.training_config
        if not (initializer := classifier.head_initializer):
            return classifier
        initializer.initialize_embeddings(self.donor, arm.seed)
        if arm.arm in CODE_METHODS:
            load_texts = partial(self.sample_texts, classifier.model, CALIBRATION_SENTENCE_COUNT, CALIBRATION_SPLIT)
            initializer.initialize_heads(load_texts, self.donor, arm.seed)
        elif arm.arm == "mimic":
            mimic_config = MimicConfig(config.mimic_steps)
            if config.is_paper_recipe:
                mimic_config = MimicConfig(config.mimic_steps, PAPER_MIMIC_BATCH_SIZE, config.learning_rate)

            def sample_inputs(step: int) -> dict[str, Tensor]:
                chains = config.sample_chains(mimic_config.batch_size, CALIBRATION_SPLIT, arm.seed, step + 1)
                return classifier.prepare_inputs(self.encoder(chains))

            initializer.train_heads(sample_inputs, mimic_config, arm.seed, checkpoint)
        return classifier

    def sample_texts(self, model: Model, count: int, split: int) -> TextDataset:
        return tokenize_for_model(model, self.training_config.sample_chains(count, split).to_sentences())

    @cached_property
    def used_token_ids(self) -> Tensor:
        """The token ids that occur in LEGO sentences, and the padding id."""
        chains = lego.sample_chains(2000, variables=2, group=self.training_config.group)
        return F.pad(self.encoder(chains).input_ids.flatten(), (0, 1), value=self.tokenizer.pad_token_id or 0).unique()


def gather_variable_states(hidden_states: Tensor, batch: lego.EncodedChains) -> Tensor:
    """Returns the (batch, variable, width) hidden states at `batch.variable_positions`."""
    return hidden_states.take_along_dim(batch.variable_positions[..., None].to(hidden_states.device), 1)


@contextmanager
def restrict_trainable_embedding_rows(body: Any, token_ids: Tensor) -> Iterator[None]:
    """Trains only the embedding rows `token_ids`. The other rows get no gradient, but would dominate the step time."""
    embedding = body.get_input_embeddings()
    full_weight, padding_index = embedding.weight, embedding.padding_idx
    token_ids = token_ids.to(full_weight.device)
    row_indices = token_ids.new_full((len(full_weight),), len(token_ids))  # out of range, so any other token raises
    row_indices[token_ids] = torch.arange(len(token_ids), device=token_ids.device)
    embedding.weight, embedding.padding_idx = nn.Parameter(full_weight.detach()[token_ids]), None
    try:
        with embedding.register_forward_pre_hook(lambda _, args: (row_indices[args[0]],)):
            yield
    finally:
        full_weight.data[token_ids] = embedding.weight.data
        embedding.weight, embedding.padding_idx = full_weight, padding_index
