"""Reading many responses and their covariates, and regressing each on them."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from jaxsel.data.columns import describe_row, parse_numbers
from jaxsel.data.design import ExcludedData, Schema, build_frame, find_varying_columns
from jaxsel.data.folds import assign_folds
from jaxsel.data.reading import Data, read_table
from jaxsel.data.roles import Names, Roles, find_numeric_columns, match_terms
from jaxsel.errors import InputError, format_name_list
from jaxsel.network.paths import MAX_NODES
from jaxsel.runtime.keys import derive_key

MIN_DEGREES_OF_FREEDOM = 4


@dataclass(frozen=True)
class Responses:
    """Complete rows. The schema's markers are the ``predictors``, which become components."""

    schema: Schema
    omissions: ExcludedData
    names: list[str]
    values: np.ndarray
    covariates: np.ndarray
    predictors: np.ndarray


def read_responses(
    data: Data,
    responses: Names | None,
    covariates: Names = (),
    predictors: Names | None = None,
    role: str = "response",
) -> Responses:
    """Validate a table. Rows that miss a covariate are dropped; no response may be missing."""
    table = read_table(data, names=[responses, covariates, predictors])
    covariate_terms = match_terms(table, covariates, set(), "covariate")
    assigned_names = {name for term in covariate_terms for name in term}
    predictor_terms = match_terms(table, predictors, assigned_names, "predictor")
    assigned_names.update(name for term in predictor_terms for name in term)
    if responses is None:
        names = [name for name in find_numeric_columns(table) if name not in assigned_names]
    else:
        names = [":".join(term) for term in match_terms(table, responses, assigned_names, role)]
    if conflicts := [name for name in names if name in assigned_names or name not in table.columns]:
        raise InputError(
            f"{format_name_list(conflicts)} cannot be a {role}: each must be a single column that "
            "is not also a covariate or a predictor. Give it one role."
        )
    if not 2 <= len(names) <= MAX_NODES:
        raise InputError(
            f"A network needs 2 to {MAX_NODES:,} {role}s, and there are {len(names):,}: "
            f"{format_name_list(names) or 'none'}. Name them with `{role}s`."
        )

    values = parse_numbers(table, names)
    is_complete = table[list(assigned_names)].notna().all(axis=1).to_numpy()
    if (missing := np.isnan(values) & is_complete[:, None]).any():
        affected = np.flatnonzero(missing.any(axis=0))
        raise InputError(
            f"Values are missing in the {role}(s) {format_name_list(names[i] for i in affected)} "
            f"({missing.sum():,} in all), the first in "
            f"{describe_row(table.index, missing[:, affected[0]])}. A network needs every {role} "
            "in every row: impute them, drop those rows, or leave those columns out."
        )
    frame = build_frame(
        table, Roles(names[0], None, None, tuple(covariate_terms), tuple(predictor_terms))
    )
    values = values[frame.rows]
    if not (is_varying := find_varying_columns(values)).all():
        raise InputError(
            f"The {role}(s) {format_name_list(np.array(names)[~is_varying].tolist())} are constant "
            "in the rows used, so they have no correlations. Leave them out."
        )
    unused = sorted(set(frame.omissions.unused_columns) - set(names), key=table.columns.get_loc)
    omissions = frame.omissions._replace(unused_columns=unused)
    encoded = np.empty((frame.rows.size, 0))
    if predictor_terms:
        encoded = frame.schema.encode(table.iloc[frame.rows], frame.schema.markers)
    return Responses(frame.schema, omissions, names, values, frame.covariates, encoded)


@dataclass(frozen=True)
class Regressions:
    """Each response's own least squares, with the design and the responses centred.

    ``inverse_gram`` is the inverse of the design's cross-products. ``rows`` are the residuals
    rotated to as many rows as they have degrees of freedom. If the errors are normal, those are
    independent of each other and of the slopes.
    """

    design: np.ndarray
    inverse_gram: np.ndarray
    slopes: np.ndarray
    rows: np.ndarray
    covariate_means: np.ndarray
    response_means: np.ndarray

    @cached_property
    def response_sds(self) -> np.ndarray:
        """Each response's SD."""
        squares = ((self.design @ self.slopes) ** 2).sum(axis=0) + (self.rows**2).sum(axis=0)
        return np.sqrt(squares / (len(self.design) - 1))

    @property
    def standardized_slopes(self) -> np.ndarray:
        """The slopes in SDs of the response for each SD of the covariate."""
        return self.slopes * self.design.std(axis=0, ddof=1)[:, None] / self.response_sds


