"""Loads and saves transformers checkpoints and PEFT adapters, with strict weight checks and no remote code."""

import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from pickle import PickleError
from typing import Any

import torch

from cutaway.errors import (
    CutawayError,
    UnsupportedModelError,
    format_truncated_list,
    get_error_first_line,
    raise_unless,
)
from cutaway.models.adapters.hub import Checkpoint, find_checkpoint
from cutaway.models.adapters.sentence_head import get_sentence_head, has_pooling, read_sentence_head, set_sentence_head
from cutaway.models.adapters.state_dicts import StateDicts, read_state_dicts, validate_loaded_keys

SUPPORTED_HEAD_TYPES = ("CausalLM", "MaskedLM", "SequenceClassification", "ImageClassification", "ImageTextToText")
CLASSIFIER_WEIGHT_NAMES = ("classifier.weight", "classifier.out_proj.weight", "classifier.1.weight", "score.weight")
# Models published with remote code that transformers later adopted. Their configs still reference that code.
UPSTREAMED_REMOTE_MODULES = {
    **{name: f"modeling_{name}." for name in ("falcon", "mpt", "phi", "phi3", "phimoe", "stablelm", "dbrx", "jamba")},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "modeling_deepseek."),
}
ADAPTER_HEAD_TYPES = {
    "SEQ_CLS": "SequenceClassification",
    "CAUSAL_LM": "CausalLM",
    "SEQ_2_SEQ_LM": "Seq2SeqLM",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
BUILTIN_MODEL_MODULES = {"cutaway-transformer": "cutaway.models.nets.transformer"}


def load_transformers_checkpoint(
    checkpoint: Checkpoint, weights: StateDicts | None, dtype: torch.dtype, device: torch.device | str
) -> tuple[Any, list[str]]:
    """Loads a model with the head that it was saved with. Returns it and notes for the report."""
    from safetensors import SafetensorError

    placement = {"dtype": dtype, "device_map": device if str(device) != "cpu" else None}
    try:
        with suppress_transformers_logging():
            checkpoint = checkpoint if weights else resolve_peft_adapter(checkpoint)
            if checkpoint.is_adapter:
                raise_unless(weights is None, f"{checkpoint.name} is an adapter, not an architecture.")
                return load_merged_adapter(checkpoint, placement)
            return load_transformers_model(checkpoint, weights, placement)
    except CutawayError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError, PickleError) as error:
        reason = (
            "it contains pickled code, which is never executed."
            if "GLOBAL" in str(error)
            else get_error_first_line(error)
        )
        raise CutawayError(f"Cannot load {checkpoint.name}: {reason}") from error


def save_checkpoint(module: Any, tokenizer: Any, directory: Path) -> None:
    """Saves `module` to `directory`, with its tokenizer and sentence head if it has them."""
    with suppress_transformers_logging():
        module.save_pretrained(directory)
        if tokenizer is not None:
            tokenizer.save_pretrained(directory)
    if head := get_sentence_head(module):
        head.save(directory)


def resolve_peft_adapter(checkpoint: Checkpoint) -> Checkpoint:
    """Returns `checkpoint` as an adapter if it has one, unless it also has full weights that include the adapter."""
    if checkpoint.is_adapter or not (file := checkpoint.find_file("adapter_config.json")):
        return checkpoint
    config = json.loads(file.read_text("utf-8"))
    is_base_of_adapter = (
        Path(config.get("base_model_name_or_path") or file).resolve() == Path(checkpoint.name).resolve()
    )
    return (
        checkpoint
        if checkpoint.list_weight_files() and not is_base_of_adapter
        else replace(checkpoint, config=config, is_adapter=True)
    )


