"""Finding the table in delimited text. Every line is parsed, counted or refused."""

import csv
import io
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import compress, islice, zip_longest

import numpy as np
import pandas as pd

from jaxsel.data.names import check_distinct, match_column_names, normalize_name
from jaxsel.data.options import NOTES, format_option
from jaxsel.data.platforms.headers import find_platform
from jaxsel.data.platforms.olink_wide import is_olink_wide, melt_olink_wide
from jaxsel.data.value_parsing import MISSING, count_numbers, find_decimal_mark, parse_text_columns
from jaxsel.errors import InputError

SAMPLE_SIZE = 100
# A platform's header is sought in this many leading rows.
MAX_PLATFORM_HEADER_ROWS = 10
# Placeholders for a separator and a line break inside quotes, so that each line is one row.
QUOTED_SEPARATOR, QUOTED_NEWLINE = "\1", "\2"
_MEASUREMENT = re.compile(r"\d[.,](\d{3}|\d+[eE])")


def parse_table(
    text: str, as_text: Sequence[str], names: Sequence[str], options: dict, separator: str = ""
) -> pd.DataFrame:
    """Return the table, with the columns ``as_text`` as written and notes on skipped lines."""
    text = re.sub("\r\n?", "\n", text) if "\r" in text else text
    separator = separator or _find_separator(text)
    is_literal = options.get("quotes") == "literal" or '"' not in text
    lines = ["", *(text if is_literal else _mask_quoted(text, separator)).split("\n")]
    padding = f'{separator} \t"'
    numbers = [number for number, line in enumerate(lines) if line.strip(padding)]

    def split_cells(number: int) -> list[str]:
        cells = lines[number].split(separator, SAMPLE_SIZE)[:SAMPLE_SIZE]
        return [cell.strip(' \t"').replace(QUOTED_SEPARATOR, separator) for cell in cells]

    if (start := bisect_left(numbers, options.get("header", 0))) == len(numbers):
        raise InputError("The file is empty from its header on. Check that it is the right one.")
    head = list(map(split_cells, numbers[: start + SAMPLE_SIZE]))
    dialect: dict = {"delimiter": separator, "skipinitialspace": True}
    dialect["quoting"] = csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL
    if not options.keys() & {"header", "platform"} and is_olink_wide(
        head[:MAX_PLATFORM_HEADER_ROWS]
    ):
        records = csv.reader((_unmask_quoted(lines[n], separator) for n in numbers), **dialect)
        return melt_olink_wide([list(map(str.strip, x)) for x in records], separator, options)
    start = start if "header" in options else _find_header(head, names)
    unit_count = _count_unit_rows(head[start + 1 :])
    header_line, body = lines[numbers[start]], numbers[start + 1 + unit_count :]
    width = header_line.rstrip(separator).count(separator) + 1
    while body and _is_footnote(split_cells(body[-1]), min(width, SAMPLE_SIZE)):
        body.pop()
    rows = [lines[number] for number in body]
    for number, line in enumerate(() if is_literal or "quotes" in options else lines):
        if QUOTED_NEWLINE in line and line.count(QUOTED_SEPARATOR) >= width - 1:
            raise InputError(
                f"A quote in line {number} encloses further lines that may be rows. Remove the "
                f"stray quote, or set {format_option('quotes')}."
            )
    header = next(csv.reader([_unmask_quoted(header_line, separator)], **dialect))
    header = match_column_names([" ".join(name.split()) for name in header], names)
    # R's write.table quotes its names, and gives none to the distinct row labels. Nor can the first
    # name be theirs if it is a sample or a marker, in a table without its key.
    lacks_key = bool(as_text) and set(as_text).isdisjoint(header) and header[0] in names
    first_cells = (row[: row.find(separator)] for row in rows)
    if (header_line[-1] == '"' or lacks_key) and len(set(first_cells)) == len(rows):
        options = {"unnamed_column": "first"} | options
    header = _align_header(header, lines, body, separator, options)

    dotted = (n for n in body if "." in lines[n] and re.search(r"\.\d{3}", lines[n]))
    sample = map(split_cells, [*body[:SAMPLE_SIZE], *islice(dotted, SAMPLE_SIZE)])
    columns = dict(zip(header, zip_longest(*sample, fillvalue=""), strict=False))
    values = [cells for name, cells in columns.items() if name not in as_text]
    mark = find_decimal_mark(values, separator, options)
    # Until roles are known, any of the leading columns may hold identifiers.
    unknown_count = 0 if names else min(20, 10**5 // (len(rows) + 1))
    unknown = {*header[: SAMPLE_SIZE if "*" in as_text else unknown_count]}.difference(names)
    unparsed = {*unknown, *as_text}
    if "sample" in options or find_platform(header):
        # Such a table is long, and any column but a measured one may become a sample's label.
        labels = (x for x, cells in columns.items() if not _MEASUREMENT.search(" ".join(cells)))
        unparsed = {*labels, *as_text, *options.get("sample", header[:2])}
    content = _unmask_quoted("\n".join(rows), separator).encode()
    # The fast parser counts a fraction's leading zeros among its 17 digits.
    is_tiny = re.search(rb"0000(?<=[.,]0000)(?<![1-9].0000)(?<!\d0.0000)\d{13}", content)
    # `converters` costs a call for each of those cells, and `dtype` a Series for every column.
    keyword, text_type = ("dtype", object) if len(rows) > len(header) else ("converters", str)
    text_argument: dict = {keyword: dict.fromkeys(unparsed.intersection(header), text_type)}
    table = pd.read_csv(
        io.BytesIO(content),
        names=header,
        index_col=False,
        decimal=mark or ".",
        float_precision="round_trip" if is_tiny else None,
        keep_default_na=False,
        na_values=[*MISSING, *options.get("missing", ())],
        low_memory=False,
        **text_argument,
        **dialect,
    )
    table = parse_text_columns(table, as_text, options, mark)
    skipped = {
        "line(s) above the header": start,
        "line(s) of units or annotations below the header": unit_count,
        "empty row(s)": len(lines) - lines.count("") - len(numbers),
        "line(s) below the table": len(numbers) - start - 1 - unit_count - len(rows),
    }
    table.attrs[NOTES] = [f"Skipped {count:,} {kind}." for kind, count in skipped.items() if count]
    return table


def _find_separator(text: str) -> str:
    """Return the separator that gives the most lines the same number of cells."""
    lines = re.sub('"[^"]*"', "", text[:1_000_000]).split("\n")[:SAMPLE_SIZE]
    scores = {}
    # R's write.table separates by spaces. In a tie, commas are more likely to be inside cells.
    for separator in "\t;,|" + " " * bool(re.match('"[^"]*" "', text)):
        counts = Counter(line.count(separator) for line in lines if separator in line)
        scores[separator] = max(((n, width) for width, n in counts.items()), default=(0, 0))
    if any(map(str.strip, lines)) and not any(max(scores.values())):
        raise InputError("The file is a single column. Save it with commas, semicolons or tabs.")
    return max(scores, key=scores.__getitem__)


def _mask_quoted(text: str, separator: str) -> str:
    boundary = f"{separator}\n"
    opening = f'"(?:(?<![^{boundary}]")|(?<=[{boundary}] "))'
    pattern = f'{opening}(?:[^"{boundary}]++|"")*+[{boundary}](?:[^"]++|"")*+"?'
    table = str.maketrans(boundary, QUOTED_SEPARATOR + QUOTED_NEWLINE)
    return re.sub(pattern, lambda match: match[0].translate(table), text)


def _unmask_quoted(text: str, separator: str) -> str:
    return text.replace(QUOTED_SEPARATOR, separator).replace(QUOTED_NEWLINE, "\n")


def _find_header(rows: list[list[str]], names: Sequence[str]) -> int:
    """Return the first row with the most requested names, or else the fullest above the data."""
    # A long table's data rows hold the names of samples and markers, which are requested too.
    for index, row in enumerate(rows[:MAX_PLATFORM_HEADER_ROWS]):
        if find_platform(row):
            return index
    requested = {normalize_name(x) for x in names[:SAMPLE_SIZE] if not count_numbers([x])}
    counts = [len(requested.intersection(map(normalize_name, row))) for row in rows]
    best = counts.index(max(counts))
    # One name among numbers may be the label of a marker's row.
    if counts[best] > min(1, count_numbers(rows[best])):
        return best
    # A header may leave its first cell empty.
    filled = [1 + sum(cell not in MISSING for cell in row[1:]) for row in rows]
    start = next(i for i, n in enumerate(filled) if 2 * n > sorted(filled)[3 * len(rows) // 4])
    stop = next((i for i in range(start + 1, len(rows)) if count_numbers(rows[i])), start + 1)
    return max(range(start, stop), key=filled.__getitem__)


def _count_unit_rows(rows: list[list[str]]) -> int:
    """Count the leading rows that have words above numbers, and no label or value of a data row."""
    stop = next((index for index, row in enumerate(rows) if count_numbers(row)), 0)
    for index, row in enumerate(rows[:stop]):
        columns = zip(row, zip_longest(*rows[stop:], fillvalue=""), strict=False)
        pairs = [(cell, below) for cell, below in columns if cell not in MISSING]
        is_data = re.search(r"\d", row[0]) or any(x in below or x[0] in "<>" for x, below in pairs)
        if is_data or not any(2 * count_numbers(below) > len(below) for _, below in pairs):
            return index
    return stop


def _is_footnote(cells: list[str], width: int) -> bool:
    filled = list(filter(None, cells))
    is_prose = ": " in cells[0] or (len(filled) == 1 and " " in filled[0] and width > 2)
    return not count_numbers(cells) and (len(cells) < width or is_prose)


def _align_header(
    header: list[str], lines: list[str], body: list[int], separator: str, options: dict
) -> list[str]:
    """Return a name for each cell of the widest row, or raise if cells may have shifted."""
    widths = np.array([lines[number].count(separator) + 1 for number in body], int)
    named_count = max((index for index, name in enumerate(header, 1) if name), default=0)
    stripped = {n: lines[n].rstrip(f'{separator} "') for n in compress(body, widths > len(header))}
    long_rows = [n for n, line in stripped.items() if line.count(separator) >= len(header)]
    short_rows = [] if "short_rows" in options else list(compress(body, widths < named_count))
    is_one_short = bool(long_rows and (widths == len(header) + 1).all())
    position = options.get("unnamed_column")
    for number in long_rows[: not (is_one_short and position)] or short_rows[:1]:
        width = lines[number].count(separator) + 1
        option = "short_rows" if not long_rows else "unnamed_column" if is_one_short else "quotes"
        raise InputError(
            f"The header names {len(header):,} columns, but line {number} has {width:,}, "
            "so cells may have shifted. Name every column, quote cells that hold the separator, "
            f"and remove stray quotes; or set {format_option(option)}."
        )
    header = [""] * (is_one_short and position == "first") + header
    header += [""] * (widths.max(initial=0) - len(header))
    header = [name or f"Unnamed: {index}" for index, name in enumerate(header)]
    check_distinct(header)
    return header
