"""The model of the covariates and the best markers together, from which a screen predicts."""

import numpy as np
from scipy import optimize, special

from jaxsel.data.design import Frame
from jaxsel_kernels.screening.working_model import PRIOR_PRECISION

MAX_JOINT_MARKERS = 200
# A binary or count response supports one marker for every so many events or non-events.
EVENTS_PER_MARKER = 4


def compute_mean(family: str, predictor: np.ndarray) -> np.ndarray:
    """Return the mean of the response at the linear ``predictor``."""
    if family == "gaussian":
        return predictor
    return special.expit(predictor) if family == "binomial" else np.exp(predictor)


def limit_marker_count(frame: Frame, family: str) -> int:
    """Return the largest number of markers that the joint model may have."""
    max_count = min(MAX_JOINT_MARKERS, (frame.rows.size - frame.covariates.shape[1]) // 4)
    if family == "gaussian":
        return max_count
    event_count = int(np.count_nonzero(frame.response))
    if family == "binomial":
        event_count = min(event_count, frame.rows.size - event_count)
    return min(max_count, max(event_count // EVENTS_PER_MARKER, 1))


def fit_jointly(frame: Frame, markers: np.ndarray, family: str) -> np.ndarray:
    """Return the intercept and slopes of the covariates and ``markers``, for independent rows.

    A missing cell counts as its column's mean, since few rows may have every marker.
    """
    columns = np.column_stack([frame.covariates, markers])
    means = np.nanmean(columns, axis=0)
    centred = np.nan_to_num(columns - means)
    scales = np.where(np.ptp(centred, axis=0) > 0, centred.std(axis=0), np.inf)
    if family == "gaussian":
        intercept = frame.response.mean()
        slopes = np.linalg.lstsq(centred / scales, frame.response)[0]
    else:
        intercept, *slopes = _fit_generalized_model(frame, centred / scales, family)
    slopes = slopes / scales
    return np.append(intercept - means @ slopes, slopes)


def _fit_generalized_model(frame: Frame, columns: np.ndarray, family: str) -> np.ndarray:
    """Return the posterior mode of a logistic or Poisson regression on standardized columns."""
    design, response = np.column_stack([np.ones(len(columns)), columns]), frame.response
    offset = np.zeros(len(design)) if frame.offset is None else frame.offset
    priors, is_binary = PRIOR_PRECISION * (np.arange(design.shape[1]) > 0), family == "binomial"

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        predictor = offset + design @ coefficients
        mean = compute_mean(family, predictor)
        cumulant = np.logaddexp(0, predictor) if is_binary else mean
        loss = np.sum(cumulant - response * predictor) + priors @ coefficients**2 / 2
        return loss, (mean - response) @ design + priors * coefficients

    def compute_hessian(coefficients: np.ndarray) -> np.ndarray:
        mean = compute_mean(family, offset + design @ coefficients)
        return design.T * (mean * (1 - is_binary * mean)) @ design + np.diag(priors)

    start = np.zeros(design.shape[1])
    start[0] = np.log(response.sum()) - special.logsumexp(offset)
    return optimize.minimize(
        compute_loss, start, method="trust-exact", jac=True, hess=compute_hessian
    ).x
