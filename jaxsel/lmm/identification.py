"""Parameters of the mixed model that are not identified, or whose posterior is at a bound.

Their priors are proper, so their chains pass R-hat and ESS whatever the data say.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from jaxsel.errors import format_name_list
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.variogram import compute_process_covariance
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.identification import (
    create_residualizer,
    describe_aliased_markers,
    draw_residual_probes,
)
from jaxsel.results.posterior import Posterior
from jaxsel.runtime.backend import Backend
from jaxsel_kernels.lmm.covariance import UNIFORM_BOUND, CovarianceSpec
from jaxsel_kernels.lmm.sampler import CORRELATION_PREFIX, SLOPE_PREFIX
from jaxsel_kernels.padding import round_up_to_size_class
from jaxsel_kernels.processes import Exponential

# Visits per subject, beyond the number of covariates, on which identification is checked.
CHECKED_VISIT_COUNT = 12
RANK_TOLERANCE = 1e-9
# Below this fraction of the response's variance, the noise variance is rounding error.
MIN_NOISE_FRACTION = 1e-12
# A flat likelihood puts 10% of a ratio's posterior in the top tenth of the uniform prior's range.
MAX_MASS_NEAR_BOUND = 0.05
# The range is at a limit if, with this probability, all correlations are within the margin of it.
RANGE_LIMIT_PROBABILITY = 0.95
CORRELATION_MARGIN = 0.1


def find_estimation_problems(
    posterior: Posterior, visits: LongitudinalData, options: ModelOptions, marker_names: list[str]
) -> list[str]:
    """Return each problem's cause and remedy."""
    problems = [
        _describe_unidentified_variances(posterior, visits, options),
        _describe_aliased_markers(visits, marker_names),
        *_describe_bounds(posterior, visits, options.covariance),
    ]
    return [problem for problem in problems if problem]


def _describe_unidentified_variances(
    posterior: Posterior, visits: LongitudinalData, options: ModelOptions
) -> str | None:
    """Parameters are identified if the residuals' covariance has independent derivatives by them.

    Random vectors stand in for the matrices, which would have ``rows ** 2`` entries.
    """
    rows = _select_rows(visits)
    covariates = visits.covariates[rows]
    probes, residualize = draw_residual_probes(covariates), create_residualizer(covariates)
    products = dict(_multiply_derivatives(posterior, visits, options.covariance, rows, probes))
    # A binary response has the logistic distribution's noise, which only sets the scale.
    if not options.likelihood.is_count or "dispersion" in posterior.others:
        products["dispersion" if "dispersion" in posterior.others else "tau2"] = probes
    if not products:
        return None
    columns = [residualize(x).ravel() / rows.size**0.5 for x in products.values()]
    _, singular_values, directions = np.linalg.svd(np.transpose(columns), full_matrices=False)
    null_space = directions[singular_values < RANK_TOLERANCE]
    if not null_space.size:
        return None
    names = np.array(list(products))[np.abs(null_space).max(axis=0) > 1e-6].tolist()
    names = [name for name in names if name in posterior.others]
    if np.bincount(visits.subjects).max() == 1:
        cause = (
            "every subject has one row. Check `subject`, or use random_intercept=False and "
            "process='none'"
        )
    elif "omega2_set" in names:
        cause = "the matched sets coincide with the subjects or the covariates. Omit `matched`"
    elif any(name.startswith("omega2_group") for name in names):
        cause = (
            "the covariates, or other random effects, distinguish the group's levels. Remove one"
        )
    elif any(name.startswith(SLOPE_PREFIX) for name in names):
        cause = "subjects have too few distinct values for these random slopes. Remove them"
    elif "sigma2" in names:
        cause = "there are too few distinct times for this process. Use process='none'"
    else:
        cause = "the covariates distinguish the subjects. Remove those that do"
    return (
        f"{format_name_list(names)} cannot be identified, so the prior sets the estimates: {cause}."
    )


