"""Every command gives the same tables on CUDA as on the CPU. Models have their real sizes and random weights."""

import copy
from functools import cache

import pandas as pd
import pytest
import timm
import tiny
import tiny_vision
import torch
import transformers

import cutaway
from cutaway.registry import ANALYSES

TEXT_OPTIONS = {"count": 3, "max_length": 48}
IMAGE_OPTIONS = {"count": 3}
MODEL_CASES = [
    ("heads", "bert", {"count": 6}),
    ("heads", "llama", {"data": "prose", **TEXT_OPTIONS}),
    ("heads", "vit", IMAGE_OPTIONS),
    ("knockout", "gpt2", {"heads": ["0.3", "5.1", "11.*"], "together": True, "draws": 2, **TEXT_OPTIONS}),
    ("knockout", "bert", {"heads": ["2.0", "10.*"], "ablation": "mean", **TEXT_OPTIONS}),
    (
        "knockout",
        "gpt2",
        {"heads": ["9.*"], "predict": "next", "metric": lambda logits, _: logits[:, 7], **TEXT_OPTIONS},
    ),
    ("lesion", "gpt2", {"experiments": ["delete", "shuffle"], "draws": 2, **TEXT_OPTIONS}),
    ("lesion", "llama", {"experiments": ["delete"], "count": 2, "max_length": 48}),
    ("lesion", "resnet", {"experiments": ["delete"], **IMAGE_OPTIONS}),
    ("lesion", "vit", {"experiments": ["delete"], "count": 2}),
    ("registers", "vit", IMAGE_OPTIONS),
    ("registers", "planted", {"data": tiny_vision.make_red_patch_images(12)[0]}),
    ("registers", "gpt2", {"ratio": 1.1, **TEXT_OPTIONS}),
    ("stream", "gpt2", {"draws": 2, **TEXT_OPTIONS}),
    ("stream", "resnet", {"draws": 2, "count": 2}),
    ("features", "gpt2", {"layers": [6], "channels": [1, 2], "top": 2, **TEXT_OPTIONS}),
    ("features", "resnet", {"layers": [4], "channels": [1, 2], "top": 2, **IMAGE_OPTIONS}),
    ("diff", "bert", {"model_b": "bert-perturbed", **TEXT_OPTIONS}),
    ("landscape", "gpt2", {"grid": 3, "over": ["late"], "radius": 0.1, "gradient": True, "count": 2, "max_length": 48}),
    ("shatter", "vit", {"points": 8, "draws": 2}),
    ("transplant", "bert", {"method": "plant", "layers": [1], "max_length": 64}),
    ("transplant", "bert", {"association": ["0.0"], "local": ["0.1"], "layers": [1], "max_length": 64}),
    ("transplant", "gpt2", {"method": "plant", "circuit": "induction", "count": 4, "max_length": 64}),
    ("patch_activations", "gpt2", {"data": "induction", "count": 4, "layers": [0, 10], "positions": [7, -1]}),
    ("patch_activations", "llama", {"data": "induction", "count": 4, "method": "gradient", "checks": 0}),
    ("find_circuit", "gpt2", {"data": "induction", "count": 4, "methods": ["eap-ig"], "draws": 2}),
    ("attribute_logits", "gpt2", {"data": "induction", "count": 4}),
    ("attribute_logits", "vit", {"count": 3}),
    ("probe_layers", "resnet", {"data": "digits", "count": 40, "layers": [4]}),
]
# These commands take no model; they build networks of the default sizes.
TRAINING_CASES = {
    "gpt": {"mixers": ["attention"], "seeds": [0], "steps": 3, "budget": 0, "length": 8},
    "depth": {"depths": [8, 20], "seeds": [0], "steps": 3, "count": 200},
    "lego": {"arms": ["random", "plant"], "seeds": [0], "steps": 3, "test_count": 50},
    "toy": {"name": "sgd", "seeds": [0], "dimension": 200, "steps": 10, "paths": 200},
    "shatter": {"depths": [1, 4], "draws": 3},
}


@cache
def build_module(family):
    torch.manual_seed(0)
    if family == "bert-perturbed":
        module = copy.deepcopy(build_module("bert"))
        module.bert.encoder.layer[5].output.dense.weight.data *= 1.5
        return module
    if family == "resnet":
        module = timm.create_model("resnet50.a1_in1k", zero_init_last=False)
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], module)
        return module.eval()
    llama_config = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
    }  # SmolLM2
    builders = {
        "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig()),
        "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
        "llama": lambda: transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_attention_heads=9, num_key_value_heads=3, **llama_config)
        ),
        "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
        "planted": tiny_vision.build_planted_module,
    }
    return builders[family]().eval()


def load_model(family, device):
    options = {"transform": tiny_vision.preprocess_image} if family == "planted" else {}
    if family not in ("vit", "resnet", "planted"):
        options = {"tokenizer": tiny.get_family_tokenizer(family.removesuffix("-perturbed"))}
    return cutaway.load(build_module(family), device=device, **options)


def assert_equal_tables(actual, expected, **tolerance):
    assert list(actual.tables) == list(expected.tables)
    for name, table in expected.tables.items():
        if name in ("circuit", "promoted"):  # rounding decides between near-ties
            continue
        # The q-value of a change that is as small as rounding depends on that rounding.
        ignored_columns = ["seconds", "q", "change_q", "q_value", "in_circuit", "circuit_edges"]
        table_pair = (rows.drop(columns=ignored_columns, errors="ignore") for rows in (actual.tables[name], table))
        if sort_keys := {"edges": ["source", "target"], "nodes": ["node"]}.get(name):
            table_pair = (rows.sort_values(sort_keys, ignore_index=True) for rows in table_pair)
        pd.testing.assert_frame_equal(*table_pair, obj=name, **tolerance)


def test_every_command_has_comparison_case():
    assert {name for name, *_ in MODEL_CASES} | set(TRAINING_CASES) == set(ANALYSES)


@pytest.mark.parametrize(("name", "family", "options"), MODEL_CASES)
def test_analysis_tables_match_cpu(name, family, options, device):
    def run_analysis(device):
        model_b_option = {"model_b": load_model(options["model_b"], device)} if "model_b" in options else {}
        result = getattr(cutaway, name)(load_model(family, device), **options | model_b_option)
        assert result.run["donor" if name == "transplant" else "model"]["device"].startswith(device)
        return result

    assert_equal_tables(run_analysis(device), run_analysis("cpu"), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_training_tables_match_cpu(name, device, monkeypatch):
    # Both devices train in float32 here; by default each uses bfloat16 where it has native support.
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    actual, expected = (
        getattr(cutaway, name)(**TRAINING_CASES[name], device=device_name) for device_name in (device, "cpu")
    )
    assert_equal_tables(actual, expected, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", ["gpt", "depth", "lego"])
def test_run_in_native_precision_round_trips(name, device, tmp_path):
    result = getattr(cutaway, name)(**TRAINING_CASES[name], device=device, out=tmp_path)
    assert_equal_tables(cutaway.open_run(tmp_path), result)
