"""Predictions and held-out probabilities for a binary or count response."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtri, stdtrit

from jaxsel.lmm.draws import DrawSubset
from jaxsel.lmm.links import compute_marginal_mean, compute_mean
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.prediction import Forecaster, NormalMixture, map_on_all_cores, pad_to_size_class
from jaxsel.lmm.prediction_inputs import PredictionPoints, TermEncoder
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel_kernels.glmm.prediction import Particles, SubjectHistory, condition_on_responses
from jaxsel_kernels.likelihoods import AbstractLikelihood
from jaxsel_kernels.lmm.prediction import ConditionalMoments, Measurement

# Half of the particles for a random intercept alone, and for more effects. Powers of 2.
INTERCEPT_PARTICLES, MULTIVARIATE_PARTICLES = 16, 64
# An intercept's or a slope's posterior has a heavier tail than its normal approximation.
PROPOSAL_DEGREES = 5
MIN_PADDED_LENGTH = 8
# A log-normal mean has no expectation under a variance's heavy-tailed posterior, so the variances
# are capped at this quantile.
MAX_VARIANCE_QUANTILE = 0.99

_condition_on_responses = CompiledFunction(condition_on_responses)


class GLMMForecaster(Forecaster):
    """Predicts the linear predictor, conditional on a subject's responses."""

    # A draw gives one particle, not a whole normal distribution.
    draw_count = 1000

    def __init__(
        self, terms: TermEncoder, draw_subset: DrawSubset, history: PredictionPoints | None
    ) -> None:
        self.likelihood = ModelOptions.from_settings(terms.settings).discrete_likelihood
        self.dispersions = draw_subset.others.get("dispersion", np.zeros(draw_subset.draw_count))
        self._member_moments = dict[Any, ConditionalMoments]()
        super().__init__(terms, draw_subset, history)

    def compute_log_densities(self, training_mask: np.ndarray | None) -> np.ndarray:
        """Return ``(draws, subjects)``: log probabilities given the rest of the training set."""
        sets = self._find_sets(None)
        # A pandas index builds its hash table on first use, which is not thread-safe.
        set_labels, training_sets = sets.to_dict(), sets
        if training_mask is not None:
            training_sets = sets[sets.index.isin(self.labels[training_mask])]

        def compute_log_density(name: Any) -> np.ndarray:
            set_effect = self._compute_set_effect(name, set_labels.get(name), training_sets)
            return self._weigh_particles(name, *set_effect)[1]

        return np.transpose(map_on_all_cores(compute_log_density, self.labels))

    def _flag_new_rows(self, history: PredictionPoints, names: np.ndarray) -> np.ndarray:
        """Equal counts or classes are common, so rows repeat the fit's only as a complete group.

        A group is all of a subject's fitted rows at one time, and each of those matches once.
        """

        def index_rows(*columns: Any) -> pd.MultiIndex:
            table = pd.DataFrame(dict(enumerate(columns)))
            occurrences = table.groupby([0, 1, 2], dropna=False).cumcount()
            return pd.MultiIndex.from_arrays([*columns, occurrences])

        fitted = index_rows(names, self.times, self.responses)
        given = index_rows(history.names, history.times, history.response)
        is_repeated = pd.Series(fitted.isin(given)).groupby([names, self.times]).transform("all")
        return ~given.isin(fitted[is_repeated.to_numpy()])

    def _condition_on_member(self, name: Any) -> ConditionalMoments:
        if name not in self._member_moments:
            zero, variance = 0 * self.components.sets, np.median(self.components.sets)
            moments, _ = self._weigh_particles(name, zero, zero, shared_variance=variance)
            self._member_moments[name] = moments._replace(shifts=None, variances=None)  # type: ignore[arg-type]
        return self._member_moments[name]

    def _condition_on_subject(self, name: Any, *args: Any, **keywords: Any) -> ConditionalMoments:
        # A new level's effect is unknown while its evidence is gathered.
        is_evidence = keywords.get("indicators") is not None
        variance = is_evidence * np.median(self.group_effects.variances.sum(axis=0))
        return self._weigh_particles(name, *args, **keywords | {"shared_variance": variance})[0]

    def _weigh_particles(
        self,
        name: Any,
        set_mean: Any,
        set_variance: Any,
        target: Measurement | None = None,
        new_times: np.ndarray | None = None,
        new_design: np.ndarray | None = None,
        indicators: np.ndarray | None = None,
        shared_variance: Any = 0.0,
    ) -> tuple[ConditionalMoments, np.ndarray]:
        past, *arrays = self._get_subject_arrays(name, new_times, new_design, indicators)
        fitted = self.fitted[past] + np.append(set_mean, set_mean.mean())
        is_observed, times, design, new_times, new_design, response, fitted = (
            pad_to_size_class(x, MIN_PADDED_LENGTH) for x in (*arrays, self.responses[past], fitted)
        )
        components = self.components._replace(intercept=self.components.intercept + set_variance)
        slope_factor = components.slope_factor
        effect_count = 1 + (0 if slope_factor is None else slope_factor.shape[1])
        # A subject's own stream makes the result independent of the order of the threads.
        rng = np.random.default_rng([0, *(past[:1] + 1)])
        return jax.device_get(
            _condition_on_responses(
                self.backend,
                self.likelihood,
                self.process,
                target or Measurement(),
                components,
                self.dispersions,
                np.float64(shared_variance),
                SubjectHistory(is_observed, times, design, response, fitted),  # type: ignore[arg-type]
                self._draw_particles(
                    rng, times.size * (self.process is not None), effect_count, target is not None
                ),
                new_times,
                new_design,
            )
        )

    def _draw_particles(
        self, rng: np.random.Generator, process_count: int, effect_count: int, flips_signs: bool
    ) -> Particles:
        """Draw antithetic quasi-random points. They differ by subject, so errors do not add up."""
        from scipy.stats import qmc, t

        size = process_count + effect_count
        count = INTERCEPT_PARTICLES if size == 1 else MULTIVARIATE_PARTICLES
        if size == 1:
            quantiles = (np.arange(count)[:, None] + 0.5) / (2 * count)
        else:
            # The first coordinates are the most even, and go to the effects.
            quantiles = qmc.Sobol(size, seed=rng).random(count)[:, ::-1].clip(1e-9, 1 - 1e-9)
        effects = stdtrit(PROPOSAL_DEGREES, quantiles[:, process_count:])
        points = np.hstack([ndtri(quantiles[:, :process_count]), effects])
        log_weights = np.tile(-np.sum(effects**2 / 2 + t.logpdf(effects, PROPOSAL_DEGREES), 1), 2)
        uniforms = (rng.permutation(self.dispersions.size) + 0.5) / self.dispersions.size
        # Noise between draws would inflate the variance of a log density, which WAIC penalizes.
        signs = rng.choice([1.0, -1.0] if flips_signs else [1.0], (uniforms.size, size))
        arrays: Any = (
            np.vstack([points, -points]),
            log_weights - logsumexp(log_weights),
            uniforms,
            signs,
        )
        return Particles(*arrays)


def tabulate_means(
    likelihood: AbstractLikelihood, mixture: NormalMixture, level: float, index: pd.Index
) -> pd.DataFrame:
    """Return the posterior mean and interval of the response's mean, from its predictor's."""

    def compute_estimate(means: np.ndarray, sds: np.ndarray) -> np.ndarray:
        if likelihood.is_count:
            sds = np.minimum(sds, np.quantile(sds, MAX_VARIANCE_QUANTILE, axis=1, keepdims=True))
        return compute_marginal_mean(likelihood, means, sds).mean(axis=1)

    table = mixture.to_table(level, index)
    return table.assign(
        estimate=mixture.map_blocks(compute_estimate),
        **{x: compute_mean(likelihood, table[x].to_numpy()) for x in ("lower", "upper")},
    )
