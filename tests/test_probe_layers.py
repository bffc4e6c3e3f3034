import json

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import tiny_resnets
import tiny_vision
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cutaway
from cutaway.models.random_weights import randomize_weights

WORDS = ["the", "and", "flour", "water", "a", "b", "harbour", "seven", "c", "xylophone"]
TAGS = {word: "long" if len(word) > 3 else "short" for word in WORDS}


@pytest.fixture(scope="module")
def model():
    return tiny.build_text_model("gpt2")


def make_sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.choice(WORDS, rng.integers(4, 9)).tolist() for _ in range(count)]


def make_table(count):
    sentences = make_sentences(count)
    return pd.DataFrame({"text": map(" ".join, sentences), "label": ["flour" in words for words in sentences]})


def predict_with_scikit_learn(features, labels, folds):
    probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=5000))
    return cross_val_predict(probe, features, labels, cv=PredefinedSplit(folds))


@torch.no_grad()
def compute_block_1_outputs(model, text):
    return model.module(torch.tensor([model.tokenizer(text).input_ids]), output_hidden_states=True).hidden_states[2][0]


def test_text_probe_and_its_controls_equal_scikit_learn_in_one_pass_each(model):
    table, row_counts = make_table(120), []
    with model.blocks[0].module.register_forward_hook(lambda _, args, __: row_counts.append(len(args[0]))):
        cutaway.probe_layers(model, table, random_model=False)  # also runs the checks that a model caches
        row_counts.clear()
        result = cutaway.probe_layers(model, table)
    assert sum(row_counts) == 2 * len(table)
    probes, samples = result.tables["probes"], result.tables["predictions"]
    assert probes.layer.tolist() == [0, 1, 2] and probes.chance[0] == table.label.value_counts(normalize=True).max()
    features = [compute_block_1_outputs(model, text).mean(0) for text in table.text]
    with randomize_weights(model.module, 0):
        random_features = [compute_block_1_outputs(model, text).mean(0) for text in table.text]
    cases = {
        "accuracy": (features, samples.label),
        "control": (features, samples.control_label),
        "random": (random_features, samples.label),
    }
    for column, (values, labels) in cases.items():
        predicted = predict_with_scikit_learn(torch.stack(values).double(), labels.to_numpy(str), samples.fold)
        assert probes[column][1] == pytest.approx((predicted == labels).mean()), column
    assert (samples.layer_1 == samples.label).mean() == probes.accuracy[1]


def test_planted_label_is_found_from_its_layer_on_and_a_shuffled_label_is_not(model):
    table = make_table(160).assign(label=np.random.default_rng(1).integers(2, size=160))
    ids = model.tokenizer(table.text.tolist()).input_ids
    signs, current_signs = {tuple(row): 2.0 * label - 1 for row, label in zip(ids, table.label, strict=True)}, []

    def read_signs(module, args):
        current_signs[:] = [signs[tuple(row[row != 0].tolist())] for row in args[0]]

    def plant_label(value, site):
        return value + 3 * torch.tensor(current_signs)[:, None, None] * torch.linspace(-1, 1, 32)

    assert model.is_padding_invariant
    with (
        model.module.transformer.wte.register_forward_pre_hook(read_signs),
        model.hooks({"blocks.1.hook_mlp_out": plant_label}),
    ):
        planted = cutaway.probe_layers(model, table, random_model=False)
        shuffled = cutaway.probe_layers(model, table.assign(label=np.roll(table.label, 7)), random_model=False)
    probes = planted.tables["probes"]
    assert probes.low[0] < probes.chance[0] and (probes.accuracy[1:] > 0.95).all()
    assert (
        planted.finding.startswith("The label is decoded best at layer") and (probes.control_low < probes.chance).all()
    )
    assert shuffled.finding.startswith("No layer is clearly above") and probes["random"].isna().all()


@pytest.mark.parametrize(("family", "pool"), [("bert", "mean"), ("gpt2", "last")])
def test_words_are_aligned_with_their_tokens(family, pool):
    model, sentences = tiny.build_text_model(family), make_sentences(30)
    tags = [[TAGS[word] if position % 2 else "even" for position, word in enumerate(words)] for words in sentences]
    result = cutaway.probe_layers(model, {"tokens": sentences, "tags": tags}, pool=pool, random_model=False)
    features, samples = [], result.tables["predictions"]
    for words in sentences:
        word_ids = model.tokenizer(words, is_split_into_words=True).word_ids()
        outputs = compute_block_1_outputs(model, " ".join(words))
        pieces = [outputs[[word_id == index for word_id in word_ids]] for index in range(len(words))]
        features += [rows.mean(0) if pool == "mean" else rows[-1] for rows in pieces]
    assert samples.token_count.max() > 3 and samples.groupby("input").fold.nunique().max() == 1
    assert samples.groupby("word").control_label.nunique().max() == 1
    expected = predict_with_scikit_learn(torch.stack(features).double(), np.concatenate(tags), samples.fold)
    assert (samples.layer_1 == expected).mean() > 0.99


