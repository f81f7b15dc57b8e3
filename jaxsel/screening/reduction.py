"""Finding, once for all markers, the geometry of the covariates and the response."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.data.design import Frame
from jaxsel_kernels.screening.columns import SharedColumns
from jaxsel_kernels.screening.intercepts import Reduction

# Columns have norm 1, so a smaller singular value is rounding error.
RANK_TOLERANCE = 1e-9
# A response with less of its residual variance within subject counts as constant there.
MIN_WITHIN_FRACTION = 1e-7


def build_shared_columns(
    frame: Frame, used: Bool[np.ndarray, "*sets rows"], is_grouped: bool
) -> tuple[SharedColumns, Any]:
    """Orthogonalize the covariates and the response on the rows that are ``used``.

    Also return the response's residual root mean square. Unless ``is_grouped``, each row is a
    subject.
    """
    subjects = frame.subjects if is_grouped else np.arange(frame.rows.size)
    scale = np.sqrt(used.sum(axis=-1))
    basis = compute_centred_basis(frame.covariates, used)
    response = _centre_columns(frame.response[None], used).mT
    response = (response - basis @ (basis.mT @ response))[..., 0]
    response_scale = np.linalg.norm(response, axis=-1) / scale
    arrays: dict[str, Any] = {
        "used": 1.0 * used,
        "subjects": np.broadcast_to(subjects, used.shape),
        "covariates": np.concatenate([used[..., None], scale[..., None, None] * basis], axis=-1),
        "response": response / response_scale[..., None],
    }
    visits = np.bincount(subjects)
    columns = SharedColumns(**arrays, subject_count=visits.size, max_visits=int(visits.max()))
    return columns, response_scale


def compute_centred_basis(
    columns: Float[np.ndarray, "rows k"], used: Bool[np.ndarray, "*sets rows"]
) -> Float[np.ndarray, "*sets rows k"]:
    """Return an orthonormal basis of the columns, centred on the rows that are ``used`` and zero
    on the others. Zero columns pad it to the same width."""
    normalized, _ = _normalize_columns(_centre_columns(columns.T, used))
    return _compute_basis(normalized.mT, columns.shape[1]) * used[..., None]


def centre_within_subject(
    frame: Frame, columns: Float[np.ndarray, "rows *k"]
) -> Float[np.ndarray, "rows *k"]:
    """Subtract each subject's mean from their rows."""
    visits = np.bincount(frame.subjects)
    sums = np.add.reduceat(columns, np.cumsum(visits) - visits)
    return columns - (sums.T / visits).T[frame.subjects]


def is_constant_within_subject(frame: Frame) -> bool:
    """Tell whether subjects have repeated rows that, given the covariates, do not differ."""
    visits = np.bincount(frame.subjects)
    if visits.max() == 1:
        return False
    # A response that varies within subject, as nearly all do, needs only this regression.
    table = centre_within_subject(frame, np.column_stack([frame.covariates, frame.response]))
    limit = MIN_WITHIN_FRACTION * frame.rows.size * frame.response.var()
    if np.linalg.qr(table).R[-1, -1] ** 2 > limit:
        return False
    data, _ = build_shared_columns(frame, np.ones(frame.rows.size, bool), is_grouped=True)
    table = np.column_stack([data.covariates, data.response]) / frame.rows.size**0.5
    table = centre_within_subject(frame, table)
    basis = _compute_basis(table[:, :-1], table.shape[1])
    residual = table[:, -1] - basis @ (basis.T @ table[:, -1])
    within_df = frame.rows.size - visits.size - basis.any(axis=0).sum()
    # If the covariates use every degree of freedom within subject, they fit any response there.
    remainder = residual if within_df > 0 else table[:, -1]
    return bool(remainder @ remainder < MIN_WITHIN_FRACTION)


