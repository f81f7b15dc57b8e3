"""Choosing disjoint groups of correlated markers from posterior draws, at a Bayesian FDR.

Candidate groups are grown greedily, and an integer program chooses among them, as in Spector and
Janson (arXiv:2203.17208).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse

# Only this many markers, the most probable, can be in a set.
MAX_CANDIDATES = 1024
# Certain sets leave room in the FDR, which must not admit a set that is more likely false.
MIN_SET_PROBABILITY = 0.5
# A marker this probable starts a group of its own even if an earlier group contains it.
MIN_SEED_PROBABILITY = 0.2
# A group becomes a candidate each time that its probability has grown by this much.
PROBABILITY_STEP = 0.005
# The probability that a set must gain to justify e times as many markers.
SIZE_PENALTY = 0.03
# A group grows until its error is this fraction of the FDR, which can offset another's error.
MIN_ERROR_FRACTION = 0.1
# Null markers are indicated at about the median marker's rate, the background, up to this limit.
MAX_BACKGROUND_RATE = 0.5
# A group's probability is discounted if background misses it in a smaller fraction of the draws.
MIN_BACKGROUND_MISS_RATE = 0.5
# Draws added to a discounted group's misses, since a count of 0 may be Monte Carlo error.
PSEUDOCOUNT = 2
# Markers that correlate more are duplicates, which only Monte Carlo error would separate.
DUPLICATE_CORRELATION = 1 - 1e-5


class MarkerSet(NamedTuple):
    """Markers' indices, the probability that any has an effect, and their least correlation."""

    indices: np.ndarray
    probability: float
    min_correlation: float


@dataclass(frozen=True)
class InclusionDraws:
    """Which markers have an effect in each posterior draw, as ``indicators`` (markers, draws).

    ``get_columns`` maps markers' indices to their values ``(markers, rows)``, whitened and adjusted
    for the covariates. ``empty_probability`` is that of the model without markers.
    """

    indicators: scipy.sparse.csr_array
    get_columns: Callable[[np.ndarray], np.ndarray]
    empty_probability: float

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Each marker's probability of having an effect."""
        return np.diff(self.indicators.indptr) / self.indicators.shape[1]

    @cached_property
    def candidates(self) -> np.ndarray:
        """The indices of the markers that can be in a set, by decreasing probability."""
        count = min(MAX_CANDIDATES, np.count_nonzero(self.probabilities))
        return np.argsort(-self.probabilities, kind="stable")[:count]

    def select_sets(self, fdr: float, min_correlation: float) -> list[MarkerSet]:
        """Return disjoint sets whose mean probability is at least ``1 - fdr``, likeliest first."""
        indicators = self.indicators[self.candidates].toarray()
        if indicators.any(axis=0).mean() < 1 - fdr:
            return []
        background_rate = min(float(np.median(self.probabilities)), MAX_BACKGROUND_RATE)
        search = _GroupSearch(indicators, self._correlations, background_rate, fdr, min_correlation)
        groups = _choose_groups(search.find_groups(), fdr)
        if not groups and self.empty_probability <= fdr:
            # Background hides where in a large block the effect is, but some marker has one.
            groups = _choose_groups([search.find_leading_block()], fdr)
        sets = [
            MarkerSet(
                self.candidates[members],
                probability,
                float(self._correlations[np.ix_(members, members)].min()),
            )
            for members, probability in groups
        ]
        return sorted(sets, key=lambda x: (-x.probability, x.indices[0]))

    @cached_property
    def _correlations(self) -> np.ndarray:
        """The candidates' absolute correlations."""
        columns = self.get_columns(self.candidates)
        gram = columns @ columns.T
        norms = np.sqrt(np.diag(gram)).clip(np.finfo(float).tiny ** 0.5)
        correlations = np.abs(gram / np.outer(norms, norms)).clip(max=1)
        np.fill_diagonal(correlations, 1)
        return correlations


class _Group(NamedTuple):
    members: list[int]
    probability: float


