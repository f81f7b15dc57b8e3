"""Folds for cross-validation."""

import itertools

import numpy as np


def assign_folds(strata: np.ndarray, n_folds: int, key: np.ndarray) -> np.ndarray:
    """Assign units to folds at random, with fold sizes balanced within every stratum."""
    order = np.lexsort([np.random.default_rng(key).random(strata.size), strata])
    return np.argsort(order) % n_folds


def list_held_out_folds(n_folds: int, nested: bool) -> list[frozenset[int]]:
    """Return the folds that each fit holds out: every fold and, if ``nested``, every pair.

    An inner fit for one outer fold is also an inner fit for the fold that it predicts, so nesting
    needs each pair of folds only once.
    """
    sets = (itertools.combinations(range(n_folds), size) for size in range(1, 2 + nested))
    return list(map(frozenset, itertools.chain(*sets)))
