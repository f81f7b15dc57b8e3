"""The subjects, times and predictors at which a longitudinal fit predicts."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import check_column, describe_row, parse_numbers
from jaxsel.data.design import Schema
from jaxsel.data.identifiers import match_identifiers, normalize_labels
from jaxsel.data.reading import Data
from jaxsel.data.terms import Feature
from jaxsel.errors import InputError, format_name_list
from jaxsel.lmm.visits import LongitudinalData


def build_level_key(group_index: int, labels: Iterable[Any]) -> str:
    """Return a text that identifies one level among those of all random groups."""
    return repr((group_index, *map(str, labels)))


class PredictionPoints(NamedTuple):
    """A term's value is its column of ``factors`` times a power of the time. NaN is missing.

    ``names`` are the subjects' labels, and ``sets`` those of their matched sets, if given.
    ``levels`` has a column for each sampled random group, with the level's key or None.
    ``subject_column`` is the user's column, if the points were read from a table.
    """

    names: np.ndarray
    times: np.ndarray
    factors: np.ndarray
    levels: np.ndarray
    index: pd.Index
    response: np.ndarray | None = None
    sets: np.ndarray | None = None
    subject_column: pd.Series | None = None
    offset: Any = 0.0

    def match_subjects(self, known: Iterable[str]) -> "PredictionPoints":
        """Replace the ``names`` by the labels of the ``known`` subjects that they match."""
        if self.subject_column is None:
            return self
        return self._replace(names=match_identifiers(self.subject_column, known).to_numpy())


def fill_gaps_by_subject(tables: list[PredictionPoints], columns: np.ndarray) -> None:
    """Fill missing ``columns``, in place, from the same subject's other rows of any table."""
    columns = columns[np.any([np.isnan(x.factors).any(axis=0)[columns] for x in tables], axis=0)]
    values = pd.DataFrame(np.vstack([x.factors[:, columns] for x in tables]))
    if columns.size:
        names = np.concatenate([x.names for x in tables])
        filled = values.fillna(values.groupby(names).transform("first")).to_numpy()
        for table, table_values in zip(
            tables, np.split(filled, np.cumsum([x.times.size for x in tables])), strict=False
        ):
            table.factors[:, columns] = table_values


