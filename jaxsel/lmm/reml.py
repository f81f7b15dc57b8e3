"""Restricted maximum likelihood for a few hundred short series, on the host.

It serves to compare covariance structures. Each would compile separately in JAX, which would take
a hundred times as long as fitting it here.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import xlogy

from jaxsel_kernels.processes import AbstractProcess

MAX_STEPS = 30
# Steps end when the next would lower the deviance by less than this.
DEVIANCE_TOLERANCE = 0.1
MIN_DAMPING = 0.002
# The largest relative changes of a variance in one step.
MAX_DECREASE, MAX_INCREASE = 0.9, 50.0
MAX_LOG_RATIO = 18.0
# Below this eigenvalue of their correlation matrix, the covariance's derivatives are dependent.
RANK_TOLERANCE = 1e-7

Blocks = Float[np.ndarray, "subjects length length"]
Series = Float[np.ndarray, "subjects length"]
Columns = Float[np.ndarray, "subjects length columns"]


class CovarianceModel(NamedTuple):
    """``V = I + ZDZᵀ + φR``, where Z is ``design`` and R is the process at ``times``.

    D is LΛLᵀ, with L unit lower triangular. The parameters are log Λ, then log φ and the log of
    the range if the model has them, then the rest of L.

    The response's covariance is τ²V, unless known ``noise_variances`` replace the diagonal of I.
    ``has_dispersion`` adds a constant to those, whose log is the last of the logarithms.
    """

    mask: Bool[np.ndarray, "subjects length"]
    design: Columns
    process: AbstractProcess | None
    times: Series
    noise_variances: Series | None = None
    has_dispersion: bool = False

    @property
    def log_count(self) -> int:
        """Number of parameters that are logarithms."""
        process_count = 0 if self.process is None else 1 + len(self.process.parameter_names)
        return self.design.shape[-1] + process_count + self.has_dispersion

    @property
    def parameter_count(self) -> int:
        """Number of parameters, without the noise variance."""
        return self.log_count + np.tri(self.design.shape[-1], k=-1, dtype=int).sum()

    def build_blocks(self, parameters: np.ndarray) -> tuple[Blocks, np.ndarray]:
        """Return each subject's V, and its derivatives by the parameters along a first axis."""
        size, (subject_count, length) = self.design.shape[-1], self.mask.shape
        lower, (rows, columns) = np.eye(size), np.tril_indices(size, -1)
        lower[rows, columns] = parameters[self.log_count :]
        ratios, loaded = np.exp(parameters[: self.log_count]), self.design @ lower
        derivatives = np.empty((parameters.size, subject_count, length, length))
        for index in range(size):
            column = loaded[..., index]
            derivatives[index] = ratios[index] * column[:, :, None] * column[:, None]
        if self.process is not None:
            times = self.times[:, :, None], self.times[:, None]
            kernel = np.asarray(self.process.covariance(*times, ratios[size + 1 :]))  # type: ignore[arg-type]
            kernel = kernel * (self.mask[:, :, None] & self.mask[:, None])
            mean_variance = np.einsum("sii", kernel).sum() / self.mask.sum()
            derivatives[size] = ratios[size] / (mean_variance or 1) * kernel
            if self.process.parameter_names:
                derivatives[size + 1] = -xlogy(derivatives[size], kernel)
        for index, (row, column) in enumerate(zip(rows, columns, strict=True), self.log_count):
            product = ratios[column] * self.design[:, :, None, row] * loaded[:, None, :, column]
            derivatives[index] = product + product.mT
        variance_count = size + (self.process is not None)
        noise = np.eye(length)
        if self.noise_variances is not None:
            noise = noise * self.noise_variances[..., None]
        if self.has_dispersion:
            derivatives[self.log_count - 1] = ratios[-1] * self.mask[..., None] * np.eye(length)
            noise += derivatives[self.log_count - 1]
        return noise + derivatives[:variance_count].sum(axis=0), derivatives

    def is_identified(self) -> bool:
        """Tell whether the visit times distinguish all parameters and the noise variance."""
        model = self._replace(has_dispersion=False)
        _, derivatives = model.build_blocks(np.full(model.parameter_count, -0.7))
        noise = self.mask[:, :, None] * np.eye(self.mask.shape[1])
        vectors = np.concatenate([derivatives, noise[None]]).reshape(len(derivatives) + 1, -1)
        gram = vectors @ vectors.T
        norms = np.sqrt(np.diag(gram)) + 1e-300
        return bool(np.linalg.eigvalsh(gram / norms / norms[:, None])[0] > RANK_TOLERANCE)