@dataclass(frozen=True)
class _GroupSearch:
    """The candidates' ``indicators`` and ``correlations``, by decreasing probability."""

    indicators: np.ndarray
    correlations: np.ndarray
    background_rate: float
    fdr: float
    min_correlation: float

    @cached_property
    def counts(self) -> np.ndarray:
        return self.indicators.sum(axis=1)

    def find_groups(self) -> list[_Group]:
        """Grow groups from each seed, with and without the members of the earlier ones."""
        probabilities = self.counts / self.indicators.shape[1]
        upper_bounds = (self.correlations >= self.min_correlation) @ probabilities
        is_unused = np.ones(probabilities.size, bool)
        groups: dict[tuple[int, ...], _Group] = {}
        for seed in np.flatnonzero(upper_bounds >= MIN_SET_PROBABILITY).tolist():
            paths = []
            if is_unused[seed]:
                paths.append(list(self._grow_group(seed, is_unused)))
            if probabilities[seed] >= MIN_SEED_PROBABILITY:
                paths.append(list(self._grow_group(seed, probabilities < 1 - self.fdr)))
            for path in filter(None, paths):
                is_unused[path[-1].members] = False
                groups |= {tuple(group.members): group for group in path}
        return [group for group in groups.values() if group.probability >= MIN_SET_PROBABILITY]

    def find_leading_block(self) -> _Group:
        """Return the likeliest marker with all that can share its set, without a discount."""
        members = list[int]()
        for marker, correlations in enumerate(self.correlations):
            if (correlations[members] >= self.min_correlation).all():
                members.append(marker)
        return _Group(members, float(self.indicators[members].any(axis=0).mean()))

    def _grow_group(self, seed: int, is_available: np.ndarray) -> Iterator[_Group]:
        """Yield nested groups, until one is nearly certain or cannot grow."""
        is_eligible, gains = is_available.copy(), self.counts.copy()
        is_eligible[seed] = True
        is_covered, members = np.zeros(self.indicators.shape[1], bool), list[int]()
        marker, last_probability = seed, 0.0
        while True:
            added = np.flatnonzero(
                is_eligible & (self.correlations[marker] > DUPLICATE_CORRELATION)
            )
            is_new = self.indicators[added].any(axis=0) & ~is_covered
            members += added.tolist()
            is_covered |= is_new
            gains -= self.indicators[:, is_new].sum(axis=1)
            is_eligible[added] = False
            is_eligible &= self.correlations[marker] >= self.min_correlation
            # A substitute is in only when the group is not, unlike a marker with its own effect.
            miss_count = int(np.count_nonzero(~is_covered))
            scores = is_eligible * (gains - self.background_rate * miss_count) * gains / self.counts
            probability = self._compute_probability(miss_count, len(members))
            marker = int(scores.argmax())
            is_last = probability >= 1 - MIN_ERROR_FRACTION * self.fdr or scores[marker] <= 0
            if is_last or probability >= last_probability + PROBABILITY_STEP:
                last_probability = probability
                yield _Group(sorted(members), probability)
            if is_last:
                return

    def _compute_probability(self, miss_count: int, size: int) -> float:
        """Return the probability of ``size`` markers that no indicator marks in some draws.

        Background alone indicates a large group in most draws, so its ``miss_count`` is scaled up.
        """
        miss_rate = (1 - self.background_rate) ** size / MIN_BACKGROUND_MISS_RATE
        scaled_count = (miss_count + PSEUDOCOUNT) / min(miss_rate, 1) - PSEUDOCOUNT
        return float(1 - scaled_count / self.indicators.shape[1])


def _choose_groups(groups: list[_Group], fdr: float) -> list[_Group]:
    """Maximize the expected number of true sets, less a penalty on their sizes, within ``fdr``.

    Probability above ``1 - fdr / 2`` earns nothing. A limit of ``1 - fdr`` would leave no margin
    for a probability that is overestimated.
    """
    probabilities = np.array([group.probability for group in groups])
    if not (probabilities >= 1 - fdr).any():
        return []
    from scipy.optimize import milp

    sizes = [len(group.members) for group in groups]
    members = np.concatenate([group.members for group in groups])
    membership = scipy.sparse.csc_array((np.ones(members.size), members, np.cumsum([0, *sizes])))
    solution = milp(
        SIZE_PENALTY * np.log(sizes) - probabilities.clip(max=1 - fdr / 2),
        integrality=1,
        bounds=(0, 1),
        constraints=[(membership, 0, 1), (1 - fdr - probabilities, -np.inf, 0)],
    )
    return [groups[index] for index in np.flatnonzero(solution.x > 0.5)]
