import subprocess
import sys

import pandas as pd
import pytest
import torch

import cutaway
from cutaway.cli import main
from cutaway.errors import CutawayError

pytestmark = pytest.mark.slow

SMALL_OPTIONS = {
    "threshold": {"dimension": 50, "samples": 200, "time": 2.0, "seeds": [0, 1], "ratios": [0.3, 0.6, 1.5, 3, 6]},
    "spiked": {"dimension": 12, "order": 4, "steps": 20, "seeds": [0, 1]},
    "retrieval": {"dimension": 30, "descent_dimensions": [8], "steps": 50, "width": 4, "wide_steps": 50, "seeds": [0]},
    "sgd": {"dimension": 50, "steps": 5, "paths": 200, "seeds": [0, 1]},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name == "spiked" else []) for name in SMALL_OPTIONS]
)
def test_saved_run_round_trips_and_global_rng_is_unchanged(name, tmp_path):
    rng_state = torch.get_rng_state()
    result = cutaway.toy(name, out=tmp_path, **SMALL_OPTIONS[name])
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert "nan" not in result.finding.split()
    reloaded = cutaway.open_run(tmp_path)
    assert reloaded.run["settings"]["dimension"] == SMALL_OPTIONS[name]["dimension"]
    for table_name in result.tables:
        pd.testing.assert_frame_equal(reloaded.tables[table_name], result.tables[table_name])
    assert len(reloaded.figures) >= 5
    assert all(figure.data for figure in reloaded.figures.values())


def test_transition_is_detected_at_predicted_ratio_and_missing_without_kink():
    options = {"dimension": 100, "time": 2.0, "seeds": [0, 1]}
    with_transition = cutaway.toy("threshold", ratios=[4, 0.5, 0.8, 1.3, 2], **options)
    assert with_transition.tables["transition"]["ratio"].tolist() == pytest.approx([1, 1], abs=0.15)
    without_transition = cutaway.toy("threshold", ratios=[0.5, 0.6, 0.7, 0.8], **options)
    assert without_transition.tables["transition"]["ratio"].isna().all()
    assert "no kink" in without_transition.finding


def test_quoted_thresholds_are_labeled_in_table_finding_and_figure():
    result = cutaway.toy("retrieval", **SMALL_OPTIONS["retrieval"])
    assert result.tables["thresholds"].query("alpha == 13.8")["source"].tolist() == ["quoted"]
    assert "13.8 for infinite d is only quoted" in result.finding
    assert "gradient descent: 13.8 (quoted)" in [shape.name for shape in result.figures["success"].layout.shapes]


def test_diverged_run_has_missing_errors_and_is_reported():
    result = cutaway.toy("sgd", **SMALL_OPTIONS["sgd"] | {"steps": 60, "ridge": 100.0, "clusters": [2]})
    assert result.tables["agreement"]["error"].isna().all()
    assert "diverges" in result.finding
    assert result.notes


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("threshold", {"dimension": 10**7}),
        ("spiked", {"dimension": 20_000}),
        ("spiked", {"dimension": 10**40, "order": 8}),
        ("spiked", {"steps": 10**7}),
        ("retrieval", {"descent_dimensions": [16, 10**6]}),
        ("sgd", {"dimension": 10**6}),
        ("sgd", {"paths": 10**11}),
    ],
)
def test_size_exceeding_free_memory_raises_with_required_gigabytes(name, options):
    with pytest.raises(CutawayError, match=r"needs about \d[\d,.e+]+ GB, and [\d,.]+ GB is free\. Lower"):
        cutaway.toy(name, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ising", "threshold"),
        ("sgd --snr 2", "--snr is not an option of sgd"),
        ("sgd --seeds -1", "--seeds must be 0 or more"),
        ("sgd --seeds ,", "--seeds must be"),
        ("sgd --clusters 4", "2, 3 or both"),
        ("sgd --fraction 0.05", "--persistence to at least 3.8"),
        ("sgd --device nowhere", "device nowhere"),
        ("spiked --snr nan", "--snr must be above 0"),
        ("spiked --order 2", "--order"),
        ("spiked --step-size 1", "at most 0.08"),
        ("threshold --time 0.5", "--time must be above"),
        ("threshold --dimension 3", "fewer than 10 steps"),
    ],
)
def test_invalid_arguments_exit_before_output_directory_is_created(arguments, message, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["toy", *arguments.split(), "--out", str(tmp_path / "run")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_docstring_lists_default_of_each_toy_model():
    assert "[threshold: 200; spiked: 200; retrieval: 500; sgd: 2000]" in cutaway.toy.__doc__


def test_importing_heads_loads_no_toy_gpt_or_character_module():
    script = "import sys, cutaway; cutaway.heads; print(*(name for name in sys.modules if name.startswith('cutaway')))"
    loaded_modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "cutaway.analyses.heads.analysis" in loaded_modules
    assert not [
        name for name in loaded_modules.split() if any(fragment in name for fragment in ("toy", "gpt", "characters"))
    ]
