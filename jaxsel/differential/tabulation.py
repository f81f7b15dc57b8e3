"""From all markers' contrasts to moderated tests and false discovery rates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from jaxsel.differential.contrasts import Contrasts
from jaxsel.differential.moderation import moderate_variances
from jaxsel.screening.multiplicity import adjust_benjamini_hochberg

# Detection counts towards the selection once some marker differs in it at this FDR. Otherwise
# values that are missing at random would double every p-value.
DETECTION_FDR = 0.01


class Table(NamedTuple):
    """Named arrays ``(hypotheses, markers)``, and the prior's degrees of freedom by hypothesis."""

    columns: dict[str, np.ndarray]
    prior_df: list[float]


def tabulate_coefficients(
    contrasts: Contrasts, detection: np.ndarray | None, is_moderated: bool
) -> Table:
    """Return the t tests."""
    contrasts, prior_df = _moderate(contrasts) if is_moderated else (contrasts, [])
    estimate, variance, _, df = contrasts
    p_values = fdtrc(1, df, estimate**2 / variance)
    columns = {"estimate": estimate, "std_error": np.sqrt(variance), "df": df}
    return Table(columns | _adjust(p_values, detection), prior_df)


def tabulate_terms(
    terms: Sequence[Contrasts], detection: np.ndarray | None, is_moderated: bool
) -> Table:
    """Return the F tests, with the degrees of freedom of Fai and Cornelius (1996)."""
    rows, prior_df = [], []
    for contrasts in terms:
        if is_moderated:
            contrasts, values = _moderate(contrasts)
            prior_df.append(min(values))
        estimate, variance, _, df = contrasts
        count = np.isfinite(df).sum(axis=0).astype(float)
        count[count == 0] = np.nan
        smallest, largest = np.fmin.reduce(df), np.fmax.reduce(df)
        combined = np.where(smallest > 2, 2 + count / np.nansum(1 / (df - 2), axis=0), 2)
        denominator_df = np.where(largest - smallest > 1e-8, combined, smallest)
        rows.append([np.nansum(estimate**2 / variance, axis=0) / count, count, denominator_df])
    statistic, numerator_df, denominator_df = np.swapaxes(rows, 0, 1)
    p_values = fdtrc(numerator_df, denominator_df, statistic)
    columns = {"statistic": statistic, "num_df": numerator_df, "df": denominator_df}
    return Table(columns | _adjust(p_values, detection), prior_df)


def _moderate(contrasts: Contrasts) -> tuple[Contrasts, list[float]]:
    """Give each contrast its own prior, since those between and within subjects differ."""
    scales = contrasts.variance / contrasts.unscaled
    scales, df, prior_df = zip(*map(moderate_variances, scales, contrasts.df), strict=True)
    return contrasts._replace(variance=scales * contrasts.unscaled, df=np.array(df)), list(prior_df)


def _adjust(p_values: np.ndarray, detection: np.ndarray | None) -> dict[str, np.ndarray]:
    """Adjust each hypothesis across the markers, for a difference in abundance or in detection."""
    columns, combined = {"p_value": p_values}, p_values.copy()
    if detection is not None:
        columns["p_detection"] = detection
        for row, other in zip(combined, detection, strict=True):
            if (adjust_benjamini_hochberg(other) <= DETECTION_FDR).any():
                test_count = np.isfinite([row, other]).sum(axis=0)
                row[:] = np.minimum(test_count * np.fmin(row, other), 1)
    return columns | {"p_bh": np.array([adjust_benjamini_hochberg(row) for row in combined])}
