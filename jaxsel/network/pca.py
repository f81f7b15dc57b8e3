"""Principal components of many predictors."""

from typing import NamedTuple

import numpy as np

from jaxsel.data.design import find_varying_columns
from jaxsel.errors import InputError

DEFAULT_VARIANCE_RATIO = 0.8


class Components(NamedTuple):
    """``loadings`` has one column per component, and applies to the standardized predictors."""

    means: np.ndarray
    sds: np.ndarray
    loadings: np.ndarray
    explained_variance_ratios: np.ndarray

    @property
    def names(self) -> list[str]:
        """Labels of the components."""
        return [f"PC{index + 1}" for index in range(self.explained_variance_ratios.size)]

    def compute_scores(self, predictors: np.ndarray) -> np.ndarray:
        """Return the components' values."""
        return (predictors - self.means) / self.sds @ self.loadings


def find_components(predictors: np.ndarray, components: float | None) -> Components:
    """Take a number of components, or enough for a fraction of the variance.

    By default that fraction is 80%, with at most a third as many components as rows.
    """
    if not predictors.size:
        if components is not None:
            raise InputError("`components` counts those of the `predictors`. Name the predictors.")
        return Components(np.empty(0), np.empty(0), np.empty((0, 0)), np.empty(0))
    means, is_varying = predictors.mean(axis=0), find_varying_columns(predictors)
    sds = np.where(is_varying, predictors.std(axis=0, ddof=1), np.inf)
    _, values, axes = np.linalg.svd((predictors - means) / sds, full_matrices=False)
    rank = int(np.sum(values > 1e-7 * values[0]))
    ratios = values[:rank] ** 2 / np.sum(values**2)
    if components is not None and components >= 1:
        count = int(components)
    else:
        count = 1 + int(np.searchsorted(ratios.cumsum()[:-1], components or DEFAULT_VARIANCE_RATIO))
        count = count if components else min(count, max(1, len(predictors) // 3))
    if count > rank:
        raise InputError(
            f"The predictors have only {rank} principal component(s), not {count}. Ask for fewer "
            "`components`, or give predictors that vary."
        )
    # A component's sign is arbitrary. This one makes its loadings mostly positive.
    axes = axes[:count] * np.where(np.sum(axes[:count] ** 3, axis=1) < -1e-9, -1, 1)[:, None]
    return Components(means, sds, axes.T, ratios[:count])
