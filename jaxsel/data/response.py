"""Encoding a response, after checking that it suits the model's family."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.columns import describe_row, parse_numbers
from jaxsel.data.identifiers import normalize_label, normalize_labels
from jaxsel.errors import InputError, check_choice, format_name_list

COUNT_FAMILIES = ("poisson", "negative_binomial")
FAMILIES = ("gaussian", "binomial", *COUNT_FAMILIES)
# The only labels, of the control and the case, that cannot be mistaken.
KNOWN_CLASSES = [("0", "1"), ("false", "true"), ("no", "yes"), ("control", "case")]
# A count that was recovered from a rate or a logarithm has a relative rounding error below this.
COUNT_TOLERANCE = 1e-9


def encode_response(
    column: pd.Series, family: str | None, case: Any = None
) -> tuple[np.ndarray, list[str] | None]:
    """Return a complete response as numbers and, if it is binomial, its two classes.

    A binomial response is 1 for ``case`` and else 0. ``family=None`` is Gaussian, except that it
    refuses a response with two values.
    """
    if family is not None:
        check_choice("family", family, FAMILIES)
    if family == "binomial":
        classes = find_classes(column, case)
        return (normalize_labels(column) == classes[1]).to_numpy(float), classes
    if case is not None:
        raise InputError("`case` names a class of the response. Use it with family='binomial'.")
    if family is None:
        _check_not_binary(column)
    values = parse_numbers(column.to_frame(), [str(column.name)])[:, 0]
    return _encode_counts(column, values, family) if family in COUNT_FAMILIES else values, None


def find_classes(column: pd.Series, case: Any = None) -> list[str]:
    """Return the control's label and the case's, which ``case`` names unless it is obvious."""
    labels = normalize_labels(column)
    if len(counts := labels.value_counts()) != 2:
        details = ", ".join(f"{label!r} in {count:,}" for label, count in counts.head(6).items())
        remedy = "Add rows of the other class"
        if len(counts) > 2:
            row = describe_row(column.index, labels == counts.index[-1])
            remedy = f"The rarest is in {row}. Recode it, or keep the rows of two classes"
        raise InputError(
            f"The response {column.name!r} must have exactly two classes, cases and controls, but "
            f"has {len(counts):,} in the rows used ({details}). {remedy}."
        )
    classes = sorted(counts.index)
    by_key = {label.casefold(): label for label in classes}
    if case is None:
        case = next((by_key[pair[1]] for pair in KNOWN_CLASSES if {*pair} == {*by_key}), None)
    elif normalize_label(case) not in classes:
        case = by_key.get(str(case).casefold(), case)
    if case is None or normalize_label(case) not in classes:
        problem = "No `case` is given for" if case is None else f"case={case!r} is no class of"
        raise InputError(
            f"{problem} the response {column.name!r}. Set case (--case) to the class to model, "
            f"one of {format_name_list(classes)}."
        )
    return sorted(classes, key=normalize_label(case).__eq__)


def _check_not_binary(column: pd.Series) -> None:
    # Formatting every value of a continuous response would cost more than reading it.
    if column.dtype.kind in "fiu" and column.nunique() > 2:
        return
    if len(labels := sorted(set(normalize_labels(column).dropna()))) == 2:
        raise InputError(
            f"The response {column.name!r} has only the two values {format_name_list(labels)}. Set "
            "family='binomial' (--family binomial) to model the probability of one of them, or "
            "family='gaussian' to treat a numeric response as continuous."
        )


def _encode_counts(column: pd.Series, values: np.ndarray, family: str | None) -> np.ndarray:
    counts = values.round()
    is_fractional = np.abs(values - counts) > COUNT_TOLERANCE * np.maximum(counts, 1)
    for fault, mask, remedy in (
        ("negative", values < -COUNT_TOLERANCE, "Correct it, or mark it as missing"),
        ("fractional", is_fractional, "For a rate, give the count, and the exposure as `offset`"),
    ):
        if mask.any():
            raise InputError(
                f"The response {column.name!r} is {fault} in {describe_row(column.index, mask)} "
                f"({values[mask][0]:.10g}), but family={family!r} needs counts: 0, 1, 2 and so "
                f"on. {remedy}."
            )
    if not np.ptp(counts):
        raise InputError(
            f"The response {column.name!r} is {counts[0]:g} in every row used, so no rate ratio "
            "can be estimated. Check the column."
        )
    return np.abs(counts)
