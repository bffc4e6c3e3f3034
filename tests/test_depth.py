import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cutaway
from cutaway.analyses.depth.report import format_summary
from cutaway.analyses.depth.training import ConvNetTrainer, compute_activation_and_gradient_statistics
from cutaway.data.classification import (
    ClassificationDataset,
    LabeledImages,
    load_classification_dataset,
    open_classification_splits,
)
from cutaway.data.images import read_images
from cutaway.errors import CutawayError
from cutaway.models.nets.convnet import ConvConfig, ConvNet, image_to_uint8, pad_with_identity_layers
from cutaway.training.loop import fork_seeded_rng

CPU = torch.device("cpu")
SMALL_OPTIONS = {"depths": [8], "steps": 2, "width": 2, "init_depth": 0}


def build_convnet(depth, **settings):
    with fork_seeded_rng(0):
        return ConvNet(ConvConfig(depth, image_size=(8, 8), **{"width": 4} | settings))


def make_labeled_images(count=32):
    with fork_seeded_rng(1):
        return torch.randn(count, 3, 8, 8), torch.randint(10, (count,))


def write_class_directories(directory, class_names, count, seed=0):
    generator = np.random.default_rng(seed)
    for name in class_names:
        (directory / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(generator.integers(256, size=(6, 9, 3), dtype=np.uint8)).save(
                directory / name / f"{index}.png"
            )


def load_dataset(source, test_source=None):
    return load_classification_dataset(
        open_classification_splits(source, test_source, lambda image: image_to_uint8(image, (4, 4)))
    )


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("depth")
    return cutaway.depth(
        depths=[8, 38], steps=48, batch_size=32, width=8, count=300, init_depth=20, out=directory
    ), directory


@pytest.mark.slow
def test_depth_degrades_plain_network_but_not_residual_network(trained_run):
    result, _ = trained_run
    errors = result.tables["training"].query("step == 48").set_index(["network", "depth"])["train_error"]
    assert errors["plain", 38] > errors["plain", 8] + 0.2
    assert errors["residual", 38] < errors["residual", 8] + 0.02
    assert result.finding.startswith("Depth hurts the plain net and not the residual one")
    assert result.tables["control"]["train_error"].item() == errors["plain", 8]
    assert "Xavier stalls" in result.finding


@pytest.mark.slow
@pytest.mark.parametrize("network", ["plain", "residual"])
def test_saved_network_loads_without_options_and_reproduces_test_error(trained_run, network):
    result, directory = trained_run
    model = cutaway.load(directory / "checkpoints" / f"{network}-8-seed0")
    digits = read_images("digits", model.vision.transform, count=300)
    predictions = model(digits.load_batch(range(300)).inputs).argmax(1)
    error = np.mean(
        [model.labels[prediction] != label for prediction, label in zip(predictions, digits.labels, strict=True)]
    )
    final_row = result.tables["training"].query("step == 48 and depth == 8 and network == @network").iloc[0]
    assert model.depth == 3 and error == pytest.approx(final_row["test_error"])
    surface = cutaway.landscape(model, grid=3, shape="line", count=300).tables["surface"]
    assert surface["loss"][1] == pytest.approx(final_row["test_loss"], rel=1e-4)


def test_report_renders_from_saved_run(trained_run, open_report):
    page = open_report(cutaway.open_run(trained_run[1]))
    assert page.locator(".js-plotly-plot").count() == 11


@given(st.integers(4, 20))
def test_plain_and_residual_networks_have_requested_depth_and_same_weights(half_depth):
    plain, residual = (
        build_convnet(2 * half_depth, residual=residual, width=1).list_weight_layers() for residual in (False, True)
    )
    assert len(plain) == 2 * half_depth
    assert all(
        torch.equal(plain_layer.weight, residual_layer.weight)
        for plain_layer, residual_layer in zip(plain, residual, strict=True)
    )


@given(st.integers(4, 8), st.integers(0, 5), st.booleans())
def test_identity_padding_preserves_plain_network_output(half_depth, extra_block_count, batch_norm):
    net, (pixels, _) = build_convnet(2 * half_depth, residual=False, batch_norm=batch_norm), make_labeled_images(4)
    net(pixels)  # updates the BatchNorm running statistics from their initial values
    padded_net = pad_with_identity_layers(net.eval(), 2 * (half_depth + extra_block_count))
    assert len(padded_net.list_weight_layers()) == 2 * (half_depth + extra_block_count)
    torch.testing.assert_close(padded_net(pixels), net(pixels))


def test_xavier_halves_variance_per_layer_and_he_preserves_it():
    def compute_activation_variances(init):
        net = build_convnet(30, residual=False, batch_norm=False, init=init, width=16)
        rows = compute_activation_and_gradient_statistics(net, *make_labeled_images())
        return pd.DataFrame(rows)["activation_variance"]

    he, xavier = compute_activation_variances("he"), compute_activation_variances("xavier")
    np.testing.assert_allclose(xavier / he, 0.5 ** np.arange(1, 31), rtol=1e-3)
    assert 0.05 < he[28] / he[0] < 20


def test_gradient_norms_match_backward_pass_and_network_is_unchanged():
    net, (pixels, classes) = build_convnet(8).eval(), make_labeled_images()
    rows = compute_activation_and_gradient_statistics(net, pixels, classes)
    assert not net.training and not net.stem.norm.running_mean.any()
    F.cross_entropy(net.train()(pixels), classes).backward()
    expected = [layer.weight.grad.norm().item() for layer in net.list_weight_layers()]
    assert [row["gradient_norm"] for row in rows] == pytest.approx(expected, rel=1e-3)


def test_epoch_samples_each_image_once():
    images = ClassificationDataset(LabeledImages(*make_labeled_images(12)), None, (), [])
    trainer = ConvNetTrainer(ConvConfig(), images, steps=6, batch_size=4, learning_rate=0.1, device=CPU)
    indices = torch.cat([trainer.get_batch_indices(0, step) for step in range(6)]).tolist()
    assert sorted(indices[:12]) == sorted(indices[12:]) == list(range(12)) and indices[:12] != indices[12:]


def test_train_and_test_splits_are_disjoint(tmp_path):
    import datasets

    write_class_directories(tmp_path / "whole", ["2", "10"], 5)
    write_class_directories(tmp_path / "split" / "train", ["2", "10"], 5)
    write_class_directories(tmp_path / "split" / "val", ["2", "10"], 5, seed=1)
    files = sorted((tmp_path / "whole").glob("*/*"))
    table = datasets.Dataset.from_dict({"image": list(map(str, files)), "label": [file.parent.name for file in files]})
    table.save_to_disk(tmp_path / "table")  # a single saved Dataset is returned for any split name
    for source, expected_sizes in {"whole": (8, 2), "table": (8, 2), "split": (10, 10)}.items():
        images = load_dataset(tmp_path / source)
        assert (
            len(images.train.class_indices),
            len(images.test.class_indices),
        ) == expected_sizes and images.class_names == (
            "2",
            "10",
        )
        assert len(torch.cat([images.train.pixels, images.test.pixels]).unique(dim=0)) == sum(expected_sizes)


def test_class_subdirectory_names_become_checkpoint_labels(tmp_path, cli):
    write_class_directories(tmp_path / "pets", ["cat", "dog"], 5)
    size_arguments = ["--depths", 8, "--steps", 2, "--width", 2, "--init-depth", 0]
    status, output, _ = cli("depth", "--data", tmp_path / "pets", *size_arguments, "--out", tmp_path / "run")
    assert status == 0 and "held out" in output
    assert cutaway.load(tmp_path / "run/checkpoints/plain-8-seed0").labels == ["cat", "dog"]


def test_diverged_network_has_missing_error():
    result = cutaway.depth(count=40, learning_rate=1e30, **SMALL_OPTIONS)
    assert result.tables["training"].query("step == 2")["train_error"].isna().all()
    assert "Diverged" in result.notes[-1] and "nan" not in result.finding


@pytest.mark.parametrize(
    ("residual_errors", "expected_phrase"),
    [
        ([0.0, 0.0], "and not the residual one"),
        ([0.0, 0.2], "and in some seeds the residual one too"),
        ([0.2, 0.2], "and the residual one too"),
        ([0.2, np.nan], "Some nets diverged"),
    ],
)
def test_summary_accounts_for_every_seed(residual_errors, expected_phrase):
    errors = {
        ("plain", 8): [0, 0],
        ("plain", 20): [0.3, 0.3],
        ("residual", 8): [0, 0],
        ("residual", 20): residual_errors,
    }
    rows = [(*net, seed, 1, error) for net, seed_errors in errors.items() for seed, error in enumerate(seed_errors)]
    training = pd.DataFrame(rows, columns=["network", "depth", "seed", "step", "train_error"])
    summary = format_summary({"training": training, "control": training[:2]}, {"error": 0.9})
    assert expected_phrase in summary and "nan" not in summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depths": [9]}, "even and at least 8"),
        ({"depths": [10**9]}, "GB"),
        ({"width": 10**6}, "GB"),
        ({"batch_size": 1}, "at least 2"),
        ({"steps": 0}, "`steps`"),
        ({"image_size": 4096}, "GB"),
        ({"data": [Image.new("RGB", (4, 4))] * 6}, "no labels"),
        ({"data": "./no-such-directory"}, "no file or directory"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.depth(**SMALL_OPTIONS | options)


def test_checkpoint_with_weights_that_mismatch_config_is_rejected(tmp_path):
    build_convnet(8).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"depth": 14}))
    with pytest.raises(CutawayError, match="does not fit"):
        cutaway.load(tmp_path)
