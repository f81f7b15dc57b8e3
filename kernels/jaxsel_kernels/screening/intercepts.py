"""Screens under a random intercept, exchangeable correlation or independence.

All three have the covariance ``I + ratio * J`` within subject. It only rescales the subjects'
means, by their number of visits. So a marker is reduced, once, to a few coordinates in which the
covariance is diagonal and the covariates are eliminated, and each later step is a short sum.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.linalg import orthonormalize
from jaxsel_kernels.screening.moments import CorrelationEstimate, estimate_correlation
from jaxsel_kernels.screening.profile_likelihood import fit_mixed_model
from jaxsel_kernels.screening.sandwich import compute_sandwich_test, project_by_subject
from jaxsel_kernels.screening.tests import MarkerTest, Regression, Scalar, map_in_batches


class Reduction(NamedTuple):
    """The geometry of the covariates and the response, on the rows that are ``used``.

    A stratum is the means of the subjects with one number of visits, ``sizes``; the first, of size
    0, is the deviations from those means. ``basis`` spans the covariates and the response, each
    vector within one stratum. ``rotation`` takes it to eigenvectors that are orthogonal to the
    covariates. ``spectrum``, ``counts`` and ``response`` describe those, then each stratum's
    remainder.
    """

    used: Float[Array, " rows"]
    subjects: Int[Array, " rows"]
    visits: Float[Array, " subjects"]
    subject_strata: Float[Array, "subjects strata"]
    sizes: Float[Array, " strata"]
    basis: Float[Array, "rows basis"]
    basis_strata: Float[Array, "basis strata"]
    rotation: Float[Array, "basis eigenvectors"]
    spectrum: Float[Array, " eigenvectors+strata"]
    counts: Float[Array, " eigenvectors+strata"]
    response: Float[Array, " eigenvectors+strata"]
    covariates: Float[Array, "rows covariates"]

    def sum_by_subject(
        self, values: Float[Array, "rows *columns"]
    ) -> Float[Array, "subjects *columns"]:
        """Sum each subject's rows."""
        return jax.ops.segment_sum(values, self.subjects, self.visits.size, indices_are_sorted=True)

    def reduce_markers(
        self, markers: Float[Array, "markers rows"]
    ) -> Float[Array, "markers coordinates"]:
        """Return each marker's coordinates, as for the response."""
        basis_coordinates, sums = markers @ self.basis, self.sum_by_subject(markers.T).T
        squares = (sums**2 / jnp.maximum(self.visits, 1)) @ self.subject_strata
        within = jnp.sum(markers**2, axis=1) - jnp.sum(squares, axis=1)
        if markers.dtype == jnp.float32:
            # The rounding error of that difference is weighted by the variance ratio.
            means = (sums / jnp.maximum(self.visits, 1))[:, self.subjects] * self.used
            within = jnp.sum((markers - means) ** 2, axis=1)
        remainder = squares.at[:, 0].set(within) - basis_coordinates**2 @ self.basis_strata
        return jnp.hstack([basis_coordinates @ self.rotation, jnp.sqrt(jnp.maximum(remainder, 0))])


def _regress(data: Reduction, marker: Array, ratio: Array) -> Regression:
    weights = 1 / (1 + ratio * data.spectrum)
    information, score = jnp.sum(weights * marker**2), jnp.sum(weights * marker * data.response)
    estimate = score / jnp.where(information > 0, information, 1)
    squares = jnp.sum(weights * (data.response - estimate * marker) ** 2)
    log_det = jnp.sum(data.counts * jnp.log1p(ratio * data.spectrum))
    return Regression(information, estimate, squares, jnp.sum(weights * data.response**2), log_det)


def _compute_residual_variance(coordinates: Array) -> Scalar:
    return jnp.sum(coordinates**2, axis=-1)


def screen_ols(data: Reduction, markers: Float[Array, "markers rows"]) -> MarkerTest:
    """Test markers, centred and of norm 1 on the rows used, by least squares."""

    def test_marker(marker: Array) -> MarkerTest:
        fit, df = _regress(data, marker, jnp.zeros((), marker.dtype)), jnp.sum(data.counts) - 1
        return MarkerTest.from_least_squares(fit, df, _compute_residual_variance(marker))

    return jax.vmap(test_marker)(data.reduce_markers(markers))


def screen_mixed(
    data: Reduction, markers: Float[Array, "markers rows"], wald: bool, block_steps: int
) -> MarkerTest:
    """Test such markers in a mixed model: by REML and Wald, or by ML and the likelihood ratio."""

    def test_marker(marker: Array) -> MarkerTest:
        return fit_mixed_model(
            partial(_regress, data, marker),
            sizes=data.sizes,
            subject_counts=jnp.sum(data.subject_strata, axis=0),
            residual_df=jnp.sum(data.counts) - 1,
            unique=_compute_residual_variance(marker),
            wald=wald,
            block_steps=block_steps,
        )

    return jax.vmap(test_marker)(data.reduce_markers(markers))


def screen_gee(
    data: Reduction,
    markers: Float[Array, "markers rows"],
    exchangeable: bool,
    batch_size: int,
    block_steps: int,
) -> MarkerTest:
    """Test such markers by GEE, with moment estimates and sandwich errors as in geepack."""
    rotated_count, basis_sizes = data.rotation.shape[1], data.basis_strata @ data.sizes

    def unrotate(values: Array, ratio: Array) -> Float[Array, " basis"]:
        """Return, in the basis, what generalized least squares on the covariates leaves."""
        weighted = (values / (1 + ratio * data.spectrum))[:rotated_count]
        return (1 + ratio * basis_sizes) * (data.rotation @ weighted)

    def compute_moments(marker: Array, ratio: Array) -> tuple[Scalar, Scalar]:
        residual = data.response - _regress(data, marker, ratio).estimate * marker
        squares = jnp.append(unrotate(residual, ratio), residual[rotated_count:]) ** 2
        return jnp.sum(squares), squares @ (jnp.append(basis_sizes, data.sizes) - 1)

    def fit_correlation(marker: Array, start: Scalar) -> CorrelationEstimate:
        moments = partial(compute_moments, marker)
        return estimate_correlation(moments, data.visits, start, exchangeable, block_steps)

    def whiten(column: Float[Array, " rows"], ratio: Array) -> Float[Array, " rows"]:
        visits = jnp.maximum(data.visits, 1)
        shrinkage = (1 - jax.lax.rsqrt(1 + ratio * visits)) / visits
        return column - (shrinkage * data.sum_by_subject(column))[data.subjects] * data.used

    null_ratio = fit_correlation(0 * data.response, jnp.zeros((), markers.dtype)).ratio
    basis = orthonormalize(jax.vmap(whiten, (1, None), 1)(data.covariates, null_ratio))

    def test_marker(marker: Float[Array, " rows"]) -> MarkerTest:
        (coordinates,) = data.reduce_markers(marker[None])
        ratio, converged, at_bound = fit_correlation(coordinates, null_ratio)
        change = unrotate(coordinates, ratio) - marker @ data.basis
        adjusted = whiten(marker + data.basis @ change, ratio)
        response = whiten(data.basis @ unrotate(data.response, ratio), ratio)
        sums = project_by_subject(data.sum_by_subject, basis, adjusted, response)
        dispersion = _regress(data, coordinates, ratio).squares / (jnp.sum(data.counts) - 1)
        test = compute_sandwich_test(sums, dispersion, _compute_residual_variance(coordinates))
        return test._replace(converged=converged, at_bound=at_bound)

    return map_in_batches(test_marker, markers, batch_size)