def read_transformers_config(checkpoint: Checkpoint, **overrides: Any) -> Any:
    """Reads the config of `checkpoint`, with `overrides` applied.

    Raises:
        UnsupportedModelError: If the model type is unknown, or needs remote code.
    """
    import transformers

    model_type = checkpoint.config.get("model_type")
    if model_type in BUILTIN_MODEL_MODULES:
        import_module(BUILTIN_MODEL_MODULES[model_type])
    if model_type not in transformers.CONFIG_MAPPING:
        cause = (
            "needs code from the checkpoint, which is never executed"
            if "auto_map" in checkpoint.config
            else "is unknown"
        )
        raise UnsupportedModelError(
            f"{checkpoint.name}: the model type {model_type!r} {cause}. Build it yourself and pass the live module."
        )
    remote_classes = {
        class_path for name, class_path in checkpoint.config.get("auto_map", {}).items() if name.startswith("AutoModel")
    }
    if remote_classes and not (
        model_type in UPSTREAMED_REMOTE_MODULES
        and all(UPSTREAMED_REMOTE_MODULES[model_type] in class_path for class_path in remote_classes)
    ):
        raise UnsupportedModelError(
            f"{checkpoint.name} references remote code ({format_truncated_list(sorted(remote_classes))}), which is "
            f"never executed, and transformers' {model_type} may differ from it. "
            "Build it yourself and pass the live module."
        )
    # A config may name an attention kernel on the hub, which would be downloaded and run.
    options = {"revision": checkpoint.revision, "trust_remote_code": False, "attn_implementation": None}
    return transformers.AutoConfig.from_pretrained(checkpoint.name, **options, **overrides)


def get_model_class(config: Any, head: str = "") -> Any:
    """Returns the class for `config` with `head`, or the base model's by default; a falsy value if none exists."""
    import transformers

    mapping = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")._model_mapping
    entry = mapping[type(config)] if type(config) in mapping else ()
    classes = entry if isinstance(entry, tuple) else (entry,)
    return next(
        (model_class for model_class in classes if model_class.__name__ in (config.architectures or ())),
        classes and classes[0],
    )


def resolve_saved_model_class(config: Any) -> Any:
    """Returns the class that the checkpoint was saved as if its head is supported, else the base model's class."""
    saved_name = (config.architectures or [""])[0].replace("ForPreTraining", "ForMaskedLM")
    if saved_name.endswith("EncoderModel") and (encoder_class := get_model_class(config, "TextEncoding")):
        return encoder_class
    head_classes = () if config.is_encoder_decoder else (get_model_class(config, head) for head in SUPPORTED_HEAD_TYPES)
    model_class = next(
        (model_class for model_class in head_classes if model_class and model_class.__name__ == saved_name),
        get_model_class(config),
    )
    raise_unless(model_class, f"transformers has no base model class for the model type {config.model_type!r}.")
    return model_class


def load_transformers_model(
    checkpoint: Checkpoint, weights: StateDicts | None, placement: dict[str, Any]
) -> tuple[Any, list[str]]:
    """Loads a full model, from `weights` if given, without any head that lacks weights. Returns it and notes."""
    config = read_transformers_config(checkpoint)
    model_class, source, notes = (
        resolve_saved_model_class(config),
        str(weights.file) if weights else checkpoint.name,
        [],
    )
    if "For" in model_class.__name__ and has_pooling(
        checkpoint
    ):  # the config may still name the class it was fine-tuned from
        model_class = get_model_class(config)
    tensors = weights.select_state_dict(list_tensor_names(model_class, config)) if weights else None
    saved_as = (config.architectures or [model_class.__name__])[0]
    has_classifier = tensors and "ForToken" not in saved_as and sync_label_count(config, tensors)
    if tensors and has_classifier and "Classification" not in model_class.__name__:
        model_class = infer_classifier_class(config, tensors, source) or model_class
        notes.append(f"{source} contains a classifier head, and is loaded as {model_class.__name__}.")
    module, missing, unused = load_pretrained_weights(model_class, checkpoint, config, tensors, placement)
    base_model = module.base_model
    if base_model is not module:
        base_weight_ids = {id(weight) for weight in base_model.parameters()}
        head_names = {name for name, weight in module.named_parameters() if id(weight) not in base_weight_ids}
        # Weights saved with no head or a different head are complete; weights that lost this head are not.
        had_head = (
            tensors and not unused and any(name.startswith(f"{model_class.base_model_prefix}.") for name in tensors)
        )
        if head_names and head_names <= missing and not had_head:
            notes.append(
                f"{source} has no weights for the head ({format_truncated_list(sorted(head_names))}), "
                "so it runs without one."
            )
            module, missing, unused = load_pretrained_weights(
                get_model_class(config), checkpoint, config, tensors, placement
            )
    if module.base_model is module and (pooler_names := {name for name in missing if name.startswith("pooler.")}):
        module.pooler, missing = None, missing - pooler_names
    if config.is_encoder_decoder:
        missing = {name for name in missing if not name.startswith("decoder.")}
    unused_notes = validate_loaded_keys(source, module, missing, unused)
    if module.base_model is module and saved_as != type(module).__name__ and not (notes or config.is_encoder_decoder):
        notes.append(f"{source} was saved as {saved_as}. It is loaded without its head, as {type(module).__name__}.")
    if module.base_model is module and (sentence_head := read_sentence_head(checkpoint)):
        if weights and sentence_head.layers.state_dict():
            notes.append(
                f"The Dense weights of {checkpoint.name} may not match {source}, so it outputs token features."
            )
        else:
            set_sentence_head(module, sentence_head)
    return module, notes + (unused_notes if weights else [])


