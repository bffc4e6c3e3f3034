"""Runs saved by every earlier release load completely in the current version."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
import stored

import cutaway
from cutaway.registry import ANALYSES

DTYPE_NAMES = {"str": "object"} if pd.__version__.startswith("2.") else {}  # pandas 2 stores strings as objects


def test_every_released_analysis_has_stored_run_and_is_registered():
    commands = {cutaway.open_run(stored.get_run_directory(name)).run["command"] for name in stored.FIGURES}
    assert len(commands) == 14 and commands <= set(ANALYSES)


@pytest.mark.parametrize("name", stored.FIGURES)
def test_stored_run_loads_all_file_contents(name):
    directory = stored.get_run_directory(name)
    result, record = cutaway.open_run(directory), json.loads((directory / "run.json").read_text())
    assert (result.finding, result.notes) == (record["finding"], record["notes"])
    assert all(result.run[key] == record[key] for key in ("command", "options", "seed", "versions", "timings"))
    assert set(result.files) == {file for file in record["files"] if (directory / file).exists()}
    assert list(result.tables) == list(record["tables"])
    for table_name, table in result.tables.items():
        expected_dtypes = {
            column: DTYPE_NAMES.get(dtype, dtype) for column, dtype in record["tables"][table_name].items()
        }
        assert table.dtypes.astype(str).to_dict() == expected_dtypes
        with (directory / f"{table_name}.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        for column, values in table.items():
            cells = [row[column] for row in rows]
            if pd.api.types.is_float_dtype(values):
                np.testing.assert_array_equal(values, np.array([cell or "nan" for cell in cells], values.dtype))
            else:
                actual_cells = ["" if pd.isna(value) else str(value) for value in values]
                assert actual_cells == [re.sub(r"^'(?='*[=+\-@])", "", cell) for cell in cells]
    with np.load(directory / "examples.npz") as arrays:
        for key, array in arrays.items():
            saved = json.loads(array.tobytes()) if key.endswith(".json") else array
            np.testing.assert_equal(result.examples[key.removesuffix(".json")], saved)


@pytest.mark.parametrize("name", stored.FIGURES)
@pytest.mark.slow
def test_stored_run_renders_original_figures_and_round_trips(name, tmp_path):
    result = cutaway.open_run(stored.get_run_directory(name))
    result.save(tmp_path)
    assert set(result.figures) >= set(stored.FIGURES[name])
    assert all(figure.data for figure in result.figures.values())
    for table_name, table in cutaway.open_run(tmp_path).tables.items():
        pd.testing.assert_frame_equal(table, result.tables[table_name], check_exact=True)
    original, saved = (
        json.loads((path / "run.json").read_text()) for path in (stored.get_run_directory(name), tmp_path)
    )
    for table_name, table in result.tables.items():
        # Under pandas 2, "str" is inferred from a column's values, so an all-missing column may be "str" or "object".
        for column in table.dropna(axis=1, how="all"):
            assert saved["tables"][table_name][column] == original["tables"][table_name][column]
