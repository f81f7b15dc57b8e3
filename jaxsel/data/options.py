"""The options that resolve ambiguous input, and the keys of a table's ``attrs``."""

from typing import Any, Self

from jaxsel.errors import check_choice, check_integer

NOTES = "jaxsel_notes"  # Counts for the report; never a cell, an identifier or a line.
ANNOTATIONS = "jaxsel_annotations"  # Columns that are not default markers.
NUMERIC_TEXT = "jaxsel_numeric_text"  # Columns that may be text only so that 007 is not 7.
OPTIONS = "jaxsel_options"
LAYOUT = "jaxsel_layout"  # The `sample`, `marker` and `value` of a table converted to samples.
LIMITS = "jaxsel_limits"  # Its `DetectionLimits`.

CHOICES = {
    "decimal": ("point", "comma"),
    "date_format": ("ymd", "dmy", "mdy", "ym", "yw", "excel", "number"),
    "unnamed_column": ("first", "last"),
    "quotes": ("literal", "multiline"),
    "short_rows": ("pad",),
    "summary_rows": ("keep",),
    "identifiers": ("exact",),
    "platform": ("none",),
    "repeats": ("mean",),
    "below_lod": ("missing",),
}
# The options of the conversion to one row per sample, which happens once.
LAYOUT_OPTIONS = {"sample", "marker", "value", "platform", "repeats", "below_lod"}


class DetectionLimits(dict[str, float]):
    """The limit, or NaN if unknown, of each marker whose missing values were not detected."""

    def __deepcopy__(self, memo: Any) -> Self:
        # pandas would copy every entry for each slice of a table.
        return self


def parse_option(name: str, value: Any) -> Any:
    """Validate an option's value, which is text if it comes from a path."""
    others = ["header", "missing", "factors", "sample", "marker", "value"]
    check_choice("read option", name, [*CHOICES, *others])
    if name in CHOICES:
        check_choice(name, value, CHOICES[name])
    elif name in ("marker", "value"):
        value = str(value)
    elif name == "header":
        check_integer(name, value := int(value) if str(value).isdecimal() else value, 1)
    else:
        value = list(map(str, value)) if isinstance(value, list | tuple) else str(value).split(",")
    return value


def format_option(name: str, *values: str) -> str:
    """Describe an option's values and both syntaxes, for an error message."""
    first, *_ = values = values or CHOICES[name]
    examples = f"'FILE::{name}={first}' or read_table(data, {name}={first!r})"
    return f"{name}={' or '.join(values)} (as in {examples})"
