"""The screens' tests written with dense matrices, as references. The marker is the last column."""

import numpy as np
from scipy import optimize

from tests.support.cohorts import dense_covariance


def fit_dense_mixed_model(table, columns, process, restricted=False):
    """Maximize a dense normal likelihood. Returns the last slope, its error and the deviance."""
    ids, times, response = (table[name].to_numpy(float) for name in ("id", "month", "y"))
    count = len(table) - restricted * columns.shape[1]

    def fit(position):
        # The noise variance is free too, so that an optimum where it is 0 can be reached.
        noise, intercept, process_variance, process_range = np.append(position**2, [0, 0])[:4]
        process_variance /= {"integrated_brownian": 1000, "brownian": 10}.get(process, 1)
        covariance = dense_covariance(
            process, ids, times, intercept, process_variance, noise, process_range
        )
        factor = np.linalg.cholesky(covariance)
        triangle = np.linalg.qr(np.linalg.solve(factor, np.column_stack([columns, response]))).R
        sizes = np.abs(np.diag(triangle))
        deviance = count * np.log(sizes[-1]) + np.log(np.diag(factor)).sum()
        deviance += restricted * np.log(sizes[:-1]).sum()
        return triangle[-2, -1] / triangle[-2, -2], sizes[-1] / sizes[-2] / count**0.5, 2 * deviance

    start = {"none": [1, 1], "exponential": [1, 1, 1, 3]}.get(process, [1, 1, 1])
    return fit(optimize.minimize(lambda x: fit(x)[2], start).x)


def compute_working_alpha(ids, covariates, response):
    """Return the robust screen's working correlation."""
    same = ids[:, None] == ids
    residual = response - covariates @ np.linalg.lstsq(covariates, response)[0]
    deviations = residual - same @ residual / same.sum(axis=1)
    within = deviations @ deviations / (ids.size - np.unique(ids).size)
    return max(1 - within / np.mean(residual**2), 0)


def whiten_exchangeable(ids, alpha, values):
    correlation = alpha * (ids[:, None] == ids) + (1 - alpha) * np.eye(ids.size)
    return np.linalg.solve(np.linalg.cholesky(correlation), values)


def compute_dense_scores(ids, columns, response, alpha, with_marker):
    """Return the slope, the subjects' scores, their corrections for leverage, and their covariance
    under the working model. The residuals are those with or without the marker."""
    white, target = (whiten_exchangeable(ids, alpha, x) for x in (columns, response))
    contrast, fitted = np.linalg.pinv(white)[-1], white if with_marker else white[:, :-1]
    by_subject = (np.unique(ids)[:, None] == ids) * contrast
    score_map = by_subject @ (np.eye(ids.size) - fitted @ np.linalg.pinv(fitted))
    covariance = score_map @ score_map.T
    corrections = np.sqrt((by_subject**2).sum(axis=1) / np.diag(covariance))
    return contrast @ target, score_map @ target, corrections, covariance


def fit_dense_robust(table, columns):
    """Return the robust screen's slope, standard error and degrees of freedom."""
    ids, response = table["id"].to_numpy(), table["y"].to_numpy()
    alpha = compute_working_alpha(ids, columns[:, :-1], response)
    slope, scores, corrections, covariance = compute_dense_scores(
        ids, columns, response, alpha, True
    )
    covariance = covariance * corrections * corrections[:, None]
    df = np.trace(covariance) ** 2 / np.sum(covariance**2)
    return slope, np.linalg.norm(scores * corrections), df