def test_word_formats_give_the_same_samples(model, tmp_path):
    sentences = make_sentences(12)
    tags = [[TAGS[word] for word in words] for words in sentences]
    lists = pd.DataFrame({"words": sentences, "labels": tags})
    lists.to_csv(tmp_path / "lists.csv", index=False)
    pd.DataFrame({"text": map(" ".join, sentences), "label": map(" ".join, tags)}).to_csv(tmp_path / "spaces.csv")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lists.to_dict("records"))))
    features = datasets.Features(
        {"tokens": [datasets.Value("string")], "ner_tags": [datasets.ClassLabel(names=["long", "short"])]}
    )
    indices = [[int(tag == "short") for tag in row] for row in tags]
    dataset = datasets.Dataset.from_dict({"tokens": sentences, "ner_tags": indices}, features)
    long_rows = [
        {"text": " ".join(words), "word_index": index, "label": TAGS[word]}
        for words in sentences
        for index, word in enumerate(words)
    ]
    expected, *others = (
        cutaway.probe_layers(model, source, layers=[0], random_model=False).tables["predictions"].drop(columns="input")
        for source in (lists, *sorted(tmp_path.iterdir()), dataset, long_rows, (sentences, tags))
    )
    assert expected.label.tolist() == np.concatenate(tags).tolist()
    for actual in others:
        pd.testing.assert_frame_equal(actual, expected)


def test_selected_truncated_and_unlabeled_words():
    model, options = tiny.build_text_model("bert"), {"layers": [0], "random_model": False}
    table = {"text": ["a band and b", "and c", "b, and.", "c c and"], "word": ["and"] * 4, "label": [0, 1, 0, 1]}
    samples = cutaway.probe_layers(model, table, **options).tables["predictions"]
    for text, row in zip(table["text"], samples.itertuples(), strict=True):
        assert model.tokenizer.decode(model.tokenizer(text).input_ids[row.position]) == " and"
    table = {"words": [["a", "b", "c", "d"], ["b", "a", "", "c"]] * 2, "labels": [[0, 1, 0, 1], [-100, 1, 0, 0]] * 2}
    result = cutaway.probe_layers(model, table, max_length=5, **options)
    assert result.tables["predictions"].word.tolist() == ["a", "b", "c", "a"] * 2
    assert "Skipped 6 words" in repr(result) and "Skipped 2 of 10 samples" in repr(result)


def test_groups_keep_near_duplicates_out_of_the_training_set(model):
    prefixes = [" ".join(words * 3) for words in make_sentences(30)]
    rows = [
        {"text": f"{text} {end}", "author": index, "label": index % 2}
        for index, text in enumerate(prefixes)
        for end in "abcd"
    ]
    table, options = pd.DataFrame(rows), {"layers": [2], "random_model": False}
    assert cutaway.probe_layers(model, table, **options).tables["probes"].accuracy[0] > 0.9
    grouped = cutaway.probe_layers(model, table, group_column="author", **options).tables
    assert grouped["probes"].low[0] < 0.5 and grouped["predictions"].group.nunique() == 30
    table.loc[0, "text"] = table.text[5]
    merged = cutaway.probe_layers(model, table.rename(columns={"author": "Group"}), **options).tables
    assert merged["predictions"].group.nunique() == 29


def test_image_classes_are_read_from_directories_and_tensors(tmp_path):
    images = tiny_vision.make_red_patch_images(20)[0]
    for index, image in enumerate(images):
        (directory := tmp_path / "images" / ("dark", "bright")[index % 2]).mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{index}.png")
    resnet = cutaway.load(tiny_resnets.build_resnet_module("timm"), transform=tiny_vision.preprocess_image)
    pixels = torch.stack(list(map(tiny_vision.preprocess_image, images)))
    for model, data in (
        (resnet, tmp_path / "images"),
        (tiny_vision.build_planted_model(), (pixels, torch.arange(20) % 2)),
    ):
        result = cutaway.probe_layers(model, data, out=tmp_path / "run", overwrite=True)
        assert result.tables["probes"].accuracy[0] == 1 and "20 images with 2 classes" in result.finding
    assert cutaway.open_run(tmp_path / "run").figures.keys() == {"accuracy", "gain", "recall"}


def test_random_weights_have_the_documented_distribution_and_are_restored():
    module = tiny.build_text_module("bert")
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    with randomize_weights(module, 0):
        first, second = (layer.attention.self.query.weight.flatten() for layer in module.bert.encoder.layer[:2])
        assert first.std().item() == pytest.approx(0.2, rel=0.1)
        trained = before["bert.encoder.layer.0.attention.self.query.weight"].flatten()
        assert torch.stack([first, second, trained]).corrcoef().triu(1).abs().max() < 0.15
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, {}, "`data` is required"),
        (["a", "b"], {}, "no class label"),
        ({"text": ["a", "b"], "label": [1, 1]}, {}, "two classes"),
        ({"text": list("abcd"), "label": [0.1, 0.5, 0.7, 1.2]}, {}, "bin continuous"),
        ({"text": ["a b", "b c", "a b c"], "label": ["x y", "y x", "x y"]}, {}, "Row 3 .* 3 words but 2 labels"),
        ({"text": ["a b a"], "word": ["a"], "label": [0]}, {}, "Row 1 .* 'a' 2 times"),
        ({"text": ["a b"], "word_index": [2], "label": [0]}, {}, "numbered 0 to 1"),
        ({"tokens": [["a", "b"]], "upos": [[0, 1]], "ner_tags": [[0, 1]]}, {}, "Choose `label_column`"),
        (make_table(9), {"group_column": "author"}, "Choose `group_column`"),
        (make_table(9).assign(group="x"), {}, "one group"),
        (make_table(9), {"layers": [3]}, "between 0 and 2"),
        (make_table(9), {"folds": 1}, "`folds`"),
        (make_table(9), {"pool": "sum"}, "`pool`"),
    ],
)
def test_invalid_requests_name_their_cause(model, data, options, message):
    with pytest.raises(cutaway.CutawayError, match=message):
        cutaway.probe_layers(model, data, **options)