def reduce_frame(
    frame: Frame, used: Bool[np.ndarray, "*sets rows"], is_grouped: bool
) -> tuple[Reduction, Any]:
    """Reduce the rows that are ``used``, to arrays whose shapes do not depend on which they are.

    The response is divided by its norm, which is also returned. Unless ``is_grouped``, each row is
    a subject. A subject's rows are all used or all unused.
    """
    subjects = frame.subjects if is_grouped else np.arange(frame.rows.size)
    total_visits = np.bincount(subjects)
    starts = np.cumsum(total_visits) - total_visits
    visits = total_visits * used[..., starts]
    centred = _centre_columns(np.vstack([frame.covariates.T, frame.response]), used)
    table, norms = _normalize_columns(np.concatenate([used[..., None, :], centred], axis=-2))
    means, width = np.add.reduceat(table, starts, axis=-1) / total_visits, table.shape[-2]

    sizes, subject_counts = np.unique(total_visits, return_counts=True)
    parts = [_compute_basis((table - means[..., subjects]).mT, width)]
    for size, subject_count in zip(sizes, subject_counts, strict=True):
        members = total_visits == size
        vectors = np.zeros((*visits.shape, min(subject_count, width)))
        stratum_means = means[..., members].mT * size**0.5
        vectors[..., members, :] = _compute_basis(stratum_means, vectors.shape[-1]) / size**0.5
        parts.append(vectors.take(subjects, axis=-2))
    basis, sizes = np.concatenate(parts, axis=-1) * used[..., None], np.append(0, sizes)
    is_nonzero = np.einsum("...rb,...rb->...b", basis, basis) > 0.5
    strata = np.repeat(np.eye(sizes.size), [part.shape[-1] for part in parts], axis=0)
    strata = strata * is_nonzero[..., None]

    coordinates = table @ basis
    spanned = _compute_basis(coordinates[..., :-1, :].mT, width - 1)
    projector = is_nonzero[..., None] * np.eye(basis.shape[-1]) - spanned @ spanned.mT
    # Adding 1 separates the eigenvectors that are orthogonal to the covariates from the others.
    values, vectors = np.linalg.eigh(projector * (strata @ sizes + 1)[..., None, :] @ projector)
    is_residual = values > 0.5
    rotation = vectors * is_residual[..., None, :]

    subject_strata = (visits[..., None] == sizes) & (sizes > 0)
    dimensions = subject_strata.sum(axis=-2)
    dimensions[..., 0] = used.sum(axis=-1) - dimensions.sum(axis=-1)
    sizes = np.broadcast_to(sizes, dimensions.shape)
    arrays = {
        "used": used,
        "visits": visits,
        "subject_strata": subject_strata,
        "sizes": sizes,
        "basis": basis,
        "basis_strata": strata,
        "rotation": rotation,
        "spectrum": np.concatenate([np.maximum(values - 1, 0), sizes], axis=-1),
        "counts": np.concatenate([is_residual, dimensions - strata.sum(axis=-2)], axis=-1),
        "response": np.append((coordinates @ rotation)[..., -1, :], 0 * sizes, axis=-1),
        "covariates": table[..., :-1, :].mT,
    }
    numbers: dict[str, Any] = {name: np.asarray(array, float) for name, array in arrays.items()}
    numbers["subjects"] = np.broadcast_to(subjects, used.shape)
    return Reduction(**numbers), norms[..., -1]


def _centre_columns(
    columns: Float[np.ndarray, "k rows"], used: Bool[np.ndarray, "*sets rows"]
) -> Float[np.ndarray, "*sets k rows"]:
    """Centre on the rows that are ``used``, and set the others to 0. A constant is exactly 0."""
    weights = 1.0 * used[..., None, :]
    shifted = columns - columns.T[np.argmax(used, axis=-1)][..., None]
    return (shifted - shifted @ weights.mT / weights.sum(axis=-1, keepdims=True)) * weights


def _normalize_columns(columns: Float[np.ndarray, "*sets k rows"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns with norm 1, unless they are 0, and their original norms."""
    norms = np.sqrt(np.einsum("...r,...r->...", columns, columns))
    return columns / np.where(norms > 0, norms, 1)[..., None], norms


def _compute_basis(columns: Float[np.ndarray, "*sets rows k"], width: int) -> np.ndarray:
    """Return a basis of the columns' span, padded with zeros to a width."""
    vectors, values, _ = np.linalg.svd(columns, full_matrices=False)
    basis = np.zeros((*columns.shape[:-1], width))
    basis[..., : values.shape[-1]] = vectors * (values > RANK_TOLERANCE)[..., None, :]
    return basis
