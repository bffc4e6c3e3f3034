import argparse
import http.server
import json
import os
import socket
import sys
import threading
from contextlib import contextmanager

import numpy as np
import peft
import pytest
import tiny
import torch
import torchvision
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import cutaway
from cutaway import CutawayError
from cutaway.data.sources import validate_data_source
from cutaway.user_code import load_user_function

INPUTS = {"input_ids": torch.tensor([[5, 9, 5, 30, 41, 9]])}


@pytest.fixture(scope="module")
def architecture(tmp_path_factory):
    return tiny.save_text_model(tmp_path_factory.mktemp("architecture"), "bert", seed=99)


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


STATE_DICT_WRAPPERS = {
    "bare.pt": lambda state: state,
    "parallel.pth": lambda state: add_prefix("module._orig_mod.", state),
    "dino.pt": lambda state: {"teacher": add_prefix("module.backbone.", state), "epoch": 3},
    "lightning.ckpt": lambda state: {
        "state_dict": add_prefix("model.", state),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.zeros(3)}}}],
        "hyper_parameters": argparse.Namespace(rate=np.float64(0.1)),
    },
    "flat.safetensors": lambda state: {name: tensor.clone() for name, tensor in state.items()},
}


@pytest.mark.parametrize("name", STATE_DICT_WRAPPERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrapped_state_dict_loads_exactly(name, dtype, architecture, tmp_path):
    state = tiny.build_text_module("bert").to(dtype).state_dict()
    (save_file if name.endswith("safetensors") else torch.save)(STATE_DICT_WRAPPERS[name](state), tmp_path / name)
    model = cutaway.load(tmp_path / name, architecture=architecture)
    assert_close(model.module.state_dict(), {key: value.float() for key, value in state.items()}, atol=0, rtol=0)
    assert model.task == "masked" and model.tokenizer.mask_token == "[MASK]"


def test_file_with_two_models_requires_key(architecture, tmp_path):
    student, teacher = (tiny.build_text_module("bert", seed) for seed in (1, 2))
    torch.save({"student": student.state_dict(), "teacher": teacher.state_dict()}, tmp_path / "both.pt")
    with pytest.raises(CutawayError, match="several models: student, teacher"):
        cutaway.load(tmp_path / "both.pt", architecture=architecture)
    selected_model = cutaway.load(f"{tmp_path}/both.pt:teacher", architecture=architecture)
    assert_close(selected_model(INPUTS), teacher(**INPUTS).logits)


@pytest.mark.parametrize(
    "missing_name", ["bert.encoder.layer.1.output.dense.weight", "cls.predictions.transform.dense.bias"]
)
def test_missing_tensor_raises_error_that_names_it(missing_name, architecture, tmp_path):
    state = tiny.build_text_module("bert").state_dict()
    del state[missing_name]
    torch.save(state, tmp_path / "weights.pt")
    with pytest.raises(CutawayError, match=f"lacks {missing_name}"):
        cutaway.load(tmp_path / "weights.pt", architecture=architecture)
    directory = tiny.save_text_model(tmp_path / "checkpoint", "bert")
    saved_tensors = load_file(f"{directory}/model.safetensors")
    save_file(
        {name: saved_tensors[name].clone() for name in saved_tensors.keys() - {missing_name}},
        f"{directory}/model.safetensors",
    )
    with pytest.raises(CutawayError, match=f"lacks {missing_name}"):
        cutaway.load(directory)


def test_weights_with_mismatched_depth_or_shape_are_rejected(architecture, tmp_path):
    for changes, message in [({"num_hidden_layers": 4}, "layers that the"), ({"intermediate_size": 40}, "is saved as")]:
        torch.save(tiny.build_text_module("bert", **changes).state_dict(), tmp_path / "weights.pt")
        with pytest.raises(CutawayError, match=message):
            cutaway.load(tmp_path / "weights.pt", architecture=architecture)


def test_headless_weights_load_without_random_head(architecture, tmp_path):
    backbone = tiny.build_text_module("bert").bert
    torch.save(backbone.state_dict(), tmp_path / "body.pt")
    model = cutaway.load(tmp_path / "body.pt", architecture=architecture)
    assert model.task == "features" and "runs without one" in model.notes[0]
    assert_close(model(INPUTS), backbone(**INPUTS).last_hidden_state)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "llama"])
def test_state_dict_loads_as_classifier_only_with_sequence_classification_head(family, tmp_path):
    base = tiny.save_text_model(tmp_path / "base", family)
    for head, task in [("Sequence", "classifier"), ("Token", "features")]:
        tuned = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(base, num_labels=5)
        torch.save(tuned.state_dict(), tmp_path / "tuned.pt")
        model = cutaway.load(tmp_path / "tuned.pt", architecture=base)
        assert model.task == task
        assert_close(model(INPUTS), (tuned if task == "classifier" else tuned.base_model)(**INPUTS)[0])


