"""Each marker's variance components, and the proportions of its variance by source."""

import numpy as np

from jaxsel.differential.design import DifferentialDesign, get_term
from jaxsel.differential.layout import (
    compute_random_columns,
    compute_standardization,
    list_parameters,
)
from jaxsel_kernels.differential.fit import Estimates

RESIDUAL = "Residual"
# A ratio to the residual variance below this, or above its reciprocal, is on the boundary.
BOUNDARY_RATIO = 1e-6


class VarianceTables:
    """Linear maps from the kernel's variances to the user's units, and to variances by source."""

    def __init__(self, design: DifferentialDesign) -> None:
        terms, parameters = design.random_terms, list_parameters(design.random_terms)
        feature_terms = [get_term(feature) for feature in design.schema.covariates]
        fixed_terms = list(dict.fromkeys(feature_terms))
        self._fixed_sums = np.array([[x == y for y in feature_terms] for x in fixed_terms], float)
        self.source_names = [":".join(term) for term in fixed_terms]
        self.component_names, self._entries, rescaling, sources = [], [], [], []
        for index, term in enumerate(terms):
            names = [term.name, *(f"{name} | {term.name}" for name in term.slope_names)]
            entries = np.zeros((len(parameters), len(names), len(names)))
            own = [(k, row, column) for k, (i, row, column) in enumerate(parameters) if i == index]
            for k, row, column in own:
                entries[k, row, column] = entries[k, column, row] = 1
            matrix, columns = compute_standardization(term), compute_random_columns(term)
            for _, row, column in own:
                is_variance = row == column
                pair = f"cov({names[column]}, {names[row]})"
                self.component_names.append(names[row] if is_variance else pair)
                rescaling.append(entries @ matrix[row] @ matrix[column])
            # The slopes' columns are centred, so no covariance with the intercept enters.
            sources += list((entries * (columns.T @ columns / len(columns))).sum(axis=2).T)
            self.source_names += names
            self._entries.append(entries)
        self._rescaling = np.reshape(rescaling, (len(parameters), len(parameters)))
        self._sources = np.reshape(sources, (len(sources), len(parameters)))
        self.component_names.append(RESIDUAL)
        self.source_names.append(RESIDUAL)

    def compute_components(self, fit: Estimates) -> np.ndarray:
        """Return the variances and covariances, ``(component_names, markers)``."""
        return np.vstack([self._rescaling @ fit.variances * fit.scale, fit.scale])

    def compute_proportions(self, fit: Estimates) -> np.ndarray:
        """Return the proportions ``(source_names, markers)``.

        A fixed term has the variance that it adds to the fitted values of the terms before it.
        """
        random = np.maximum(self._sources @ fit.variances, 0) * fit.scale
        variances = np.vstack([self._fixed_sums @ fit.coefficients[1:] ** 2, random, fit.scale])
        return variances / variances.sum(axis=0)

    def flag_boundary(self, fit: Estimates) -> np.ndarray:
        """Tell which markers have a singular covariance matrix, or no residual variance."""
        variances = np.nan_to_num(fit.variances, nan=1, posinf=1, neginf=1)
        flags = np.zeros(fit.scale.size, bool)
        for entries in self._entries:
            matrices = np.tensordot(variances, entries, (0, 0))
            values = np.linalg.eigvalsh(matrices) if entries.shape[1] > 1 else matrices[:, 0]
            flags |= (values[:, 0] < BOUNDARY_RATIO) | (values[:, -1] > 1 / BOUNDARY_RATIO)
        return flags
