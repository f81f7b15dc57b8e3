"""The random-intercept model of one marker, at the global optimum of its profile likelihood."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.loops import iterate_while
from jaxsel_kernels.screening.tests import MarkerTest, Regression, Scalar, VarianceInformation

MAX_STEPS = 60
# The largest log(1 + ratio), where the noise is about 1e-8 of the variance.
MAX_POSITION = 18.0
# Each term of the deviance is curved over about 4 units of log(ratio); the grid's step is 0.7.
GRID_SIZE = 32


def fit_mixed_model(
    regress: Callable[[Array], Regression],
    *,
    sizes: Float[Array, " strata"],
    subject_counts: Float[Array, " strata"],
    residual_df: Scalar,
    unique: Scalar,
    wald: bool,
    block_steps: int,
) -> MarkerTest:
    """Test a marker by REML and Wald's test, or else by ML and the likelihood ratio.

    ``regress`` fits it at a ratio of the subject variance to the noise variance. There are
    ``subject_counts[k]`` subjects with ``sizes[k]`` rows each. ``block_steps`` is that of
    ``iterate_while``.
    """
    row_count, max_size = subject_counts @ sizes, jnp.max(sizes * (subject_counts > 0))

    def compute_full_log_det(ratio: Array) -> Scalar:
        return subject_counts @ jnp.log1p(ratio * sizes)

    def compute_restricted_log_det(ratio: Array) -> Scalar:
        fit = regress(ratio)
        return fit.null_log_det + jnp.log(fit.information)

    def compute_deviance(ratio: Array) -> Scalar:
        fit = regress(ratio)
        if wald:
            return residual_df * jnp.log(fit.squares) + fit.null_log_det + jnp.log(fit.information)
        return row_count * jnp.log(fit.squares) + compute_full_log_det(ratio)

    def compute_null_deviance(ratio: Array) -> Scalar:
        return row_count * jnp.log(regress(ratio).null_squares) + compute_full_log_det(ratio)

    # With one row per subject the likelihood is flat, and every ratio gives least squares.
    has_repeats = max_size > 1
    is_testable = unique > 100 * jnp.finfo(unique.dtype).eps
    ratio, converged = _minimize_globally(
        compute_deviance, max_size, has_repeats & is_testable, block_steps
    )
    fit = regress(ratio)
    slope = jax.jacfwd(lambda x: -jnp.log(regress(x[0]).information))(ratio[None])

    def compute_df(log_det: Callable[[Array], Array], count: Array) -> Scalar:
        information = VarianceInformation.from_log_det(lambda x: log_det(x[0]), ratio[None], count)
        return jnp.where(has_repeats, information.compute_degrees_of_freedom(slope), count)

    df = compute_df(compute_restricted_log_det, residual_df)
    error = jnp.sqrt(fit.squares / (residual_df if wald else row_count) / fit.information)
    if wald:
        test = MarkerTest.from_wald(fit.estimate, error, error, df, unique)
    else:
        null_ratio, null_converged = _minimize_globally(
            compute_null_deviance, max_size, has_repeats, block_steps
        )
        gain = compute_null_deviance(null_ratio) - compute_deviance(ratio)
        units = compute_df(compute_full_log_det, row_count)
        test = MarkerTest.from_likelihood_ratio(fit.estimate, error, gain, units, df, unique)
        converged &= null_converged
    return test._replace(converged=converged, at_bound=(ratio == 0) & has_repeats)


def _minimize_globally(
    objective: Callable[[Array], Array], max_size: Scalar, is_required: Array, block_steps: int
) -> tuple[Scalar, Bool[Array, ""]]:
    """Return the best ratio, or 0 unless ``is_required``, and whether it is a finite optimum.

    A marker whose slopes within and between subjects differ has two local minima, so the two
    lowest minima of a grid are both refined.
    """
    logs = jnp.linspace(-jnp.log(10 * max_size), MAX_POSITION, GRID_SIZE - 1, dtype=max_size.dtype)
    grid = jnp.pad(jax.nn.softplus(logs), (1, 0))
    brackets = jnp.pad(grid, 1, constant_values=(-1, MAX_POSITION + 1))

    def evaluate(position: Array) -> Scalar:
        return objective(jnp.expm1(position))

    values = jnp.pad(jax.lax.map(evaluate, grid), 1, constant_values=jnp.inf)
    is_minimum = (values[1:-1] <= values[:-2]) & (values[1:-1] < values[2:])
    minima = jnp.where(is_minimum, values[1:-1], jnp.inf)
    first = jnp.argmin(minima)
    second = jnp.argmin(jnp.where(jnp.arange(GRID_SIZE) == first, jnp.inf, minima))

    def refine(candidate: tuple[Array, Array]) -> tuple[Scalar, Scalar, Array]:
        index, exists = candidate
        bracket = brackets[index], brackets[index + 2]
        position, converged = _run_newton(
            evaluate, grid[index], *bracket, is_required & exists, block_steps
        )
        return position, jnp.where(exists, evaluate(position), jnp.inf), converged

    exists = jnp.stack([is_minimum[first], is_minimum[second] & (second != first)])
    positions, values, converged = jax.lax.map(refine, (jnp.stack([first, second]), exists))
    position = jnp.where(values[1] < values[0], positions[1], positions[0])
    # At the upper bound the likelihood is still rising, so there is no optimum.
    is_optimum = jnp.all(converged) & exists[0] & (position < MAX_POSITION - 0.01)
    return jnp.where(is_required, jnp.expm1(position), 0), is_optimum | ~is_required


def _run_newton(
    objective: Callable[[Array], Array],
    start: Scalar,
    low: Scalar,
    high: Scalar,
    is_active: Array,
    block_steps: int,
) -> tuple[Scalar, Bool[Array, ""]]:
    """Minimize over positions from 0 up by Newton's method, bisecting when a step leaves the
    bracket from ``low`` to ``high``."""
    slope = jax.jacfwd(objective)
    tolerance = jnp.finfo(start.dtype).eps ** 0.45

    def step(carry: tuple) -> tuple:
        count, position, low, high, _ = carry
        first, second = jax.jvp(slope, (position,), (jnp.ones_like(position),))
        low, high = jnp.where(first < 0, position, low), jnp.where(first > 0, position, high)
        move = jnp.clip(jnp.where(second > 0, -first / second, -jnp.sign(first)), -2, 2)
        new = jnp.clip(position + move, 0, MAX_POSITION)
        is_small = ~(jnp.abs(new - position) > tolerance)
        new = jnp.where(is_small | ((low < new) & (new < high)), new, (low + high) / 2)
        return count + 1, jnp.maximum(new, 0), low, high, is_small | (high - low < tolerance)

    _, position, *_, converged = iterate_while(
        lambda carry: (carry[0] < MAX_STEPS) & ~carry[-1],
        step,
        (0, start, low, high, ~is_active),
        block_steps,
    )
    return position, converged
