"""Detecting coefficients that the data do not determine, in any regression."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import scipy.linalg

from jaxsel.errors import format_name_list

PROBE_COUNT = 3
# A marker is aliased if its residual SD is below this fraction of its SD.
ALIASING_TOLERANCE = 1e-6


def create_residualizer(covariates: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return the projection that removes an intercept and ``(rows, covariates)`` from columns."""
    basis = scipy.linalg.orth(_create_scaled_design(covariates))
    return lambda columns: columns - basis @ (basis.T @ columns)


def draw_residual_probes(covariates: np.ndarray) -> np.ndarray:
    """Return ``(rows, PROBE_COUNT)`` normal vectors orthogonal to an intercept and ``covariates``.

    A column's product with each is normal, with its residual sum of squares as the variance.
    """
    normals = np.random.default_rng(0).standard_normal((len(covariates), PROBE_COUNT))
    return create_residualizer(covariates)(normals)


def describe_aliased_markers(
    names: Sequence[str], probe_products: np.ndarray, centred_norms: np.ndarray
) -> str | None:
    """Name the markers that the covariates determine, from their products with the probes."""
    is_aliased = np.abs(probe_products).max(axis=1) < ALIASING_TOLERANCE * centred_norms
    if not is_aliased.any():
        return None
    return (
        f"Marker(s) {format_name_list(compress(names, is_aliased))} are linear functions of the "
        "unpenalized terms, so their effects and those terms' are not identified. Remove them "
        "from the markers."
    )


def describe_separation(
    names: Sequence[str], covariates: np.ndarray, is_case: np.ndarray
) -> str | None:
    """Name the covariates that separate the classes, completely or quasi-completely.

    They do if a nonzero linear predictor is at least 0 for every case and at most 0 for every
    control (Albert and Anderson, 1984). The one of minimum L1 norm names few covariates.
    """
    if not names:
        return None
    from scipy.optimize import linprog

    signed_design = np.where(is_case, 1, -1)[:, None] * _create_scaled_design(covariates)
    signed_design = np.unique(signed_design, axis=0)
    # The variables are the coefficients' positive and negative parts. The intercept has no cost.
    margins, costs = (
        np.hstack([signed_design, -signed_design]),
        np.tile(np.arange(len(names) + 1) > 0, 2),
    )
    solution = linprog(costs, -margins, np.zeros(len(margins)), [margins.mean(axis=0)], [1])
    if not solution.success:
        return None
    is_used = solution.x.reshape(2, -1).sum(axis=0)[1:] > 1e-9
    return (
        f"Covariate(s) {format_name_list(compress(names, is_used))} separate cases from controls "
        "in some or all rows, so the likelihood has no maximum at a finite odds ratio. Merge a "
        "level that has only one class with another, drop its rows, or remove the covariate."
    )


def _create_scaled_design(covariates: np.ndarray) -> np.ndarray:
    centred = covariates - covariates.mean(axis=0)
    scales = np.abs(centred).max(axis=0)
    return np.column_stack([np.ones(len(centred)), centred / np.where(scales > 0, scales, 1)])