def load_pretrained_weights(
    model_class: Any,
    checkpoint: Checkpoint,
    config: Any,
    tensors: dict[str, Any] | None,
    placement: dict[str, Any],
    replaced_names: Collection[str] = (),
) -> tuple[Any, set[str], set[str]]:
    """Returns the module and its missing and unused tensor names. Only `replaced_names` may differ in shape."""
    # Given the checkpoint's name, transformers would apply the adapter.
    if not tensors and checkpoint.has_file("adapter_config.json"):
        files = checkpoint.list_weight_files()
        tensors = {name: tensor for file in files for name, tensor in read_state_dicts(str(file)).tensors.items()}
    module, loading_info = model_class.from_pretrained(
        None if tensors else checkpoint.name,
        config=config,
        state_dict=tensors and dict(tensors),
        revision=checkpoint.revision,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, by name
        **placement,
    )
    if (quantization := checkpoint.config.get("quantization_config")) and not is_supported_quantization(quantization):
        raise UnsupportedModelError(
            f"{checkpoint.name} is quantized with quant_method={quantization.get('quant_method')!r}, which "
            "transformers does not apply here. Use the unquantized checkpoint, or pass a dequantized live module."
        )
    if mismatched := [entry for entry in loading_info["mismatched_keys"] if entry[0] not in replaced_names]:
        name, saved_shape, expected_shape = min(mismatched)
        raise CutawayError(
            f"{name} is saved as {tuple(saved_shape)}, but {checkpoint.name} needs {tuple(expected_shape)}."
        )
    set_checkpoint_source(module, checkpoint)
    return module, set(loading_info["missing_keys"]), set(loading_info["unexpected_keys"])


def is_supported_quantization(quantization: dict[str, Any]) -> bool:
    """Returns whether transformers knows the method. If not, it only warns and reads the weights without scales."""
    from transformers.quantizers import AutoHfQuantizer

    return bool(AutoHfQuantizer.supports_quant_method(quantization))


def set_checkpoint_source(module: Any, checkpoint: Checkpoint) -> None:
    """Records where to find the module's tokenizer or image processor. Neither attribute is saved with the config."""
    module.config.name_or_path, module.config._commit_hash = checkpoint.name, checkpoint.revision


def sync_label_count(config: Any, tensors: dict[str, Any]) -> bool:
    """Sets `config.num_labels` from the classifier in `tensors`, and returns whether there is one."""
    classifier_weight = next((tensors[name] for name in CLASSIFIER_WEIGHT_NAMES if name in tensors), None)
    if classifier_weight is not None and len(classifier_weight) != config.num_labels:
        config.num_labels = len(classifier_weight)
    return classifier_weight is not None


def infer_classifier_class(config: Any, tensors: dict[str, Any], source: str) -> Any:
    """Returns the class for `tensors` that contain a classifier: the base model's class if it classifies tokens."""
    sequence_class = get_model_class(config, "SequenceClassification") or get_model_class(config, "ImageClassification")
    token_class = get_model_class(config, "TokenClassification")
    if not (sequence_class and token_class):
        return sequence_class
    sequence_names, token_names = list_tensor_names(sequence_class, config), list_tensor_names(token_class, config)
    raise_unless(
        sequence_names != token_names,
        f"{source} may classify texts or tokens: {config.model_type} uses the same tensor names for both heads. "
        "Set `architecture` to a directory with the config.json of the saved model.",
    )
    lacks_sequence_tensors = sequence_names - token_names and (sequence_names - token_names).isdisjoint(tensors)
    return (
        get_model_class(config)
        if lacks_sequence_tensors or not (token_names - sequence_names).isdisjoint(tensors)
        else sequence_class
    )


def list_tensor_names(model_class: Any, config: Any) -> set[str]:
    """Returns the names that the model's tensors may be saved under, with and without `base_model_prefix`."""
    with torch.device("meta"):
        module = model_class(config)
    names, prefix = set(module.state_dict()), f"{model_class.base_model_prefix}."
    return names | {prefix + name if module.base_model is module else name.removeprefix(prefix) for name in names}


