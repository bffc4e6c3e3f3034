from functools import cache

import numpy as np
import pytest
import torch
import transformers

import cutaway
from cutaway.data.images import read_images


@cache
def scan_outliers(name, count=4):
    return cutaway.registers(name, count=count, cure=False, probes=False)


def test_dinov2_base_has_outliers_in_blocks_8_to_10_removed_by_test_time_register():
    result = cutaway.registers("facebook/dinov2-base", count=6)
    original = result.tables["outliers"].query("condition == 'original'")
    assert original.layer[original.fraction > 0].tolist() == [8, 9, 10]
    assert 0.008 < original.fraction[8] < 0.025
    register_row, *control_rows = result.tables["cure"].itertuples()
    assert register_row.removed >= 0.95 and register_row.class_cosine >= 0.98
    assert all(control.removed < 0.1 for control in control_rows)


def test_vit_base_norms_match_transformers_processor_and_hidden_states():
    name = "google/vit-base-patch16-224"
    images = read_images(None, torch.as_tensor, count=4)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(
        [images.load_image(index) for index in range(4)], return_tensors="pt"
    )
    with torch.no_grad():
        output = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs, output_hidden_states=True)
    norms, table = torch.stack(output.hidden_states[1:])[:, :, 1:].norm(dim=-1), scan_outliers(name).tables["outliers"]
    np.testing.assert_allclose(scan_outliers(name).examples["original_norm"], norms.transpose(0, 1), rtol=1e-3)
    np.testing.assert_allclose(table.median_norm, norms.flatten(1).median(1).values, rtol=1e-3)
    assert not table.fraction[:3].any() and table.fraction[5:].between(0.03, 0.1).all()


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "facebook/dinov2-with-registers-base"])
def test_dinov2_small_and_register_variant_have_no_outliers(name):
    assert scan_outliers(name).finding.startswith("No high-norm patches")


def test_trained_registers_have_high_norms():
    tables = scan_outliers("facebook/dinov2-with-registers-base").tables
    registers = tables["other_tokens"][tables["other_tokens"].token.str.startswith("register")]
    assert (registers.groupby("layer").norm.max() / tables["outliers"].median_norm).max() > 5


def test_gpt2_first_token_has_massive_activations_and_is_attention_sink():
    tables = scan_outliers("openai-community/gpt2", 3).tables
    assert tables["positions"].fraction[0] == 1 and tables["positions"].fraction[1:].max() < 0.5
    sink = tables["attention"].query("target == 'first token'")
    assert (sink.low - sink.chance).max() > 0.3
