"""Sets from posteriors that are written down, so that the expected sets are known."""

import itertools

import numpy as np
import pytest
import scipy.sparse

from jaxsel.results.set_selection import MAX_CANDIDATES, PSEUDOCOUNT, InclusionDraws

DRAW_COUNT = 2000


def draw_indicators(effects, marker_count, rng, background_rate=0.0):
    """Each effect maps its alternative markers to their probabilities, which are exact."""
    indicators = rng.random((marker_count, DRAW_COUNT)) < background_rate
    for effect in effects:
        counts = np.round(DRAW_COUNT * np.array(list(effect.values()))).astype(int)
        indicators[np.repeat(list(effect), counts), rng.permutation(DRAW_COUNT)[: counts.sum()]] = 1
    return indicators


def draw_columns(marker_count, block_size, rng, rho=0.9):
    factors = rng.normal(size=(marker_count, 200))[np.arange(marker_count) // block_size]
    return rho**0.5 * factors + (1 - rho) ** 0.5 * rng.normal(size=factors.shape)


def select_sets(indicators, columns, fdr=0.05, min_correlation=0.5):
    empty_probability = 1 - indicators.any(axis=0).mean()
    draws = InclusionDraws(
        scipy.sparse.csr_array(indicators), columns.__getitem__, empty_probability
    )
    return draws.select_sets(fdr, min_correlation)


def get_members(sets):
    return sorted(sorted(x.indices.tolist()) for x in sets)


@pytest.mark.parametrize(
    ("effects", "expected"),
    [
        ([], []),
        ([dict.fromkeys(range(4), 0.25)], [[0, 1, 2, 3]]),
        ([{0: 0.98, 1: 0.02}], [[0]]),
        ([{0: 0.6, 1: 0.39, 2: 0.01}], [[0, 1]]),
        # Two effects in one block stay apart.
        ([{0: 0.6, 1: 0.4}, {2: 0.7, 3: 0.3}], [[0, 1], [2, 3]]),
        ([{0: 1.0}, {1: 0.6}], [[0]]),
        # The probabilities sum to 1.5, but the group's is 1 - 0.7 ** 5.
        ([{index: 0.3} for index in range(5)], []),
        # Markers 0 and 5 are uncorrelated.
        ([{0: 0.5, 5: 0.5}], []),
        # Certain sets offset a likely one, but never one that is more likely false.
        ([{0: 0.92}], []),
        ([{0: 0.92}, {5: 1.0}], [[0], [5]]),
        ([{0: 0.45}] + [{j: 1.0} for j in range(5, 20)], [[j] for j in range(5, 20)]),
    ],
)
def test_known_posteriors(effects, expected):
    rng = np.random.default_rng(0)
    sets = select_sets(draw_indicators(effects, 20, rng), draw_columns(20, 5, rng))
    assert get_members(sets) == expected


def test_looser_options_give_smaller_or_uncorrelated_sets():
    rng = np.random.default_rng(0)
    indicators = draw_indicators([{0: 0.9, 1: 0.1}, {5: 0.45, 10: 0.45}], 15, rng)
    columns = draw_columns(15, 5, rng)
    assert get_members(select_sets(indicators, columns)) == [[0, 1]]
    assert get_members(select_sets(indicators, columns, fdr=0.2)) == [[0]]
    assert get_members(select_sets(indicators, columns, min_correlation=0)) == [[0, 1], [5, 10]]


def test_a_duplicate_is_never_left_out():
    rng = np.random.default_rng(0)
    columns = draw_columns(5, 5, rng)
    columns[1] = -3 * columns[0]
    assert get_members(select_sets(draw_indicators([{0: 0.99, 1: 0.01}], 5, rng), columns)) == [
        [0, 1]
    ]


def test_background_alone_gives_no_set():
    rng = np.random.default_rng(0)
    indicators = draw_indicators([{0: 0.5, 1: 0.5}], 300, rng, background_rate=0.05)
    columns = draw_columns(300, 100, rng)
    assert indicators[200:].any(axis=0).mean() > 0.99
    assert get_members(select_sets(indicators, columns)) == [[0, 1]]


def test_a_block_that_fills_every_model_is_one_set():
    rng = np.random.default_rng(0)
    indicators = draw_indicators([], 60, rng, background_rate=0.35)
    assert get_members(select_sets(indicators, draw_columns(60, 60, rng))) == [list(range(60))]


@pytest.mark.parametrize("seed", range(8))
def test_sets_are_disjoint_correlated_and_within_the_fdr(seed):
    rng = np.random.default_rng(seed)
    effects = [
        dict(zip(range(start, start + 6), rng.dirichlet([0.5] * 6) * mass, strict=True))
        for start, mass in zip(rng.integers(0, 5, 6) * 6, rng.uniform(0.8, 0.998, 6), strict=True)
    ]
    indicators, columns = draw_indicators(effects, 30, rng, 0.01), draw_columns(30, 6, rng, 0.6)
    fdr = rng.choice([0.05, 0.1, 0.2])
    sets = select_sets(indicators, columns, fdr)
    members = np.concatenate([x.indices for x in sets])
    assert np.unique(members).size == members.size
    assert np.mean([1 - x.probability for x in sets]) <= fdr + 1e-9
    for indices, probability, min_correlation in sets:
        discount = min(1, 2 * (1 - np.median(indicators.mean(axis=1))) ** indices.size)
        error = (1 - indicators[indices].any(axis=0).mean()) / discount
        pseudocount_error = PSEUDOCOUNT * (1 / discount - 1) / DRAW_COUNT
        assert 1 - probability == pytest.approx(error + pseudocount_error)
        pairs = itertools.product(columns[indices], repeat=2)
        cosines = [abs(a @ b) / (a @ a * (b @ b)) ** 0.5 for a, b in pairs]
        assert min_correlation == pytest.approx(min(cosines)) and min_correlation >= 0.5


def test_only_the_candidates_are_correlated():
    rng, requested = np.random.default_rng(0), []
    indicators = draw_indicators([dict.fromkeys(range(2990, 3000), 0.1)], 3000, rng, 0.001)
    columns = draw_columns(3000, 10, rng)

    def get_columns(indices):
        requested.append(indices.size)
        return columns[indices]

    draws = InclusionDraws(scipy.sparse.csr_array(indicators), get_columns, 0.0)
    assert get_members(draws.select_sets(0.05, 0.5)) == [list(range(2990, 3000))]
    assert requested == [MAX_CANDIDATES]
