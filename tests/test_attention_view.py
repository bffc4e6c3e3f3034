"""`plot_attention` shows the model's own attention, in a view that is small, offline and independent of others."""

import numpy as np
import pytest
import tiny
import torch
from tiny_vision import build_transformers_vit, make_red_patch_images, preprocess_image

import cutaway
from cutaway import CutawayError
from cutaway.models.nets.transformer import build_word_tokenizer

IMAGES = make_red_patch_images(2)[0]
LONG_TEXT = " ".join(["a b c"] * 10)


@pytest.fixture(scope="module")
def bert():
    return tiny.build_text_model("bert")


@pytest.fixture(scope="module")
def vit():
    torch.manual_seed(0)
    module = build_transformers_vit("ViTModel", attn_implementation="eager", initializer_range=0.3).eval()
    return cutaway.load(module, transform=preprocess_image)


@torch.no_grad()
def compute_eager_attention(module, **inputs):
    """Returns transformers' own (layer, head, query, key) attention on one input."""
    return torch.cat(module(**inputs, output_attentions=True).attentions).numpy()


@pytest.mark.parametrize(("family", "texts"), [("bert", ("a b a", "c d")), ("llama", ("prose",))])
def test_weights_and_tokens_match_transformers(family, texts):
    tokenizer = tiny.get_family_tokenizer(family)
    inputs = tokenizer(*texts, return_tensors="pt")
    expected = compute_eager_attention(tiny.build_text_module(family, attn_implementation="eager"), **inputs)
    view = cutaway.plot_attention(tiny.build_text_model(family), texts if texts[1:] else texts[0], ["2.3", (0, 1)])
    np.testing.assert_allclose(view.attention[0], expected[[2, 0], [3, 1]], atol=1e-6)
    assert view.tokens == [[tokenizer.decode([token_id]) for token_id in inputs["input_ids"][0]]]
    assert view.records[0].maps.second_start == (5 if texts[1:] else None)


def test_long_causal_text_is_assembled_from_chunks():
    ids, options = torch.arange(700) % 300 + 5, {"max_position_embeddings": 700}
    eager = tiny.build_text_module("gpt2", attn_implementation="eager", **options)
    view = cutaway.plot_attention(tiny.build_text_model("gpt2", **options), ids, "1.2")
    np.testing.assert_allclose(
        view.attention[0][0], compute_eager_attention(eager, input_ids=ids[None])[1, 2], atol=1e-6
    )
    assert (np.isnan(view.records[0].maps.decode_weights(0)) == np.triu(np.ones((700, 700)), 1)).all()


def test_each_of_several_inputs_equals_that_input_alone(bert):
    together, alone = (cutaway.plot_attention(bert, inputs, layer=-1) for inputs in (["a b c d e", "a"], "a"))
    assert together.heads == [(2, 0), (2, 1), (2, 2), (2, 3)]
    np.testing.assert_array_equal(together.attention[1], alone.attention[0])


@pytest.mark.parametrize("layer", [None, 1])
def test_rollout_matches_plain_product(vit, layer):
    expected = np.eye(65)
    for attention in compute_eager_attention(vit.module, pixel_values=preprocess_image(IMAGES[0])[None])[: layer and 2]:
        expected = (attention.mean(0) + np.eye(65)) / 2 @ expected
    view = cutaway.plot_attention(vit, IMAGES[0], rollout=True, layer=layer)
    np.testing.assert_allclose(view.attention[0], expected[None], atol=1e-6)


def test_added_registers_are_labeled_and_precede_patches(vit):
    registers = cutaway.LearnableRegisters(vit, 2)
    with registers.added_to(vit):
        view = cutaway.plot_attention(vit.module, IMAGES[0], "0.1", rollout=True)
    with torch.no_grad():
        stream = vit.module.embeddings(preprocess_image(IMAGES[0])[None])
        stream = torch.cat([stream[:, :1], registers.tokens[None], stream[:, 1:]], 1)
    with vit.module.embeddings.register_forward_hook(lambda *_: stream):
        expected = compute_eager_attention(vit.module, pixel_values=torch.zeros(1, 3, 32, 32))
    np.testing.assert_allclose(view.attention[0][0], expected[0, 1], atol=1e-6)
    assert view.tokens == [["class token", "added register 0", "added register 1"]]
    with_neurons = cutaway.plot_attention(vit, IMAGES[0], "2.0", neurons=cutaway.RegisterNeurons([(1, 7)]))
    assert with_neurons.tokens == [["class token", "added register"]] and not vit.has_added_registers


def test_large_image_view_keeps_grid_of_queries_and_pinned_query(vit, monkeypatch):
    expected = cutaway.plot_attention(vit, IMAGES[0], "1.0").attention[0]
    monkeypatch.setattr("cutaway.attention_view.MAX_VIEW_BYTES", 65 * 20)
    view = cutaway.plot_attention(vit, IMAGES[0], "1.0", query=1)
    assert view.queries[0][:4] == [0, 1, 10, 12] and "grid" in view.notes[0]
    np.testing.assert_array_equal(view.attention[0], expected[:, view.queries[0]])


