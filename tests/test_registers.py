from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_vision import (
    IMAGE_SIZE,
    OUTLIER_DIMENSION,
    PLANTED_NEURONS,
    build_planted_model,
    build_vision_module,
    make_red_patch_images,
    preprocess_image,
)

import cutaway
from cutaway import CutawayError
from cutaway.analyses.registers import extraction
from cutaway.analyses.registers.neurons import RegisterEvaluator
from cutaway.probes.norms import compute_histogram_median, compute_norm_histogram

IMAGES, RED_PATCH_MASKS = make_red_patch_images(24)
PIXELS = torch.stack([preprocess_image(image) for image in IMAGES])
TEXTS = ["a b", "the same word , the same word again", "one two three four five", "x"]


@pytest.fixture(scope="module")
def model():
    return build_planted_model()


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(IMAGES):
        (image_directory / ("dark", "bright")[index % 2]).mkdir(exist_ok=True)
        image.save(image_directory / ("dark", "bright")[index % 2] / f"<img src=x onerror=alert({index})>.png")
    return image_directory


@pytest.fixture(scope="module")
def result(model, image_directory):
    return cutaway.registers(model, image_directory)


@torch.no_grad()
def compute_reference_norms(module, blocks, inputs):
    norms = []
    handles = [block.register_forward_hook(lambda _, __, out: norms.append(out.norm(dim=-1))) for block in blocks]
    module(inputs)
    for handle in handles:
        handle.remove()
    return torch.stack(norms)


def assert_table_matches_norms(table, rows, ratio=5):
    """Checks the outlier `table` against `rows`, which holds one (layer, token) tensor of norms per input."""
    norms = torch.cat(list(rows), 1)
    outlier_mask = torch.cat([row > ratio * row.median(1, keepdim=True).values for row in rows], 1)
    assert outlier_mask.any() and not outlier_mask.all()
    np.testing.assert_allclose(table.fraction, outlier_mask.float().mean(1), atol=1e-7)
    np.testing.assert_allclose(table.median_norm, norms.median(1).values, rtol=7e-4)
    np.testing.assert_allclose(table.max_norm, norms.amax(1), rtol=1e-4)


def test_planted_outliers_are_detected_with_layer_position_and_dimension(result):
    tables = result.tables
    assert tables["outliers"].query("condition == 'original'").fraction.tolist() == [0, 2 / 64, 2 / 64]
    assert np.allclose(
        tables["positions"].pivot(index="row", columns="column", values="fraction"), RED_PATCH_MASKS.mean(0)
    )
    top_dimension = tables["dimensions"].iloc[0]
    assert (
        top_dimension.dimension == OUTLIER_DIMENSION and top_dimension.share > 0.95 > 0.1 > top_dimension.normal_share
    )
    assert result.finding.startswith("3.1% of patches") and "blocks 1-2" in result.finding


def test_norms_match_reference_and_exclude_trained_registers():
    module = build_vision_module("dinov2-registers")
    module.embeddings.register_tokens.data[0, 2] = 1000
    result = cutaway.registers(
        cutaway.load(module, transform=preprocess_image), IMAGES, ratio=1.2, cure=False, probes=False
    )
    norms = compute_reference_norms(module, module.encoder.layer, PIXELS)
    assert_table_matches_norms(result.tables["outliers"], norms[..., 5:].unbind(1), 1.2)
    register = result.tables["other_tokens"].query("token == 'register 2'")
    np.testing.assert_allclose(register.norm, norms[..., 3].mean(1), rtol=1e-4)
    assert "4 trained registers" in result.finding and "register 2 has" in result.finding


def test_class_token_attention_matches_model_output():
    module = build_vision_module("vit")
    module.set_attn_implementation("eager")
    result = cutaway.registers(cutaway.load(module, transform=preprocess_image), IMAGES[:3], ratio=1.1, cure=False)
    expected = torch.stack(module(PIXELS[:3], output_attentions=True).attentions, 1).detach()[:, :, :, 0, 1:].mean(2)
    np.testing.assert_allclose(result.examples["original_attention"], expected, atol=1e-6)
    outlier_mask = result.examples["original_outlier"].any(1, keepdims=True)
    np.testing.assert_allclose(
        result.tables["attention"].attention, (expected.numpy() * outlier_mask).sum(-1).mean(0), atol=1e-6
    )
    np.testing.assert_allclose(result.tables["attention"].chance, outlier_mask.sum(-1).mean() / 65, atol=1e-6)


