"""Adding matched sets, random groups and random slopes to a cohort's visits."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.columns import normalize_labels
from jaxsel.data.design import Design, Schema
from jaxsel.data.groups import encode_groups
from jaxsel.data.roles import Term
from jaxsel.errors import InputError, format_name_list
from jaxsel.lmm.visits import Grouping, LongitudinalData

MAX_SLOPES = 4
# A group with more levels, in which subjects are nested, is integrated out like matched sets.
MAX_NESTED_COLUMNS = 100
MAX_GROUP_COLUMNS = 2000


def add_random_slopes(
    visits: LongitudinalData, schema: Schema, terms: tuple[Term, ...]
) -> LongitudinalData:
    """Give a random slope to each covariate column that one of the ``terms`` expands to."""
    indices = tuple(
        index
        for index, feature in enumerate(schema.covariates)
        if tuple(name for name, _ in feature.parts) in terms
    )
    names = [schema.covariates[index].name for index in indices]
    if len(indices) > MAX_SLOPES:
        raise InputError(
            f"random_slopes has {len(indices)} columns ({format_name_list(names)}), above the "
            f"limit of {MAX_SLOPES}. Use fewer; for a factor, give 'subject:factor' in "
            "random_groups instead."
        )
    for index, name in zip(indices, names, strict=True):
        values = visits.covariates[:, index]
        if np.array_equal(values, values[visits.first_rows][visits.subjects]):
            raise InputError(
                f"{name!r} is constant within every subject, so no subject has a slope on it. "
                "Move it from random_slopes to covariates."
            )
    return dataclasses.replace(visits, slope_indices=indices)


def add_groups(
    visits: LongitudinalData, design: Design, table: pd.DataFrame, matched: str | None
) -> tuple[LongitudinalData, Schema, dict[str, Any]]:
    """Encode ``matched`` and the schema's random groups. Also return their labels, as settings.

    The schema's ``matched`` becomes the column, if any, that is integrated out as sets.
    """
    terms = {":".join(term): term for term in design.schema.random_groups}
    encoded = {name: encode_groups(table, term, design.rows) for name, term in terms.items()}
    groups = {name: Grouping(name, x.codes, len(x.levels)) for name, x in encoded.items()}
    _check_distinct_groups(visits, list(groups.values()))
    nested = [
        group
        for name, group in groups.items()
        if group.level_count > MAX_NESTED_COLUMNS
        and len(terms[name]) == 1
        and group.is_constant_within(visits.subjects)
    ]
    if matched is None and nested:
        matched = groups.pop(max(nested, key=lambda group: group.level_count).name).name
        visits = dataclasses.replace(visits, set_group=matched)
    if (column_count := sum(x.level_count for x in groups.values())) > MAX_GROUP_COLUMNS:
        raise InputError(
            f"The random groups {format_name_list(groups)} have {column_count:,} levels, above the "
            f"limit of {MAX_GROUP_COLUMNS:,}. Remove one, or make the finest grouping the subject."
        )
    settings: dict[str, Any] = {}
    if groups:
        settings["group_levels"] = {name: encoded[name].levels for name in groups}
        visits = dataclasses.replace(visits, groups=tuple(groups.values()))
    if matched is not None:
        labels = normalize_labels(table[matched].iloc[design.rows])
        visits, settings["set_labels"] = _add_sets(visits, labels)
    return visits, dataclasses.replace(design.schema, matched=matched), settings


def _check_distinct_groups(visits: LongitudinalData, groups: list[Grouping]) -> None:
    earlier = [Grouping("the subjects", visits.subjects, len(visits.subject_labels))]
    for group in groups:
        for other in earlier:
            if group.level_count == other.level_count and group.is_constant_within(other.codes):
                raise InputError(
                    f"The random group {group.name!r} divides the rows exactly as {other.name} "
                    "do, so their variances cannot be told apart. Remove it from random_groups."
                )
        earlier.append(group._replace(name=f"the levels of {group.name!r}"))


def check_one_set_per_subject(labels: pd.Series, subjects: np.ndarray, names: list[str]) -> None:
    """Raise if a subject's rows have different ``labels`` of matched sets."""
    if (has_several_sets := labels.groupby(subjects).nunique().to_numpy() > 1).any():
        raise InputError(
            f"Subject {names[has_several_sets.argmax()]!r} is in more than one matched set in "
            f"column {str(labels.name)!r}. Give each subject one."
        )


def _add_sets(
    visits: LongitudinalData, labels: pd.Series
) -> tuple[LongitudinalData, dict[str, str]]:
    """Number the matched sets, and map subjects to theirs. One without a set forms a singleton."""
    column, sets_by_subject = str(labels.name), labels.groupby(visits.subjects)
    check_one_set_per_subject(labels, visits.subjects, visits.subject_labels)
    codes, names = pd.factorize(sets_by_subject.first())
    sets = np.where(codes < 0, len(names) + np.cumsum(codes < 0) - 1, codes)
    if not 0 < sets.max() < sets.size - 1:
        raise InputError(
            f"Column {column!r} puts "
            f"{'all subjects in one set' if not sets.any() else 'each subject in a set alone'}, so "
            "the sets' variance cannot be estimated. Leave out `matched`."
        )
    subjects = np.array(visits.subject_labels)[codes >= 0].tolist()
    set_labels = dict(zip(subjects, names[codes[codes >= 0]], strict=True))
    return dataclasses.replace(visits, sets=sets), set_labels
