"""A loaded model's output matches its source library's, or loading raises an error that names the cause."""

import collections
import json
import shutil
import zipfile

import numpy as np
import peft
import pytest
import timm
import tiny
import tiny_vision
import torch
import torchvision
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import cutaway
from cutaway import CutawayError

INPUTS = {"input_ids": torch.tensor([[5, 9, 5, 30, 41, 9]])}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), atol=1e-4, rtol=1e-4)


def save_modified_checkpoint(directory, family, tensors=None, **config):
    tiny.save_text_model(directory, family)
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    save_file(weights | (tensors or {}), directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | config))


def add_lora(module, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(module, peft.LoraConfig(r=4, init_lora_weights=False, **options)).eval()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight_scale"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "lm_head.bias"),
        ("bert", "bert.encoder.layer.2.attention.self.distance_embedding.weight"),
    ],
)
def test_tensor_that_model_would_ignore_is_rejected(family, name, tmp_path):
    save_modified_checkpoint(tmp_path, family, {name: torch.ones(3)})
    for source, options in ((tmp_path, {}), (tmp_path / "model.safetensors", {"architecture": tmp_path})):
        with pytest.raises(CutawayError, match=f"{name}, which .* would ignore"):
            cutaway.load(source, **options)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("bert", "cls.seq_relationship.weight"),
        ("llama", "v_head.weight"),
        ("deberta-v2", "deberta.embeddings.word_embeddings._weight"),
    ],
)
def test_legacy_buffer_or_unrelated_head_is_ignored(family, name, tmp_path):
    save_modified_checkpoint(tmp_path, family, {name: torch.ones(3)})
    assert_close(cutaway.load(tmp_path)(INPUTS), tiny.build_text_module(family)(**INPUTS).logits)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "home-made"}}, "quant_method='home-made'"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}}, "references remote code"),
    ],
)
def test_config_that_transformers_would_partly_ignore_is_rejected(config, message, tmp_path):
    save_modified_checkpoint(tmp_path, "llama", **config)
    with pytest.raises(CutawayError, match=message):
        cutaway.load(tmp_path)


def test_auto_map_of_natively_supported_model_needs_no_remote_code(tmp_path):
    save_modified_checkpoint(tmp_path, "phi3", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert_close(cutaway.load(tmp_path)(INPUTS), tiny.build_text_module("phi3")(**INPUTS).logits)


@pytest.mark.parametrize("layout", ["merged", "sharded", "beside its base"])
def test_adapter_saved_with_full_weights_is_applied_once(layout, tmp_path):
    base = tiny.save_text_model(tmp_path / "base", "llama")
    peft_model = add_lora(transformers.AutoModelForCausalLM.from_pretrained(base), task_type="CAUSAL_LM")
    expected, directory = peft_model(**INPUTS).logits, base if layout == "beside its base" else tmp_path / "output"
    peft_model.save_pretrained(directory)
    if directory != base:
        peft_model.merge_and_unload().save_pretrained(
            directory, max_shard_size="50KB" if layout == "sharded" else "1GB"
        )
    assert_close(cutaway.load(directory)(INPUTS), expected)


@pytest.mark.parametrize(
    ("task", "head"), [("TOKEN_CLS", "TokenClassification"), ("QUESTION_ANS", "QuestionAnswering")]
)
def test_token_level_adapter_outputs_hidden_states(task, head, tmp_path):
    base = tiny.save_text_model(tmp_path / "base", "bert")
    peft_model = add_lora(getattr(transformers, f"AutoModelFor{head}").from_pretrained(base), task_type=task)
    peft_model.save_pretrained(tmp_path / "adapter")
    model = cutaway.load(tmp_path / "adapter")
    assert model.task == "features"
    assert_close(model(INPUTS), peft_model(**INPUTS, output_hidden_states=True).hidden_states[-1])


def test_encoder_decoder_adapter_outputs_encoder_hidden_states(tmp_path):
    sizes = {
        f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 8))
    }
    config = transformers.BartConfig(vocab_size=400, d_model=32, **sizes)
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    peft_model = add_lora(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base"), task_type="SEQ_2_SEQ_LM"
    )
    peft_model.save_pretrained(tmp_path / "adapter")
    assert_close(cutaway.load(tmp_path / "adapter")(INPUTS), peft_model.get_encoder()(**INPUTS).last_hidden_state)


