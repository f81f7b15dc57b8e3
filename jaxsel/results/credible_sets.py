"""Results that report credible sets: groups of markers of which at least one has an effect."""

import abc
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxsel.errors import check_between, format_name_list
from jaxsel.results.base import Result
from jaxsel.results.set_selection import InclusionDraws, MarkerSet

DEFAULT_FDR = 0.05
DEFAULT_MIN_CORRELATION = 0.5
# Without a set, a note names this many markers if an effect is more probable than the limit.
NAMED_MARKER_COUNT = 5
MAX_UNNAMED_PROBABILITY = 0.8


@dataclass(frozen=True, repr=False, eq=False)
class CredibleSetResult(Result):
    """A fit whose posterior draws can say which markers have an effect."""

    @abc.abstractmethod
    def _compute_inclusion_draws(self) -> InclusionDraws:
        """Return the draws in the order of the schema's markers, or raise if there are none."""

    @property
    def has_credible_sets(self) -> bool:
        """Whether the fit has markers, and a prior that lets them be in or out of the model."""
        return bool(self.schema.markers)

    def credible_sets(
        self, fdr: float = DEFAULT_FDR, *, min_correlation: float = DEFAULT_MIN_CORRELATION
    ) -> pd.DataFrame:
        """Return disjoint groups of correlated markers, of which at least one has an effect.

        Parameters
        ----------
        fdr
            The largest expected fraction of sets in which no marker has an effect.
        min_correlation
            The least absolute correlation between two markers of a set, after whitening and
            adjusting for the covariates. With 0, any markers can form a set.

        Returns
        -------
        DataFrame
            One row per set, likeliest first: its ``markers`` as a list, likeliest first, the
            ``probability`` that at least one has an effect, and their ``min_correlation``.
        """
        check_between("fdr", fdr, 0, 1)
        if min_correlation != 0:
            check_between("min_correlation, unless 0,", min_correlation, 0, 1)
        sets, names = self._select_sets(fdr, min_correlation), self.schema.marker_names
        index = pd.RangeIndex(1, len(sets) + 1, name="set")
        columns = {
            "markers": pd.Series([[names[i] for i in x.indices] for x in sets], index, object),
            "probability": np.array([x.probability for x in sets], float),
            "min_correlation": np.array([x.min_correlation for x in sets], float),
        }
        return pd.DataFrame(columns, index)

    def get_reported_sets(self) -> pd.DataFrame:
        """Return the sets that are printed: at the fit's own ``fdr``, if it has one."""
        return self.credible_sets(self._reported_fdr)

    def get_leading_tables(self) -> dict[str, pd.DataFrame]:
        if not self.has_credible_sets or (sets := self.get_reported_sets()).empty:
            return {}
        return {"Credible sets": sets}

    def describe_selection(self) -> str:
        selection = super().describe_selection()
        return f"{self._describe_sets()} {selection}" if self.has_credible_sets else selection

    @property
    def _reported_fdr(self) -> float:
        return self.settings.get("fdr") or DEFAULT_FDR

    def _describe_set_method(self) -> list[str]:
        """Return the sentence on credible sets, if any, for ``describe_method``."""
        return self.has_credible_sets * [
            "Credible sets were disjoint groups of markers with adjusted correlations of at least "
            f"{DEFAULT_MIN_CORRELATION}, chosen from the posterior draws at a Bayesian false "
            f"discovery rate of {self._reported_fdr:g}, after Spector and Janson."
        ]

    def _describe_sets(self) -> str:
        threshold = f"at a false discovery rate of {self._reported_fdr:g}"
        if set_count := len(self.get_reported_sets()):
            return (
                f"Found {set_count:,} credible set(s) {threshold}: in each, at least one marker "
                "has an effect."
            )
        draws, names = self._inclusion_draws, self.schema.marker_names
        probability = 1 - draws.empty_probability
        description = (
            f"Found no credible set {threshold}. The probability that at least one marker has an "
            f"effect is {'above 0.99' if probability > 0.99 else f'{probability:.2f}'}"
        )
        if probability <= MAX_UNNAMED_PROBABILITY:
            return f"{description}."
        likeliest = ", ".join(
            f"{format_name_list([names[index]])} ({draws.probabilities[index]:.2f})"
            for index in draws.candidates[:NAMED_MARKER_COUNT]
        )
        return (
            f"{description}, but the data do not say which. The likeliest are {likeliest}; "
            "credible_sets() with a higher fdr or a lower min_correlation gives looser sets."
        )

    def _select_sets(self, fdr: float, min_correlation: float) -> list[MarkerSet]:
        if self.schema.markers and (fdr, min_correlation) not in self._sets_by_options:
            sets = self._inclusion_draws.select_sets(fdr, min_correlation)
            self._sets_by_options[fdr, min_correlation] = sets
        return self._sets_by_options.get((fdr, min_correlation), [])

    @cached_property
    def _sets_by_options(self) -> dict[tuple[float, float], list[MarkerSet]]:
        return {}

    @cached_property
    def _inclusion_draws(self) -> InclusionDraws:
        return self._compute_inclusion_draws()
