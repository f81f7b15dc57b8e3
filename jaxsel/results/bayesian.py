"""Results that hold posterior draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, check_integer, format_name_list, suggest_closest_name
from jaxsel.results.base import RegressionResult
from jaxsel.results.posterior import SAMPLING_REMEDY, Posterior
from jaxsel.results.storage import convert_to_arviz

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class BayesianResult(RegressionResult):
    """A fit by Markov chain Monte Carlo. ``level`` is the default for its intervals."""

    posterior: Posterior
    level: float

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """Return each coefficient's posterior mean, SD and equal-tailed interval.

        A marker is ``selected`` if its interval excludes zero, and ``borderline`` if Monte
        Carlo error could change ``selected`` either way. More draws resolve most such cases.
        """
        return self._default_summary.copy() if level is None else self._summarize(level)

    def select(self, level: float) -> list[str]:
        """Return the markers whose credible interval at ``level`` excludes zero."""
        summary = self.summary(level)
        return summary.index[summary["selected"]].tolist()

    @property
    def borderline(self) -> list[str]:
        """Markers, selected or not, whose selection another seed could change."""
        return self._default_summary.index[self._default_summary["borderline"]].tolist()

    @property
    def converged(self) -> bool:
        return self.posterior.converged

    def describe_convergence(self) -> str:
        return self.posterior.describe_convergence() + ("" if self.converged else SAMPLING_REMEDY)

    def notes(self) -> list[str]:
        selection, *other_notes = super().notes()
        if self.borderline:
            selection += (
                f" Monte Carlo error could flip {format_name_list(self.borderline)}; add draws."
            )
        return [selection, *other_notes]

    def to_arviz(self) -> Any:
        """Return the draws and data: a ``DataTree`` under ArviZ 1, else ``InferenceData``."""
        return convert_to_arviz(self.to_tree())

    def plot(self, terms: Sequence[str] | None = None, *, top: int = 40) -> "Figure":
        """Draw medians with 50% (thick) and ``level`` (thin) credible intervals.

        Show ``terms``, or else the ``top`` markers that are furthest from zero in SDs.
        """
        from jaxsel.results.plots import plot_intervals

        names = self.get_strongest_markers(top) if terms is None else _to_name_list(terms)
        draws = self._get_draws(names)
        total_count = len(self.schema.markers) if terms is None else len(names)
        return plot_intervals(names, draws, self.level, total_count)

    def plot_trace(self, terms: Sequence[str] | None = None) -> "Figure":
        """Draw the chains of ``terms``, or else of the variances and the four top markers."""
        from jaxsel.results.plots import plot_traces

        if terms is not None:
            return plot_traces(_to_name_list(terms), self._get_draws(terms), self.posterior.thin)
        markers, others = self.get_strongest_markers(4), self.posterior.others
        draws = np.concatenate([self.posterior.draws[-len(others) :], self._get_draws(markers)])
        return plot_traces(others + markers, draws, self.posterior.thin)

    def figures(self) -> dict[str, "Figure"]:
        return super().figures() | {"Chains": self.plot_trace()}

    @cached_property
    def _default_summary(self) -> pd.DataFrame:
        return self._summarize(self.level)

    def _summarize(self, level: float) -> pd.DataFrame:
        unpenalized_count = 1 + len(self.schema.covariates)
        return self.posterior.summarize_quantities(
            slice(len(self.posterior.terms)), level, unpenalized_count
        )

    def get_strongest_markers(self, count: int) -> list[str]:
        """Return the markers that are furthest from zero in SDs, selected ones first."""
        check_integer("top", count, 1)
        markers = self._default_summary.loc[self.schema.marker_names]
        markers["z"] = (markers["estimate"] / markers["std_error"]).abs()
        return markers.sort_values(["selected", "z"], ascending=False).index[:count].tolist()

    def _get_draws(self, terms: Sequence[str]) -> np.ndarray:
        known = self.posterior.terms + self.posterior.others
        for name in _to_name_list(terms):
            if name not in known:
                raise InputError(
                    f"The fit has no term {name!r}.{suggest_closest_name(name, known)}"
                )
        return self.posterior.draws[[known.index(name) for name in _to_name_list(terms)]]

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        return self.posterior.to_groups(), {"level": self.level}

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        return {"posterior": Posterior.from_groups(tree), "level": metadata["level"]}


def _to_name_list(terms: Sequence[str]) -> list[str]:
    return [terms] if isinstance(terms, str) else list(terms)
