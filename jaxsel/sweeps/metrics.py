"""Scores of one fit against the truth. A metric's docstring is its definition in the report."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.errors import InputError
from jaxsel.results.array_metrics import COEFFICIENT_METRICS, PAIR_METRICS, SELECTION_METRICS
from jaxsel.runtime.method_protocol import Dataset, SummaryTable
from jaxsel.sweeps.set_metrics import SET_METRICS


class Trial:
    """The argument of a metric.

    ``summary`` is the fit's table, and ``truth`` the true coefficient of each marker.
    ``dataset()`` returns the data, which a built-in simulator tabulates only on demand.

    Built-in metrics use the arrays ``true_values``, ``is_selected`` and ``get_values``, in the
    order of ``truth``, so that they build no pandas object.
    """

    def __init__(
        self,
        summary: SummaryTable | pd.DataFrame,
        truth: pd.Series,
        scenario: Mapping[str, Any],
        dataset: Callable[[], Dataset],
    ) -> None:
        self._summary, self._truth, self.scenario, self.dataset = summary, truth, scenario, dataset
        if isinstance(summary, pd.DataFrame):
            summary = SummaryTable(summary.index.tolist(), summary, summary.attrs)
        self._columns, self.attrs = summary.columns, summary.attrs
        row_by_term = {term: row for row, term in enumerate(summary.terms)}
        if len(row_by_term) < len(summary.terms):
            raise InputError("A method's table has two rows for one marker. Return one row each.")
        self.markers = truth.index.tolist()
        rows = [row_by_term.get(name, -1) for name in self.markers]
        self._rows, self._has_all_rows = np.array(rows, int), -1 not in rows
        self.true_values = truth.to_numpy()
        self.has_effect = self.true_values != 0
        # A marker that the fit excluded was not selected.
        self.is_selected = self._align_column(np.asarray(self._columns["selected"], bool), False)

    def has_column(self, name: str) -> bool:
        """Tell whether the summary has a column."""
        return name in self._columns

    def get_values(self, name: str) -> np.ndarray:
        """Return a column of the summary by marker, NaN where the method gives none."""
        if not self.has_column(name):
            return np.full(self._rows.size, np.nan)
        return self._align_column(np.asarray(self._columns[name], float), np.nan)

    def group_by_pair(self, values: np.ndarray) -> np.ndarray:
        """Return the ``values`` of the markers as ``(primary or secondary, pairs)``."""
        roles, indices = self.dataset().roles, {name: i for i, name in enumerate(self.markers)}
        return values[[[indices[x] for x in roles[role]] for role in ("primary", "secondary")]]

    def _align_column(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        # A marker without a row has the index -1.
        return (values if self._has_all_rows else np.append(values, fill_value))[self._rows]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The fit's table."""
        return (
            self._summary.to_frame() if isinstance(self._summary, SummaryTable) else self._summary
        )

    @cached_property
    def truth(self) -> pd.Series:
        """The true coefficient of each marker: a copy, since replicates may share the original."""
        return self._truth.copy()

    @property
    def selected(self) -> pd.Series:
        """Whether each marker was selected."""
        return pd.Series(self.is_selected, self._truth.index, name="selected", copy=True)

    def column(self, name: str) -> pd.Series:
        """Return ``get_values(name)`` indexed by marker."""
        return pd.Series(self.get_values(name), self._truth.index, name=name)


Metric = Callable[[Trial], float]


def trace_difference(trial: Trial) -> float:
    """Distance between the sums of the shared slopes' estimated and true variances."""
    weights, covariance = trial.attrs.get("weights"), trial.dataset().covariance
    if weights is None or covariance is None:
        return np.nan
    weights = np.fromiter(weights, float)
    variances = weights @ np.dot(covariance, weights) * trial.get_values("unscaled_variance")
    differences = trial.get_values("std_error") ** 2 - variances
    return abs(differences[~np.isnan(differences)].sum())


def auc(trial: Trial) -> float:
    """Probability that a marker with an effect ranks above one without, by the method's score or
    else the absolute estimate; undefined unless there are both."""
    from sklearn.metrics import roc_auc_score

    has_scores = trial.has_column("score")
    scores = trial.get_values("score") if has_scores else abs(trial.get_values("estimate"))
    if np.isnan(scores).any() or np.unique(trial.has_effect).size < 2:
        return np.nan
    return roc_auc_score(trial.has_effect, np.nan_to_num(scores))


# These are undefined only if a method gives no estimates, whatever the scenario.
ESTIMATION_METRICS = ("mean_squared_error", "mean_absolute_error", "trace_difference")
METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (*SELECTION_METRICS, *COEFFICIENT_METRICS, trace_difference, auc, *PAIR_METRICS)
} | SET_METRICS
