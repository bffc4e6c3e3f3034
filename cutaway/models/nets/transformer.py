"""A small pre-norm transformer. Importing this module registers it with transformers' Auto classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    initialization,
)
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from cutaway.errors import raise_unless
from cutaway.models.nets.mixers import MIXER_CLASSES, Mixer, MixerContext, PositionMatrixMixer

NORMALIZED_EMBEDDING_GAIN = 0.2  # a larger gain dilutes what earlier layers wrote to a normalized stream


class SmallConfig(PreTrainedConfig):
    model_type = "cutaway-transformer"

    vocab_size: int = 64
    max_position_embeddings: int = 64
    hidden_size: int = 128
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    mlp_ratio: int = 2
    mixer: str = "attention"  # a key of MIXER_CLASSES
    causal: bool = False
    shared: bool = False  # apply one block at every depth, and add the embedding to its input each time
    normalize_stream: bool = False  # rescale each block's input to unit RMS, so that it does not grow with depth
    qk_from: str = "stream"  # or "embedding", which keeps a head's pattern from degrading with depth
    embedding_std: float = 1.0  # the embedding is normalized, so this only sets how fast Adam can change it
    min_depth: int | None = None  # if set, training samples a depth from this to `num_hidden_layers`


class TransformerBlock(nn.Module):
    def __init__(self, config: SmallConfig) -> None:
        super().__init__()
        width, mixer_class = config.hidden_size, MIXER_CLASSES[config.mixer]
        self.normalizes_stream = config.normalize_stream
        self.embedding_gain = config.shared * (NORMALIZED_EMBEDDING_GAIN if config.normalize_stream else 1.0)
        self.attn_norm = nn.LayerNorm(width) if mixer_class else None
        self.attn = mixer_class(config) if mixer_class else None
        self.mlp_norm = nn.LayerNorm(width)
        mlp_width = config.mlp_ratio * width
        self.mlp = nn.Sequential(nn.Linear(width, mlp_width), nn.ReLU(), nn.Linear(mlp_width, width, bias=False))

    def forward(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        if self.embedding_gain:
            hidden_states = hidden_states.add(context.embedding, alpha=self.embedding_gain)
        if self.normalizes_stream:
            hidden_states = F.rms_norm(hidden_states, hidden_states.shape[-1:])
        if self.attn and self.attn_norm:
            hidden_states = hidden_states + self.attn(self.attn_norm(hidden_states), context)
        return hidden_states + self.mlp(self.mlp_norm(hidden_states))


class _SmallPreTrainedModel(PreTrainedModel):
    config_class = SmallConfig
    base_model_prefix = "transformer"

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Conv1d):
            initialization.normal_(module.weight, std=(3 * module.weight[0].numel()) ** -0.5)
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=self.config.embedding_std)
        elif isinstance(module, nn.LayerNorm):
            initialization.ones_(module.weight)
        elif isinstance(module, PositionMatrixMixer):
            initialization.zeros_(module.matrix)
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            initialization.zeros_(bias)
        if isinstance(module, Mixer | nn.Sequential):
            output_layer: Any = module.output if isinstance(module, Mixer) else module[-1]
            gain = 1.0 if self.config.normalize_stream else 0.3  # small branches keep an unnormalized stream trainable
            initialization.normal_(output_layer.weight, std=gain * (3 * output_layer.in_features) ** -0.5)


class SmallTransformer(_SmallPreTrainedModel):
    """Maps token ids to normalized hidden states."""

    def __init__(self, config: SmallConfig) -> None:
        super().__init__(config)
        _validate_transformer_config(config)
        width = config.hidden_size
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.embedding_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            TransformerBlock(config) for _ in range(1 if config.shared else config.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        depth: int | None = None,
        no_grad_depth: int = 0,
        reuse_pattern: bool = False,
        **_: Any,
    ) -> BaseModelOutput:
        """Runs `depth` layers: by default all, or a random number in training if `config.min_depth` is set.

        A shared block first runs `no_grad_depth` additional layers without gradients, which cheaply trains it on the
        hidden states of greater depths.

        With `reuse_pattern`, a shared block that computes queries and keys from the embedding computes its attention
        pattern only once. The output is the same, but hooks then find no attention inside the blocks.
        """
        config, token_count = self.config, input_ids.shape[1]
        if depth is None:
            depth = config.num_hidden_layers
            if self.training and config.min_depth is not None:
                depth = int(torch.randint(config.min_depth, depth + 1, ()))
        raise_unless(
            config.shared or depth <= len(self.blocks),
            f"Only a shared block can run to depth {depth}; this model has {len(self.blocks)} blocks.",
        )
        hidden_states = self.embedding_norm(self.tokens(input_ids) + self.positions.weight[:token_count])
        context = MixerContext(input_ids, hidden_states, self._build_attention_mask(input_ids, attention_mask))
        first_block: Any = self.blocks[0]
        if reuse_pattern and config.shared and config.qk_from == "embedding" and first_block.attn:
            context = replace(context, pattern=first_block.attn.compute_pattern(hidden_states, context))
        if no_grad_depth:
            raise_unless(config.shared, f"`no_grad_depth={no_grad_depth}` requires a shared block.")
            with torch.no_grad():
                for _layer in range(no_grad_depth):
                    hidden_states = first_block(hidden_states, context)
            torch.clear_autocast_cache()  # the weights cached under `no_grad` would get no gradient
        for layer in range(depth):
            hidden_states = self.blocks[0 if config.shared else layer](hidden_states, context)
        return BaseModelOutput(last_hidden_state=self.norm(hidden_states))

    def _build_attention_mask(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        if attention_mask is None and not self.config.causal:
            return None
        key_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        visible = key_mask.bool()[:, None, None, :].expand(-1, 1, input_ids.shape[1], -1)
        return visible.tril() if self.config.causal else visible


class SmallTransformerForCausalLM(_SmallPreTrainedModel):
    """Maps token ids to next-token logits."""

    def __init__(self, config: SmallConfig) -> None:
        super().__init__(config)
        raise_unless(config.causal, "A causal language model requires causal=True in its config.")
        self.transformer = SmallTransformer(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **options: Any
    ) -> CausalLMOutput:
        logits = self.lm_head(self.transformer(input_ids, attention_mask, **options).last_hidden_state)
        if labels is None:
            return CausalLMOutput(logits=logits)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)


def _validate_transformer_config(config: SmallConfig) -> None:
    width, head_count, layer_count = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    raise_unless(
        config.mixer in MIXER_CLASSES, f"There is no mixer {config.mixer!r}. Choose from {', '.join(MIXER_CLASSES)}."
    )
    raise_unless(
        config.qk_from in ("stream", "embedding"), f"`qk_from` must be 'stream' or 'embedding', got {config.qk_from!r}."
    )
    raise_unless(
        min(width, head_count, layer_count) >= 1,
        f"Width, heads and depth must each be at least 1, got {width}, {head_count} and {layer_count}.",
    )
    raise_unless(width % head_count == 0, f"A width of {width} does not divide into {head_count} heads.")
    raise_unless(
        config.mixer != "lego" or head_count >= 2,
        f"LEGO attention has two fixed heads, so it needs at least two, got {head_count}.",
    )
    raise_unless(
        config.min_depth is None or 1 <= config.min_depth <= layer_count,
        f"`min_depth` must be between 1 and the depth, {layer_count}, got {config.min_depth}.",
    )


def build_word_tokenizer(words: Sequence[str]) -> PreTrainedTokenizerFast:
    """Builds a tokenizer with one token per word, which wraps each input in [CLS] and [SEP]."""
    tokenizer = _build_word_level_tokenizer(["[PAD]", "[CLS]", "[SEP]", *words])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special_tokens = [(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing(single="[CLS] $A [SEP]", special_tokens=special_tokens)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="[UNK]", pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]"
    )


def build_character_tokenizer(text: str) -> PreTrainedTokenizerFast:
    """Builds a tokenizer with [UNK] at id 0 and one token per character of `text`. It adds no special tokens."""
    tokenizer = _build_word_level_tokenizer(sorted(set(text)))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), behavior="isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]")


def _build_word_level_tokenizer(tokens: Sequence[str]) -> Tokenizer:
    return Tokenizer(models.WordLevel({token: index for index, token in enumerate(["[UNK]", *tokens])}, "[UNK]"))


AutoConfig.register(SmallConfig.model_type, SmallConfig)
AutoModel.register(SmallConfig, SmallTransformer)
AutoModelForCausalLM.register(SmallConfig, SmallTransformerForCausalLM)
