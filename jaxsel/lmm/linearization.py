"""A binary or count response as a working normal one, for penalized quasi-likelihood."""

import numpy as np
from scipy.special import logit

from jaxsel.lmm.links import compute_information, compute_mean
from jaxsel.lmm.visits import LongitudinalData
from jaxsel_kernels.likelihoods import AbstractLikelihood

# Under separation a predictor would diverge, so it stays within these log odds or above that rate.
MAX_LOGIT = 8.0
BACKFITTING_CYCLES = 10


class Linearization:
    """``working_response`` is about normal around the predictor, with ``noise_variances``.

    It covers some ``rows``. The offset and the effects of groups within subjects are subtracted.
    """

    def __init__(
        self, likelihood: AbstractLikelihood, visits: LongitudinalData, rows: np.ndarray
    ) -> None:
        self.likelihood, self.response = likelihood, visits.response[rows]
        self.offset = (visits.get_offset() + _estimate_group_effects(likelihood, visits))[rows]
        self.predictor = _guess_predictor(likelihood, visits.response)[rows]

    @property
    def noise_variances(self) -> np.ndarray:
        """The variance of each row's working response, given its predictor, without dispersion."""
        return 1 / compute_information(self.likelihood, self.predictor)

    @property
    def working_response(self) -> np.ndarray:
        """The link of the response, to first order around the predictor."""
        residuals = self.response - compute_mean(self.likelihood, self.predictor)
        return self.predictor - self.offset + residuals * self.noise_variances

    def update_predictor(self, fitted: np.ndarray) -> None:
        """Move the predictor towards the ``fitted`` values of the working response."""
        limit = self.likelihood.max_predictor_change
        predictor = self.predictor + np.clip(fitted + self.offset - self.predictor, -limit, limit)
        highest = MAX_LOGIT if self.likelihood.is_binary else np.inf
        self.predictor = np.clip(predictor, -MAX_LOGIT, highest)


def _guess_predictor(likelihood: AbstractLikelihood, response: np.ndarray) -> np.ndarray:
    mean = response.mean()
    if likelihood.is_binary:
        return np.full(response.size, logit(mean))
    return np.log((response + np.minimum(mean, 1)) / (1 + 1 / (1 + mean)))


def _estimate_group_effects(likelihood: AbstractLikelihood, visits: LongitudinalData) -> np.ndarray:
    """Return the shrunken effects of groups within subjects, which would resemble covariance."""
    codes = [x.codes for x in visits.groups if not x.is_constant_within(visits.subjects)]
    offset = visits.get_offset()
    predictor = offset + np.mean(_guess_predictor(likelihood, visits.response) - offset)
    effects = np.zeros((1 + len(codes), offset.size))
    for _ in range(BACKFITTING_CYCLES * bool(codes)):
        for effect, levels in zip(effects, [visits.subjects, *codes], strict=True):
            scores = np.bincount(levels, visits.response - compute_mean(likelihood, predictor))
            information = np.bincount(levels, compute_information(likelihood, predictor))
            step = np.clip((scores[levels] - effect) / (information[levels] + 1), -1, 1)
            effect += step
            predictor += step
    return effects[1:].sum(axis=0)
