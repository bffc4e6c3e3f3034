"""Access to the run directories that each release wrote, which are archived in stored_runs/."""

import json
import shutil
import tempfile
import zipfile
from functools import cache
from pathlib import Path

ARCHIVES = sorted(Path(__file__).with_name("stored_runs").glob("*.zip"))
# "VERSION/NAME" -> the names of the figures that the run had in that release
FIGURES = {
    f"{archive.stem}/{name}": figures
    for archive in ARCHIVES
    for name, figures in json.loads(zipfile.Path(archive, "figures.json").read_text()).items()
}


@cache
def extract_archives():
    """Extracts all archives once. Returns their TemporaryDirectory, which the cache keeps alive until exit."""
    temporary_directory = tempfile.TemporaryDirectory()
    for archive in ARCHIVES:
        shutil.unpack_archive(archive, Path(temporary_directory.name, archive.stem))
    return temporary_directory


def get_run_directory(name):
    """Returns the extracted directory of the run `name`, a key of FIGURES."""
    return Path(extract_archives().name, name)
