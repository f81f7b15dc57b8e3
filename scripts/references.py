"""What each job of `jobs.py` is timed against: a peer, or else a baseline that no code can beat.

Each function returns seconds. Where a job is many like parts, one is timed and multiplied.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from benchmarking import timed
from jobs import get_standardized_values
from sklearn.linear_model import LogisticRegression, lasso_path


def time_best_of_three(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """Return the least time of three calls."""
    return min(timed(function, *args, **kwargs).seconds for _ in range(3))


def _count_iterations(fit: Any, warm_up: int) -> int:
    return fit.posterior.iterations + warm_up


def time_design_products(table: pd.DataFrame, fit: Any) -> float:
    """A product of the design with four chains' coefficients, each iteration."""
    design, warm_up = (
        get_standardized_values(table),
        100 if fit.settings["prior"] == "lasso" else 300,
    )
    return _count_iterations(fit, warm_up) * time_best_of_three(
        np.dot, design, np.ones((design.shape[1], 4))
    )


def time_subject_cross_products(table: pd.DataFrame, fit: Any) -> float:
    """The subjects' cross-products over all markers, for each chain and iteration."""
    levels = get_standardized_values(table.drop_duplicates("id"))
    return 4 * _count_iterations(fit, 300) * time_best_of_three(np.dot, levels, levels.T)


def time_working_set_factorizations(table: pd.DataFrame, fit: Any) -> float:
    """The cross-products of 32 pairs and their factor, for each chain and iteration."""
    columns = np.ascontiguousarray(get_standardized_values(table)[:, :64])
    step = time_best_of_three(lambda: np.linalg.cholesky(columns.T @ columns))
    return 4 * _count_iterations(fit, 1000) * step


def time_logistic_paths(table: pd.DataFrame, fit: Any) -> float:
    """liblinear's plain lasso at 20 strengths, for the same 56 training sets."""
    values, cases = get_standardized_values(table), table["y"].to_numpy()
    max_score = np.abs((cases - cases.mean()) @ values).max()

    def path() -> None:
        for strength in max_score * np.geomspace(1, 0.02, 20):
            model = LogisticRegression(C=1 / strength, l1_ratio=1, solver="liblinear", tol=1e-3)
            model.fit(values[: 8 * cases.size // 10], cases[: 8 * cases.size // 10])

    return 56 * timed(path).seconds


def time_correlations(table: pd.DataFrame, fit: Any) -> float:
    """Each marker's plain correlation with the response."""
    return time_best_of_three(lambda: table["y"].to_numpy() @ get_standardized_values(table))


def time_least_squares(table: pd.DataFrame, fit: Any) -> float:
    """Least squares on the fixed effects, for all markers at once and without errors."""
    return time_best_of_three(
        lambda: np.linalg.lstsq(fit.design.fixed, get_standardized_values(table))
    )


def time_lasso_path(table: pd.DataFrame, fit: Any) -> float:
    """scikit-learn's lasso path, which has no working correlation and no errors."""
    strengths = np.geomspace(0.5, 0.06, 20) * table["y"].std()
    response = (table["y"] - table["y"].mean()).to_numpy()
    return time_best_of_three(
        lambda: lasso_path(get_standardized_values(table), response, alphas=strengths, tol=1e-8)
    )


def time_lasso_grid(table: pd.DataFrame, fit: Any) -> float:
    """scikit-learn's lasso paths on the same grid, for the same 275 training sets."""
    values, response = get_standardized_values(table), (table["y"] - table["y"].mean()).to_numpy()
    values = np.asfortranarray(values[:, np.argsort(-np.abs(response @ values))])
    strengths = fit.tuning.strengths * response.std() / 2

    def grid() -> None:
        for size in fit.tuning.sizes:
            lasso_path(values[:, :size], response, alphas=strengths)

    return 5 * math.comb(11, 2) * time_best_of_three(grid)


def create_inversion_timer(count: int) -> Callable[[pd.DataFrame, Any], float]:
    """One inverse for each solution, as a check of its KKT conditions alone needs."""

    def seconds(table: pd.DataFrame, fit: Any) -> float:
        sample = np.corrcoef(table.filter(like="y").T)
        return count * time_best_of_three(np.linalg.inv, sample + np.eye(len(sample)))

    return seconds


REFERENCES = {
    "lmm": ("baseline", time_design_products),
    "lmm, lasso": ("baseline", time_design_products),
    "lmm, wide": ("baseline", time_subject_cross_products),
    "lmm, binomial": ("baseline", time_design_products),
    "paired": ("baseline", time_working_set_factorizations),
    "sparse_group_lasso": ("peer", time_logistic_paths),
    "screen": ("baseline", time_correlations),
    "screen, binomial": ("baseline", time_correlations),
    "pgee": ("baseline", time_lasso_path),
    "pgee, binomial": ("baseline", time_lasso_path),
    "pgs": ("peer", time_lasso_grid),
    "differential": ("baseline", time_least_squares),
    "graph": ("baseline", create_inversion_timer(10)),
    "network_gls": ("baseline", create_inversion_timer(60)),
}
