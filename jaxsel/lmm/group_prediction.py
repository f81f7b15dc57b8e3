"""The effects of the random groups at new rows, including levels that the fit has not seen."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxsel.lmm.prediction_inputs import PredictionPoints, TermEncoder, build_level_key
from jaxsel.lmm.visits import LongitudinalData


def fill_missing_levels(
    terms: TermEncoder, visits: LongitudinalData, tables: Sequence[PredictionPoints]
) -> None:
    """Replace, in place, each missing level of the tables.

    In a group that no subject of the fit changes, it is the subject's level if that is known. It is
    otherwise a new level, of that subject or of that row.
    """
    fitted = terms.get_level_keys(visits, visits.first_rows)
    for index, group in enumerate(visits.groups):
        sources = [pd.Series(x.levels[:, index], x.names, object) for x in tables]
        known = pd.concat([pd.Series(fitted[:, index], visits.subject_labels, object), *sources])
        by_subject = known.dropna().groupby(level=0).first().to_dict()
        is_by_subject = group.is_constant_within(visits.subjects)
        for table_index, table in enumerate(tables):
            for row in np.flatnonzero(pd.isna(table.levels[:, index])):
                name = table.names[row]
                # No label is empty, so these keys are new.
                key = build_level_key(index, ["", name if is_by_subject else (table_index, row)])
                table.levels[row, index] = by_subject.get(name, key) if is_by_subject else key


class NewLevelEvidence(NamedTuple):
    """One subject's UᵀV⁻¹U and UᵀV⁻¹r by draw, for the indicators U of some new ``levels``."""

    levels: np.ndarray
    grams: Any
    scores: Any


class GroupEffects(NamedTuple):
    """The effect of each level in ``keys`` by draw, then its mean; and each group's variance."""

    keys: pd.Index
    values: np.ndarray
    variances: np.ndarray

    def find_levels(self, levels: np.ndarray) -> np.ndarray:
        """Return the index of each of the ``(rows, groups)`` keys, or -1 for a new level."""
        return self.keys.get_indexer(pd.Index(levels.ravel(), object)).reshape(levels.shape)

    def compute_moments(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's sum of effects, and the variance that its new levels add."""
        indices = self.find_levels(levels)
        return np.pad(self.values, [(0, 1), (0, 0)])[indices].sum(axis=1), (
            indices < 0
        ) @ self.variances

    def draw_new_levels(
        self, keys: np.ndarray, groups: np.ndarray, evidence: Iterable[NewLevelEvidence]
    ) -> "GroupEffects":
        """Add the levels ``keys`` of the ``groups``, drawn from their distribution given a history.

        Levels that no chain of subjects links are independent, and are drawn separately.
        """
        evidence, draw_count = list(evidence), self.variances.shape[1]
        links = np.hstack([np.broadcast_arrays(x.levels[0], x.levels) for x in evidence])
        graph = coo_array((np.ones(links.shape[1]), tuple(links)), (keys.size, keys.size))
        _, components = connected_components(graph, directed=False)
        # Exact sample moments remove most of the Monte Carlo error of these draws.
        normals = np.random.default_rng(0).standard_normal((draw_count, keys.size))
        normals = (normals - normals.mean(axis=0)) / normals.std(axis=0)
        values = np.zeros((keys.size, draw_count + 1))
        for component in np.unique(components):
            members = np.flatnonzero(components == component)
            precisions = np.eye(members.size) / self.variances[groups[members]].T[:, None]
            scores = np.zeros((draw_count, members.size))
            for item in (x for x in evidence if components[x.levels[0]] == component):
                indices = np.searchsorted(members, item.levels)
                precisions[:, indices[:, None], indices] += item.grams
                scores[:, indices] += item.scores
            noise = np.linalg.cholesky(precisions) @ normals[:, members, None]
            means, deviations = np.linalg.solve(precisions, np.dstack([scores, noise])).T
            values[members] = np.column_stack([means + deviations, means.mean(axis=1)])
        return self._replace(
            keys=self.keys.append(pd.Index(keys, object)), values=np.vstack([self.values, values])
        )
