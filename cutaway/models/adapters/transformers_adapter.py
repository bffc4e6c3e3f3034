"""The adapter for transformers models: their input format, forward call and tokenizer."""

import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutaway.errors import CutawayError, UnsupportedModelError, get_error_first_line, raise_unless
from cutaway.hooks.manager import patch_forward
from cutaway.hooks.outputs import extract_output_tensor
from cutaway.hub_connection import is_hub_reachable
from cutaway.models.adapters.hub import find_source_commits
from cutaway.models.adapters.image_processors import load_image_preprocessor
from cutaway.models.adapters.sentence_head import get_sentence_head
from cutaway.models.adapters.tokenizers import PlainTokenizer
from cutaway.models.adapters.transformers_files import suppress_transformers_logging
from cutaway.models.model import ModelSpec, TextInputSpec
from cutaway.models.outputs import PROBLEM_TYPES
from cutaway.models.vision import ImagePreprocessor, ImageSize
from cutaway.user_code import load_user_function


def build_transformers_model_spec(
    module: Any, tokenizer: Any, size: ImageSize | None, vision: ImagePreprocessor | None, peft_model: Any = None
) -> ModelSpec:
    """Describes a transformers model, or the part of it that can be analyzed.

    If given, `peft_model` is called instead of `module`: an activated LoRA gets its offsets from that wrapper.
    """
    name, notes, full_model, sentence_head = module.config.name_or_path, [], module, get_sentence_head(module)
    revision = getattr(module.config, "_commit_hash", None)
    commits = [revision] if revision else find_source_commits(name, module)
    if module.config.is_encoder_decoder:
        module = module.get_encoder()
        notes.append("Only the encoder of this encoder-decoder is analyzed.")
    elif hasattr(module, "vision_model") and hasattr(module, "text_model"):
        module = module.vision_model
        notes.append("Only the vision tower is analyzed.")
    elif type(module).__name__.endswith("ForQuestionAnswering"):  # its logits are over positions, not classes
        module = module.base_model
        notes.append("The question-answering head is omitted, so the outputs are token features.")
    elif hasattr(module.config, "mask_ratio"):
        module = module.base_model
        notes.append("This masked autoencoder's encoder is analyzed, with no patch masked.")
    config, forward_parameters = module.config, inspect.signature(module.forward).parameters
    fixed_kwargs = {"use_cache": False} if getattr(config.get_text_config(), "use_cache", None) is not None else {}
    fixed_kwargs |= (
        {"interpolate_pos_encoding": True} if size and "interpolate_pos_encoding" in forward_parameters else {}
    )
    # GPT-2 and ALBERT compute GELU in eight operations; torch has one fused kernel for the same formula.
    unfused_gelus = [submodule for submodule in module.modules() if type(submodule).__name__ == "NewGELUActivation"]
    unfused_gelus *= module.dtype == torch.float32
    # A decoder classifier locates the last token by the pad id. With pad id -1, it accepts equal-length batches.
    lacks_pad_id = "SequenceClassification" in type(module).__name__ and getattr(config, "pad_token_id", 0) is None

    def forward(inputs: dict[str, Tensor] | Tensor) -> Tensor:
        inputs = {main_input: inputs} if isinstance(inputs, Tensor) else inputs
        # Tokenizers return `token_type_ids`, which not all models accept.
        accepted_inputs = {
            key: value for key, value in inputs.items() if key != "token_type_ids" or key in forward_parameters
        }
        with ExitStack() as stack:
            for activation in unfused_gelus:
                stack.enter_context(patch_forward(activation, partial(F.gelu, approximate="tanh")))
            if lacks_pad_id:
                stack.callback(vars(config).update, pad_token_id=None)
                vars(config)["pad_token_id"] = -1
            output = extract_output_tensor((peft_model or module)(**accepted_inputs, **fixed_kwargs))
        return sentence_head(output, inputs.get("attention_mask")) if sentence_head else output

    spec = ModelSpec(
        module, {}, forward, inference_context=partial(disable_custom_attention_kernels, module), name=name, notes=notes
    )
    spec.peft_model = peft_model
    # CLIP's and SigLIP's classifiers have no submodule under their `base_model_prefix`.
    spec.has_head = getattr(module, "base_model", module) is not module or "Classification" in type(module).__name__
    spec.task = (
        PROBLEM_TYPES.get(getattr(config, "problem_type", None)) if "Classification" in type(module).__name__ else None
    )
    spec.labels = [label for _, label in sorted((config.id2label or {}).items())] if spec.has_head else None
    main_input = next((key for key in ("input_ids", "pixel_values") if key in forward_parameters), "")
    if main_input == "input_ids":
        if size or vision:
            option = "`image_size`" if size else "`transform`"
            raise CutawayError(f"{option} is for models that read images, and {name} reads text.")
        text_config = config.get_text_config()
        load_tokenizer = (
            partial(load_checkpoint_tokenizer, name, commits)
            if tokenizer is None
            else partial(resolve_tokenizer, tokenizer)
        )
        spec.text = TextInputSpec(
            text_config.vocab_size,
            get_context_length(module),
            load_tokenizer,
            getattr(text_config, "pad_token_id", None),
        )
        spec.example = spec.text.make_example_inputs()
    elif main_input == "pixel_values":
        spec.vision = vision or load_image_preprocessor(name, commits, size, module, notes)
        spec.example = spec.vision.make_example_inputs()
        if hasattr(getattr(module, "embeddings", None), "random_masking"):
            spec.inference_context = partial(disable_patch_masking, module)
    else:
        raise UnsupportedModelError(f"{type(full_model).__name__} reads neither text nor images.")
    return spec


