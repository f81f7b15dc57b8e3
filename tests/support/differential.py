"""Tables with reference values from R, and a dense REML fit."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize

SAMPLES = Path(__file__).parents[1] / "samples" / "differential"
ROLES = {"terms": "group * time", "covariates": "age", "subject": "id"}


def read_sample(name):
    return pd.read_csv(SAMPLES / f"{name}.csv")


def fit_dense_reml(y, fixed, random_designs, weights):
    """Return the coefficients and their covariance, given each random intercept's indicators."""

    def solve(log_variances):
        kernels = [np.diag(1 / weights), *(z @ z.T for z in random_designs)]
        covariance = np.tensordot(np.exp(log_variances), kernels, 1)
        precision = np.linalg.inv(covariance)
        inverse = np.linalg.inv(fixed.T @ precision @ fixed)
        coefficients = inverse @ fixed.T @ precision @ y
        residuals = y - fixed @ coefficients
        determinants = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(inverse)[1]
        return determinants + residuals @ precision @ residuals, coefficients, inverse

    start, options = np.zeros(1 + len(random_designs)), {"xatol": 1e-6, "fatol": 1e-11}
    optimum = minimize(lambda x: solve(x)[0], start, method="Nelder-Mead", options=options)
    return solve(optimum.x)[1:]
