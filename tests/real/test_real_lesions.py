from importlib.resources import files

import pytest
import timm
import torch
import torchvision
import transformers
from tiny_resnets import compute_reference_logits

import cutaway
from cutaway.data.images import read_images
from cutaway.hooks import Variant
from cutaway.hooks.fusion import ConvBatchNormFusion
from cutaway.tasks.prose import load_sample_prose


@pytest.fixture
def espresso_directory(tmp_path):
    """One image in a subdirectory named by its WordNet id. By sorted index it would be class 0 (tench)."""
    (tmp_path / "n07920052").mkdir()
    (tmp_path / "n07920052" / "coffee.png").write_bytes((files("skimage") / "data" / "coffee.png").read_bytes())
    return tmp_path


def load_resnet(name):
    if name != "torchvision":
        return cutaway.load(name)
    module = torchvision.models.resnet50()
    module.load_state_dict(timm.create_model("resnet50.tv_in1k", pretrained=True).state_dict())
    return cutaway.load(module.eval())


@pytest.mark.parametrize("name", ["timm/resnet50.a1_in1k", "microsoft/resnet-50", "torchvision"])
def test_resnet_layer_ablations_match_reference_implementation(name, espresso_directory):
    model = load_resnet(name)
    pixels = read_images(espresso_directory, model.vision.transform).load_batch([0]).inputs["pixel_values"]
    with torch.no_grad():
        expected = [compute_reference_logits(model.module, pixels, [block], range(16)) for block in range(-1, 16)]
    variants = [Variant([index for index in range(16) if index != block]) for block in range(-1, 16)]
    with ConvBatchNormFusion(model).apply_fusion():
        torch.testing.assert_close(list(model.sweep(pixels, variants)), expected, atol=1e-3, rtol=0)
    table = cutaway.lesion(model, espresso_directory, experiments=["delete"]).tables["deletions"]
    assert table.loss.tolist() == pytest.approx(
        [-logits.log_softmax(1)[0, 967].item() for logits in expected], abs=1e-3
    )
    assert table.accuracy[0] == 1


def test_vit_resolves_classes_by_wordnet_id(espresso_directory):
    result = cutaway.lesion("google/vit-base-patch16-224", espresso_directory, experiments=["delete"])
    table = result.tables["deletions"]
    assert table.accuracy[0] == 1 and table.kl.idxmax() == 1 and len(table) == 13


def test_pruned_smollm_loads_as_standard_checkpoint(tmp_path):
    texts = [text[:60].strip() for text in load_sample_prose()[:2]]
    options = {"remove": 2, "spare": range(20), "experiments": [], "draws": 2, "out": tmp_path}
    result = cutaway.lesion("HuggingFaceTB/SmolLM2-135M-Instruct", texts, **options)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model", padding_side="right")
    assert len(module.model.layers) == 28
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    loss = module(**batch, labels=batch.input_ids.where(batch.attention_mask > 0, -100)).loss
    assert loss.item() == pytest.approx(result.tables["pruned"].loss[1], abs=1e-4)
    prompt = tokenizer(texts[0], return_tensors="pt")
    generated_ids = [
        module.generate(**prompt, max_new_tokens=12, do_sample=False, use_cache=cache) for cache in (True, False)
    ]
    assert torch.equal(*generated_ids)


def test_gpt2_head_ablations_match_transformer_lens(boot_bridge):
    bridge = boot_bridge("openai-community/gpt2")
    ids = bridge.to_tokens(load_sample_prose()[0])[:, :24].cpu()
    table = cutaway.knockout("openai-community/gpt2", ids, heads=["0.0", "4.11", "11.8"]).tables["knockouts"]
    for row in table.itertuples():
        hook = (f"blocks.{row.layer}.attn.hook_z", lambda z, hook, row=row: z.index_fill(2, torch.tensor(row.head), 0))
        assert row.loss == pytest.approx(
            bridge.run_with_hooks(ids, fwd_hooks=[hook], return_type="loss").item(), abs=1e-4
        )
