"""Tiny random models and tokenizers, built offline."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import cutaway
from cutaway.tasks import lego
from cutaway.tasks.prose import load_sample_prose

VOCABULARY_SIZE = 400
BASE_TEXT_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 160,
    "initializer_range": 0.2,  # large enough for heads to differ from one another
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED_QUERY_CONFIG = {"num_key_value_heads": 2, "head_dim": 8}
SLIDING_WINDOW_CONFIG = {**GROUPED_QUERY_CONFIG, "sliding_window": 4}
MASKED_LM_CONFIGS = {
    "bert": {},
    "roberta": {},
    "albert": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
CAUSAL_LM_CONFIGS = {
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 4},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": {},
    "falcon": {},
    "phi": {},
    "phi3": {"num_key_value_heads": 2},
    "llama": GROUPED_QUERY_CONFIG,
    "mistral": SLIDING_WINDOW_CONFIG,
    "qwen3": GROUPED_QUERY_CONFIG,
    "olmo2": GROUPED_QUERY_CONFIG,
    "gemma2": {**SLIDING_WINDOW_CONFIG, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "mixtral": {**GROUPED_QUERY_CONFIG, "num_local_experts": 4},
    "gpt_oss": {**SLIDING_WINDOW_CONFIG, "num_local_experts": 4, "num_experts_per_tok": 2},
}
TEXT_CONFIGS = {**MASKED_LM_CONFIGS, **CAUSAL_LM_CONFIGS, "t5": {"d_kv": 8, "d_ff": 48}}


@cache
def build_tokenizer(style="bert", padding_side="right"):
    """Trains a BPE tokenizer. `style` "bert" adds [CLS] and [SEP], "llama" only a start token, "gpt2" neither."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["[PAD]", "[CLS]", "[SEP]", "[MASK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        [*load_sample_prose()[:4], *(sentence.text for sentence in lego.sample_sentences(50, variables=26))], trainer
    )
    single_template, pair_template = {
        "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "llama": ("[CLS] $A", "[CLS] $A $B"),
        "gpt2": ("$A", "$A $B"),
    }[style]
    backend.post_processor = processors.TemplateProcessing(single_template, pair_template, [("[CLS]", 1), ("[SEP]", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        mask_token="[MASK]",
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (style == "bert")],
    )


def get_family_tokenizer(family):
    return build_tokenizer("gpt2" if family.startswith("gpt") else "llama" if family in CAUSAL_LM_CONFIGS else "bert")


def build_text_module(family, seed=0, **overrides):
    """Builds a transformers language model, with three blocks by default, in evaluation mode."""
    settings = BASE_TEXT_CONFIG | TEXT_CONFIGS.get(family, {}) | overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    suffix = "ForCausalLM" if family in CAUSAL_LM_CONFIGS else "ForMaskedLM" if family in MASKED_LM_CONFIGS else ""
    torch.manual_seed(seed)
    options = {"attn_implementation": settings.get("attn_implementation")}
    return getattr(transformers, f"AutoModel{suffix}").from_config(config, **options).eval()


def build_text_model(family, seed=0, **overrides):
    """Loads the module of `build_text_module` with the tokenizer of `family`."""
    return cutaway.load(build_text_module(family, seed, **overrides), tokenizer=get_family_tokenizer(family))


def save_text_model(directory, family, seed=0, **overrides):
    build_text_module(family, seed, **overrides).save_pretrained(directory)
    get_family_tokenizer(family).save_pretrained(directory)
    return str(directory)
