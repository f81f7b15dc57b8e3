"""The distribution of one subject's future deviations from the mean, given their past ones."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.linalg import cholesky, eigh, solve_lower
from jaxsel_kernels.lmm.covariance import Covariance, VarianceRatios
from jaxsel_kernels.processes import AbstractProcess


class VarianceComponents(NamedTuple):
    """Posterior draws of ω², σ², τ², the process's parameters and the matched sets' variance.

    With random slopes, ``intercept`` is zero and the covariance of a subject's intercept and slopes
    is FᵀF, for ``slope_factor`` F. ``terms`` are the variances of the trend and the random groups.
    """

    intercept: Float[Array, " draws"]
    process: Float[Array, " draws"]
    noise: Float[Array, " draws"]
    parameters: Float[Array, "draws parameters"]
    sets: Float[Array, " draws"]
    slope_factor: Float[Array, "draws k q"] | None = None
    terms: Float[Array, "draws terms"] | None = None

    def to_ratios(self, covariance: Covariance) -> VarianceRatios:
        """Return one draw's ratios, as ``covariance.factorize`` takes them."""
        noise, factor = self.noise, None
        if covariance.slope_design is not None and self.slope_factor is not None:
            factor = covariance.slope_design.from_user_units(self.slope_factor) / jnp.sqrt(noise)
        return VarianceRatios(
            self.intercept / noise, self.process / noise, self.parameters, self.sets / noise, factor
        )

    def to_effect_position(self) -> Float[Array, " terms"] | None:
        """Return one draw's log variance ratios of the trend and the random groups."""
        return None if self.terms is None else jnp.log(self.terms / self.noise)


class ConditionalMoments(NamedTuple):
    """Each draw's mean deviation, the average deviation, and each draw's variance.

    With the history's covariance V, ``grams`` are ZᵀV⁻¹Z and ``scores`` ZᵀV⁻¹r, for its design Z.
    """

    shifts: Float[Array, "new draws"]
    average: Float[Array, " new"]
    variances: Float[Array, "new draws"]
    grams: Float[Array, "draws columns columns"]
    scores: Float[Array, "draws columns"]


class Measurement(eqx.Module):
    """What is predicted at a time: here, a new measurement."""

    # The weight of the intercepts and of the noise in this quantity.
    level: ClassVar[float] = 1.0

    def apply_to_powers(self, times: Any, powers: Any) -> Any:
        """Return this quantity for the functions ``time ** powers``."""
        return times**powers

    def apply_to_spline(self, evaluate: Callable[..., Any], times: Any) -> Any:
        """Return this quantity for the functions ``evaluate(times, derivative=False)``."""
        return evaluate(times)

    def covariance(self, process: Any, past: Array, new: Array, parameters: Array) -> Array:
        """Return its covariance at the ``new`` times with the process at the ``past`` ones."""
        return process.covariance(past, new, parameters)

    def variance(self, process: Any, new: Array, parameters: Array) -> Array:
        """Return the process's part of its variance."""
        return process.covariance(new, new, parameters)


class Rate(Measurement):
    """The rate of change at an instant, under a smooth process."""

    level: ClassVar[float] = 0.0

    def apply_to_powers(self, times: Any, powers: Any) -> Any:
        return powers * times ** abs(powers - 1)

    def apply_to_spline(self, evaluate: Callable[..., Any], times: Any) -> Any:
        return evaluate(times, derivative=True)

    def covariance(self, process: Any, past: Array, new: Array, parameters: Array) -> Array:
        return process.rate_covariance(new, past, parameters)

    def variance(self, process: Any, new: Array, parameters: Array) -> Array:
        return process.rate_variance(new, parameters)


class MeanRate(Measurement):
    """The mean rate of change over the next ``window``."""

    level: ClassVar[float] = 0.0
    window: float

    def apply_to_powers(self, times: Any, powers: Any) -> Any:
        return ((times + self.window) ** powers - times**powers) / self.window

    def apply_to_spline(self, evaluate: Callable[..., Any], times: Any) -> Any:
        return (evaluate(times + self.window) - evaluate(times)) / self.window

    def covariance(self, process: Any, past: Array, new: Array, parameters: Array) -> Array:
        end, start = (process.covariance(past, x, parameters) for x in (new + self.window, new))
        return (end - start) / self.window

    def variance(self, process: Any, new: Array, parameters: Array) -> Array:
        end, start = (
            self.covariance(process, x, new, parameters) for x in (new + self.window, new)
        )
        return (end - start) / self.window