def regress_each(responses: Responses, covariates: np.ndarray, seed: int) -> Regressions:
    """Fit, and rotate the residuals in a way that ignores the order of rows and of columns."""
    values, names = responses.values, responses.names
    row_count, term_count = len(values), covariates.shape[1] + 1
    if row_count - term_count < MIN_DEGREES_OF_FREEDOM:
        raise InputError(
            f"{row_count} complete rows are too few for the intercept and {term_count - 1} "
            f"covariate columns: {term_count + MIN_DEGREES_OF_FREEDOM} are needed. Use fewer "
            "covariates, or give many as `predictors`, to be replaced by principal components."
        )
    covariate_means, response_means = covariates.mean(axis=0), values.mean(axis=0)
    design, centred = covariates - covariate_means, values - response_means
    norms = np.linalg.norm(design, axis=0)
    basis, triangle = np.linalg.qr(design / norms)
    if (abs(triangle.diagonal()) < 1e-6).any():
        raise InputError(
            "A principal component is collinear with the covariates. Use fewer `components`, or "
            "remove the covariates that the predictors determine."
        )
    inverse = np.linalg.inv(triangle) / norms[:, None]
    residuals = centred - basis @ (projections := basis.T @ centred)
    residual_norms = np.linalg.norm(residuals, axis=0)
    if (is_determined := residual_norms < 1e-8 * np.linalg.norm(centred, axis=0)).any():
        raise InputError(
            f"{format_name_list(np.array(names)[is_determined].tolist())} is a linear function of "
            "the covariates, so its residual variance is 0. Remove it, or those covariates."
        )

    order = _compute_canonical_order(residuals / residual_norms, basis, covariates)
    span = np.column_stack([np.full(row_count, row_count**-0.5), basis[order]])
    noise = np.random.default_rng(derive_key(seed, "rotation")).standard_normal(span.shape)
    # Projected noise spans the design too, but is the same however the covariates are coded.
    span = span @ (span.T @ noise)
    rows = _apply_reflections(span, residuals[order])[term_count:]
    return Regressions(
        design=design,
        inverse_gram=inverse @ inverse.T,
        slopes=inverse @ projections,
        rows=rows,
        covariate_means=covariate_means,
        response_means=response_means,
    )


def assign_row_folds(row_count: int, folds: int, seed: int) -> np.ndarray:
    """Return each row's fold. There are at most as many folds as rows."""
    return assign_folds(np.zeros(row_count), min(folds, row_count), derive_key(seed, "folds"))


def get_training_rows(rows: np.ndarray, fold_labels: np.ndarray) -> dict[Hashable, np.ndarray]:
    """Return the rows outside each fold, under a key for ``request_paths``."""
    count = fold_labels.max() + 1
    return {("fold", index, count): rows[fold_labels != index] for index in range(count)}


def _compute_canonical_order(
    normalized: np.ndarray, basis: np.ndarray, covariates: np.ndarray
) -> np.ndarray:
    """Order rows by their contents. The sine makes the order independent of their norms."""
    sums = normalized.sum(axis=1)
    keys = (normalized**2).sum(axis=1) + sums**2 + (basis**2).sum(axis=1)
    # Discrete rows often tie in that, but not in how they resemble the other rows.
    for _ in range(3):
        keys /= keys.sum() / keys.size
        similarity = normalized @ (np.sin(3 * keys) @ normalized)
        keys += similarity / (1 + np.abs(similarity).max()) + 1
    return np.lexsort([sums.round(8), *covariates.T, np.sin(1e3 * keys).round(6)])


def _apply_reflections(span: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Apply the Householder reflections that move ``span`` into the first rows."""
    reflectors, scales, *_ = lapack.dgeqrf(span)
    # The transpose has LAPACK's memory layout, and needs one row of workspace.
    return lapack.dormqr("R", "N", reflectors, scales, values.T, values.shape[1])[0].T