def _select_rows(visits: LongitudinalData) -> np.ndarray:
    """Return a bounded number of each subject's rows, evenly spaced."""
    counts = np.bincount(visits.subjects)
    strides = np.maximum(1, counts // (CHECKED_VISIT_COUNT + visits.n_fixed))
    visit_indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.flatnonzero(visit_indices % strides[visits.subjects] == 0)


def _multiply_derivatives(
    posterior: Posterior,
    visits: LongitudinalData,
    spec: CovarianceSpec,
    rows: np.ndarray,
    probes: np.ndarray,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each parameter with the covariance's derivative by it, times ``probes``."""

    def create_indicators(groups: np.ndarray) -> Any:
        return scipy.sparse.csr_array((np.ones(rows.size), (np.arange(rows.size), groups)))

    subjects = create_indicators(visits.subjects[rows])
    if spec.random_intercept:
        yield "omega2", subjects @ (subjects.T @ probes)
    yield from _multiply_slope_derivatives(posterior, visits, spec, rows, subjects, probes)
    codes = {f"omega2_group[{group.name}]": group.codes for group in visits.groups}
    if visits.sets is not None:
        codes[visits.set_variance_name] = visits.sets[visits.subjects]
    for name, levels in codes.items():
        indicators = create_indicators(levels[rows])
        yield name, indicators @ (indicators.T @ probes)
    if (process := spec.process) is not None:
        pairs = (subjects @ subjects.T).nonzero()
        # Padding lets data sets of similar sizes share a compilation.
        pair_count = pairs[0].size
        first_times, second_times = [
            np.resize(visits.process_times[rows][x], round_up_to_size_class(pair_count, 1))
            for x in pairs
        ]

        def multiply(parameters: np.ndarray) -> np.ndarray:
            values = compute_process_covariance(
                Backend.choose("cpu"), process, first_times, second_times, parameters
            )
            entries = np.asarray(values)[:pair_count]
            # The scale depends on the unit of time, and has no effect on the rank.
            return scipy.sparse.csr_array((entries / (np.abs(entries).max() or 1), pairs)) @ probes

        medians = np.array(
            [np.median(posterior.get_other_draws(x)) for x in process.parameter_names], float
        )
        yield "sigma2", (product := multiply(medians))
        for name, step in zip(process.parameter_names, np.diag(medians / 10), strict=True):
            yield name, multiply(medians + step) - product


def _multiply_slope_derivatives(
    posterior: Posterior,
    visits: LongitudinalData,
    spec: CovarianceSpec,
    rows: np.ndarray,
    subjects: Any,
    probes: np.ndarray,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the same for the slopes' variances and correlations. ``subjects`` are indicators."""
    design = visits.slope_design[rows]
    design = design - spec.random_intercept * design.mean(axis=0)
    slopes = list((design / np.sqrt(np.mean(design**2, axis=0))).T[..., None])
    effects = [np.ones((rows.size, 1))] * spec.random_intercept + slopes
    pairs = [*zip(slopes, slopes, strict=True), *itertools.combinations(effects, 2)]
    names = [x for x in posterior.others if x.startswith((SLOPE_PREFIX, CORRELATION_PREFIX))]
    for name, pair in zip(names, pairs, strict=True):
        halves = [a * (subjects @ (subjects.T @ (b * probes))) for a, b in (pair, pair[::-1])]
        yield name, np.add(*halves)


def _describe_aliased_markers(visits: LongitudinalData, names: list[str]) -> str | None:
    markers, probes = visits.markers, draw_residual_probes(visits.covariates)
    first_rows = visits.first_rows
    products = markers.levels.T @ np.add.reduceat(probes, first_rows)
    slope_sums = np.add.reduceat(markers.slope_basis[:, None] * probes, first_rows)
    products[markers.counts.constant :] += markers.slopes.T @ slope_sums
    products = np.vstack([products, markers.varying.T @ probes])[np.argsort(markers.order)]
    centred_norms = markers.compute_standard_deviations(visits.subjects) * len(probes) ** 0.5
    return describe_aliased_markers(names, products, centred_norms)


def _describe_bounds(
    posterior: Posterior, visits: LongitudinalData, spec: CovarianceSpec
) -> Iterator[str]:
    has_noise = "tau2" in posterior.others
    noise = posterior.get_other_draws("tau2") if has_noise else np.ones(1)
    if has_noise and np.median(noise) < MIN_NOISE_FRACTION * visits.response.var():
        yield (
            "'tau2' is at its bound of 0: the model reproduces the response exactly. Check that "
            "the response varies within subjects, and that no marker or covariate is a copy of it."
        )
    for name in ("omega2", visits.set_variance_name, "sigma2"):
        # With slopes, the bound applies at the covariates' means, not where omega2 is reported.
        is_bounded = spec.uniform_prior and not (name == "omega2" and visits.slope_indices)
        if is_bounded and name in posterior.others:
            mass = np.mean(posterior.get_other_draws(name) / noise > 0.9 * UNIFORM_BOUND)
            if mass > MAX_MASS_NEAR_BOUND:
                yield (
                    f"{name}{' / tau2' * has_noise} is within 10% of the uniform prior's bound of "
                    f"{UNIFORM_BOUND:g} with probability {mass:.2f}, so the bound distorts the "
                    "estimates. Use variance_prior='inverse_square'."
                )
    if isinstance(spec.process, Exponential):
        yield from _describe_range_limits(posterior.get_other_draws("range"), visits)


def _describe_range_limits(ranges: np.ndarray, visits: LongitudinalData) -> Iterator[str]:
    lags = np.diff(visits.process_times) * (np.diff(visits.subjects) == 0)
    if not lags.any():
        return
    longest_lag, shortest_lag = np.bincount(visits.subjects[1:], lags).max(), lags[lags > 0].min()
    if np.mean(np.exp(-longest_lag / ranges) > 1 - CORRELATION_MARGIN) > RANGE_LIMIT_PROBABILITY:
        yield (
            "'range' is far longer than any subject's follow-up, so the process is at its limit "
            "of a random intercept and the prior sets the range. Use random_intercept=True with "
            "process='brownian' or 'none'."
        )
    if np.mean(np.exp(-shortest_lag / ranges) < CORRELATION_MARGIN) > RANGE_LIMIT_PROBABILITY:
        yield (
            "'range' is far shorter than any gap between visits, so the process is at its limit "
            "of independent noise and the prior sets the range. Use process='none'."
        )
