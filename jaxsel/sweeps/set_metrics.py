"""Scores of a fit's credible sets, which a sweep computes only if it has such a metric."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.lmm.method import LMM
from jaxsel.paired.method import Paired
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import AbstractMethod, Replicate, ReplicateResult

if TYPE_CHECKING:
    from jaxsel.sweeps.metrics import Trial

# The column of a method's table that numbers each marker's set, and is NaN outside the sets.
SET_COLUMN = "credible_set"


def _count_by_set(trial: "Trial") -> tuple[np.ndarray, np.ndarray]:
    """Return each set's numbers of markers and of effects.

    For a method without sets, each selected marker is a set.
    """
    if trial.has_column(SET_COLUMN):
        labels = trial.get_values(SET_COLUMN)
    else:
        labels = np.where(trial.is_selected, np.arange(trial.is_selected.size), np.nan)
    is_member = ~np.isnan(labels)
    _, set_indices, sizes = np.unique(labels[is_member], return_inverse=True, return_counts=True)
    return sizes, np.bincount(set_indices, trial.has_effect[is_member])


def set_false_discovery_proportion(trial: "Trial") -> float:
    """Fraction of the credible sets in which no marker has an effect, or 0 if there is no set."""
    sizes, effect_counts = _count_by_set(trial)
    return np.sum(effect_counts == 0) / max(sizes.size, 1)


def true_sets(trial: "Trial") -> float:
    """Number of credible sets in which a marker has an effect."""
    return int(np.count_nonzero(_count_by_set(trial)[1]))


def effects_in_sets(trial: "Trial") -> float:
    """Number of markers with an effect that are in a credible set."""
    return _count_by_set(trial)[1].sum()


def mean_set_size(trial: "Trial") -> float:
    """Mean number of markers in a credible set; undefined if there is no set."""
    sizes = _count_by_set(trial)[0]
    return sizes.mean() if sizes.size else np.nan


SET_METRICS: dict[str, Callable[["Trial"], float]] = {
    metric.__name__: metric
    for metric in (set_false_discovery_proportion, true_sets, effects_in_sets, mean_set_size)
}


def choose_estimator(
    method: AbstractMethod, metrics: Mapping[str, Any]
) -> Callable[[Replicate, int, bool], FitCoroutine[ReplicateResult]]:
    """Return ``method.estimate`` or, if it has sets and ``metrics`` score them, a full fit."""
    has_sets = isinstance(method, Paired) or (
        isinstance(method, LMM) and method.options.prior.is_sparse
    )
    if has_sets and any(metric in SET_METRICS.values() for metric in metrics.values()):
        return partial(_estimate_with_sets, method)
    return method.estimate


def _estimate_with_sets(
    method: AbstractMethod, replicate: Replicate, seed: int, keep_draws: bool
) -> FitCoroutine[ReplicateResult]:
    fit = yield from method.fit(replicate, seed)
    members = fit.get_reported_sets()["markers"].explode()
    summary = fit.summary().assign(**{SET_COLUMN: pd.Series(members.index, members, float)})
    return method.summarize_fit(fit, keep_draws)._replace(summary=summary)
