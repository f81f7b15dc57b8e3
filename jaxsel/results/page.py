"""One HTML page from notes, tables and figures. All text is escaped."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

import jaxsel
from jaxsel.files import PathLike, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_UNWRAPPED_LENGTH = 32


def write_page(
    path: PathLike,
    *,
    title: str,
    alert: str | None,
    notes: Sequence[str],
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, "Figure"],
    method: str,
    appendix: Mapping[str, pd.DataFrame] | None = None,
) -> None:
    """Write the page. ``appendix`` follows the figures.

    Tables are shown without their index and their empty columns, and no note repeats the alert.
    """
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["cell"] = _format_cell
    environment.filters["column_classes"] = _classify_columns
    source = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    page = environment.from_string(source).render(
        title=title,
        alert=alert,
        notes=[note for note in notes if note.casefold() != (alert or "").casefold()],
        tables={heading: table.dropna(axis=1, how="all") for heading, table in tables.items()},
        images={heading: _encode_png(figure) for heading, figure in figures.items()},
        appendix=appendix or {},
        method=method,
        version=jaxsel.__version__,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def _encode_png(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 2})
    return base64.b64encode(buffer.getvalue()).decode()


def _classify_columns(table: pd.DataFrame) -> list[str]:
    """Return each column's CSS class: ``number`` aligns right, and only ``prose`` wraps."""

    def classify_column(column: pd.Series) -> str:
        cells = [] if column.dtype.kind in "fiu" else list(map(_format_cell, column))
        if max(map(len, cells), default=0) > MAX_UNWRAPPED_LENGTH:
            return "prose"
        return "label" if cells else "number"

    return [classify_column(column) for _, column in table.items()]


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, bool | np.bool_):
        return "yes" if value else ""
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return f"{value:,.0f}" if 1e3 <= abs(float(value)) < 1e7 else f"{value:.4g}"
    return str(value)
