"""The part of the markers' common curve in time that the trend's spline misses.

An abrupt change is such a part. Left in the markers, its one product with the response's noise
enters every marker's score, so the tests of one study are all too liberal or all too conservative.
The curve is estimated from the markers alone, and costs the tests one degree of freedom.
"""

from collections.abc import Callable

import numpy as np

from jaxsel.data.design import Frame
from jaxsel.screening.blocks import centre_observed
from jaxsel.screening.reduction import centre_within_subject, compute_centred_basis

# The curve is estimated from this many markers at most, and is not shared among fewer than that.
MAX_MARKERS, MIN_MARKERS = 32, 10
MAX_STEP_COUNT = 30
# A step's F statistic must exceed this multiple of the log of the number of rows.
STEP_PENALTY = 3
# A step with a smaller residual sum of squares is spanned by the earlier columns.
MIN_STEP_SQUARES = 1e-6


def estimate_shared_curve(
    frame: Frame, read_markers: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """Return a step function of time that the frame's covariates lack, or None if there is none.

    It is fitted within subject to a mean of some markers, so that what distinguishes
    the subjects is never taken for a trend.
    """
    times, time_indices = np.unique(frame.times, return_inverse=True)
    visits = np.bincount(frame.subjects)
    candidates = np.flatnonzero([len(feature.parts) == 1 for feature in frame.schema.markers])
    if len(candidates) < MIN_MARKERS or visits.max() < 2:
        return None
    starts, all_rows = np.cumsum(visits) - visits, np.ones(frame.rows.size, bool)

    order = np.argsort(time_indices, kind="stable")
    ends = np.cumsum(np.bincount(time_indices))[:-1] - 1

    def multiply_steps(columns: np.ndarray) -> np.ndarray:
        """Return the products with the indicator of the rows up to each time but the last."""
        return np.cumsum(columns[order], axis=0)[ends]

    covariates = compute_centred_basis(frame.covariates, all_rows)
    vectors, values, _ = np.linalg.svd(
        centre_within_subject(frame, covariates), full_matrices=False
    )
    basis = vectors[:, values > 1e-8]
    # A subject's first k of n rows have the sum of squares k - k² / n about the subject's mean.
    ranks = np.arange(frame.rows.size) - starts[frame.subjects]
    squares = multiply_steps(1 - (2 * ranks + 1) / visits[frame.subjects])
    squares -= np.sum(multiply_steps(basis) ** 2, axis=1)
    if not (squares > MIN_STEP_SQUARES).any():
        return None

    sample = np.unique(np.linspace(0, len(candidates) - 1, MAX_MARKERS).round().astype(int))
    markers = read_markers(candidates[sample]).T
    markers = centre_observed(markers, np.isfinite(markers))
    norms = np.linalg.norm(markers, axis=1)
    markers = centre_within_subject(frame, markers.T / np.where(norms > 0, norms, 1))
    # The markers' smooth trends give their signs and weights, independently of their steps.
    smooth = compute_centred_basis(np.vander(_standardize(frame.times), 4)[:, :-1], all_rows)
    loadings = np.linalg.svd((smooth.T @ basis) @ (basis.T @ markers), full_matrices=False).Vh[0]
    profile = markers @ loadings

    residual, cuts = profile - basis @ (basis.T @ profile), list[float]()
    residual_df = frame.rows.size - visits.size - basis.shape[1]
    is_other_subject = np.diff(frame.subjects[order]) != 0
    while len(cuts) < min(MAX_STEP_COUNT, residual_df // 4):
        is_free = squares > MIN_STEP_SQUARES
        gains = multiply_steps(residual) ** 2 / np.where(is_free, squares, np.inf)
        # Steps that are not yet fitted cancel between neighbours in time. Noise does not, if the
        # neighbours are different subjects.
        earlier, later = residual[order[:-1]], residual[order[1:]]
        noise = (residual @ residual - (is_other_subject * earlier) @ later) / (
            residual_df - len(cuts)
        )
        if gains.max() <= STEP_PENALTY * np.log(frame.rows.size) * max(noise, 1e-12):
            break
        cuts.append(times[gains.argmax()])
        step = centre_within_subject(frame, 1.0 * (frame.times <= cuts[-1]))
        step -= basis @ (basis.T @ step)
        step /= np.linalg.norm(step)
        basis, residual = np.column_stack([basis, step]), residual - step * (step @ residual)
        squares -= multiply_steps(step) ** 2
    if not cuts:
        return None
    steps = 1.0 * (frame.times[:, None] <= cuts)
    design = centre_within_subject(frame, np.hstack([steps, covariates]))
    return steps @ np.linalg.lstsq(design, profile, rcond=1e-10)[0][: len(cuts)]


def _standardize(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()
