import sys

import pandas as pd
import pytest
import tiny
import torch

import cutaway
from cutaway.probes import head_scores

IDS = torch.tensor([[5, 9, 5, 30, 41, 9], [77, 8, 8, 12, 60, 3]])


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return tiny.save_text_model(tmp_path_factory.mktemp("model"), "gpt2")


@pytest.fixture(scope="module")
def bridge(boot_bridge, checkpoint_directory):
    return boot_bridge(checkpoint_directory, device="cpu")


@pytest.mark.parametrize("name", ["heads", "knockout", "registers", "lesion", "stream", "features", "diff"])
def test_bridge_gives_same_tables_as_checkpoint(name, bridge, checkpoint_directory):
    options, logits_before = {"count": 3}, bridge(IDS)
    actual, expected = (getattr(cutaway, name)(source, **options) for source in (bridge, checkpoint_directory))
    for table_name, table in expected.tables.items():
        columns = table.columns.difference(["parameters"])  # a bridge stores the q, k and v weights twice
        pd.testing.assert_frame_equal(actual.tables[table_name][columns], table[columns], atol=1e-3, rtol=1e-3)
    assert torch.equal(bridge(IDS), logits_before)


def test_bridge_landscape_center_equals_baseline_loss(bridge, checkpoint_directory):
    surface = cutaway.landscape(bridge, count=3, grid=3).tables["surface"].set_index(["x", "y"]).loss
    baseline_loss = cutaway.lesion(checkpoint_directory, count=3, experiments=["delete"]).tables["deletions"].loss[0]
    assert surface[0, 0] == pytest.approx(baseline_loss, abs=1e-4) and surface.nunique() == 9


def test_diff_finds_no_difference_between_bridge_and_checkpoint(bridge, checkpoint_directory):
    assert cutaway.diff(checkpoint_directory, bridge, count=3).finding.startswith("No difference was found")


def test_to_activation_cache_matches_run_with_cache(bridge, checkpoint_directory):
    from transformer_lens import ActivationCache

    model = cutaway.load(checkpoint_directory)
    with model.record("*") as cache:
        model(IDS)
    actual, (_, expected) = cache.to_activation_cache(bridge), bridge.run_with_cache(IDS)
    assert isinstance(actual, ActivationCache)
    for name, value in cache.items():
        finite_mask = value > -1e30
        torch.testing.assert_close(actual[name][finite_mask], expected[name][finite_mask], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual.accumulated_resid(), expected.accumulated_resid(), atol=1e-4, rtol=1e-4)
    pd.testing.assert_frame_equal(head_scores(expected, IDS), head_scores(cache, IDS), atol=1e-5)


def test_to_activation_cache_error_names_missing_package(checkpoint_directory, monkeypatch):
    model = cutaway.load(checkpoint_directory)
    with model.record("*") as cache:
        model(IDS)
    monkeypatch.setitem(sys.modules, "transformer_lens", None)
    with pytest.raises(cutaway.CutawayError, match="pip install transformer-lens"):
        cache.to_activation_cache()
