"""The longitudinal model for NumPyro's NUTS, set up as well as it can be."""

from collections.abc import Callable
from typing import NamedTuple

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import NUTS, init_to_value

import jaxsel


class Problem(NamedTuple):
    """Standardized data, rotated for the O(rows) likelihood and padded for the dense one."""

    design: np.ndarray
    response: np.ndarray
    ones: np.ndarray
    eigenvalues: np.ndarray
    subjects: np.ndarray
    raw: np.ndarray
    slots: np.ndarray
    kernels: np.ndarray


def prepare(table: pd.DataFrame) -> Problem:
    """Rotate each subject into the eigenvectors of their integrated Brownian covariance."""
    values = table.drop(columns=["id", "y"]).assign(y=table["y"])
    raw = np.column_stack([np.ones(len(table)), (values - values.mean()) / values.std()])
    subjects, times = pd.factorize(table["id"])[0], (table["age"] - table["age"].min()).to_numpy()
    counts = np.bincount(subjects)
    slots = np.full((counts.size, counts.max()), len(table))
    kernels = np.zeros((*slots.shape, counts.max()))
    rotated, eigenvalues = np.empty_like(raw), np.empty(len(table))
    for subject, count in enumerate(counts):
        rows = slots[subject, :count] = np.flatnonzero(subjects == subject)
        early, late = (f.outer(times[rows], times[rows]) for f in (np.minimum, np.maximum))
        kernel = early**2 / 2 * (late - early / 3) / np.mean(times**3 / 3)
        kernels[subject, :count, :count] = kernel
        eigenvalues[rows], vectors = np.linalg.eigh(kernel)
        rotated[rows] = vectors.T @ raw[rows]
    design, response, ones = rotated[:, :-1].copy(), rotated[:, -1].copy(), rotated[:, 0].copy()
    return Problem(design, response, ones, eigenvalues.clip(0), subjects, raw, slots, kernels)


def rotated_terms(data: Problem, coef: jax.Array, phi: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return log|V| and rᵀV⁻¹r in O(rows)."""
    residual, weights = data.response - data.design @ coef, 1 / (1 + phi[1] * data.eigenvalues)
    products = (weights * data.ones)[:, None] * jnp.stack([data.ones, residual], axis=1)
    size, overlap = jax.ops.segment_sum(products, data.subjects, len(data.slots), True).T
    log_det = jnp.sum(jnp.log1p(phi[0] * size)) - jnp.sum(jnp.log(weights))
    return log_det, weights @ residual**2 - jnp.sum(phi[0] * overlap**2 / (1 + phi[0] * size))


def dense_terms(data: Problem, coef: jax.Array, phi: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the same from a Cholesky factor for each subject."""
    residual = jnp.append(data.raw[:, -1] - data.raw[:, :-1] @ coef, 0)[data.slots]

    def block(inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        kernel, real, residual = inputs
        factor = jnp.linalg.cholesky(
            phi[0] * jnp.outer(real, real) + phi[1] * kernel + jnp.eye(real.size)
        )
        whitened = jax.scipy.linalg.solve_triangular(factor, residual, lower=True)
        return 2 * jnp.sum(jnp.log(jnp.diag(factor))), whitened @ whitened

    # Batched LAPACK calls from several threads can deadlock; see jaxsel_kernels.linalg.
    log_dets, squares = jax.lax.map(block, (data.kernels, data.slots < len(data.raw), residual))
    return log_dets.sum(), squares.sum()


def nuts_model(prior: str, terms: Callable, horseshoe_scale: float) -> Callable:
    """The lasso's local scales are integrated out; the horseshoe is non-centred."""

    def model(data: Problem) -> None:
        p = data.design.shape[1] - 2
        flat = dist.ImproperUniform(dist.constraints.real, (), (3,))
        *alpha, log_tau = numpyro.sample("flat", flat)
        fraction = numpyro.sample("fraction", dist.Uniform(jnp.zeros(2), 1))
        tau, phi = jnp.exp(log_tau), fraction / (1 - fraction)
        if prior == "lasso":
            rate = jnp.sqrt(numpyro.sample("rate2", dist.Gamma(1, 1)))
            beta = numpyro.sample("beta", dist.Laplace(jnp.zeros(p), tau / rate))
        else:
            scales = numpyro.sample("scales", dist.HalfCauchy(jnp.ones(p + 1)))
            z = numpyro.sample("z", dist.Normal(jnp.zeros(p), 1))
            beta = tau * horseshoe_scale * scales[0] * scales[1:] * z
        coef = jnp.concatenate([jnp.stack(alpha), beta])
        log_det, squares = terms(data, coef, phi)
        numpyro.factor("y", -data.response.size * log_tau - log_det / 2 - squares / (2 * tau**2))
        numpyro.deterministic("tracked", jnp.concatenate([coef, phi, tau[None] ** 2]))

    return model


def smallest_ess(draws: np.ndarray) -> float:
    """Take draws of shape (quantities, chains, draws)."""
    return float(min(az.ess(quantity) for quantity in draws))


def unconstrained_covariance(fit: jaxsel.LMMFit, table: pd.DataFrame) -> np.ndarray:
    """Return the lasso's posterior covariance in the coordinates that NUTS moves in."""
    columns, times = table.drop(columns=["id", "y"]), table["age"] - table["age"].min()
    coef = fit.posterior.coefficients.reshape(columns.shape[1] + 1, -1) / table["y"].std()
    coef[0] += columns.assign(age=times).mean().to_numpy() @ coef[1:]
    coef[1:] *= columns.std().to_numpy()[:, None]
    omega2, sigma2, tau2, rate = np.log(fit.posterior.draws[-4:].reshape(4, -1))
    return np.cov([*coef[:2], tau2 / 2, *coef[2:], omega2 - tau2, sigma2 - tau2, 2 * rate])


def tuned_nuts(data: Problem, prior: str, terms: Callable, covariance: np.ndarray | None) -> NUTS:
    """Start at the GLS solution, with the given inverse mass matrix or else an adapted one."""
    p = data.design.shape[1] - 2
    weighted = data.design.T / (1 + 10 * data.eigenvalues)
    gls = np.linalg.solve(weighted @ data.design, weighted @ data.response)
    start = {
        "flat": np.array([0, 0, np.log(0.3)]),
        "fraction": np.array([0.6, 0.9]),
        "beta": gls[2:],
    }
    mass = {}
    if covariance is not None:
        sites, dense = ("flat", "beta", "fraction", "rate2"), covariance.ndim == 2
        mass = {"dense_mass": [sites] * dense, "inverse_mass_matrix": {sites: covariance}}
    return NUTS(
        nuts_model(prior, terms, min(5, p / 2) / p / len(data.slots) ** 0.5),
        init_strategy=init_to_value(values=start),
        adapt_mass_matrix=not mass,
        **mass,
    )