@pytest.mark.parametrize("base_class", ["ViTModel", "ViTForImageClassification"])
def test_adapter_with_new_classifier_head_matches_peft(base_class, tmp_path):
    tiny_vision.build_transformers_vit(base_class).save_pretrained(tmp_path / "base")
    module, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=7, ignore_mismatched_sizes=True, output_loading_info=True
    )
    if any(name.startswith("vit.") for name in loading_info["missing_keys"]):
        pytest.skip("this version of transformers randomly initializes a headless ViT's blocks when a head is added")
    peft_model = add_lora(module, target_modules=r".*\.(query|q_proj)", modules_to_save=["classifier"])
    peft_model.save_pretrained(tmp_path / "adapter")
    model = cutaway.load(tmp_path / "adapter")
    assert_close(model(model.example), peft_model(**model.example).logits)


def test_activated_lora_applies_after_invocation_tokens_in_every_variant():
    peft_model = add_lora(tiny.build_text_module("llama"), task_type="CAUSAL_LM", alora_invocation_tokens=[9, 5])
    ids = torch.tensor([[7, 9, 5, 30, 41, 9], [7, 8, 8, 9, 5, 3], [7, 8, 8, 6, 6, 3]])
    model = cutaway.load(peft_model, tokenizer=tiny.build_tokenizer("llama"))
    assert_close(model(ids), peft_model(input_ids=ids).logits)
    assert not torch.allclose(model(ids), tiny.build_text_module("llama")(ids).logits, atol=1e-3)
    orders = [[0, 1, 2], [0, 1], [0, 2], [1, 2]]
    for order, output in zip(orders, model.sweep(ids, [*map(cutaway.Variant, orders)]), strict=True):
        assert_close(output, model(ids, order=order))


def test_fsdp_sharded_model_is_rejected():
    from torch.distributed.fsdp import FSDPModule

    with pytest.raises(CutawayError, match="FSDP"):
        cutaway.load(object.__new__(type("FSDPLinear", (FSDPModule, nn.Linear), {})))