def test_planted_neurons_remove_held_out_outliers_and_random_neurons_do_not(result):
    tables = result.tables
    assert sorted(zip(tables["neurons"].layer, tables["neurons"].neuron, strict=True)) == PLANTED_NEURONS
    assert tables["cure"].condition.tolist() == ["register", "random", "random", "random"]
    assert tables["cure"].removed.tolist() == [1, 0, 0, 0]
    assert tables["cure"].images[0] + tables["images"].chose_neurons.sum() == len(IMAGES)
    assert not tables["outliers"].query("condition == 'register'").fraction.any()
    register_norms = tables["other_tokens"].query("token == 'added register'").norm.to_numpy()
    assert register_norms[1] > 20 * register_norms[0]


def test_cosines_and_accuracy_match_added_to_context_manager(model, tmp_path):
    for index, image in enumerate(IMAGES[:10]):
        (tmp_path / str(index % 5)).mkdir(exist_ok=True)
        image.save(tmp_path / str(index % 5) / f"{index}.png")
    result = cutaway.registers(model, tmp_path, probes=False)
    held_out_indices = [int(name[2]) for name in result.tables["images"].query("not chose_neurons").name]
    with torch.no_grad():
        before = model.module.forward_features(PIXELS[held_out_indices])
        with cutaway.RegisterNeurons.load(result).added_to(model.module):
            after = model.module.forward_features(PIXELS[held_out_indices])
    cosines, actual = torch.cosine_similarity(before, after, dim=-1), result.tables["cure"].iloc[0]
    assert actual.class_cosine == pytest.approx(cosines[:, 0].mean().item(), abs=1e-5)
    assert actual.patch_cosine == pytest.approx(
        cosines[:, 1:][~RED_PATCH_MASKS[held_out_indices].reshape(5, -1)].mean().item(), abs=1e-5
    )
    assert (
        actual.accuracy == (model.module.forward_head(after).argmax(1).numpy() == np.array(held_out_indices) % 5).mean()
    )


def test_probes_use_equal_sample_counts_and_shuffled_control(result):
    probes = result.tables["probes"]
    assert (probes.groupby("probe").samples.nunique() == 1).all()
    assert set(probes.token) == {"class token", "outlier", "normal patch"}
    normal = probes.query("token == 'normal patch' and method != 'centroid'").set_index("probe")
    assert normal.score["class"] > 0.9 and normal.low["shuffled class"] < 0.5 < normal.high["shuffled class"]
    assert normal.high["pixels"] < normal.chance["pixels"]
    assert probes.query("probe == 'position'").chance.nunique() == 1  # positions are matched across token types


def test_tables_are_independent_of_batch_size(model, image_directory, result):
    for name, table in cutaway.registers(model, image_directory, batch_size=5).tables.items():
        pd.testing.assert_frame_equal(table, result.tables[name], rtol=2e-3, atol=1e-5, obj=name)


def test_interrupted_run_resumes_to_same_tables(image_directory, tmp_path, monkeypatch):
    build_vision_module("dinov2").save_pretrained(tmp_path / "model")
    run_registers = partial(
        cutaway.registers, tmp_path / "model", image_directory, ratio=1.06, neurons=2, count=12, batch_size=3
    )
    expected, batch_indices, measure_batch = run_registers().tables, [], RegisterEvaluator.measure_batch

    def interrupt_third_batch(self, batch, *passes):
        batch_indices.append(batch.index)
        if len(batch_indices) == 3:
            raise KeyboardInterrupt
        return measure_batch(self, batch, *passes)

    monkeypatch.setattr(RegisterEvaluator, "measure_batch", interrupt_third_batch)
    with pytest.raises(KeyboardInterrupt):
        run_registers(out=tmp_path / "run")
    for name, table in run_registers(out=tmp_path / "run").tables.items():
        pd.testing.assert_frame_equal(table, expected[name], obj=name)
    assert len(batch_indices) == 5 and "probes" in expected  # four batches, plus the repeat of the interrupted one


