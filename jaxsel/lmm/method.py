"""The longitudinal model as a method in sweeps."""

import dataclasses
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, check_between, check_keywords
from jaxsel.lmm.fit import fit_preprocessed_data
from jaxsel.lmm.glmm_sampling import GLMMAlgorithm, create_algorithm
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.posteriors import name_other_quantities
from jaxsel.lmm.preprocessing import PreprocessedData, preprocess_table
from jaxsel.lmm.result import LMMFit
from jaxsel.lmm.sampling import (
    LMMAlgorithm,
    LMMSamplingInput,
    get_sampling_result,
    restore_term_order,
)
from jaxsel.lmm.scorer import LMMScorer
from jaxsel.lmm.simulate import ROLES, CohortSimulator, SimulatedCohort
from jaxsel.lmm.simulate_outcomes import OutcomeSimulator
from jaxsel.results.posterior import build_summary_columns
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.keys import derive_chain_keys, derive_key
from jaxsel.runtime.method_protocol import (
    AbstractMethod,
    AbstractSimulator,
    DeferredColumns,
    Replicate,
    ReplicateResult,
    SummaryTable,
)
from jaxsel.runtime.model_parts import find_user_parts
from jaxsel.runtime.stopping import MAX_ITERATIONS, StoppingRule
from jaxsel_kernels.lmm.covariance import UNIFORM_BOUND
from jaxsel_kernels.priors.choice import INTERCHANGEABLE_PRIORS
from jaxsel_kernels.status import Status


