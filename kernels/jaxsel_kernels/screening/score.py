"""Score tests of markers against one null model of a binary or count response."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.screening.calibration import (
    Calibration,
    Components,
    calibrate_variance,
    compute_forms,
    recalibrate_variance,
)
from jaxsel_kernels.screening.projection import (
    FLAT_PRECISION,
    RANK_TOLERANCE,
    Projection,
    Residual,
    Rows,
    adjust_terms,
    standardize_terms,
)
from jaxsel_kernels.screening.saddlepoint import (
    ORDERS,
    Cumulants,
    compute_cumulants,
    compute_deviate,
    sum_cumulants,
)
from jaxsel_kernels.screening.tests import MarkerTest, Scalar, map_in_batches
from jaxsel_kernels.screening.working_model import (
    DiscreteColumns,
    WorkingState,
    fit_working_model,
    initialize_state,
    linearize,
)

NULL_VARIANCE_STEPS = 20
# A marker changes the variances of counts more than the correlation of a binary response.
REFIT_VARIANCE_STEPS = {"binomial": 4, "poisson": 8}
# The calibration is linear, and could make an unusual marker's variance negative. It is at least
# this fraction of the working variance, or of the variance under exchangeable rows if that is less.
MIN_VARIANCE_RATIO = 0.25
# The smallest fraction of the score's variance that a marker may leave unexplained.
MIN_UNEXPLAINED = 0.02
# A crossed factor limits the degrees of freedom fully if its effects have this reliability.
MIN_RELIABILITY = 0.25
# One step from the null model is accurate unless the statistic, or the product of the standardized
# slope and the marker's skewness, exceeds these.
MAX_LINEAR_STATISTIC, MAX_LINEAR_CURVATURE = 2.5, 0.8


class NullModel(NamedTuple):
    """The fit without markers, on the rows that are ``used``.

    Attributes
    ----------
    state, marginal_state
        The fit, and the same without the nested factors' effects. The latter weights the rows of a
        test, since weights that depend on a subject's response would distort its tails.
    response
        The column whose weighted residuals under ``marginal_state`` are the fit's scores.
    is_separated
        Whether the prior determines a covariate's coefficient.
    """

    used: Rows
    state: WorkingState
    marginal_state: WorkingState
    response: Rows
    calibration: Calibration
    converged: Bool[Array, ""]
    is_separated: Bool[Array, ""]


def fit_null_model(data: DiscreteColumns, used: Rows, block_steps: int) -> NullModel:
    """Fit the covariates alone. ``block_steps`` is that of ``iterate_while``."""
    columns, start = data.groups.columns, initialize_state(data, used)
    fit = fit_working_model(data, start, used, columns, NULL_VARIANCE_STEPS, block_steps)
    state = marginal_state = fit.state
    conditional = marginal = linearize(data, state, used, columns, FLAT_PRECISION)
    scores = conditional.projection.residualize(conditional.response).weighted
    if not data.likelihood.is_binary:
        predictor = state.offset + columns @ fit.coefficients
        predictor += jax.nn.logsumexp(state.predictor, b=used) - jax.nn.logsumexp(predictor, b=used)
        marginal_state = state._replace(predictor=predictor)
        marginal = linearize(data, marginal_state, used, columns, FLAT_PRECISION)
    response = used * (conditional.response + (marginal.noise - conditional.noise) * scores)
    slope_projection = None if data.likelihood.is_binary else conditional.projection
    calibration = calibrate_variance(data, marginal, scores, slope_projection)
    is_separated = jnp.any(fit.flag_separation()[data.groups.level_factors.size :])
    return NullModel(
        used, state, marginal_state, response, calibration, fit.converged, is_separated
    )


class _Reference(NamedTuple):
    """What the tests on one set of rows share.

    Attributes
    ----------
    variance_coefficients
        Those of ``Calibration.variance``, for these rows.
    slope_scale
        The information at these rows' mean response, over that at their fitted mean.
    subject_cumulants, row_cumulants
        The totals of the scores' cumulants by subject, and by row beyond the subjects'.
    """

    projection: Projection
    loadings: Rows
    response: Residual
    variance_coefficients: Components
    slope_scale: Scalar
    subject_weights: Float[Array, " subjects"]
    subject_cumulants: Cumulants
    row_cumulants: Cumulants


def _build_reference(
    data: DiscreteColumns, null: NullModel, observed: Rows | None = None
) -> _Reference:
    """Prepare the tests on the ``observed`` rows, or on all that the null model used."""
    rows = null.used if observed is None else observed
    model = linearize(data, null.marginal_state, rows, data.groups.columns, FLAT_PRECISION)
    precision, response = model.projection.precision, model.projection.residualize(null.response)
    weights, scores = precision.weights, response.weighted
    coefficients, slope_scale = null.calibration.variance, jnp.ones(())
    if observed is not None:
        # Which rows are observed may depend on the response, as in a case-cohort study.
        coefficients = recalibrate_variance(data, model, scores, coefficients)
        likelihood = data.likelihood
        actual, fitted = (
            likelihood.compute_information(likelihood.apply_link(rows @ x / jnp.sum(rows)))
            for x in (data.groups.response, likelihood.compute_mean(null.state.predictor))
        )
        slope_scale = actual / fitted

    totals, visits = data.sum_by_subject(weights), jnp.maximum(data.sum_by_subject(rows), 1)
    # A subject's information about a constant marker, which a large subject variance bounds.
    direction = data.sum_by_subject(precision.directions[data.subject_factor])
    information = totals - precision.shrinkages[data.subject_factor] * direction**2
    # Averaging over a subject's rows retains this fraction of independent rows' cumulants.
    retained = jnp.stack([visits ** (1 - order) for order in ORDERS])
    subject_cumulants = sum_cumulants(data.sum_by_subject(scores), information)
    row_cumulants = sum_cumulants(scores, weights)
    row_cumulants -= subject_cumulants * (retained @ information) / jnp.sum(information)
    row_cumulants /= jnp.maximum(1 - retained @ totals / jnp.sum(totals), 0.05)
    return _Reference(
        model.projection,
        model.loadings,
        response,
        coefficients,
        slope_scale,
        information,
        subject_cumulants,
        row_cumulants,
    )


def _find_observed(null: NullModel, terms: Float[Array, "terms rows"]) -> Rows:
    return null.used * ~jnp.isnan(terms).any(axis=0)


def _compute_score_cumulants(
    data: DiscreteColumns, reference: _Reference, marker: Rows
) -> tuple[Cumulants, Scalar]:
    """Return the score's cumulants and the marker's skewness.

    The marker is taken as a value for each subject, plus an independent one for each row.
    """
    weights = reference.projection.precision.weights
    totals = data.sum_by_subject(weights)
    means = data.sum_by_subject(weights * marker) / jnp.where(totals > 0, totals, 1)
    overall = compute_cumulants(marker, weights)
    between = compute_cumulants(means, reference.subject_weights) * reference.subject_cumulants
    within = (overall - compute_cumulants(means, totals)) * reference.row_cumulants
    return (between + within).at[0].max(between[0] / 10), overall[1] / overall[0]


def _compute_df(
    calibration: Calibration, projection: Projection, marker: Residual, forms: Array
) -> tuple[Scalar, Scalar]:
    """Return the number of independent contrasts that estimate a score's variance.

    It is set by one component of the marker, whose share of the information is also returned.
    """
    shares = calibration.share_scales * forms[: calibration.share_scales.size]
    shares, inverse_df = jnp.minimum(shares / marker.multiply(marker), 1), calibration.inverse_df
    for factor in range(len(projection.precision.data.crossed_counts)):
        contrasts = projection.compute_contrasts(factor, marker)
        # A factor whose variance is near 0 adds nothing to the score's variance.
        reliability = contrasts.expected_squares / contrasts.df
        shares = jnp.append(shares, contrasts.share * jnp.fmin(reliability / MIN_RELIABILITY, 1))
        inverse_df = jnp.append(inverse_df, 1 / jnp.fmax(contrasts.df, 1))
    inverse_df *= shares**2
    return jnp.maximum(1 / jnp.max(inverse_df), 2), shares[jnp.argmax(inverse_df)]


class ScoreTest(NamedTuple):
    """A test whose slope is one step from the null model, and whether that step ``is_inaccurate``.

    ``dispersion`` is the score's variance over its derivative.
    """

    test: MarkerTest
    is_inaccurate: Bool[Array, ""]
    dispersion: Scalar


def compute_score_tests(
    data: DiscreteColumns,
    null: NullModel,
    terms: Float[Array, "markers terms rows"],
    is_complete: bool,
    batch_size: int,
) -> ScoreTest:
    """Test each marker's last term beside its other terms, on the rows where it is not NaN.

    If ``is_complete`` there is no NaN, and all markers share one projection.
    """
    shared, calibration = _build_reference(data, null), null.calibration

    def test_marker(marker_terms: Float[Array, "terms rows"]) -> ScoreTest:
        observed = null.used if is_complete else _find_observed(null, marker_terms)
        standardized, units = standardize_terms(marker_terms, observed)
        reference = shared if is_complete else _build_reference(data, null, observed)
        marker, _, unique = adjust_terms(reference.projection, standardized)
        score, information = marker.multiply(reference.response), marker.multiply(marker)
        forms = compute_forms(data, reference.loadings * marker.weighted)
        cumulants, skewness = _compute_score_cumulants(data, reference, marker.values)
        variance = jnp.maximum(
            information + reference.variance_coefficients @ forms,
            MIN_VARIANCE_RATIO * jnp.minimum(information, cumulants[0]),
        )
        slope = reference.slope_scale * jnp.maximum(
            information + calibration.slope @ forms, MIN_VARIANCE_RATIO * information
        )
        estimate, error = score / slope, jnp.sqrt(variance) / slope
        statistic = estimate / error

        # Near the centre the approximation is unstable, and it never exceeds the normal deviate.
        size = jnp.maximum(jnp.abs(statistic), 1)
        deviate = statistic * jnp.clip(compute_deviate(size, cumulants) / size, 0.1, 1)

        # The variance includes the marker's own contrast. Removing it gives a t statistic.
        df, share = _compute_df(calibration, reference.projection, marker, forms)
        unexplained = jnp.maximum(1 - deviate**2 / df, jnp.maximum(1 - share, MIN_UNEXPLAINED))
        correction = jnp.sqrt(unexplained * df / (df - 1))
        test = MarkerTest.from_wald(estimate, error, error * correction, df - 1, unique)
        test = test._replace(corrected_statistic=deviate / correction, converged=null.converged)
        is_inaccurate = (size > MAX_LINEAR_STATISTIC) | (
            jnp.abs(estimate * skewness) > MAX_LINEAR_CURVATURE
        )
        is_inaccurate &= unique > RANK_TOLERANCE
        return ScoreTest(test.rescale(units), is_inaccurate, variance / slope)

    return map_in_batches(test_marker, terms, batch_size)


def refit_slopes(
    data: DiscreteColumns,
    null: NullModel,
    terms: Float[Array, "markers terms rows"],
    scores: ScoreTest,
    batch_size: int,
    block_steps: int,
) -> MarkerTest:
    """Replace each inaccurate slope and its errors by those of a fit that includes the marker.

    ``at_bound`` flags a slope that the prior determines, as it does under separation. If the
    fit does not converge the slope is NaN, and the test, which does not need it, stands.
    """

    def refit_marker(index: Array) -> MarkerTest:
        test, _, dispersion = jax.tree.map(lambda x: x[index], scores)
        observed = _find_observed(null, terms[index])
        standardized, units = standardize_terms(terms[index], observed)
        columns = jnp.hstack([data.groups.columns, standardized.T])
        fit = fit_working_model(
            data,
            null.state,
            observed,
            columns,
            REFIT_VARIANCE_STEPS[data.likelihood.name],
            block_steps,
        )
        units = jnp.where(fit.converged, units, jnp.nan)
        error = units * jnp.sqrt(dispersion * fit.coefficient_variances[-1])
        return test._replace(
            estimate=units * fit.coefficients[-1],
            std_error=error,
            corrected_error=error,
            at_bound=fit.converged & fit.flag_separation()[-1],
        )

    count = jnp.sum(scores.is_inaccurate)
    (pending,) = jnp.nonzero(scores.is_inaccurate, size=len(terms))

    def refit_batch(batch_index: Array, tests: MarkerTest) -> MarkerTest:
        # The last batch repeats its last marker.
        indices = pending[jnp.minimum(batch_index * batch_size + jnp.arange(batch_size), count - 1)]
        refitted = jax.vmap(refit_marker)(indices)
        return jax.tree.map(lambda old, new: old.at[indices].set(new), tests, refitted)

    return jax.lax.fori_loop(0, -(-count // batch_size), refit_batch, scores.test)