def test_bfloat16_detects_and_removes_same_outliers(model):
    tables = cutaway.registers(model, IMAGES[:4], dtype="bfloat16").tables
    assert tables["outliers"].fraction.tolist() == [0, 2 / 64, 2 / 64, 0, 0, 0]


def test_finding_reports_absence_of_outliers(model):
    result = cutaway.registers(model, make_red_patch_images(3, red_patch_count=0)[0])
    assert result.finding.startswith("No high-norm patches") and not {"cure", "probes"} & result.tables.keys()
    assert result.tables["outliers"].condition.unique().tolist() == ["original"] and result.figures


def test_absolute_norm_threshold_overrides_ratio(model):
    assert not cutaway.registers(model, IMAGES[:2], norm=1e6).tables["outliers"].fraction.any()
    assert cutaway.registers(model, IMAGES[:2], norm=1e-3).tables["outliers"].fraction[0] == 1


def test_single_image_runs_and_notes_missing_held_out_set(model):
    result = cutaway.registers(model, IMAGES[0])
    assert any("none is held out to evaluate the register" in note for note in result.notes) and result.html()


@pytest.mark.parametrize("family", ["siglip", "beit", "timm-pooled", "torchvision"])
def test_other_families_get_test_time_register_or_explanatory_note(family):
    result = cutaway.registers(
        build_vision_module(family), IMAGES[:3], ratio=1.02, neurons=None if family == "beit" else 2
    )
    assert ("cure" in result.tables) != any("No test-time register is added" in note for note in result.notes)
    assert ("cure" in result.tables) == (family != "beit") and result.figures


