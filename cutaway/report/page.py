"""Renders results as one self-contained HTML page, and encodes images and arrays for embedding in it."""

import base64
import html
import io
import json
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import jinja2
import numpy as np
import pandas as pd
from PIL import Image
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from cutaway.report.reproduction import format_reproduction
from cutaway.report.section import Section
from cutaway.report.transaction import open_output_directory

ASSETS_DIRECTORY = Path(__file__).with_name("assets")
MAX_DISPLAYED_ROWS = 2000
SHARED_SCRIPTS = (
    "page",
    "drawing",
    "attention_panels",
    "attention_view",
)  # any widget may call these; none needs plotly


class RenderableResult(Protocol):
    """The attributes of `Result` that assets/page.html reads."""

    @property
    def finding(self) -> str: ...

    @property
    def notes(self) -> list[str]: ...

    @property
    def run(self) -> dict[str, Any]: ...

    @property
    def sections(self) -> list[Section]: ...


def render_report(
    results: Sequence[RenderableResult], links: Sequence[str | None] = (), brief: bool = False, compact: bool = False
) -> str:
    """Returns the HTML of one report, or of several side by side.

    With `brief`, it has only their findings and `links`. With `compact`, it has small headings and no plotly.
    """
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS_DIRECTORY), autoescape=True)
    environment.filters.update(
        json=to_json_plotly, table=build_table_payload, command=format_reproduction, pretty=format_metadata_value
    )
    widgets = set() if brief else {section.widget for result in results for section in result.sections} - {""}
    script_names = ["page"] if brief else dict.fromkeys([*SHARED_SCRIPTS, *sorted(widgets)])
    scripts = [(ASSETS_DIRECTORY / f"{name}.js").read_text(encoding="utf-8") for name in script_names]
    scripts = scripts if brief or compact else [get_plotlyjs(), *scripts]
    # Reports with equal section titles are aligned in one CSS grid: a row per section, plus a header and a footer.
    outlines = set() if brief else {tuple(section.title for section in result.sections) for result in results}
    grid_row_count = len(outlines.pop()) + 2 if len(outlines) == 1 else 0
    template = environment.get_template("page.html")
    return template.render(
        results=results, links=links, scripts=scripts, brief=brief, compact=compact, grid_row_count=grid_row_count
    )


def build_notebook_frame(page: str, fits_content: bool = False) -> str:
    """Returns an iframe that isolates `page` from a notebook. With `fits_content`, page.js sets the frame's height."""
    style = "width: 100%; height: 820px; border: 0"
    return f'<iframe srcdoc="{html.escape(page)}" style="{style}"{" data-fit" * fits_content}></iframe>'


def write_page(page: str, path: Path) -> Path:
    """Writes the HTML `page` to `path` atomically."""
    with open_output_directory(path.parent) as directory:
        temporary_path = directory / f".{path.name}.{uuid.uuid4().hex}"
        try:
            temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
            return temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def build_table_payload(table: pd.DataFrame) -> dict[str, Any]:
    """Returns the first `MAX_DISPLAYED_ROWS` rows and the total row count, for `widgets.table` in page.js."""
    table_json = table.head(MAX_DISPLAYED_ROWS).to_json(orient="split", index=False, double_precision=15)
    return json.loads(table_json) | {"total": len(table)}


def format_metadata_value(value: Any) -> str:
    """Formats a nested value of run.json as one line for the report's footer."""
    if isinstance(value, dict):
        return "; ".join(
            f"{key.replace('_', ' ')}: {format_metadata_value(item)}" for key, item in value.items() if item is not None
        )
    return ", ".join(map(format_metadata_value, value)) if isinstance(value, list | tuple) else str(value)


def encode_image_data_url(pixels: np.ndarray, image_format: str) -> str:
    """Encodes a (height, width, 3) uint8 array as a data URL in the Pillow format `image_format`."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=88)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_jpeg_data_url(pixels: np.ndarray) -> str:
    return encode_image_data_url(pixels, "JPEG")


def decode_image_data_url(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def encode_array(array: np.ndarray) -> str:
    """Compresses and base64-encodes the bytes of `array`, for `decodeArray` in page.js."""
    return base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()


def decode_array(text: str, dtype: type) -> np.ndarray:
    """Inverts `encode_array`, to a flat array."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