def test_pretraining_head_with_same_layer_name_as_backbone_loads(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BeitForMaskedImageModeling(transformers.BeitConfig(image_size=32, **sizes)).save_pretrained(tmp_path)
    assert cutaway.load(tmp_path).task == "features"


def test_t5_encoder_checkpoint_matches_transformers(tmp_path):
    module = transformers.T5EncoderModel(tiny.build_text_module("t5").config).eval()
    module.save_pretrained(tmp_path)
    assert_close(cutaway.load(tmp_path)(INPUTS), module(**INPUTS).last_hidden_state)


@pytest.mark.parametrize("package", [b"numpy.core", b"numpy._core"])
def test_checkpoint_with_defaultdict_and_numpy_1_or_2_scalars_loads(package, tmp_path):
    module, history = tiny.build_text_module("gpt2", seed=3), collections.defaultdict(list, loss=[0.5], accuracy=[0.9])
    torch.save({"model": module.state_dict(), "accuracy": np.float64(0.9), "log": history}, tmp_path / "original.pt")
    with zipfile.ZipFile(tmp_path / "original.pt") as source, zipfile.ZipFile(tmp_path / "renamed.pt", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            renamed = content.replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", package)
            target.writestr(name, renamed if name.endswith(".pkl") else content)
    model = cutaway.load(tmp_path / "renamed.pt", architecture=tiny.save_text_model(tmp_path / "gpt2", "gpt2"))
    assert_close(model(INPUTS), module(**INPUTS).logits)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
@pytest.mark.parametrize("class_count", [0, 5])
def test_timm_weights_load_with_missing_or_resized_head(name, class_count, tmp_path):
    sizes = tiny_vision.BASE_TIMM_CONFIG
    timm.models.save_for_hf(timm.create_model(name, **sizes), tmp_path, model_args=sizes, safe_serialization=True)
    module = timm.create_model(name, num_classes=class_count, **sizes).eval()
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    model = cutaway.load(tmp_path / "weights.pt", architecture=tmp_path)
    assert model.task == ("classifier" if class_count else "features")
    assert_close(model(model.example), module(model.example["pixel_values"]))


def test_headless_torchvision_backbone_loads_as_feature_extractor(tmp_path):
    module = torchvision.models.resnet18().eval()
    module.fc = nn.Identity()
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    assert cutaway.load(tmp_path / "weights.pt", architecture="torchvision/resnet18", image_size=32).task == "features"


def test_diff_compares_offloaded_weights(tmp_path):
    first, changed = tiny.save_text_model(tmp_path / "a", "llama"), tiny.build_text_module("llama")
    changed.model.layers[2].mlp.up_proj.weight.data *= 2
    changed.save_pretrained(tmp_path / "b")
    cpu_modules = (
        "model.embed_tokens",
        "model.rotary_emb",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "lm_head",
    )
    device_map = dict.fromkeys(cpu_modules, "cpu") | {"model.layers.2": "disk"}
    second = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "b", device_map=device_map, offload_folder=tmp_path / "offload"
    )
    weights = cutaway.diff(first, second, count=2).tables["weights"].query("difference != 'none'")
    assert weights[["tensor", "difference"]].values.tolist() == [["layers.2.mlp.up_proj.weight", "scaled by 2"]]
    with pytest.raises(CutawayError, match="offloaded"):
        cutaway.diff(second, count=2, damage=["zeros"], tokenizer=first)


@pytest.mark.parametrize("layer", [0, 1])
def test_diverged_causal_model_stays_causal_and_finding_names_nan_weight(layer):
    module = tiny.build_text_module("gpt2")
    module.transformer.h[layer].mlp.c_fc.weight.data[0, 0] = torch.nan
    model = cutaway.load(module, tokenizer=tiny.build_tokenizer("gpt2"))
    assert model.task == "causal"
    headline = cutaway.lesion(model, count=2).finding.splitlines()[0]
    assert f"h.{layer}.mlp.c_fc.weight holds values that are not finite" in headline


def test_load_clears_eval_mode_cache_and_restores_training_flags():
    sizes = {"hidden_sizes": [16, 32, 48], "num_attention_heads": [2] * 3, "depths": [1] * 3, "key_dim": [8] * 3}
    module = transformers.LevitForImageClassification(transformers.LevitConfig(image_size=64, **sizes)).train()
    module.levit.patch_embeddings.eval()
    training_flags = [submodule.training for submodule in module.modules()]
    cutaway.load(module)
    assert not any(getattr(submodule, "attention_bias_cache", None) for submodule in module.modules())
    assert [submodule.training for submodule in module.modules()] == training_flags


@pytest.mark.parametrize("name", ["heads", "registers", "lesion"])
def test_series_continues_after_diverged_checkpoint(name, tmp_path):
    for step in (1, 2, 3):
        module = tiny.build_text_module("gpt2", seed=step)
        module.transformer.h[1].mlp.c_fc.weight.data[0, 0] = torch.nan if step == 2 else 0
        module.save_pretrained(tmp_path / f"checkpoint-{step}")
    result = getattr(cutaway, name)(tmp_path, count=2, tokenizer=tiny.build_tokenizer("gpt2"))
    assert result.finding.startswith("At step 2: ") and "outputs NaN" in result.finding.splitlines()[0]
    assert {1, 3} <= set(result.tables["trends"].step) and result.html()


def test_diff_compares_dynamically_quantized_model():
    module = tiny.build_text_module("bert").bert
    quantized = torch.ao.quantization.quantize_dynamic(module, {nn.Linear})
    weights = (
        cutaway.diff(module, quantized, count=2, tokenizer=tiny.build_tokenizer()).tables["weights"].set_index("tensor")
    )
    assert not weights.difference.str.startswith("only in").any()
    assert 0 < weights.relative_error["encoder.layer.0.output.dense.weight"] < 0.02


@pytest.fixture
def create_snapshot(tmp_path, monkeypatch):
    """Returns a function that creates an empty snapshot directory in a temporary hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def create_directory(repository, reference, commit):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        for directory in (root / "refs", root / "snapshots" / (commit * 40)):
            directory.mkdir(parents=True, exist_ok=True)
        (root / "refs" / reference).write_text(commit * 40)
        return directory

    return create_directory


def test_hub_adapter_that_includes_base_config_matches_peft(create_snapshot):
    base = tiny.save_text_model(create_snapshot("example/base", "main", "a"), "llama")
    peft_model = add_lora(transformers.AutoModelForCausalLM.from_pretrained(base), task_type="CAUSAL_LM")
    peft_model.save_pretrained(adapter := create_snapshot("example/adapter", "main", "b"))
    shutil.copy(f"{base}/config.json", adapter)
    assert_close(cutaway.load("example/adapter")(INPUTS), peft_model(**INPUTS).logits)


def test_live_model_never_uses_processor_of_different_revision(create_snapshot):
    snapshots = {
        reference: create_snapshot("example/vit", reference, commit)
        for reference, commit in (("main", "c"), ("v1", "d"))
    }
    for reference, mean in (("main", 0.5), ("v1", 0.1)):
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[mean] * 3)
        processor.save_pretrained(snapshots[reference])
    tiny_vision.build_transformers_vit("ViTForImageClassification").save_pretrained(snapshots["v1"])
    live_module = transformers.AutoModelForImageClassification.from_pretrained(snapshots["v1"])
    live_module.config.name_or_path, live_module.config._commit_hash = "example/vit", None
    assert "mean 0.1 " in cutaway.load(live_module).vision.description
    tiny_vision.build_transformers_vit("ViTForImageClassification").save_pretrained(snapshots["main"])  # weights differ
    assert "mean 0.1 " in cutaway.load(live_module).vision.description
    live_module.save_pretrained(snapshots["main"])
    with pytest.raises(CutawayError, match="revisions whose image processors differ"):
        cutaway.heads(live_module, count=1)
    assert "mean 0.1 " in cutaway.heads(live_module, count=1, transform="example/vit@v1").run["model"]["preprocessing"]


def test_trained_model_without_processor_requires_transform(cli, tmp_path):
    module = tiny_vision.build_transformers_vit("ViTForImageClassification")
    nn.init.normal_(module.vit.layernorm.weight)
    module.save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "processor")
    command = ["heads", tmp_path / "model", "--count", 1, "--out", tmp_path / "run", "--overwrite"]
    status, _, errors = cli(*command)
    assert status == 2 and "no image processor. Give --transform" in errors
    for transform, mean in (("imagenet", "0.485"), (tmp_path / "processor", "0.5")):
        assert cli(*command, "--transform", transform)[0] == 0
        assert f"mean {mean} " in cutaway.open_run(tmp_path / "run").run["model"]["preprocessing"]
    assert len(cutaway.heads(module, torch.randn(2, 3, 32, 32)).tables["heads"])  # tensors need no preprocessing


def test_vision_language_checkpoint_keeps_language_model_head(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=400, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes),
        image_token_index=399,
    )
    module = transformers.LlavaForConditionalGeneration(config).eval()
    module.save_pretrained(tmp_path)
    model = cutaway.load(tmp_path)
    assert model.task == "causal"
    assert_close(model(INPUTS), module(**INPUTS).logits)


def save_sentence_model(directory, pooling, last_module="Normalize"):
    """Saves a sentence-transformers checkpoint. Returns its BERT backbone and its Dense module's linear layer."""
    backbone, dense = tiny.build_text_module("bert").bert, nn.Linear(32, 6)
    backbone.save_pretrained(directory)
    tiny.build_tokenizer().save_pretrained(directory)
    module_types = ["Transformer", "Pooling", "Dense", last_module]
    entries = [
        {"path": f"{index}_{module_type}", "type": f"sentence_transformers.models.{module_type}"}
        for index, module_type in enumerate(module_types)
    ]
    configs = {
        "modules.json": entries,
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": {"in_features": 32, "out_features": 6, "activation_function": "torch.nn.Tanh"},
    }
    for name, config in configs.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(config))
    save_file(nn.ModuleDict({"linear": dense}).state_dict(), directory / "2_Dense/model.safetensors")
    return backbone, dense


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_cls_token": True, "include_prompt": True}, lambda tokens: tokens[0]),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
    ],
)
def test_sentence_transformers_checkpoint_outputs_pooled_embeddings(pooling, pool, tmp_path):
    (backbone, dense), texts = save_sentence_model(tmp_path, pooling), ["the flour and the water", "a b"]
    tokens = [backbone(**tiny.build_tokenizer()(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    expected = nn.functional.normalize(dense(torch.stack([*map(pool, tokens)])).tanh())
    assert_close(cutaway.load(tmp_path)(tiny.build_tokenizer()(texts, padding=True, return_tensors="pt")), expected)


def test_lego_trains_sentence_model_on_token_features(tmp_path):
    save_sentence_model(tmp_path, {"pooling_mode": "mean"})
    result = cutaway.lego(model=tmp_path, arms=["pretrained"], seeds=[0], steps=1, variables=3, test_count=10)
    assert result.tables["accuracy"].accuracy.between(0, 1).all()


def test_pruned_sentence_model_keeps_pooling_and_unknown_module_is_rejected(tmp_path):
    save_sentence_model(tmp_path / "model", {"pooling_mode": "mean"})
    result = cutaway.lesion(tmp_path / "model", count=4, remove=1, out=tmp_path / "run")
    remaining_blocks = sorted({0, 1, 2} - set(result.tables["search"].query("chosen").block))
    assert_close(
        cutaway.load(tmp_path / "run/model")(INPUTS), cutaway.load(tmp_path / "model")(INPUTS, order=remaining_blocks)
    )
    save_sentence_model(tmp_path / "other", {"pooling_mode": "mean"}, last_module="LSTM")
    with pytest.raises(CutawayError, match="module 'LSTM'"):
        cutaway.load(tmp_path / "other")


def test_sentence_model_with_causal_lm_config_outputs_embeddings(tmp_path):
    save_sentence_model(tmp_path, {"pooling_mode": "lasttoken"})
    tiny.build_text_module("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    assert cutaway.load(tmp_path)(INPUTS).shape == (1, 6)


def test_dense_weights_are_diffed_and_never_loaded_from_architecture(tmp_path):
    backbone, _ = save_sentence_model(tmp_path / "a", {"pooling_mode": "mean"})
    save_sentence_model(tmp_path / "b", {"pooling_mode": "mean"})
    save_file(nn.ModuleDict({"linear": nn.Linear(32, 6)}).state_dict(), tmp_path / "b/2_Dense/model.safetensors")
    changed = cutaway.diff(tmp_path / "a", tmp_path / "b", count=2).tables["weights"].query("difference != 'none'")
    assert changed.tensor.tolist() == ["sentence_head.0.weight", "sentence_head.0.bias"]
    torch.save(backbone.state_dict(), tmp_path / "body.pt")
    model = cutaway.load(tmp_path / "body.pt", architecture=str(tmp_path / "a"))
    assert_close(model(INPUTS), backbone(**INPUTS).last_hidden_state)


def test_adapter_with_layer_replication_matches_peft(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_text_model(tmp_path / "base", "llama"))
    peft_model = add_lora(base, task_type="CAUSAL_LM", layer_replication=[[0, 2], [1, 3]])
    peft_model.save_pretrained(tmp_path / "adapter")
    assert_close(cutaway.load(tmp_path / "adapter")(INPUTS), peft_model(**INPUTS, use_cache=False).logits)


def test_live_question_answering_model_loads_as_feature_extractor():
    module = transformers.BertForQuestionAnswering(transformers.BertConfig(**tiny.BASE_TEXT_CONFIG)).eval()
    model = cutaway.load(module)
    assert model.task == "features"
    assert_close(model(INPUTS), module.bert(**INPUTS).last_hidden_state)


def test_live_model_never_uses_tokenizer_of_different_revision(create_snapshot):
    live_module = tiny.build_text_module("gpt2")
    for reference, commit, style in (("main", "e", "bert"), ("v1", "f", "gpt2")):
        live_module.save_pretrained(snapshot := create_snapshot("example/text", reference, commit))
        tiny.build_tokenizer(style).save_pretrained(snapshot)
    live_module.config.name_or_path, live_module.config._commit_hash = "example/text", None
    with pytest.raises(CutawayError, match="revisions whose tokenizers differ"):
        cutaway.heads(live_module, count=1)


def test_explicit_transform_is_kept_or_rejected_when_image_size_changes():
    module = tiny_vision.build_vision_module("vit")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32, image_mean=[0.1] * 3)
    model = cutaway.load(module, transform=transformers.CLIPProcessor(processor, tiny.build_tokenizer()))
    resized = cutaway.load(model, image_size=64)
    assert "mean 0.1 " in resized.vision.description and resized.example["pixel_values"].shape[-1] == 64
    assert (
        cutaway.load(tiny_vision.build_vision_module("timm"), transform="imagenet").example["pixel_values"].shape[-1]
        == 32
    )
    with pytest.raises(CutawayError, match=r"`image_size` is \(64, 64\)"):
        cutaway.load(module, transform=model.vision.transform, image_size=64)
    with pytest.raises(CutawayError, match="`transform` is for models that read images"):
        cutaway.load(tiny.build_text_module("gpt2"), transform="imagenet")


def test_stream_does_not_report_last_finite_block_as_model_output():
    module = tiny.build_text_module("gpt2")
    module.transformer.h[1].mlp.c_fc.weight.data[0, 0] = torch.nan
    finding = cutaway.stream(module, count=2, tokenizer=tiny.build_tokenizer("gpt2")).finding
    assert "after block 0, the last with a defined value" in finding and "at the output" not in finding
