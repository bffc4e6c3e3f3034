"""Models with random weights, and texts with an exact token count for their tokenizer. Nothing is downloaded."""

import random
from collections import Counter
from functools import cache
from typing import Any

import torch
import transformers
from inputs import CORPUS_WORDS, TEMPORARY_DIRECTORY
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

SPECIAL_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
SPECIAL_TOKENS |= {"unk_token": "[UNK]", "bos_token": "[BOS]", "eos_token": "[EOS]"}
VOCABULARY_SIZE = 1000
LOWERCASE_WORDS = [word.lower().rstrip(".,") for word in CORPUS_WORDS]
VOCABULARY = [*SPECIAL_TOKENS.values(), *(word for word, _ in Counter(LOWERCASE_WORDS).most_common())][:VOCABULARY_SIZE]
LLAMA_SIZES = {  # config values of Llama 3.2 1B and Llama 3 8B
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


def build_tokenizer(template: str = "$A") -> Any:
    """Builds a BERT-style WordPiece tokenizer in which each word of `VOCABULARY` is one token."""
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS)


@cache
def write_fixed_length_texts(text_count: int, token_count: int) -> str:
    """Writes `text_count` texts of `token_count` tokens each, with only words of `VOCABULARY`, and returns the path."""
    vocabulary, rng = set(VOCABULARY), random.Random(0)
    words = [word for word in LOWERCASE_WORDS if word in vocabulary]
    start_indices = [rng.randrange(len(words) - token_count) for _ in range(text_count)]
    path = TEMPORARY_DIRECTORY / f"{text_count}-texts-of-{token_count}-tokens.txt"
    path.write_text("\n".join(" ".join(words[start : start + token_count]) for start in start_indices))
    return str(path)


@cache
def save_gpt2(**config_overrides: int) -> str:
    """Saves a GPT-2 with 12 layers of 12 heads and its tokenizer, and returns the directory."""
    directory = TEMPORARY_DIRECTORY / "-".join(["gpt2", *map(str, config_overrides.values())])
    torch.manual_seed(0)
    config = transformers.GPT2Config(bos_token_id=5, eos_token_id=6, **config_overrides)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


def build_llama(device: torch.device, **config_overrides: Any) -> Any:
    """Builds a Llama in bfloat16, initialized directly on `device`."""
    default_sizes = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(max_position_embeddings=8192, **default_sizes | config_overrides)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