@dataclass(frozen=True)
class TermEncoder:
    """How a fit's terms depend on time, for extrapolation and for differentiation."""

    schema: Schema
    settings: dict[str, Any]

    @cached_property
    def powers(self) -> np.ndarray:
        """The power of time in each term."""
        features = self.schema.covariates + self.schema.markers
        return np.array([0, *(feature.parts.count(self._time) for feature in features)])

    def read(
        self, data: Data, *, observed: bool = False, needs_offset: bool = True
    ) -> PredictionPoints:
        """Read new rows. If they are ``observed``, those without a response are left out."""
        schema = self.schema
        table = schema.read(data)
        if observed:
            for name in (schema.response, str(schema.subject)):
                check_column(table, name, "part of the history")
            table = table[normalize_labels(table[schema.response]).notna()]
        offset = schema.read_offset(table) if needs_offset else np.zeros(len(table))
        response = self._read_response(table) if observed else None
        if response is not None and "family" not in self.settings:
            response, offset = response - offset, 0 * offset
        covariates, markers = (
            tuple(map(self._remove_time, x)) for x in (schema.covariates, schema.markers)
        )
        times = np.zeros(len(table))
        if schema.time is not None:
            times = schema.encode(table, schema.covariates[:1])[:, 0]
        distinct = {feature: index for index, feature in enumerate(dict.fromkeys(markers))}
        values = schema.encode(table, tuple(distinct), complete="imputations" not in self.settings)
        values = (
            values if len(distinct) == len(markers) else values[:, [distinct[x] for x in markers]]
        )
        factors = np.column_stack([np.ones(len(table)), schema.encode(table, covariates), values])
        if centres := self.settings.get("centres"):
            factors[:, -len(centres) :] -= centres

        subjects, sets = (
            table[name] if name in table else pd.Series(None, table.index, object)
            for name in (schema.subject, schema.matched)
        )
        set_labels = match_identifiers(sets, self.settings.get("set_labels", {}).values())
        index = table.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(len(table))
        names = normalize_labels(subjects).to_numpy()
        points = PredictionPoints(
            names,
            times,
            factors,
            self._read_levels(table),
            index,
            response,
            set_labels.to_numpy(),
            subjects,
            offset,
        )
        self._check_times(points, table.index)
        return points

    def _read_response(self, table: pd.DataFrame) -> np.ndarray:
        name, classes = self.schema.response, self.schema.classes
        if classes is None:
            values, expected = parse_numbers(table, [name])[:, 0], "a count"
            is_invalid = ("family" in self.settings) & ((values < 0) | (values % 1 != 0))
        else:
            labels, expected = normalize_labels(table[name]), f"one of {format_name_list(classes)}"
            values, is_invalid = (labels == classes[1]).to_numpy(float), ~labels.isin(classes)
        if is_invalid.any():
            raise InputError(
                f"The response {name!r} in {describe_row(table.index, is_invalid)} of the history "
                f"is not {expected}. Correct it, or leave it empty."
            )
        return values

    def get_last_visits(
        self, visits: LongitudinalData, history: PredictionPoints | None
    ) -> PredictionPoints:
        """Return each subject's last visit in the fit or the history, indexed by subject."""
        rows = visits.last_rows
        points = self.extend_to_times(visits, rows, visits.times[rows], pd.Index(rows))
        if history is not None:
            history = history.match_subjects(visits.subject_labels)
            names, times, factors, levels = map(
                np.concatenate, zip(points[:4], history[:4], strict=True)
            )
            last = pd.Series(times).groupby(names, sort=False).idxmax().to_numpy()
            points = PredictionPoints(
                names[last], times[last], factors[last], levels[last], pd.Index(last)
            )
        return points._replace(index=pd.Index(points.names.tolist(), name=self.schema.subject))

    def extend_to_times(
        self, visits: LongitudinalData, rows: np.ndarray, times: np.ndarray, index: pd.Index
    ) -> PredictionPoints:
        """Return some of the fit's ``rows`` at other ``times``. Imputed values become NaN."""
        first, *other_factors = (
            self.recover_factors(dataset, rows) for dataset in visits.imputed_datasets
        )
        for other in other_factors:
            first[first != other] = np.nan
        names = np.array(visits.subject_labels, object)[visits.subjects[rows]]
        return PredictionPoints(names, times, first, self.get_level_keys(visits, rows), index)

    def get_level_keys(self, visits: LongitudinalData, rows: np.ndarray) -> np.ndarray:
        """Return the keys ``(rows, groups)`` of the levels of some of the fit's ``rows``."""
        keys = np.empty((rows.size, len(visits.groups)), object)
        for index, group in enumerate(visits.groups):
            keys[:, index] = self.level_keys[index][group.codes[rows]]
        return keys

    @cached_property
    def level_keys(self) -> list[np.ndarray]:
        """The keys of each sampled random group's levels in the fit."""
        return [
            np.array([build_level_key(index, level) for level in levels], object)
            for index, levels in enumerate(self.settings.get("group_levels", {}).values())
        ]

    def _read_levels(self, table: pd.DataFrame) -> np.ndarray:
        levels_by_group = self.settings.get("group_levels", {})
        terms = {":".join(term): term for term in self.schema.random_groups}
        keys = np.full((len(table), len(levels_by_group)), None, object)
        for index, (name, levels) in enumerate(levels_by_group.items()):
            if set(terms[name]) <= set(table.columns):
                columns = map(
                    match_identifiers, (table[x] for x in terms[name]), zip(*levels, strict=True)
                )
                keys[:, index] = [
                    None if None in labels else build_level_key(index, labels)
                    for labels in zip(*columns, strict=True)
                ]
        return keys

    def recover_factors(self, visits: LongitudinalData, rows: np.ndarray) -> np.ndarray:
        """Return the factors of some of the fit's rows.

        A product's factor is NaN at time zero, unless the model has that factor as a term too.
        """
        scale = visits.times[rows, None] ** self.powers
        factors = visits.build_design_matrix(rows) / np.where(scale == 0, np.nan, scale)
        if visits.has_time:
            factors[:, 1] = 1
        features = self.schema.covariates + self.schema.markers
        indices = {feature: index for index, feature in enumerate(features, 1)}
        for feature, index in indices.items():
            if self.powers[index] and (main := indices.get(self._remove_time(feature))):
                factors[:, index] = factors[:, main]
        if centres := self.settings.get("centres"):
            factors[:, -len(centres) :] -= centres
        return factors

    def _remove_time(self, feature: Feature) -> Feature:
        return Feature(tuple(part for part in feature.parts if part != self._time))

    @property
    def _time(self) -> Any:
        return self.schema.time and (self.schema.time.column, None)

    @property
    def refuses_early_times(self) -> bool:
        """Whether a time before the process starts is an error. It is not if jaxsel chose both."""
        return self.settings["process"] != "none" and "covariance_selection" not in self.settings

    def _check_times(self, points: PredictionPoints, index: pd.Index) -> None:
        if self.refuses_early_times and not self.settings["from_first_visit"]:
            check_started(self.schema, points.times, np.zeros(1), index)


def check_started(schema: Schema, times: np.ndarray, starts: np.ndarray, index: pd.Index) -> None:
    """Raise if a time is before its subject's process starts."""
    if (is_early := times < starts).any():
        assert schema.time is not None
        start = np.broadcast_to(starts, is_early.shape)[is_early][0]
        raise InputError(
            f"Column {schema.time.column!r} in {describe_row(index, is_early)} is before "
            f"{schema.time.describe(start)}, where the fitted process starts. Drop the row, or "
            "refit with an earlier origin."
        )
