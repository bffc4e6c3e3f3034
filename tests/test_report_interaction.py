"""Reports respond to the pointer, the keyboard and the URL, and say how to repeat their run."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import stored
import tiny
import tiny_resnets
import torch
from PIL import Image
from tiny_vision import build_vision_module, preprocess_image

import cutaway
from cutaway.report.chart import Chart
from cutaway.report.reproduction import format_reproduction

READ_PIXELS_SCRIPT = """async (element) => {
  const image = Object.assign(new Image(), { src: element.getAttribute("href") });
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  return [...context.getImageData(0, 0, image.width, image.height).data];
}"""


def open_stored_run(name):
    return cutaway.open_run(stored.get_run_directory(f"0.2.0/{name}"))


def read_pixels(locator):
    return np.reshape(locator.evaluate(READ_PIXELS_SCRIPT), (-1, 4))


def read_controls(page):
    return [page.input_value(f"[name={name}]") for name in ("Pattern", "Head", "Input", "query")]


def move_pointer_to(page, locator):
    """Moves the pointer to a plotly point, which an overlay covers, and waits for its hover label."""
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hovertext")


@pytest.fixture(scope="module")
def heads_result():
    """Head 2.1 attends to the next token, which for the last word is [SEP] and not a target."""
    model = tiny.build_text_model("bert")

    def attend_to_next_token(pattern, site):
        return pattern.index_copy(1, torch.tensor([1]), torch.eye(12).roll(1, 1).expand(len(pattern), 1, -1, -1))

    with model.hooks({"blocks.2.attn.hook_pattern": attend_to_next_token}):
        return cutaway.heads(model, ["a b c d e f g h a b", "c d c d e f g h i j"])


def test_heads_view_survives_pattern_change_and_reload(heads_result, open_report):
    page = open_report(heads_result)
    page.select_option("[name=Head]", "2.1")
    page.select_option("[name=Pattern]", "local")
    assert "100.0% goes to the targets" in page.inner_text(".readout")
    page.select_option("[name=Pattern]", "broadcast")
    page.select_option("[name=Input]", "1")
    page.locator(".tokens span").nth(3).click()
    page.locator(".tokens span").nth(5).hover()
    assert "From “c” (position 3)" in page.inner_text(".readout")
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert read_controls(page) == ["broadcast", "2.1", "1", "3"]
    assert "From “c” (position 3)" in page.inner_text(".readout")


def test_rows_dots_keyboard_and_downloads_of_heads(heads_result, open_report):
    page = open_report(heads_result)
    page.locator("tbody tr").nth(6).click()
    assert read_controls(page)[1] == "1.2"
    dots = page.locator("[data-name=best] .scatterlayer .point")
    move_pointer_to(
        page, dots.nth(int(np.argmax(dots.evaluate_all("dots => dots.map(dot => dot.getBoundingClientRect().x)"))))
    )
    page.mouse.down()
    page.mouse.up()
    page.wait_for_selector(".summary:has-text('Head 2.1 puts 100.0%')")

    page.focus("[name=Pattern]")
    stops = []
    while "TH" not in stops and len(stops) < 60:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.tagName"))
    assert stops.count("SPAN") == 1 and len(stops) <= 10 + len(heads_result.figures)
    page.keyboard.press("Enter")
    assert page.get_attribute("th >> nth=0", "aria-sort") == "descending"
    page.focus("tbody tr[tabindex='0']")
    for key in ("End", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector(".summary:has-text('Head 0.3')")
    page.focus(".tokens span[tabindex='0']")
    for key in ("Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert "From “b” (position 2)" in page.inner_text(".readout")

    for button, name, title in [
        (".controls button:text('Save as SVG')", "attention-head-0.3-input-0", "Attention of head 0.3"),
        ("[data-name=best] .modebar-btn", "best", "Top heads against chance"),
    ]:
        with page.expect_download() as download:
            page.locator(button).dispatch_event("click")
        assert download.value.suggested_filename == f"BertForMaskedLM-{name}.svg"
        assert title in Path(download.value.path()).read_text("utf-8")


def test_patch_colors_are_opaque_and_equal_on_dark_and_bright_images(open_report):
    model, row = cutaway.load(build_vision_module("timm"), transform=preprocess_image), torch.zeros(65)
    row[[10, 20]] = torch.tensor([0.95, 0.05])
    with model.hooks({"*hook_pattern": lambda pattern, site: row.expand_as(pattern)}):
        page = open_report(cutaway.heads(model, [Image.new("RGB", (32, 32), color) for color in ("black", "white")]))
    dark = read_pixels(page.locator(".patch-map"))
    page.select_option("[name=Input]", "1")
    assert (read_pixels(page.locator(".patch-map")) == dark).all() and (dark[:, 3] == 255).all()
    assert dark[9].sum() > dark[19].sum() > dark[0].sum() and page.get_attribute(".patch-map", "opacity") == "1"
    assert page.locator(".color-key text").all_text_contents() == ["attention", "0.1%", "1%", "10%", "100%"]


def test_registers_tiles_share_scale_and_readout_follows_slider(open_report):
    result = open_stored_run("registers")
    examples, image_count = result.examples, len(result.examples["pictures"])
    examples["original_attention"][:], examples["register_attention"][:] = 0.02, 0.02
    examples["original_attention"][..., 0] = 0.5
    page = open_report(result)
    page.select_option("[name=Map]", "attention")
    before, after = (read_pixels(page.locator(".tile image").nth(row * image_count)) for row in (1, 2))
    assert (before[1:] == after[1:]).all() and before[0].sum() > after[0].sum()
    page.locator(".tile").nth(image_count).hover(position={"x": 2, "y": 2})
    page.locator("[name=block]").fill("0")
    assert re.match(
        rf"Block 0, .* column 0: norm {examples['original_norm'][0, 0, 0]:.3g} ", page.inner_text(".readout")
    )


def test_hover_text_is_named_and_rounded(open_report):
    rows = pd.DataFrame({"change": [0.5563859], "low": [0.2143959], "high": [0.8983759]})
    chart = Chart("head", "change in loss").add_error_bar_points([0], rows, "change").set_ticks("x", [0], ["0.10"])
    page = open_report(cutaway.Result("Found.", {}, draw=lambda _: [cutaway.Section("Heads", figures={"a": chart})]))
    move_pointer_to(page, page.locator(".point"))
    expected = ["head: 0.10", "change in loss: 0.556 (0.214 to 0.898)"]
    assert page.locator(".hovertext .line").all_text_contents() == expected


def test_features_opens_any_channel_of_text_model(open_report):
    model, texts = tiny.build_text_model("gpt2"), ["a b c d", "e f g", "h i j k l"]
    result = cutaway.features(model, texts, layers=[0, 1], channels=[0], top=2)
    page = open_report(result)
    page.locator("tbody tr").first.click()
    page.fill("[name=channel]", "17")
    hits = result.tables["top"].query("layer == 0 and channel == 17")
    assert page.locator(".channel b").all_text_contents() == ["neuron 17"]
    assert page.locator(".channel .peak").all_text_contents() == hits.token.tolist()
    assert "".join(page.locator(".channel p").first.locator("span").all_text_contents()).strip() == hits.name.iloc[0]


def test_click_on_mosaic_opens_channel_and_other_channels_show_images(open_report):
    result = cutaway.features(
        tiny_resnets.build_resnet_model(), tiny_resnets.make_noise_images(3), layers=[1], channels=[1, 2, 3, 4]
    )
    page = open_report(result)
    mosaic = page.locator("[data-name='regions 1'] .nsewdrag")
    box = mosaic.bounding_box()
    mosaic.click(position={"x": box["width"] * 0.25, "y": box["height"] * 0.75}, force=True)
    page.wait_for_function("document.querySelector('[name=channel]').value === '3'")
    page.fill("[name=channel]", "0")
    expected = result.tables["top"].query("channel == 0").name.tolist()
    assert page.locator(".channel figure:has(svg image)").evaluate_all("all => all.map(one => one.title)") == expected


def compute_mean_logit(logits, batch):
    return logits.flatten(1).mean(1)


@pytest.mark.parametrize(("analysis", "options"), [("knockout", {}), ("lesion", {}), ("landscape", {"grid": 3})])
def test_axes_name_custom_metric(analysis, options):
    result = getattr(cutaway, analysis)(
        tiny.build_text_model("gpt2"), ["a b c", "d e f"], metric=compute_mean_logit, **options
    )
    figure_texts = "".join(figure.to_json() for figure in result.figures.values())
    assert "compute_mean_logit" in figure_texts and not re.search("the metric|custom metric", figure_texts)


def test_reproduction_runs_and_gives_same_table(cli, tmp_path):
    model_directory, texts = tiny.save_text_model(tmp_path / "my model", "gpt2"), ["a b a", "c d c"]
    result = cutaway.heads(cutaway.load(model_directory, dtype=torch.bfloat16), texts, threshold=0.1)
    *statements, call = format_reproduction(result.run).splitlines()
    assert "a b a" not in result.html().partition("<footer>")[2].partition("</footer>")[0]
    exec("\n".join([*statements, f"repeated = {call}"]), variables := {"data": texts})
    pd.testing.assert_frame_equal(variables["repeated"].tables["heads"], result.tables["heads"])

    result = cutaway.heads(model_directory, count=2)
    assert cli(*shlex.split(format_reproduction(result.run))[1:], "--out", tmp_path / "run")[0] == 0
    pd.testing.assert_frame_equal(cutaway.open_run(tmp_path / "run").tables["heads"], result.tables["heads"])


def test_separate_models_are_compared_by_name_on_shared_axes(cli, tmp_path):
    small, base = (
        tiny.save_text_model(tmp_path / name, "gpt2", num_hidden_layers=depth)
        for name, depth in (("small", 2), ("base", 3))
    )
    status, output, _ = cli("registers", small, base, "--count", 2, "--out", tmp_path / "run")
    result = cutaway.open_run(tmp_path / "run")
    assert status == 0 and re.match(r"Comparing 2 models, the highest .* in small .* in base ", output)
    assert not re.search("training|step", " ".join([result.finding, *(s.title + s.caption for s in result.sections)]))
    lines = {trace.name: trace.y for trace in result.figures["largest norm / median by layer"].data if trace.name}
    expected = cutaway.registers(base, count=2).tables["outliers"]
    assert len(lines["small"]) == 2
    np.testing.assert_allclose(lines["base"], expected.max_norm / expected.median_norm)