def test_twelve_heads_on_thirty_tokens_add_under_300_kilobytes(bert):
    view = cutaway.plot_attention(bert, LONG_TEXT, "*.*")
    assert view.attention[0].shape == (12, 32, 32)
    assert len(view._repr_html_().encode()) < 300_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": ["9.0"]}, "There is no head 9.0"),
        ({"heads": 1.1}, "must be a string LAYER.HEAD"),
        ({"heads": []}, "`heads` is empty"),
        ({"layer": 3}, "`layer` must be .* 0 to 2, got 3"),
        ({"heads": "0.0", "layer": 0}, "not both"),
        ({"query": 5}, "`query` must be a position from 0 to 4, got 5"),
        ({"scale": "square"}, "`scale` must be"),
        ({"head": "0.0"}, "Unknown option `head`"),
        ({"inputs": " "}, "no text"),
        ({"inputs": ["a"] * 17}, "17 items"),
    ],
)
def test_invalid_request_raises_error_naming_cause(bert, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.plot_attention(bert, **{"inputs": "a b a"} | options)


def test_oversized_text_and_nan_attention_raise(bert, monkeypatch):
    with (
        bert.hooks({"blocks.1.attn.hook_q": lambda query, site: query * torch.nan}),
        pytest.raises(CutawayError, match="NaN in layer 1"),
    ):
        cutaway.plot_attention(bert, "a b", ["2.0", "1.0"])
    monkeypatch.setattr("cutaway.attention_view.MAX_VIEW_BYTES", 1000)
    with pytest.raises(CutawayError, match="fewer `heads`"):
        cutaway.plot_attention(bert, LONG_TEXT)


def test_command_saves_page_and_keeps_existing_file(cli, tmp_path):
    model_directory, path = tiny.save_text_model(tmp_path / "model", "bert"), tmp_path / "view.html"
    arguments = ("plot-attention", model_directory, "a b", "--pair", "c", "--heads", "0.1,2.0", "--out", path)
    assert cli(*arguments)[0] == 0
    assert path.read_text("utf-8") == cutaway.plot_attention(model_directory, ("a b", "c"), ["0.1", "2.0"]).html()
    path.write_text("mine")
    status, _, error = cli(*arguments)
    assert status == 2 and "--overwrite" in error and path.read_text() == "mine"


def test_views_share_notebook_page_independently(bert, vit, open_report):
    with bert.hooks({"blocks.0.attn.hook_pattern": lambda p, site: torch.eye(5).roll(1, 1).expand_as(p)}):
        text_view = cutaway.plot_attention(bert, "a b c", ["0.0", "0.1"])
    frames = [view._repr_html_() for view in (text_view, text_view, cutaway.plot_attention(vit, IMAGES[0], "0.0"))]
    page = open_report(f"<meta charset=utf-8><body data-ready>{''.join(frames)}</body>")
    first, second, image = (page.frame_locator("iframe").nth(index) for index in range(3))
    first.locator(".tokens span").nth(1).click()
    first.locator(".tokens span").nth(3).hover()
    assert (
        "From “a” (position 1), head 0.0 attends most to “b” (position 2), with 100.0%"
        in first.locator(".readout").inner_text()
    )
    assert "From “[SEP]” (position 4)" in second.locator(".readout").inner_text()
    assert first.locator(".matrix").count() == 2 and image.locator(".patch-map").count() == 1
    page.wait_for_function(
        "[0, 1, 2].every((index) => frames[index].innerHeight === frames[index].document.body.offsetHeight + 1)"
    )


def test_long_token_wraps_at_mobile_width(open_report):
    tokenizer = build_word_tokenizer(["a", "x" * 58])
    model = cutaway.load(tiny.build_text_module("bert"), tokenizer=tokenizer)
    page = open_report(cutaway.plot_attention(model, f"a {'x' * 58} a", "0.0"))
    page.set_viewport_size({"width": 390, "height": 800})
    box = page.locator(".tokens span", has_text="x" * 58).bounding_box()
    assert box["x"] + box["width"] <= 390


def test_thumbnails_select_head_and_view_is_restored_from_url(bert, open_report):
    view = cutaway.plot_attention(tiny.build_text_model("bert", num_attention_heads=8), "a </script> a")
    page = open_report(view)
    page.select_option("select[name=Layer]", "2")
    page.locator(".thumbnail").nth(4).click()
    page.keyboard.press("ArrowRight")
    page.reload()
    assert page.locator(".matrix > text").first.text_content() == "head 2.5"
    assert "".join(page.locator(".tokens span").all_text_contents()) == "[CLS] a </script> a[SEP]"
    box = page.locator(".matrix-cells").bounding_box()
    page.locator(".matrix-cells").hover(position={"x": 2, "y": box["height"] - 2})
    readout = page.locator(".readout").inner_text()
    assert readout.startswith(f"head 2.5: “[SEP]” (position {len(view.tokens[0]) - 1}) → “[CLS]” (position 0): ")
    assert float(readout.split()[-1][:-2]) == pytest.approx(100 * view.attention[0][21, -1, 0], abs=0.15)