class REMLFit(NamedTuple):
    """The parameters, -2 log likelihood there up to a constant, and each V's Cholesky factor."""

    parameters: np.ndarray
    deviance: float
    factors: Blocks


def fit_reml(
    model: CovarianceModel, basis: Columns, response: Series, start: np.ndarray
) -> REMLFit:
    """Minimize the deviance by damped average-information steps (Gilmour et al., 1995).

    ``basis`` spans the fixed effects. It and ``response`` are zero on padding.
    """
    columns, damping = np.dstack([basis, response]), MIN_DAMPING
    fit, gradient, information = _evaluate(model, columns, start)
    for _ in range(MAX_STEPS if start.size else 0):
        logs, hessian = slice(model.log_count), information + damping * np.eye(start.size)
        step = _solve_bounded_step(gradient, hessian, model.log_count)
        if -step @ (gradient + information @ step / 2) < DEVIANCE_TOLERANCE:
            break
        # V is linear in the variances, so their steps are relative changes.
        step[logs] = np.log1p(np.minimum(step[logs], MAX_INCREASE))
        parameters = fit.parameters + step
        parameters[logs] = np.minimum(parameters[logs], MAX_LOG_RATIO)
        evaluation = _evaluate(model, columns, parameters)
        if evaluation[0].deviance < fit.deviance:
            (fit, gradient, information), damping = evaluation, max(damping / 10, MIN_DAMPING)
        else:
            damping = max(10 * damping, 1.0)
    return fit


def _solve_bounded_step(
    gradient: np.ndarray, hessian: np.ndarray, bounded_count: int
) -> np.ndarray:
    """Return Newton's step, whose first ``bounded_count`` elements are ≥ ``-MAX_DECREASE``."""
    step, is_free = np.zeros(gradient.size), np.ones(gradient.size, bool)
    while True:
        rhs = -(gradient + hessian @ (step * ~is_free))[is_free]
        step[is_free] = np.linalg.solve(hessian[np.ix_(is_free, is_free)], rhs)
        if step[:bounded_count].min(initial=0) >= -MAX_DECREASE:
            return step
        index = np.argmin(step[:bounded_count])
        step[index], is_free[index] = -MAX_DECREASE, False


def _evaluate(
    model: CovarianceModel, columns: Columns, parameters: np.ndarray
) -> tuple[REMLFit, np.ndarray, np.ndarray]:
    """Return the deviance with τ² profiled out, its gradient and its approximate Hessian."""
    blocks, derivatives = model.build_blocks(parameters)
    try:
        factors, inverses = np.linalg.cholesky(blocks), np.linalg.inv(blocks)
        weighted = (inverses @ columns).reshape(-1, columns.shape[-1])
        root = np.linalg.cholesky(columns.reshape(weighted.shape).T @ weighted)
    except np.linalg.LinAlgError:
        size = parameters.size
        return REMLFit(parameters, np.inf, blocks), np.zeros(size), np.zeros((size, size))
    degrees, pivots = model.mask.sum() - len(root) + 1, np.log(np.diag(root))
    log_det = np.log(np.linalg.diagonal(factors)).sum() + pivots[:-1].sum()
    # The residuals' sum of squares in units of τ², which equals the degrees if τ² is estimated.
    squares, deviance = degrees, 2 * (log_det + degrees * pivots[-1])
    if model.noise_variances is not None:
        squares = root[-1, -1] ** 2
        deviance = 2 * log_det + squares
    fit = REMLFit(parameters, deviance, factors)

    # The last column is V⁻¹ times the residual, over the root of its sum of squares.
    directions = weighted @ np.linalg.inv(root).T
    scaled = directions.reshape(columns.shape).copy()
    scaled[..., -1] *= squares**0.5
    gradient = np.tensordot(derivatives, inverses - scaled @ scaled.mT, 3)
    working = np.einsum("psij,sj->sip", derivatives, scaled[..., -1])
    flat = working.reshape(len(directions), parameters.size)
    projected = directions.T @ flat
    information = flat.T @ (inverses @ working).reshape(flat.shape) - projected.T @ projected
    return fit, gradient, information