def test_ambiguous_classification_head_requires_saved_config(tmp_path):
    base = tiny.save_text_model(tmp_path / "base", "modernbert")
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    tuned.save_pretrained(tmp_path / "tuned")
    with pytest.raises(CutawayError, match="texts or tokens"):
        cutaway.load(tmp_path / "tuned/model.safetensors", architecture=base)
    assert cutaway.load(tmp_path / "tuned/model.safetensors", architecture=str(tmp_path / "tuned")).task == "classifier"


def test_vision_weights_load_with_in_memory_or_serialized_names(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24, image_size=32
    )
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    torch.save({"model": module.state_dict()}, tmp_path / "live.pt")
    resnet = torchvision.models.resnet18(num_classes=7)
    torch.save(add_prefix("module.", resnet.state_dict()), tmp_path / "resnet.pt")
    for file, source, expected in [
        ("live.pt", str(tmp_path), module),
        ("model.safetensors", str(tmp_path), module),
        ("resnet.pt", "torchvision/resnet18", resnet),
    ]:
        assert_close(
            cutaway.load(tmp_path / file, architecture=source).module.state_dict(),
            expected.state_dict(),
            atol=0,
            rtol=0,
        )


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_checkpoint_is_rejected_without_execution(architecture, tmp_path):
    marker_path, directory = tmp_path / "ran", tmp_path / "checkpoint"
    contents = tiny.build_text_module("bert").state_dict() | {"extra": MkdirOnUnpickle(marker_path)}
    tiny.save_text_model(directory, "bert")
    (directory / "model.safetensors").unlink()
    torch.save(contents, directory / "pytorch_model.bin")
    for source, options in [(directory / "pytorch_model.bin", {"architecture": architecture}), (directory, {})]:
        with pytest.raises(CutawayError, match="pickled code"):
            cutaway.load(source, **options)
    (directory / "custom.py").write_text(f"import os; os.mkdir({str(marker_path)!r})")
    (directory / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    with pytest.raises(CutawayError, match="needs code from the checkpoint"):
        cutaway.load(directory)
    assert not marker_path.exists()


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_adapter_matches_peft_model(task, tmp_path):
    base = tiny.save_text_model(tmp_path / "base", "llama" if task == "CAUSAL_LM" else "bert")
    model_class = (
        transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else transformers.AutoModelForSequenceClassification
    )
    config = peft.LoraConfig(task_type=task, r=2, init_lora_weights=False)
    tuned = peft.get_peft_model(model_class.from_pretrained(base, num_labels=3), config).eval()
    if task == "SEQ_CLS":  # the base model has no pooler, so it must be saved with the adapter
        tuned = peft.get_peft_model(
            tuned.unload(), peft.LoraConfig(task_type=task, r=2, init_lora_weights=False, modules_to_save=["pooler"])
        ).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    for source in (tmp_path / "adapter", tuned):
        model = cutaway.load(source)
        assert_close(model(INPUTS), tuned(**INPUTS).logits, atol=1e-4, rtol=1e-4)
        assert model.tokenizer.pad_token == "[PAD]"
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if ".1." not in name}, file)
    with pytest.raises(CutawayError, match="lacks"):
        cutaway.load(tmp_path / "adapter")


def test_load_casts_copy_of_live_model_and_preserves_rng_state(architecture):
    module = tiny.build_text_module("llama")
    rng_state = torch.get_rng_state()
    bfloat16_model = cutaway.load(module, dtype="bfloat16")
    cutaway.load(architecture)
    assert (bfloat16_model.dtype, module.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_fused_attention_backend_is_bypassed_and_restored():
    module = tiny.build_text_module("llama")
    expected = module(**INPUTS).logits
    module.config._attn_implementation_internal = "flex_attention"
    model = cutaway.load(module)
    assert_close(model(INPUTS), expected, atol=1e-4, rtol=1e-4)
    assert model.blocks[0].head_count == 4 and module.config._attn_implementation == "flex_attention"


def test_roberta_context_length_excludes_reserved_positions():
    model = tiny.build_text_model("roberta")
    assert model.text.context_length == 159
    assert model({"input_ids": torch.full((1, 159), 7)}).shape[1] == 159


def test_invalid_cli_arguments_print_short_error(cli, architecture, tmp_path):
    tiny.build_text_module("bert").save_pretrained(tmp_path / "no-tokenizer")
    (tmp_path / "junk.pt").write_bytes(b"not a checkpoint")
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "long.txt").write_text("a b\n\n" + "a " * 200)
    cases = {
        "no file or directory": [tmp_path / "absent"],
        "Cannot reach the model hub": ["nobody/nothing"],
        "comes with no tokenizer": [tmp_path / "no-tokenizer"],
        "Give --architecture": [tmp_path / "junk.pt"],
        "is corrupt": [tmp_path / "junk.pt", "--architecture", architecture],
        "empty.txt is empty": [architecture, "--data", tmp_path / "empty.txt"],
        "Line 3 of": [architecture, "--data", tmp_path / "long.txt"],
        "--count must be at least 1": [architecture, "--count", 0],
        "Cannot use the device": [architecture, "--device", "cuda:99"],
        "not a valid integer": [architecture, "--batch-size", "many"],
    }
    for message, arguments in cases.items():
        status, _, errors = cli("heads", *arguments, "--out", tmp_path / "runs" / "run")
        assert status == 2 and message in errors and len(errors.splitlines()) <= 2, errors
    assert not (tmp_path / "runs").exists()


