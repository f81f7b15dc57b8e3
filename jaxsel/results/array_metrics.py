"""The metrics that are reductions over markers. A docstring is a metric's definition in a report.

They run in the library that the arrays belong to, so an accelerator scores a fit where it ends.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol


class ScoredMarkers(Protocol):
    """A fit's selection and the true coefficients, by marker."""

    @property
    def true_values(self) -> Any:
        """The true coefficients."""

    @property
    def is_selected(self) -> Any:
        """Whether each marker was selected."""

    def get_values(self, name: str) -> Any:
        """Return a column of the fit's summary."""

    def group_by_pair(self, values: Any) -> Any:
        """Return the ``values`` of the markers as ``(primary or secondary, pairs)``."""


class MarkerArrays(NamedTuple):
    """``ScoredMarkers`` without names. Paired markers have all their primaries first."""

    true_values: Any
    is_selected: Any
    columns: Mapping[str, Any] = {}

    def get_values(self, name: str) -> Any:
        """Return one of the ``columns``."""
        return self.columns[name]

    def group_by_pair(self, values: Any) -> Any:
        """Return the ``values`` of the primaries, and those of the secondaries."""
        return values.reshape(2, -1)

    def compute_metrics(self, metrics: Iterable[Callable[[Any], Any]]) -> OrderedDict[str, Any]:
        """Return the values of ``metrics`` by name."""
        return OrderedDict((metric.__name__, metric(self)) for metric in metrics)


def _compute_mean(values: Any, is_included: Any) -> Any:
    """Return the mean of the included ``values``, or NaN if there are none."""
    xp, count = values.__array_namespace__(), is_included.sum()
    return xp.where(is_included, values, 0).sum() / xp.where(count > 0, count, xp.nan)


def true_discoveries(markers: ScoredMarkers) -> float:
    """Number of selected markers that have an effect."""
    return (markers.is_selected & (markers.true_values != 0)).sum()


def false_discoveries(markers: ScoredMarkers) -> float:
    """Number of selected markers that have no effect."""
    return (markers.is_selected & (markers.true_values == 0)).sum()


def true_positive_rate(markers: ScoredMarkers) -> float:
    """Fraction of the markers with an effect that were selected, whose mean is the power. It is
    undefined if no marker has an effect."""
    return _compute_mean(markers.is_selected, markers.true_values != 0)


def false_positive_rate(markers: ScoredMarkers) -> float:
    """Fraction of the markers without an effect that were selected."""
    return _compute_mean(markers.is_selected, markers.true_values == 0)


def specificity(markers: ScoredMarkers) -> float:
    """Fraction of the markers without an effect that were not selected."""
    return 1 - false_positive_rate(markers)


def false_discovery_proportion(markers: ScoredMarkers) -> float:
    """Fraction of the selected markers that have no effect, or 0 if none was selected. Its mean is
    the false discovery rate."""
    return false_discoveries(markers) / markers.is_selected.sum().clip(1)


def mean_squared_error(markers: ScoredMarkers) -> float:
    """Mean over markers of the squared difference between the estimated and true coefficients."""
    return ((markers.get_values("estimate") - markers.true_values) ** 2).mean()


def mean_absolute_error(markers: ScoredMarkers) -> float:
    """Mean over markers of the absolute difference between the estimated and true coefficients."""
    return abs(markers.get_values("estimate") - markers.true_values).mean()


def _compute_coverage(markers: ScoredMarkers) -> Any:
    lower, upper = markers.get_values("lower"), markers.get_values("upper")
    is_covered = (lower <= markers.true_values) & (markers.true_values <= upper)
    xp = lower.__array_namespace__()
    return xp.where(xp.isnan(lower), xp.nan, is_covered)


def signal_coverage(markers: ScoredMarkers) -> float:
    """Fraction of the non-zero effects that lie in their intervals; undefined if there are none."""
    return _compute_mean(_compute_coverage(markers), markers.true_values != 0)


def null_coverage(markers: ScoredMarkers) -> float:
    """Fraction of the markers without an effect whose intervals contain zero."""
    return _compute_mean(_compute_coverage(markers), markers.true_values == 0)


def _get_pairs(markers: ScoredMarkers) -> tuple[Any, Any]:
    """Return what was selected and what has an effect, each as (primary or secondary, pairs)."""
    has_effect = markers.true_values != 0
    return markers.group_by_pair(markers.is_selected), markers.group_by_pair(has_effect)


def true_pair_rate(markers: ScoredMarkers) -> float:
    """Fraction of the pairs with an effect of which a marker was selected."""
    is_selected, has_effect = _get_pairs(markers)
    return _compute_mean(is_selected.any(axis=0), has_effect.any(axis=0))


def false_pairs(markers: ScoredMarkers) -> float:
    """Number of pairs without an effect of which a marker was selected."""
    is_selected, has_effect = _get_pairs(markers)
    return (is_selected.any(axis=0) & ~has_effect.any(axis=0)).sum()


def missed_secondaries(markers: ScoredMarkers) -> float:
    """Number of secondaries with an effect that were not selected."""
    is_selected, has_effect = _get_pairs(markers)
    return (has_effect[1] & ~is_selected[1]).sum()


def false_secondaries(markers: ScoredMarkers) -> float:
    """Number of selected secondaries that have no effect, though their primary has one."""
    is_selected, has_effect = _get_pairs(markers)
    return (has_effect[0] & ~has_effect[1] & is_selected[1]).sum()


SELECTION_METRICS = (
    true_discoveries,
    false_discoveries,
    true_positive_rate,
    false_positive_rate,
    specificity,
    false_discovery_proportion,
)
COEFFICIENT_METRICS = (mean_squared_error, mean_absolute_error, signal_coverage, null_coverage)
PAIR_METRICS = (true_pair_rate, false_pairs, missed_secondaries, false_secondaries)
