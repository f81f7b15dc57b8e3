"""Tests from each subject's score, which hold under any covariance within subject."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.screening.tests import MarkerTest, Scalar

# The lower bound on 1 - leverage, which limits the inflation of one subject's squared score.
MIN_RETAINED_FRACTION = 0.05
SADDLEPOINT_STEPS = 5
# With fewer subjects there are too few patterns of signs, and the robust screen is the Wald test.
MIN_SIGN_FLIP_SUBJECTS = 10


class SubjectSums(NamedTuple):
    """Each subject's products of a marker with the response, itself and the covariates' basis.

    If ``leading_squares`` are given, they replace the first subjects' ``projections`` by their sums
    of squares. The degrees of freedom then omit the small correlations of those subjects' scores.
    """

    scores: Float[Array, " subjects"]
    information: Float[Array, " subjects"]
    projections: Float[Array, "covariates trailing"]
    leading_squares: Float[Array, " subjects-trailing"] | None = None

    def sum_squared_projections(self) -> Float[Array, " subjects"]:
        """Return the part of each subject's information that the covariates explain."""
        squares = jnp.sum(self.projections**2, axis=0)
        return (
            squares if self.leading_squares is None else jnp.append(self.leading_squares, squares)
        )


def project_by_subject(
    sum_by_subject: Callable[[Array], Array],
    basis: Float[Array, "rows covariates"],
    marker: Float[Array, " rows"],
    response: Float[Array, " rows"],
) -> SubjectSums:
    """Take whitened columns: an orthonormal basis, and the others orthogonal to it."""
    projections = sum_by_subject(basis * marker[:, None]).T
    return SubjectSums(sum_by_subject(marker * response), sum_by_subject(marker**2), projections)


def compute_sandwich_test(sums: SubjectSums, dispersion: Scalar, unique: Scalar) -> MarkerTest:
    """Return the Wald test with the plain sandwich and with its small-sample correction.

    The correction inflates each subject's term by their leverage, which makes the variance unbiased
    under the working model, and has the degrees of freedom of Bell and McCaffrey (2002).
    """
    information = jnp.sum(sums.information)
    estimate = jnp.sum(sums.scores) / information
    scores, weights = sums.scores - estimate * sums.information, sums.information / information
    # Under the working model the scores have the covariance diag(weights) - loadings.T @ loadings.
    start = weights.size - sums.projections.shape[1]
    loadings = jnp.vstack([weights[start:], sums.projections * jax.lax.rsqrt(information)])
    explained = weights**2 + sums.sum_squared_projections() / information
    retained = 1 - jnp.where(weights > 0, explained / weights, 0)
    inflation = 1 / jnp.maximum(retained, MIN_RETAINED_FRACTION)
    # A subject who alone determines the slope has no residual, so the working model's dispersion
    # supplies the part of their variance that the bounded inflation omits.
    omitted = dispersion * sums.information * jnp.maximum(1 - retained / MIN_RETAINED_FRACTION, 0)
    variances = jnp.sum(scores**2), jnp.sum(scores**2 * inflation + omitted)
    overlap, diagonal = (loadings * inflation[start:]) @ loadings.T, explained * inflation
    if start:
        diagonal = diagonal.at[:start].set((weights**2 * inflation)[:start])
        overlap = overlap.at[0, 0].add(jnp.sum(diagonal[:start]))
    df = jnp.maximum(1 / (jnp.sum(overlap**2) + jnp.sum(weights**2 - diagonal**2)), 1)
    plain, corrected = (jnp.sqrt(variance) / information for variance in variances)
    return MarkerTest.from_wald(estimate, plain, corrected, df, unique)


def compute_sign_flip_statistic(sums: SubjectSums) -> Scalar:
    """Return the normal deviate of the total score, were each subject's sign drawn at random.

    Conditioning on the scores' sizes keeps the test's level when a few subjects dominate, where a
    t reference is conservative. The tail is the saddlepoint approximation r*.
    """
    explained = sums.sum_squared_projections()
    retained = 1 - jnp.where(sums.information > 0, explained / sums.information, 0)
    sizes = jnp.abs(sums.scores) * jax.lax.rsqrt(jnp.maximum(retained, MIN_RETAINED_FRACTION))
    scale = jax.lax.rsqrt(jnp.sum(sizes**2))
    sizes, total = sizes * scale, jnp.abs(jnp.sum(sums.scores)) * scale

    def evaluate(tilt: Array) -> tuple[Array, Array]:
        """Return the signs' means under exponential tilting, and the total's variance."""
        # This is tanh, which a CPU does not vectorize in float64.
        means = 2 / (1 + jnp.exp(-2 * tilt * sizes)) - 1
        return means, jnp.sum(sizes**2 * (1 - means**2))

    def step_newton(_: int, tilt: Array) -> Array:
        means, variance = evaluate(tilt)
        return tilt + (total - jnp.sum(sizes * means)) / variance

    # The tilted mean is concave, so the steps rise to the root; stopping early is conservative.
    tilt = jax.lax.fori_loop(0, SADDLEPOINT_STEPS, step_newton, total)
    means, variance = evaluate(tilt)
    cumulant = jnp.sum(tilt * sizes - jnp.log(1 + means))
    root = jnp.sqrt(jnp.maximum(2 * (tilt * total - cumulant), 0))
    adjusted = root + jnp.log(tilt * jnp.sqrt(variance) / root) / root
    # Near 0 the adjustment is rounding error over 0.
    return jnp.where(root > 0.02, jnp.maximum(adjusted, 0), jnp.nan_to_num(root))
