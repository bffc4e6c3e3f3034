import numpy as np
import pandas as pd
import pytest
import timm
import tiny
import tiny_resnets
import tiny_vision
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import cutaway

TEXTS = ["a b a", "the flour and the water and the salt", "", "c d d c d b", "b"]
STREAM, PATTERN, Z = "blocks.1.hook_resid_post", "blocks.1.attn.hook_pattern", "blocks.0.attn.hook_z"


@pytest.fixture(scope="module")
def model():
    return tiny.build_text_model("bert")


def record_each_text(model, name):
    for text in filter(None, TEXTS):
        with model.record(name) as cache:
            model(text)
        yield cache[name][0]


@settings(max_examples=12)
@given(
    pool=st.sampled_from([None, "mean", "max", "first", "last"]),
    batch_size=st.integers(1, 5),
    max_memory=st.sampled_from([0, None]),
    name=st.sampled_from([STREAM, Z, "hook_embed", "bert.encoder.layer.1.intermediate"]),
)
def test_rows_equal_single_passes_for_any_batch_size_and_storage(model, pool, batch_size, max_memory, name):
    actual = cutaway.collect_activations(model, TEXTS, name, pool=pool, batch_size=batch_size, max_memory=max_memory)
    reduce_tokens = {
        None: lambda rows: rows,
        "mean": lambda rows: rows[1:-1].mean(0, keepdim=True),
        "max": lambda rows: rows[1:-1].amax(0, keepdim=True),
        "first": lambda rows: rows[:1],
        "last": lambda rows: rows[-1:],
    }[pool]
    assert_close(actual[name], torch.cat(list(map(reduce_tokens, record_each_text(model, name)))), atol=1e-4, rtol=1e-4)
    assert actual.rows.input.unique().tolist() == [0, 1, 3, 4] and actual.is_memory_mapped == (max_memory == 0)


def test_patterns_are_padded_and_files_hold_the_same_rows(model, tmp_path):
    actual = cutaway.collect_activations(model, TEXTS, [PATTERN, STREAM], batch_size=2, out=tmp_path / "out")
    expected = next(record_each_text(model, PATTERN)).transpose(0, 1)
    assert_close(actual[PATTERN][:5, :, :5], expected)
    assert (
        not actual[PATTERN][:5, :, 5:].any()
        and actual.rows.token_id[:5].tolist() == model.tokenizer(TEXTS[0]).input_ids
    )
    assert np.array_equal(np.load(tmp_path / "out" / f"{STREAM}.npy"), actual[STREAM])
    pd.testing.assert_frame_equal(
        pd.read_json(tmp_path / "out" / "rows.jsonl", lines=True), actual.rows, check_dtype=False
    )
    with pytest.raises(cutaway.CutawayError, match="new or empty directory"):
        cutaway.collect_activations(model, TEXTS, out=tmp_path / "out")
    with pytest.raises(cutaway.CutawayError, match="two token axes"):
        cutaway.collect_activations(model, TEXTS, PATTERN, pool="mean", out=tmp_path / "failed")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_words_of_plain_texts_and_no_later_block_runs(model):
    with model.blocks[2].module.register_forward_hook(lambda *_: pytest.fail("Block 2 ran.")):
        actual = cutaway.collect_activations(model, ["a xylophone b"], STREAM, unit="word")
        tokens = cutaway.collect_activations(model, ["a xylophone b"], STREAM)[STREAM]
    assert actual.rows.word.tolist() == ["a", "xylophone", "b"]
    assert_close(actual[STREAM], torch.stack([tokens[1], tokens[2:-2].mean(0), tokens[-2]]))


@pytest.mark.parametrize(
    ("build_module", "pool_positions"),
    [
        (lambda: tiny_vision.build_vision_module("timm-registers"), lambda values: values[:, 5:].mean(1)),
        (lambda: tiny_resnets.build_resnet_module("timm"), lambda values: values.mean((2, 3))),
        (
            lambda: timm.models.SwinTransformer(32, embed_dim=12, depths=(2,), num_heads=(2,), window_size=2),
            lambda values: values.mean((1, 2)),
        ),
    ],
)
def test_images_are_pooled_over_patches_or_positions(build_module, pool_positions):
    model, images = (
        cutaway.load(build_module(), transform=tiny_vision.preprocess_image),
        tiny_resnets.make_noise_images(3),
    )
    with model.record(STREAM) as cache:
        model(torch.stack(list(map(tiny_vision.preprocess_image, images))))
    assert_close(cutaway.collect_activations(model, images, STREAM)[STREAM], cache[STREAM])
    assert_close(cutaway.collect_activations(model, images, STREAM, pool="mean")[STREAM], pool_positions(cache[STREAM]))
