"""Sampling an observed cohort's imputations, and pooling them into one labelled posterior."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.design import Schema
from jaxsel.lmm.draws import LMMPosterior, get_evenly_spaced_indices
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.sampling import LMMSamplingInput, restore_term_order
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.stopping import MAX_STORED_VALUES
from jaxsel_kernels.diagnostics import Diagnostics

MIN_POOLED_DRAWS = 100


class LMMSamplingOutput(NamedTuple):
    """A posterior, and the settings that record how it was sampled."""

    posterior: LMMPosterior
    run_settings: dict[str, Any]


def name_other_quantities(
    schema: Schema, visits: LongitudinalData, options: ModelOptions
) -> list[str]:
    """Return the names of the variances and hyperparameters in a draw."""
    slopes = [schema.covariates[index].name for index in visits.slope_indices]
    return options.get_quantity_names(slopes, visits.shared_variance_names)


def label_solution(
    solution: Solution, item: LMMSamplingInput, *, schema: Schema, imputation_count: int
) -> LMMSamplingOutput:
    """Name one imputation's draws, and thin them so that ``imputation_count`` fit in memory."""
    result, algorithm = (
        restore_term_order(solution, item.source, schema.response),
        solution.algorithm,
    )
    visits, options = item.source, algorithm.options
    assert isinstance(visits, LongitudinalData)
    others = name_other_quantities(schema, visits, options)
    draws, effects = np.split(result.draws, [len(schema.terms) + len(others)])
    posterior = LMMPosterior(schema.terms, others, draws, result.diagnostics, result.thin, effects)
    run_settings = {
        "route": algorithm.route,
        "dtype": solution.dtype,
        "checks": [posterior.get_run_details() | {"converged": posterior.converged}],
    }
    if imputation_count > 1:
        max_count = MAX_STORED_VALUES // (imputation_count * result.draws[..., 0].size)
        posterior = _thin_posterior(posterior, max(max_count, MIN_POOLED_DRAWS))
    return LMMSamplingOutput(posterior, run_settings)


def pool_imputations(outputs: Sequence[LMMSamplingOutput]) -> LMMSamplingOutput:
    """Concatenate the imputations' chains with equal weight.

    Their posteriors differ by design, so a quantity's diagnostics are its worst in any of them.
    """
    if len(outputs) == 1:
        return outputs[0]
    posteriors, settings = zip(*outputs, strict=True)
    checks = [x["checks"][0] for x in settings]
    draw_count = min(x.draws.shape[-1] for x in posteriors)
    r_hat, ess, ess_tail = np.stack([x.diagnostics for x in posteriors], axis=1)
    thinned = [_thin_posterior(x, draw_count) for x in posteriors]
    pooled = dataclasses.replace(
        posteriors[0],
        draws=np.concatenate([x.draws for x in thinned], axis=1),
        effects=np.concatenate([x.effects for x in thinned], axis=1),
        diagnostics=Diagnostics(r_hat.max(axis=0), ess.min(axis=0), np.fmin.reduce(ess_tail)),
        thin=max(1, min(check["iterations"] for check in checks) // draw_count),
    )
    return LMMSamplingOutput(pooled, settings[0] | {"checks": checks})


def _thin_posterior(posterior: LMMPosterior, max_count: int) -> LMMPosterior:
    return posterior.take_draws(get_evenly_spaced_indices(posterior.draws.shape[-1], max_count))