class LMM(AbstractMethod):
    """``fit_lmm`` with the given options, for a ``Study``.

    It takes all of them but the columns, which come from the data set, and where to run.
    """

    runs_concurrently = True

    def __init__(
        self,
        *,
        level: float = 0.95,
        chains: int = 4,
        draws: int | None = None,
        max_iterations: int = MAX_ITERATIONS,
        **model: Any,
    ) -> None:
        check_keywords("The lmm method", model, ModelOptions.resolve, MarkerOptions, LMM)
        check_between("level", level, 0, 1)
        names = [field.name for field in dataclasses.fields(MarkerOptions)]
        self.markers = MarkerOptions(**{name: model.pop(name) for name in names if name in model})
        self.options, self.level = ModelOptions.resolve(**model), float(level)
        self.rule = StoppingRule(chains, draws, max_iterations)

    def describe(self) -> dict[str, Any]:
        origin = self.options.origin
        settings = {"level": self.level, "origin": origin if origin is None else str(origin)}
        settings |= self.markers.describe_non_defaults()
        return {"fit": "lmm"} | self.options.describe() | dataclasses.asdict(self.rule) | settings

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[LMMFit]:
        preprocessed = self._preprocess(replicate, seed)
        return (yield from fit_preprocessed_data(preprocessed, self.rule, self.level, seed))

    def summarize_fit(self, fit: LMMFit, keep_draws: bool) -> ReplicateResult:
        draws = fit.posterior.get_draws_by_name() if keep_draws else None
        return ReplicateResult(fit.converged, fit.summary(), fit.posterior.get_run_details(), draws)

    def estimate(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        """Sample a built-in cohort without its table, which only an ``LMMFit`` would need."""
        has_outcomes = isinstance(replicate.simulator, OutcomeSimulator)
        if has_outcomes and not (self.options.is_gaussian or self.markers.imputations):
            return (yield from self._estimate_outcomes(replicate, seed, keep_draws))
        if (cohort := self._get_simulated_cohort(replicate.simulator, replicate.key)) is None:
            return (yield from super().estimate(replicate, seed, keep_draws))
        options, first_age = self.options, cohort.simulator.first_age
        origin = None if options.from_first_visit else options.origin
        if origin is not None and not (isinstance(origin, Real) and origin <= first_age):
            raise InputError(f"origin={origin!r} must be a number, no later than first_age.")
        options.check_size(cohort.simulator.n_markers)
        sampler_configs = cohort.simulator.sampler_configs
        is_collapsed = any(x.coefficient_sampler.is_collapsed for x in sampler_configs)
        if (group := self.get_batch_group()) is not None and not is_collapsed:
            # Equal algorithms and one cohort object let these priors share a batch and a design.
            cohort = replicate.cache.setdefault(group, cohort._replace(options=group))
        algorithm = LMMAlgorithm(
            self.rule,
            cohort.options,
            sampler_configs,
            summary_level=self.level,
            keep_draws=keep_draws,
        )
        item = LMMSamplingInput(cohort, derive_chain_keys(seed, self.rule.chains), options.prior)
        truth, others = replicate.get_truth(), options.get_quantity_names()
        terms = ["Intercept", ROLES["time"], *truth.index.tolist()]
        return (yield from self._sample_summary(algorithm, item, truth, terms, others))

    def _estimate_outcomes(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        """Sample a built-in cohort's binary or count response; the draws stay on the device."""
        preprocessed = self._preprocess(replicate, seed)
        schema, visits = preprocessed.schema, preprocessed.visits
        options = preprocessed.options.for_schema(schema)
        # Only an LMMFit checks for unidentified parameters and bounds, so these cases need one.
        process = options.covariance.process
        has_range = process is not None and process.parameter_names
        if has_range or options.covariance.uniform_prior or visits.visit_counts.max() < 4:
            fit = yield from fit_preprocessed_data(preprocessed, self.rule, self.level, seed)
            return self.summarize_fit(fit, keep_draws)
        algorithm = create_algorithm(
            self.rule, options, visits, summary_level=self.level, keep_draws=keep_draws
        )
        item = LMMSamplingInput(visits, derive_chain_keys(seed, self.rule.chains))
        truth, others = replicate.get_truth(), name_other_quantities(schema, visits, options)
        return (yield from self._sample_summary(algorithm, item, truth, schema.terms, others))

    def _sample_summary(
        self,
        algorithm: LMMAlgorithm | GLMMAlgorithm,
        item: LMMSamplingInput,
        truth: pd.Series,
        terms: list[str],
        others: list[str],
    ) -> FitCoroutine[ReplicateResult]:
        source, response = item.source, ROLES["response"]
        markers = terms[source.n_fixed :]
        # A fit that has excluded or added markers is scored from its table.
        has_all_markers = markers == truth.index.tolist()
        scorer = LMMScorer(
            truth.to_numpy() if has_all_markers else np.zeros(len(markers)),
            source.get_coefficient_indices(algorithm.sampler_config)[source.n_fixed :],
        )
        (solution,) = yield Request(algorithm, [item._replace(scorer=scorer)])
        result, names = get_sampling_result(solution, response), terms + others
        assert result.scores is not None

        def compute_columns() -> dict[str, np.ndarray]:
            loaded = restore_term_order(solution, source, response)
            columns = build_summary_columns(
                loaded.summary, loaded.diagnostics, self.level, source.n_fixed
            )
            return {name: x[: len(terms)] for name, x in columns.items()}

        draws = None
        if algorithm.keep_draws:
            values = restore_term_order(solution, source, response).draws[: len(names)]
            draws = dict(zip(names, values, strict=True))
        is_selected = np.append(np.zeros(source.n_fixed, bool), result.scores.is_selected)
        return ReplicateResult(
            converged=solution.status == Status.CONVERGED,
            summary=SummaryTable(terms, DeferredColumns(is_selected, compute_columns)),
            details={"iterations": result.iterations, **result.scores.details},
            draws=draws,
            metrics=result.scores.metrics if has_all_markers else {},
        )

    def _preprocess(self, replicate: Replicate, seed: int) -> PreprocessedData:
        dataset = replicate.get_dataset()
        roles: dict[str, Any] = {"subject": None, "time": None, **dataset.columns}
        return preprocess_table(
            dataset.table, self.options, self.markers, seed, replicate.backend, **roles
        )

    def get_batch_group(self) -> ModelOptions | None:
        if not self.options.is_gaussian:
            return None
        if type(self.options.prior) not in INTERCHANGEABLE_PRIORS or find_user_parts(self.options):
            return None
        return dataclasses.replace(self.options, prior=INTERCHANGEABLE_PRIORS[0]())

    def estimate_bytes(self, simulator: AbstractSimulator, table_bytes: float) -> float:
        if (cohort := self._get_simulated_cohort(simulator, derive_key(0))) is None:
            return table_bytes
        algorithm = LMMAlgorithm(self.rule, self.options, cohort.simulator.sampler_configs)
        return algorithm.estimate_cost(LMMSamplingInput(cohort, cohort.key)).peak_bytes

    def _get_simulated_cohort(
        self, simulator: AbstractSimulator, key: np.ndarray
    ) -> SimulatedCohort | None:
        if not isinstance(simulator, CohortSimulator) or self.markers.describe_non_defaults():
            return None
        if self.options.needs_table or simulator.needs_table:
            return None
        # Only an LMMFit checks for unidentified parameters and bounds, so these cases need one.
        covariance, ratio = (
            self.options.covariance,
            max(simulator.omega2, simulator.sigma2) / simulator.tau2,
        )
        is_near_bound = covariance.uniform_prior and ratio > UNIFORM_BOUND / 10
        has_range = covariance.process is not None and covariance.process.parameter_names
        if simulator.max_visits == 1 or is_near_bound or has_range:
            return None
        return SimulatedCohort(simulator, key, self.options)
