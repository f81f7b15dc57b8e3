"""Numbers, booleans and missing values in text cells."""

import re
from collections import Counter
from collections.abc import Sequence

import pandas as pd

from jaxsel.data.identifiers import normalize_label
from jaxsel.data.options import NUMERIC_TEXT, format_option
from jaxsel.errors import InputError

# pandas' own list also has "None", which is a common level of a clinical factor.
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "."]
DECIMAL_MARKS = {"point": ".", "comma": ","}

_NUMBER = r"[-+]?((\d+(P\d*)?|P\d+)([eE][-+]?\d+)?|[1-9]\d{0,2}([G '’]\d{3})+(P\d+)?)"
_PATTERNS = {
    mark: re.compile(_NUMBER.replace("P", re.escape(mark)).replace("G", group_mark))
    for mark, group_mark in (".,", ",.")
}
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_AMBIGUITY = f"whose point may separate thousands or decimals. Set {format_option('decimal')}."
_TO_ASCII = str.maketrans("−–\xa0\u202f", "--  ")


def _find_valid_marks(cell: str) -> str:
    """Return the decimal marks under which a cell is a number: none, one or both."""
    cell = cell.translate(_TO_ASCII)
    return "".join([mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)])


def count_numbers(cells: Sequence[str]) -> int:
    """Count the cells that are numbers under either decimal mark."""
    return sum(bool(_find_valid_marks(cell)) for cell in cells)


def find_decimal_mark(columns: list[tuple[str, ...]], separator: str, options: dict) -> str | None:
    """Return the decimal mark that is stated, or that a sample of cells proves, or None."""
    if "decimal" in options:
        return DECIMAL_MARKS[options["decimal"]]
    cells = set[str]().union(*columns)
    counts = Counter(map(_find_valid_marks, cells))
    if counts["."] >= max(counts[","], 1):
        return "."
    dotted = {cell for cell in cells if "." in cell and _AMBIGUOUS.fullmatch(cell)}
    # Numbers with three fixed decimals never stand beside integers, but 1.277 may beside 987.
    is_mixed = any(dotted.intersection(x) and any(map(str.isdecimal, x)) for x in columns)
    if counts[","] and (separator != "," or is_mixed or not dotted):
        return ","
    if dotted and (separator == ";" or (is_mixed and separator != ",")):
        raise InputError(f"The table holds {min(dotted)!r}, {_AMBIGUITY}")
    return None


def parse_text_columns(
    table: pd.DataFrame, as_text: Sequence[str], options: dict, mark: str | None = None
) -> pd.DataFrame:
    """Strip text and mask missing values. Convert booleans and numbers, except ``as_text``."""
    table, mark = table.copy(deep=False), DECIMAL_MARKS.get(options.get("decimal", ""), mark)
    text_names = []
    for index in [i for i, x in enumerate(table.dtypes) if x.kind == "O" and x.name != "category"]:
        name, (codes, distinct) = table.columns[index], pd.factorize(table.iloc[:, index])
        cells = pd.Series([str(cell).strip() for cell in distinct.tolist()], dtype=object)
        cells = cells[~cells.isin([*MISSING, *options.get("missing", ())])]
        if name not in as_text:
            cells = _convert_cells(_rewrite_numbers(cells, mark, "decimal" in options, name))
        table.isetitem(index, cells.reindex(codes).array)
        text_names += [name] * (cells.dtype == object)
    table.attrs = table.attrs | {NUMERIC_TEXT: text_names[:1000]}
    # Copying merges the columns into blocks, which later steps handle faster. pandas 2 has them.
    return table if pd.__version__.startswith("2.") else table.copy()


def _convert_cells(cells: pd.Series) -> pd.Series:
    """Convert booleans, and numbers unless that drops leading zeros or merges 1.1 with 1.10."""
    if len(cells) and all(cell.lower() in ("true", "false") for cell in cells):
        return (cells.str.lower() == "true").astype("boolean")
    if (numbers := pd.to_numeric(cells, "coerce")).hasnans:
        return cells
    count = numbers.nunique()
    is_merged = count < len(cells) and count < len(set(map(normalize_label, cells)))
    if is_merged or re.search(r"^0\d", "\n".join(cells), re.M):
        return cells
    # to_numeric counts a fraction's leading zeros among its 17 digits.
    return cells.astype(float) if numbers.dtype.kind == "f" else numbers


def _rewrite_numbers(cells: pd.Series, mark: str | None, is_stated: bool, name: str) -> pd.Series:
    """Rewrite numbers with a decimal point. Other text stays, for a later error to name."""
    if mark != "," and not re.search("[,−– '’\xa0\u202f]", "".join(cells)):
        return cells
    decimal, group = ",." if mark == "," else ".,"
    marks = {cell: _find_valid_marks(cell) for cell in cells}
    numbers = {cell for cell, valid in marks.items() if decimal in valid}
    grouped = {cell for cell in numbers if group in cell}
    ambiguous = {cell for cell in grouped if group in marks[cell]}
    # 1,277 is grouped if the column has 1,234.5 too, or consists of integers such as 987 and 2,100.
    is_count = bool(mark) and len(ambiguous) > 1 and not any(decimal in cell for cell in numbers)
    is_count &= any(len(cell) == 3 for cell in numbers)
    if group in marks.values():
        numbers -= ambiguous
    elif ambiguous and not (is_stated or grouped > ambiguous or is_count):
        if group == ".":
            raise InputError(f"Column {name!r} holds {min(ambiguous)!r}, {_AMBIGUITY}")
        numbers -= ambiguous
    table = str.maketrans(f"−–{decimal}", "--.", f"{group} '’\xa0\u202f")
    return cells.map(lambda cell: cell.translate(table) if cell in numbers else cell)