@contextmanager
def disable_custom_attention_kernels(module: Any) -> Iterator[None]:
    """Temporarily replaces flash and flex attention, whose fused kernels cannot be hooked, with eager attention."""
    configs: list[Any] = [module.config, *(getattr(module.config, name, None) for name in module.config.sub_configs)]
    kernels = [(config, getattr(config, "_attn_implementation", None)) for config in configs]
    custom_kernels = [(config, kernel) for config, kernel in kernels if kernel not in (None, "sdpa", "eager")]
    try:
        for config, _ in custom_kernels:
            config._attn_implementation_internal = "eager"
        yield
    finally:
        for config, kernel in custom_kernels:
            config._attn_implementation_internal = kernel


@contextmanager
def disable_patch_masking(module: Any) -> Iterator[None]:
    """Temporarily stops a masked autoencoder from dropping and shuffling patches, which it does even in eval mode."""
    try:
        module.embeddings.random_masking = lambda patches, noise=None: (patches, None, None)
        with disable_custom_attention_kernels(module):
            yield
    finally:
        vars(module.embeddings).pop("random_masking", None)


def get_context_length(module: Any) -> int | None:
    """Returns the maximum number of tokens per input, or None if the config sets no limit."""
    config = module.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not limit or limit < 0:
        return None
    # RoBERTa's position ids start at `padding_idx + 1`.
    position_embeddings = [
        submodule
        for submodule in module.modules()
        if isinstance(submodule, nn.Embedding) and submodule.num_embeddings == limit
    ]
    offsets = [
        embedding.padding_idx + 1
        for embedding in position_embeddings
        if embedding.padding_idx is not None and limit != config.vocab_size
    ]
    return limit - max(offsets, default=0)


def load_checkpoint_tokenizer(name: str, commits: Sequence[str]) -> Any:
    """Loads the tokenizer of the checkpoint `name`, which must be the same in all candidate `commits`."""
    first, *others = (resolve_tokenizer(name, commit) for commit in commits or [None])  # type: ignore[list-item]
    raise_unless(
        all(other.get_vocab() == first.get_vocab() and other.encode("A b") == first.encode("A b") for other in others),
        f"{name} has cached revisions whose tokenizers differ. Pass the correct one as `tokenizer`.",
    )
    return first


def resolve_tokenizer(source: Any, revision: str | None = None) -> Any:
    """Returns a tokenizer for a hub name, a directory, file.py:function, or an object with `encode` and `decode`."""
    if isinstance(source, str) and ".py:" in source:
        source = load_user_function(source)()
    if not isinstance(source, str | os.PathLike):
        return source if callable(source) and hasattr(source, "all_special_ids") else PlainTokenizer(source)
    from transformers import AutoTokenizer

    missing_message = (
        f"{source or 'The model'} comes with no tokenizer. Give one with `tokenizer`, or pass token ids as `data`."
    )
    if not source:
        raise CutawayError(missing_message)
    try:
        local_files_only = not (revision or os.path.exists(source) or is_hub_reachable(str(source)))
        with suppress_transformers_logging():
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=False, local_files_only=local_files_only
            )
    except (OSError, ValueError, TypeError, KeyError, ImportError) as error:
        raise CutawayError(f"{missing_message} ({get_error_first_line(error)})") from error
    # If the files are missing, transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise CutawayError(missing_message)
    return tokenizer