def condition_on_history(
    process: AbstractProcess | None,
    target: Measurement,
    components: VarianceComponents,
    is_observed: Bool[Array, " past"],
    times: Float[Array, " past"],
    design: Float[Array, "past columns"],
    residuals: Float[Array, "past draws+1"],
    new_times: Float[Array, " new"],
    new_design: Float[Array, "new q"],
) -> ConditionalMoments:
    """Condition the ``target``'s deviations at the new times on the residuals.

    ``design`` and ``residuals`` are zero on padding. The design starts with the ``q`` columns of
    the intercept and slopes, which ``new_design`` has for the target. The residuals' last column,
    which is for the posterior mean of the coefficients, is a control variate for the average.
    """

    def build_blocks(parameters: Array) -> tuple[Array, Array]:
        if process is None:
            return jnp.zeros((times.size, times.size)), jnp.zeros((times.size, new_times.size))
        past = process.covariance(times[:, None], times, parameters)
        cross = target.covariance(process, times[:, None], new_times, parameters)
        return past * (is_observed[:, None] & is_observed), cross * is_observed[:, None]

    column_count, effect_count = design.shape[1], new_design.shape[1]
    control_variate = residuals[:, -1] - residuals[:, :-1].mean(axis=1)
    history = jnp.column_stack([design, control_variate, residuals[:, :-1]])
    has_no_parameters = components.parameters.shape[1] == 0
    if has_no_parameters:
        # One rotation then serves every draw.
        past, cross = build_blocks(jnp.zeros(0))
        values, vectors = eigh(past)
        history, cross = vectors.T @ history, vectors.T @ cross

    def condition_draw(inputs: tuple[VarianceComponents, Array]) -> ConditionalMoments:
        draw, residual = inputs
        columns = jnp.vstack([history[:, : column_count + 1].T, residual])
        if has_no_parameters:
            weights = 1 / (draw.noise + draw.process * jnp.maximum(values, 0))
            weighted, draw_cross = weights * columns, cross
            explained = weights @ cross**2
        else:
            draw_past, draw_cross = build_blocks(draw.parameters)
            factor = cholesky(draw.noise * jnp.eye(is_observed.size) + draw.process * draw_past)
            whitened = solve_lower(factor, jnp.hstack([columns.T, draw_cross]))
            weighted = columns = whitened[:, : column_count + 2].T
            draw_cross = whitened[:, column_count + 2 :]
            explained = jnp.sum(draw_cross**2, axis=0)
        gram = jnp.sum(weighted[:column_count, None] * columns, axis=-1)
        kriged = draw.process * (weighted @ draw_cross)
        prior = 0 if process is None else target.variance(process, new_times, draw.parameters)
        remaining = draw.process * jnp.maximum(prior - draw.process * explained, 0)
        variances = target.level * draw.noise + remaining
        # Each independent component of the random effects is an update of rank one.
        loadings = [jnp.sqrt(draw.intercept) * jnp.eye(1, effect_count)[0]]
        for loading in loadings + ([] if draw.slope_factor is None else list(draw.slope_factor)):
            products = loading @ gram[:effect_count]
            inflation = 1 + products[:effect_count] @ loading
            unexplained = loading @ (new_design.T - kriged[:effect_count])
            kriged += jnp.outer(products / inflation, unexplained)
            variances += unexplained**2 / inflation
            gram -= jnp.outer(products[:column_count], products / inflation)
        return ConditionalMoments(
            shifts=kriged[-1],
            average=kriged[-2] + kriged[-1],
            variances=variances,
            grams=gram[:, :column_count],
            scores=gram[:, -1],
        )

    draws = components, history[:, column_count + 1 :].T
    by_draw = (
        jax.vmap(condition_draw)(draws) if has_no_parameters else jax.lax.map(condition_draw, draws)
    )
    return by_draw._replace(
        shifts=by_draw.shifts.T, average=by_draw.average.mean(axis=0), variances=by_draw.variances.T
    )
