"""Figures save as PDF, PNG and SVG at a printed width, with a title."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
import stored
import tiny
import torch
from PIL import Image
from plotly.colors import hex_to_rgb

import cutaway
from cutaway import CutawayError
from cutaway.report.chart import Chart
from cutaway.report.export import assign_file_paths, lay_out_for_print
from cutaway.report.style import SEQUENTIAL_COLORSCALE


def open_stored_run(name):
    return cutaway.open_run(stored.get_run_directory(f"0.2.0/{name}"))


def read_svg_texts(path):
    """Returns the texts of an SVG file, each with its printed size in points."""
    root = ElementTree.parse(path).getroot()
    points_per_pixel = 0.75 * float(root.get("width")) / float(root.get("viewBox").split()[2])
    return {
        " ".join(text.itertext()): points_per_pixel * float(re.search(r"font-size: ([\d.]+)px", text.get("style"))[1])
        for text in root.findall(".//{*}text")
    }


@pytest.mark.parametrize("name", [name for name in stored.FIGURES if re.search("heads|registers|features", name)])
def test_interactive_views_of_stored_runs_have_titled_figures(name):
    builders = [
        builder
        for section in cutaway.open_run(stored.get_run_directory(name)).sections
        for builder in section.widget_figures.values()
    ]
    assert builders
    for builder in builders:
        layout = lay_out_for_print(builder, 3.25)["layout"]
        assert layout["title"]["text"] and layout["images"]


def test_invalid_request_writes_nothing(tmp_path):
    result = open_stored_run("heads")
    (tmp_path / "best.pdf").write_text("mine")
    for save, message in [
        (lambda: result.save_figures(tmp_path), "best.pdf exists"),
        (lambda: result.save_figures(tmp_path, format="eps"), "`format` must be"),
        (lambda: result.save_figure("worst", tmp_path / "a.pdf"), "no figure 'worst'.*'best'"),
        (lambda: result.save_figure("best", tmp_path / "a.jpg"), "suffix must be"),
        (lambda: result.save_figure("best", tmp_path / "a.pdf", width=800), "inches, got 800"),
    ]:
        with pytest.raises(CutawayError, match=message):
            save()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"best.pdf": "mine"}


def test_missing_browser_raises_error_naming_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "absent"))
    with pytest.raises(CutawayError, match="kaleido_get_chrome"):
        open_stored_run("heads").save_figure("best", tmp_path / "new" / "best.pdf")
    assert list(tmp_path.iterdir()) == []


def test_file_names_are_distinct_and_inside_directory(tmp_path):
    paths = assign_file_paths(["regions 1", "regions -1", "Regions_1", "regions/1", "../x"], tmp_path, "pdf").values()
    assert {path.parent for path in paths} == {tmp_path} and len({path.name.lower() for path in paths}) == 5


@pytest.mark.usefixtures("browser")
def test_command_saves_pdf_of_column_width_and_svg_with_legible_title(cli, tmp_path):
    run_directory = stored.get_run_directory("0.2.0/heads")
    assert "attention local" in cli("save-figures", run_directory, "--list")[1].splitlines()
    assert cli("save-figures", run_directory, "attention local", "--out", tmp_path)[0] == 0
    content = (tmp_path / "attention-local.pdf").read_bytes()
    (page_width,) = re.findall(rb"/MediaBox \[0 0 ([\d.]+)", content)
    assert float(page_width) == pytest.approx(3.25 * 72, abs=1) and b"/Font" in content
    assert cli("save-figures", run_directory, "best", "--out", tmp_path / "best.svg")[0] == 0
    sizes = read_svg_texts(tmp_path / "best.svg")
    assert {"Top heads against chance", "fraction of attention on targets"} <= sizes.keys() and min(sizes.values()) > 7


@pytest.mark.usefixtures("browser")
def test_attention_png_has_cells_at_their_positions_and_300_dpi(tmp_path):
    model, pattern = tiny.build_text_model("bert"), torch.zeros(4, 4).index_fill(1, torch.tensor(3), 1).triu(3)
    with model.hooks({"blocks.0.attn.hook_pattern": lambda weights, site: pattern.expand_as(weights)}):
        image = Image.open(cutaway.plot_attention(model, "a b", "0.0").save(tmp_path / "view.png", width=4, title=""))
    assert image.width == pytest.approx(1200, abs=1) and image.info["dpi"] == pytest.approx((300, 300), abs=0.1)
    pixels = np.asarray(image.convert("RGB"))[: -round(48 * 300 / 112)]  # without the color bar
    zero_cells, one_cell = (
        np.argwhere((pixels == hex_to_rgb(SEQUENTIAL_COLORSCALE[end][1])).all(-1)) for end in (0, -1)
    )
    assert len(zero_cells) / len(one_cell) == pytest.approx(15, rel=0.1)
    assert one_cell[:, 0].mean() < np.quantile(zero_cells[:, 0], 0.25) and one_cell[:, 1].mean() > np.quantile(
        zero_cells[:, 1], 0.75
    )


@pytest.mark.usefixtures("browser")
def test_markup_stays_text_and_figure_is_unchanged(tmp_path):
    name = "<b>$x$</b>"
    result = cutaway.Result(
        "", {}, draw=lambda _: [cutaway.Section("", figures={"a": Chart(name, "y").add_line([0], [1])})]
    )
    expected = result.figures["a"].to_json()
    texts = read_svg_texts(cutaway.save_figure(result.figures["a"], tmp_path / "a.svg", title=f"On {name}"))
    assert {name, f"On {name}"} <= texts.keys() and result.figures["a"].to_json() == expected
