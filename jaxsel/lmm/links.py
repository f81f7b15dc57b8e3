"""The mean of a binary or count response given its linear predictor, in NumPy."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from jaxsel_kernels.likelihoods import AbstractLikelihood

# The trapezoidal rule on these standard normal values averages a logistic curve to 1e-3 at SD 10.
NORMAL_NODES = np.linspace(-6, 6, 49)


def compute_mean(likelihood: AbstractLikelihood, predictor: np.ndarray) -> np.ndarray:
    """Return the probability or the expected count."""
    return expit(predictor) if likelihood.is_binary else np.exp(np.minimum(predictor, 700))


def compute_information(
    likelihood: AbstractLikelihood, predictor: np.ndarray, dispersion: float = 0.0
) -> np.ndarray:
    """Return each row's Fisher information on its predictor."""
    mean = compute_mean(likelihood, predictor)
    return mean * expit(-predictor) if likelihood.is_binary else mean / (1 + dispersion * mean)


def compute_marginal_mean(
    likelihood: AbstractLikelihood, means: np.ndarray, sds: np.ndarray
) -> np.ndarray:
    """Return the response's mean for a normal predictor."""
    if likelihood.is_binary:
        return average_over_normal(expit, means, sds)
    return compute_mean(likelihood, means + sds**2 / 2)


def average_over_normal(
    function: Callable[[np.ndarray], np.ndarray], means: np.ndarray, sds: np.ndarray
) -> np.ndarray:
    """Return the expectation of a smooth ``function`` of normal variables."""
    weights = np.exp(-(NORMAL_NODES**2) / 2)
    terms = (w * function(means + x * sds) for x, w in zip(NORMAL_NODES, weights, strict=True))
    return sum(terms) / weights.sum()


def get_ratio_name(likelihood: AbstractLikelihood) -> str:
    """Return what the exponential of a coefficient is a ratio of."""
    return "odds" if likelihood.is_binary else "rate"
