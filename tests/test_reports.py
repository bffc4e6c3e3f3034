"""Reports satisfy the rules in layout_violations.js at desktop and mobile viewport widths."""

from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
import stored
import tiny

import cutaway
from cutaway.report import chart as plots
from cutaway.report.chart import Chart
from cutaway.report.result import Section

FIND_VIOLATIONS_SCRIPT = Path(__file__).with_name("layout_violations.js").read_text()
WAIT_FOR_REDRAW_SCRIPT = "async () => { for (const _ of Array(4)) await new Promise(requestAnimationFrame); }"
LATEST_RUNS = [name for name in stored.FIGURES if name.startswith(stored.ARCHIVES[-1].stem)]


def find_layout_violations(page):
    """Returns the violations at the initial viewport width and after resizing to a mobile width of 390 pixels."""
    desktop_violations = page.evaluate(FIND_VIOLATIONS_SCRIPT)
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate(WAIT_FOR_REDRAW_SCRIPT)
    return desktop_violations + [f"narrow, {violation}" for violation in page.evaluate(FIND_VIOLATIONS_SCRIPT)]


def build_result(**figures):
    return cutaway.Result("Found.", {}, draw=lambda _: [Section("Figures", figures=figures)])


@pytest.mark.parametrize("name", LATEST_RUNS)
def test_report_starts_with_finding_and_has_no_layout_violations(name, open_report):
    result = cutaway.open_run(stored.get_run_directory(name))
    page = open_report(result)
    assert page.locator("h1, h2").first.text_content() == result.finding.splitlines()[0]
    assert page.locator("[data-draw=figure].js-plotly-plot").count() >= len(stored.FIGURES[name])
    assert find_layout_violations(page) == []


@pytest.mark.parametrize("analysis", ["patch_activations", "find_circuit"])
def test_paired_analysis_report_has_no_layout_violations(analysis, open_report):
    pairs = {"clean": ["a b c a", "d e f d"] * 2, "corrupted": ["g b c h", "i e f j"] * 2, "answer": ["b", "e"] * 2}
    result = getattr(cutaway, analysis)(tiny.build_text_model("gpt2"), pd.DataFrame(pairs))
    assert find_layout_violations(open_report(result)) == []


def test_many_heads_and_long_names_cause_no_layout_violations(open_report):
    def a_pattern_of_my_own_with_a_very_long_name_indeed(tokens):  # the name is the test input: it labels the figures
        return tokens.offset == -2

    sizes = {"num_hidden_layers": 48, "num_attention_heads": 32, "hidden_size": 64}
    patterns = [a_pattern_of_my_own_with_a_very_long_name_indeed]
    result = cutaway.heads(tiny.build_text_model("gpt2", **sizes), ["a b a"], patterns=patterns)
    result.run["model"]["name"] = "a/folder/" + "deep" * 40
    assert find_layout_violations(open_report(result)) == []


def test_side_by_side_reports_align_sections_without_layout_violations(open_report, tmp_path):
    first, second = (cutaway.open_run(stored.get_run_directory("0.1.0/knockout")) for _ in range(2))
    second.notes = ["A note, which makes its header taller."]
    page = open_report(cutaway.side_by_side([first, second], tmp_path).read_text(encoding="utf-8"))
    left, right = (
        [title.bounding_box()["y"] for title in main.locator("h2").all()] for main in page.locator("main").all()
    )
    assert left == right
    assert find_layout_violations(page) == []


def test_initially_hidden_report_is_resized_when_shown(open_report):
    html = cutaway.open_run(stored.get_run_directory("0.1.0/registers")).html()
    page = open_report(html.replace("<main ", "<p>Folded</p><main hidden "))
    page.evaluate("document.querySelector('main').hidden = false")
    page.evaluate(WAIT_FOR_REDRAW_SCRIPT)
    assert page.locator("[data-name=fraction] .main-svg").first.bounding_box()["width"] > 300
    assert page.evaluate(FIND_VIOLATIONS_SCRIPT) == []


def test_layout_check_detects_invalid_figure(open_report):
    ticks = {"tickvals": [0, 0.001], "ticktext": ["one", "other"], "tickangle": 0}
    bad = go.Figure(go.Scatter(x=[0, 1], y=[0, 1]), {"title_text": "long " * 15, "xaxis": ticks})
    violations = "\n".join(find_layout_violations(open_report(build_result(bad=bad))))
    assert all(violation in violations for violation in ('"other" overlaps "one"', "x axis has no title", "is clipped"))


def test_wrapped_legend_does_not_shrink_plot_area(open_report):
    short_legend_chart, long_legend_chart = Chart("x", "y").add_line([0, 1], [0, 1], "one"), Chart("x", "y")
    for number in range(20):
        long_legend_chart.add_line([0, 1], [0, 1], f"line number {number}")
    first, second = open_report(build_result(few=short_legend_chart, many=long_legend_chart)).locator(".nsewdrag").all()
    assert second.bounding_box()["height"] == pytest.approx(first.bounding_box()["height"], abs=2)


def test_layer_ticks_are_integers_and_log_ticks_extend_to_hline(open_report):
    chart = Chart("layer", "error", yaxis_type="log").add_line([0, 1], [20.0, 200.0]).add_hline(0.1, "tolerance")
    page = open_report(build_result(chart=chart))
    assert page.locator(".xtick text").all_text_contents() == ["0", "1"]
    assert {"0.1", "1", "10", "100"} <= set(page.locator(".ytick text").all_text_contents())


def test_figures_are_plotly_objects_and_edits_appear_in_report():
    figure = plots.plot_heatmap(pd.DataFrame(np.eye(2)), "head", "layer", "nats")
    assert isinstance(figure, go.Figure) and figure.data[0].z.tolist() == [[1, 0], [0, 1]]
    result = build_result(chart=Chart("x", "y").add_line([0], [1]))
    result.figures["chart"].update_layout(title_text="My own title")
    assert "My own title" in result.html()