def load_merged_adapter(adapter: Checkpoint, placement: dict[str, Any]) -> tuple[Any, list[str]]:
    """Loads the base model and merges the adapter into its weights. Returns it and notes for the report."""
    import peft

    name = adapter.config.get("base_model_name_or_path") or ""
    raise_unless(
        name, f"{adapter.name} does not name its base model. Set base_model_name_or_path in adapter_config.json."
    )
    base = find_checkpoint(name, adapter.config.get("revision"))
    tensors = peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision)
    config = read_transformers_config(base)
    head = ADAPTER_HEAD_TYPES.get(adapter.config.get("task_type") or "")
    unprefixed_tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    has_classifier = sync_label_count(config, unprefixed_tensors)
    model_class = get_model_class(config, head) if head else resolve_saved_model_class(config)
    if has_classifier and not head:
        model_class = get_model_class(config, "ImageClassification") or model_class
    if (
        model_class.base_model_prefix
        and head != "Seq2SeqLM"
        and not any(key.startswith(f"{model_class.base_model_prefix}.") for key in unprefixed_tensors)
    ):
        model_class = get_model_class(config)
    module, missing, unused = load_pretrained_weights(model_class, base, config, None, placement, unprefixed_tensors)
    validate_loaded_keys(
        adapter.name, module, {key for key in missing if f"base_model.model.{key}" not in tensors}, unused
    )
    embeddings = resize_embeddings_for_adapter(module, tensors, adapter.name)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            peft_model = peft.PeftModel.from_pretrained(module, adapter.name, revision=adapter.revision)
        except RuntimeError as error:
            raise CutawayError(
                f"{adapter.name} does not fit {base.name}: {' '.join(str(error).split())[:240]}"
            ) from error
        except UserWarning as warning:
            raise CutawayError(f"{adapter.name} lacks tensors: {get_error_first_line(warning)}") from warning
    raise_unless(hasattr(peft_model, "merge_and_unload"), f"{adapter.name} is a kind of adapter that cannot be merged.")
    if len(embeddings) == 2 and embeddings[0].weight is embeddings[1].weight:  # untie, or an update would apply to both
        embeddings[1].weight = torch.nn.Parameter(embeddings[1].weight.detach().clone())
        module.config.tie_word_embeddings = False
    if adapter.config.get("layer_replication"):  # replicas share base weights, but have separate updates
        for layer in (submodule.base_layer for submodule in peft_model.modules() if hasattr(submodule, "base_layer")):
            for key, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, key, torch.nn.Parameter(weight.detach().clone()))
    module = peft_model.merge_and_unload().eval()
    if any(adapter.has_file(file) for file in ("tokenizer_config.json", "preprocessor_config.json")):
        set_checkpoint_source(module, adapter)
    if module.base_model is module:
        set_sentence_head(module, read_sentence_head(adapter) or read_sentence_head(base))
    notes = [f"The adapter is merged into {base.name}."]
    if head in ("TokenClassification", "QuestionAnswering"):
        return module.base_model, [*notes, f"It is loaded without its {head} head."]
    return module, notes


def resize_embeddings_for_adapter(module: Any, tensors: dict[str, Any], source: str) -> list[Any]:
    """Resizes the embeddings for an adapter's added tokens. Returns both embeddings if it modifies either, else []."""
    if module.main_input_name != "input_ids":
        return []

    def list_embeddings() -> list[Any]:
        return [layer for layer in (module.get_input_embeddings(), module.get_output_embeddings()) if layer is not None]

    paths = [f"base_model.model.{path}." for path, layer in module.named_modules() if layer in list_embeddings()]
    embedding_tensors = {key: tensor for key, tensor in tensors.items() if key.startswith(tuple(paths))}
    row_counts = [
        len(tensor) for key, tensor in embedding_tensors.items() if key.endswith(".weight") and "lora_" not in key
    ]
    if row_counts and row_counts[0] != len(list_embeddings()[0].weight):
        matrix_count = len({id(layer.weight) for layer in list_embeddings()})
        raise_unless(
            len(row_counts) >= matrix_count, f"{source} adds tokens, but lacks their input or their output embeddings."
        )
        module.resize_token_embeddings(row_counts[0], mean_resizing=False)
    return list_embeddings() if embedding_tensors else []


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Silences transformers' progress bars and loading report. `validate_loaded_keys` checks what it would report."""
    from transformers.utils import logging

    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    previous_hook = (
        logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        if has_progress_bars
        else None
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.set_tqdm_hook(previous_hook)