def test_unknown_hub_model_is_distinguished_from_network_failure(monkeypatch):
    class NotFoundHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url_template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(CutawayError, match="There is no model nobody/nothing"):
            cutaway.load("nobody/nothing")
        server.shutdown()


@contextmanager
def record_offline_flag():
    """Yields the set of values that `HF_HUB_OFFLINE` has at any function call or return inside the block."""
    values, previous_profiler = set(), sys.getprofile()
    sys.setprofile(lambda *_: values.add(constants.HF_HUB_OFFLINE))
    try:
        yield values
    finally:
        sys.setprofile(previous_profiler)


def test_unreachable_hub_falls_back_to_cache_without_retries_or_offline_mode(monkeypatch, tmp_path):
    commit, cache_directory = "0" * 40, tmp_path / "models--somebody--something"
    tiny.save_text_model(cache_directory / "snapshots" / commit, "bert")
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text(commit)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url_template = (
            f"http://127.0.0.1:{closed_socket.getsockname()[1]}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", url_template.partition("/{")[0])
        monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("time.sleep was called to retry a request"))
        with record_offline_flag() as offline_values:
            with pytest.raises(CutawayError, match="Cannot reach the model hub"):
                cutaway.load("nobody/nothing")
            model = cutaway.load("somebody/something")
            with pytest.raises(CutawayError, match="no file or directory photos"):
                validate_data_source("photos")
        assert (model.name, model.revision, model.tokenizer.mask_token) == ("somebody/something", commit, "[MASK]")
        assert offline_values == {False}


@pytest.mark.parametrize(
    "contents", [b"", b"version https://git-lfs", b"<html>", b"U\x02\xff\xfe.", b"J\x01", b"PK\3\4"]
)
def test_invalid_weights_file_is_rejected(contents, architecture, tmp_path):
    for name in ("a [1].pt", "a [1].safetensors"):
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(CutawayError, match="corrupt, or is not a weights file"):
            cutaway.load(tmp_path / name, architecture=architecture)


def test_user_function_loads_as_python_source_and_errors_name_cause(tmp_path):
    file = tmp_path / "my métric [1].py"
    file.write_bytes("\ufeffdef f():\r\n    return 'é'\r\n".encode())
    assert load_user_function(f"{file}:f")() == "é"
    with pytest.raises(CutawayError, match="names no function"):
        load_user_function(file.name)
    for code, message in [("\ndef f(:", "SyntaxError.*line 2"), ("\nimport absent", "line 2: ModuleNotFoundError")]:
        file.write_text(code)
        with pytest.raises(CutawayError, match=message):
            load_user_function(f"{file}:f")


def test_adapter_supports_tied_embeddings_added_tokens_and_bundled_tokenizer(tmp_path):
    base = tiny.save_text_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    module = transformers.AutoModelForCausalLM.from_pretrained(base)
    module.resize_token_embeddings(tiny.VOCABULARY_SIZE + 3)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules=["q_proj", "lm_head"])
    tuned = peft.get_peft_model(module, config).eval()
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tiny.build_tokenizer("bert").save_pretrained(tmp_path / "adapter")
    module.config.save_pretrained(tmp_path / "adapter")
    model, inputs = (
        cutaway.load(tmp_path / "adapter"),
        {"input_ids": torch.tensor([[5, 9, tiny.VOCABULARY_SIZE + 1]])},
    )
    assert_close(model(inputs), tuned(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert model.tokenizer("a").input_ids[-1] == 2


def test_decoder_classifier_loads_from_wrapped_state_dict_without_pad_token(tmp_path):
    config = tiny.build_text_module("llama", pad_token_id=None).config
    module = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    module.save_pretrained(tmp_path)
    tiny.build_tokenizer("llama").save_pretrained(tmp_path)
    torch.save({"state_dict": add_prefix("model.", module.state_dict()), "folder": tmp_path}, tmp_path / "last.ckpt")
    model = cutaway.load(tmp_path / "last.ckpt", architecture=str(tmp_path))
    assert_close(model(INPUTS), module(**INPUTS).logits)
    assert not model.is_padding_invariant and model.module.config.pad_token_id is None
    result = cutaway.lesion(model, ["a b", "c " * 300], experiments=["delete"])
    assert result.run["data"]["inputs"] == 2 and "Truncated 1 of 2 texts to 160 tokens." in result.notes


def test_omitted_head_is_reported_in_notes_and_diff_finding(architecture, tmp_path):
    transformers.AutoModelForTokenClassification.from_pretrained(architecture).save_pretrained(tmp_path)
    result = cutaway.diff(tmp_path, tmp_path, count=2, tokenizer=architecture)
    assert "in the components that were loaded" in result.finding and "without its head" in result.notes[0]