def test_exports_match_model_features_and_outlier_mask(model, result, tmp_path):
    cutaway.registers(model, IMAGES, neurons=result, probes=False, export=["original", "register"], out=tmp_path)
    with torch.no_grad():
        expected = {"original": model.module.forward_features(PIXELS)}
        with cutaway.RegisterNeurons.load(tmp_path).added_to(model.module):
            expected["register"] = model.module.forward_features(PIXELS)
    for condition, neurons, expected_mask in (
        ("original", None, RED_PATCH_MASKS),
        ("register", result, np.zeros_like(RED_PATCH_MASKS)),
    ):
        in_memory = cutaway.patch_features(model, IMAGES, neurons=neurons, batch_size=5)
        saved = [np.load(tmp_path / f"{condition}_features" / f"{name}.npy") for name in ("features", "outliers")]
        for features, outliers in (saved, (in_memory.features, in_memory.outliers)):
            np.testing.assert_allclose(features, expected[condition][:, 1:].unflatten(1, (8, 8)), atol=1e-4)
            assert np.array_equal(outliers, expected_mask)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_mixed_length_batch_matches_unbatched_reference(family):
    model = tiny.build_text_model(family, attn_implementation="eager")
    for submodule in model.module.modules():
        if isinstance(submodule, torch.nn.LayerNorm):
            submodule.weight.data = torch.linspace(0, 2, 32)  # otherwise all BERT tokens have the same norm
    result = cutaway.registers(model, TEXTS, ratio=1.01, batch_size=4)
    rows = [model.tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    blocks = [block.module for block in model.blocks]
    assert_table_matches_norms(
        result.tables["outliers"], [compute_reference_norms(model.module, blocks, ids)[:, 0] for ids in rows], 1.01
    )
    rows = [ids for ids in rows if ids.shape[1] > 1]
    first_token_attention = [
        torch.cat(model.module(ids, output_attentions=True).attentions)[:, :, 1:, 0].mean((1, 2)) for ids in rows
    ]
    key_counts = [
        torch.arange(2, ids.shape[1] + 1) if family == "gpt2" else torch.tensor([ids.shape[1]]) for ids in rows
    ]
    sink = result.tables["attention"].query("target == 'first token'")
    np.testing.assert_allclose(sink.attention, torch.stack(first_token_attention).detach().mean(0), atol=1e-5)
    np.testing.assert_allclose(sink.chance, np.mean([(1 / keys).mean() for keys in key_counts]), atol=1e-6)


@given(st.lists(st.floats(2**-10, 2**25, width=32), min_size=1, max_size=50))
def test_histogram_median_is_within_one_bin_of_exact_median(values):
    norms = torch.tensor([[*values, torch.nan]])
    assert compute_histogram_median(compute_norm_histogram(norms)).item() == pytest.approx(
        norms.nanmedian().item(), rel=7e-4
    )


def test_cli_exports_features_at_non_square_image_size(cli, image_directory, tmp_path):
    build_vision_module("dinov2").save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(size=IMAGE_SIZE).save_pretrained(tmp_path / "model")
    arguments = ["--data", image_directory, "--count", 3, "--image-size", "8,24", "--export", "original", "--layer", 1]
    status, output, _ = cli("registers", tmp_path / "model", *arguments, "--out", tmp_path / "run")
    assert status == 0 and "No high-norm patches" in output
    assert np.load(tmp_path / "run/original_features/features.npy").shape == (3, 2, 6, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1}, "`ratio`"),
        ({"norm": float("nan")}, "`norm`"),
        ({"layer": 3}, "`layer` must be between 0 and 2"),
        ({"neurons": "0"}, "at least 1"),
        ({"neurons": 10**9}, "have only"),
        ({"neurons": "gone.json"}, "Cannot read register neurons"),
        ({"export": ["register"], "cure": False}, "`cure=False`"),
    ],
)
def test_invalid_options_raise_descriptive_errors(model, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.registers(model, IMAGES[:2], **options)


def test_saved_run_renders_patch_maps(result, open_report, tmp_path):
    result.save(tmp_path)
    page = open_report(cutaway.open_run(tmp_path))
    maps = page.locator("[data-draw=token_maps]")
    assert maps.locator(".outlier").count() == 8 * 2 + 2 * 2  # 8 images at the peak block; 1 at both outlier blocks
    maps.locator("input").fill("0")
    assert maps.locator(".outlier").count() == 2 * 2
    maps.locator("select[name=Map]").select_option("attention received")
    maps.locator(".tile").nth(8).hover(position={"x": 2, "y": 40})
    assert f"row 2, column 0: norm {result.examples['original_norm'][0, 0, 16]:.3g}" in maps.inner_text()
    assert "<img src=x" in maps.inner_text() and page.locator("img").count() == 0


def test_text_report_escapes_markup_in_tokens(open_report):
    model = tiny.build_text_model("gpt2")
    page = open_report(cutaway.registers(model, ["</script><b>a b"], ratio=1.01))
    assert "".join(page.locator(".tokens span").all_text_contents()).strip() == "</script><b>a b"
    assert page.locator(".tokens .target").count() > 0


def test_saved_neurons_are_not_evaluated_on_selection_images(model, image_directory, result):
    rerun = cutaway.registers(model, image_directory, neurons=cutaway.RegisterNeurons.load(result), probes=False)
    selection_mask = result.tables["images"].chose_neurons
    assert selection_mask.any() and rerun.tables["images"].chose_neurons.equals(selection_mask)


def test_sweep_raises_while_register_is_added(model, result):
    with cutaway.RegisterNeurons.load(result).added_to(model), pytest.raises(cutaway.CutawayError, match="swept"):
        cutaway.lesion(model, IMAGES[:2])


@pytest.mark.parametrize("cache_bytes", [0, 40_000])
def test_cache_misses_are_recomputed_to_same_tables(model, image_directory, result, cache_bytes, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_CACHE_BYTES", cache_bytes)
    for name, table in cutaway.registers(model, image_directory).tables.items():
        pd.testing.assert_frame_equal(table, result.tables[name], obj=name)


def test_probes_need_no_second_forward_pass(model, image_directory, result):
    batch_sizes = []
    with model.hooks({"blocks.0.hook_resid_pre": lambda stream, site: batch_sizes.append(len(stream))}):
        assert "probes" in cutaway.registers(model, image_directory, cure=False).tables
    assert sum(batch_sizes) == len(IMAGES)


def test_patch_features_inside_added_to_match_neurons_argument(model, result):
    expected = cutaway.patch_features(model, IMAGES[:3], neurons=result)
    with cutaway.RegisterNeurons.load(result).added_to(model):
        actual = cutaway.patch_features(model, IMAGES[:3])
    np.testing.assert_allclose(actual.features, expected.features, atol=1e-5)
