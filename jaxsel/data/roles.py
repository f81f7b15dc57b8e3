"""Assigning a table's columns to the roles of a model."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

import pandas as pd

from jaxsel.data.columns import check_column, is_numeric_column
from jaxsel.data.names import is_unnamed
from jaxsel.data.offsets import OffsetTerm, parse_offset
from jaxsel.data.options import ANNOTATIONS
from jaxsel.errors import InputError, format_name_list

Names = str | Iterable[str]
Term = tuple[str, ...]


class Roles(NamedTuple):
    """Column names by role. Each of ``random_slopes`` is one of the ``covariates``."""

    response: str
    subject: str | None
    time: str | None
    covariates: tuple[Term, ...]
    markers: tuple[Term, ...]
    random_groups: tuple[Term, ...] = ()
    random_slopes: tuple[Term, ...] = ()
    offset: OffsetTerm | None = None


def assign_roles(
    table: pd.DataFrame,
    *,
    response: str,
    subject: str | None,
    time: str | None,
    markers: Names | None,
    covariates: Names,
    fit_time: bool = True,
    matched: str | None = None,
    random_groups: Names | None = (),
    random_slopes: Names | None = (),
    offset: str | None = None,
    allow_no_markers: bool = False,
) -> Roles:
    """Resolve names, terms and globs against the table, and check that no roles conflict.

    With ``fit_time``, time is the first covariate. A term with a random slope is a covariate too.
    ``offset`` is a column or ``log(column)``, which may also be the time or a covariate. With
    ``allow_no_markers``, ``markers`` may be an empty list.
    """
    by_role = {"response": response, "subject": subject, "time": time, "matched set": matched}
    columns = {role: str(name) for role, name in by_role.items() if name is not None}
    for role, name in columns.items():
        check_column(table, name, f"the {role}")
    if len(set(columns.values())) < len(columns):
        raise InputError(f"One column has two roles in {columns}. Give each a separate column.")

    names = [*([columns["time"]] if fit_time and "time" in columns else []), *as_list(covariates)]
    slopes = _split_terms(table, random_slopes, "a random slope")
    fixed = tuple(dict.fromkeys(_split_terms(table, names, "a covariate") + slopes))
    groups = _split_terms(table, random_groups, "a random group")
    for role in columns.keys() - {"time"}:
        if (columns[role],) in groups:
            raise InputError(
                f"Column {columns[role]!r} is the {role}, so it cannot also be a random group. "
                "Remove it from random_groups."
            )
    assigned = {*columns.values(), *(name for term in fixed for name in term if len(term) == 1)}
    offset_term = None if offset is None else parse_offset(table, str(offset))
    assigned.update(*groups, [] if offset_term is None else [offset_term.column])
    if markers is None:
        assigned.update(*fixed)
        penalized: list[Term] = [(x,) for x in find_numeric_columns(table) if x not in assigned]
    else:
        penalized = match_terms(table, markers, assigned)
    if not penalized and (markers is None or not allow_no_markers):
        raise InputError(
            "There are no markers to select from. Name them with `markers`; by default they are "
            "the numeric columns that have no other role."
            + " For a model without markers, give markers=[]."
            * allow_no_markers
        )

    reserved = {columns["response"], columns.get("subject")}
    if conflicts := reserved.intersection(chain(*fixed, *penalized)):
        raise InputError(
            f"Column {format_name_list(sorted(conflicts))} is the response or the subject, so it "
            "cannot also be a marker or a covariate. Remove it from those."
        )
    if offset_term and (offset_term.column in reserved or (offset_term.column,) in penalized):
        raise InputError(
            f"Column {offset_term.column!r} is the offset, so it cannot also be the response, the "
            "subject or a marker. Give it one role."
        )
    if overlap := [":".join(term) for term in penalized if term in fixed]:
        hint = " (time is always a covariate)" * (fit_time and time is not None)
        hint += " (so is a term with a random slope)" * bool(slopes)
        raise InputError(
            f"{format_name_list(overlap)} is both a marker and a covariate{hint}. "
            "Keep it in one role: covariates are never penalized."
        )
    subject, time = columns.get("subject"), columns.get("time")
    terms = fixed, tuple(penalized), groups, slopes
    return Roles(columns["response"], subject, time, *terms, offset_term)


def _split_terms(table: pd.DataFrame, names: Names | None, role: str) -> tuple[Term, ...]:
    return tuple(dict.fromkeys(tuple(_split_term(table, name, role)) for name in as_list(names)))


def _split_term(table: pd.DataFrame, term: str, role: str) -> list[str]:
    """Return the columns that a term multiplies. A name such as ``chr1:123`` stays whole."""
    parts = term.split(":")
    for stop in range(len(parts), 0, -1):
        head = ":".join(parts[:stop])
        if head in table.columns:
            tail = ":".join(parts[stop:])
            return [head, *_split_term(table, tail, role)] if stop < len(parts) else [head]
    check_column(table, parts[0] if parts[-1] in table.columns else term, role)
    raise AssertionError("unreachable")


def as_list(names: Names | None) -> list[str]:
    """Return one name, several or none as a list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def find_numeric_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that could be markers. An empty column cannot."""
    annotations = set(table.attrs.get(ANNOTATIONS, ()))
    if (is_candidate := pd.isna(table.iloc[0].to_numpy())).any():
        is_candidate &= pd.isna(table.iloc[-1].to_numpy())
    if is_candidate.any():
        candidates = table.loc[:, is_candidate]
        annotations.update(candidates.columns[candidates.isna().all()])
    kinds = {name: dtype.kind for name, dtype in table.dtypes.items()}
    names = [name for name in kinds if not is_unnamed(name) and name not in annotations]
    return [name for name in names if kinds[name] in "fiub" or is_numeric_column(table[name])]


def match_terms(
    table: pd.DataFrame, names: Names | None, assigned: set[str], role: str = "marker"
) -> list[Term]:
    """Resolve names, terms and globs. A glob skips the columns that are ``assigned``."""
    terms: list[Term] = []
    for name in as_list(names):
        if name in table.columns or not any(wildcard in name for wildcard in "*?["):
            terms.append(tuple(_split_term(table, name, f"a {role}")))
            continue
        available = [x for x in table.columns.tolist() if not (x in assigned or is_unnamed(x))]
        matches = [x for x in available if fnmatchcase(x, name)]
        matches = matches or [x for x in available if fnmatchcase(x.lower(), name.lower())]
        if not matches:
            choices = format_name_list(available)
            raise InputError(f"No free column matches the {role}s {name!r} in {choices}.")
        terms += [(x,) for x in matches]
    return list(dict.fromkeys(terms))
