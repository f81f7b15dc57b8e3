"""What a marker's test yields, and the degrees of freedom of its variance."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsel_kernels.linalg import cholesky, solve_lower

Scalar = Float[Array, ""]
Test = TypeVar("Test")


class Regression(NamedTuple):
    """Generalized least squares on the covariates and one marker, at one variance ratio.

    ``null_squares`` and ``null_log_det``, the restricted log determinant, omit the marker.
    """

    information: Scalar
    estimate: Scalar
    squares: Scalar
    null_squares: Scalar
    null_log_det: Scalar


class MarkerTest(NamedTuple):
    """A slope with its plain standard error and statistic, and their small-sample corrections.

    The plain statistic is normal, and the corrected one t on ``df`` degrees of freedom. ``unique``
    is the fraction of the marker's variance that the covariates do not explain. ``at_bound`` flags
    a covariance parameter at a bound. Only the robust screen has a ``sign_flip_statistic``, which
    is the size of a normal deviate.
    """

    estimate: Scalar
    std_error: Scalar
    statistic: Scalar
    corrected_error: Scalar
    corrected_statistic: Scalar
    df: Scalar
    unique: Scalar
    converged: Bool[Array, ""]
    at_bound: Bool[Array, ""]
    sign_flip_statistic: Scalar

    @classmethod
    def from_wald(
        cls, estimate: Array, error: Array, corrected_error: Array, df: Array, unique: Array
    ) -> "MarkerTest":
        """Divide the slope by each standard error."""
        return cls(
            estimate=estimate,
            std_error=error,
            statistic=estimate / error,
            corrected_error=corrected_error,
            corrected_statistic=estimate / corrected_error,
            df=df,
            unique=unique,
            converged=jnp.ones_like(estimate, bool),
            at_bound=jnp.zeros_like(estimate, bool),
            sign_flip_statistic=jnp.zeros_like(estimate),
        )

    @classmethod
    def from_least_squares(cls, fit: Regression, df: Array, unique: Array) -> "MarkerTest":
        """Return the t test with the model-based standard error."""
        error = jnp.sqrt(fit.squares / df / fit.information)
        return cls.from_wald(fit.estimate, error, error, df, unique)

    @classmethod
    def from_likelihood_ratio(
        cls, estimate: Array, error: Array, deviance: Array, units: Array, df: Array, unique: Array
    ) -> "MarkerTest":
        """Correct as for least squares, where ``deviance = units * log(1 + t² / df)`` exactly."""
        deviance, units = jnp.maximum(deviance, 0), jnp.maximum(units, df)
        plain, corrected = jnp.sign(estimate) * jnp.sqrt(
            jnp.stack([deviance, df * jnp.expm1(deviance / units)])
        )
        test = cls.from_wald(estimate, error, error * jnp.sqrt(units / df), df, unique)
        return test._replace(statistic=plain, corrected_statistic=corrected)

    def rescale(self, units: ArrayLike) -> "MarkerTest":
        """Multiply the slope and its standard errors by ``units``."""
        return self._replace(
            estimate=self.estimate * units,
            std_error=self.std_error * units,
            corrected_error=self.corrected_error * units,
        )


class VarianceInformation(NamedTuple):
    """The expected information about variance ratios, in a likelihood of ``row_count`` rows."""

    row_count: Scalar
    mean_slope: Float[Array, " ratios"]
    factor: Float[Array, "ratios ratios"]

    @classmethod
    def from_log_det(
        cls, log_det: Callable[[Array], Array], ratios: Float[Array, " ratios"], count: Array
    ) -> "VarianceInformation":
        """Derive it from the log determinant, as a covariance linear in the ratios allows."""
        slope = jax.jacfwd(log_det)
        first, second = slope(ratios), -jax.jacfwd(slope)(ratios)
        # A ratio that the design cannot tell from the noise variance has no information.
        matrix = second - jnp.outer(first, first) / count + 1e-7 * jnp.diag(jnp.diag(second))
        return cls(count, first / count, jnp.sqrt(matrix) if ratios.size == 1 else cholesky(matrix))

    def compute_degrees_of_freedom(self, slope: Float[Array, " ratios"]) -> Scalar:
        """Return Satterthwaite's number for a variance whose log has this slope in the ratios."""
        excess = slope - self.mean_slope
        whitened = excess / self.factor[0] if slope.size == 1 else solve_lower(self.factor, excess)
        return 1 / (1 / self.row_count + jnp.nan_to_num(whitened @ whitened))


def map_in_batches(
    test_marker: Callable[[Array], Test], markers: Float[Array, "markers *k"], size: int
) -> Test:
    """Test ``size`` markers at a time. Padding the last batch avoids compiling a second shape."""
    batches = jnp.pad(markers, [(0, -len(markers) % size)] + [(0, 0)] * (markers.ndim - 1))
    tests = jax.lax.map(jax.vmap(test_marker), batches.reshape(-1, size, *markers.shape[1:]))
    return jax.tree.map(lambda x: x.ravel()[: len(markers)], tests)
