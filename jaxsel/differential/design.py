"""The design that all markers share: its rows, its fixed effects and its random terms."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import check_column, parse_numbers
from jaxsel.data.design import ExcludedData, Schema, build_frame
from jaxsel.data.groups import encode_groups
from jaxsel.data.identifiers import normalize_labels
from jaxsel.data.names import is_unnamed
from jaxsel.data.options import ANNOTATIONS
from jaxsel.data.roles import Names, Roles, Term, as_list, find_numeric_columns, match_terms
from jaxsel.data.terms import Feature, expand_terms, is_factor
from jaxsel.errors import InputError, format_name_list

# What stands for the response in the schema, and in the count of dropped rows.
RESPONSE = "every marker"
SCAN_CELLS = 1_000_000
# A column varies within subjects if more than this fraction of its variance lies there.
MIN_WITHIN_FRACTION = 1e-10


class RandomTerm(NamedTuple):
    """A factor's random intercepts, and the random slopes that correlate with them.

    ``codes`` index each row's level, and ``slopes`` has one column for each of ``slope_names``.
    """

    name: str
    codes: np.ndarray
    slopes: np.ndarray
    slope_names: tuple[str, ...] = ()

    @property
    def level_count(self) -> int:
        """Number of levels."""
        return int(self.codes.max()) + 1

    def append_slope(self, name: str, values: np.ndarray) -> "RandomTerm":
        """Return the term with a further slope."""
        slopes = np.column_stack([self.slopes, values])
        return self._replace(slopes=slopes, slope_names=(*self.slope_names, name))


@dataclass(frozen=True)
class DifferentialDesign:
    """The complete rows, sorted by subject. ``rows`` are their positions in the table.

    Attributes
    ----------
    terms
        The tested terms. ``schema.covariates`` has their features, after the covariates'.
    variables
        Each column of the fixed effects: its numbers, or its indices in ``schema.levels``.
    random_terms
        The subject's, if it has one, comes first.
    """

    schema: Schema
    omissions: ExcludedData
    rows: np.ndarray
    terms: list[Term]
    variables: dict[str, np.ndarray]
    random_terms: list[RandomTerm]

    @property
    def subject_term(self) -> RandomTerm | None:
        """The subject's random term."""
        return next((x for x in self.random_terms if x.name == self.schema.subject), None)

    @cached_property
    def fixed(self) -> np.ndarray:
        """The design matrix, with the intercept first."""
        features = Feature(()), *self.schema.covariates
        return self.encode_features(features)

    @cached_property
    def orthogonal_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Orthogonal columns of mean square 1, and the matrix that maps their coefficients back."""
        basis, triangle = np.linalg.qr(self.fixed)
        scales = np.sign(np.diag(triangle)) * np.sqrt(len(basis))
        return basis * scales, np.linalg.solve(triangle, np.diag(scales))

    def encode_features(self, features: Sequence[Feature]) -> np.ndarray:
        """Return the values of features, one column each."""
        values = np.ones((self.rows.size, len(features)))
        for column, feature in zip(values.T, features, strict=True):
            for name, level in feature.parts:
                cells = self.variables[name]
                column *= cells if level is None else cells == self.schema.levels[name].index(level)
        return values


def get_term(feature: Feature) -> Term:
    """Return the columns that a feature multiplies."""
    return tuple(name for name, _ in feature.parts)


def list_term_columns(terms: Names | None) -> list[str]:
    """Return the columns and products in ``terms``, for ``read_table`` to match."""
    return [x.strip() for term in as_list(terms) for x in re.split(r"[+*]", term)]


def parse_terms(table: pd.DataFrame, names: Names | None, role: str) -> list[Term]:
    """Resolve ``a``, ``a:b``, ``a*b`` and sums of them, as in R, with the shortest terms first."""
    terms: list[Term] = []
    for name in as_list(names):
        if name in table.columns:
            terms.append((name,))
            continue
        if re.search(r"~|\(.*\|.*\)", name):
            raise InputError(
                f"The {role} {name!r} is a formula. Give only its fixed effects, as in "
                "terms='treatment * time', and name `subject`, `random_slopes` and `random_groups`."
            )
        for summand in name.split("+"):
            factors = [_resolve_product(table, x.strip(), role) for x in summand.split("*")]
            for size in range(1, len(factors) + 1):
                terms += [sum(x, ()) for x in itertools.combinations(factors, size)]
    return sorted(_drop_repeats(terms), key=len)


def _resolve_product(table: pd.DataFrame, name: str, role: str) -> Term:
    name = name if name in table.columns else re.sub(r"\s*:\s*", ":", name)
    if name not in table.columns and {*"?["} & {*name}:
        check_column(table, name, f"a {role}")
    return match_terms(table, name, set(), role)[0]


def _drop_repeats(terms: Iterable[Term]) -> list[Term]:
    distinct: dict[Term, Term] = {}
    for term in terms:
        distinct.setdefault(tuple(sorted(term)), term)
    return list(distinct.values())


def parse_covariates(table: pd.DataFrame, names: Names | None) -> list[Term]:
    """Resolve terms and globs. A glob such as ``PC*`` starts or ends with ``*``, or has ``?``."""
    terms: list[Term] = []
    for name in as_list(names):
        is_glob = name.startswith("*") or name.endswith("*") or "?" in name
        parse = match_terms(table, name, set(), "covariate") if is_glob else None
        terms += parse or parse_terms(table, name, "covariate")
    return terms


def build_design(
    table: pd.DataFrame,
    *,
    terms: Names | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    subject: str | None = None,
    random_slopes: Names = (),
    random_groups: Names = (),
) -> DifferentialDesign:
    """Validate and encode all of a table but the markers' values."""
    if not (tested := parse_terms(table, terms, "term")):
        raise InputError("There is nothing to test. Give `terms`, such as 'treatment * time'.")
    slopes = parse_terms(table, random_slopes, "random slope")
    groups = parse_terms(table, random_groups, "random group")
    fixed = _drop_repeats([*tested, *parse_covariates(table, covariates), *slopes])
    fixed = fixed[len(tested) :] + tested
    assigned = {name for term in (*fixed, *groups) for name in term}
    if subject is not None:
        check_column(table, subject := str(subject), "the subject")
        if (subject,) in groups or any(subject in term for term in fixed):
            raise InputError(
                f"Column {subject!r} is the subject, which has a random intercept, so it cannot "
                "also be a term, a covariate or a random group. Give it one role."
            )
        assigned.add(subject)
    elif slopes:
        raise InputError("random_slopes vary by subject. Give `subject`.")
    names = _find_markers(table, markers, assigned)

    # `build_frame` checks a response against the covariates, and drops the rows that lack it.
    placeholder = np.random.default_rng(0).random(len(table))
    placeholder[_find_empty_rows(table, names)] = np.nan
    columns = table[sorted(assigned)].assign(**{RESPONSE: placeholder})
    _check_cells(columns.dropna(), fixed)
    frame = build_frame(columns, Roles(RESPONSE, subject, None, tuple(fixed), (), tuple(groups)))
    used = assigned.union(names)
    unused = [name for name in table.columns.tolist() if name not in used]
    schema = dataclasses.replace(frame.schema, markers=tuple(Feature(((x, None),)) for x in names))
    variables = {
        name: _encode_variable(schema, columns.iloc[frame.rows], name)
        for name in dict.fromkeys(itertools.chain(*fixed))
    }
    omissions, no_slopes = frame.omissions._replace(unused_columns=unused), frame.covariates[:, :0]
    random_terms = [
        RandomTerm(":".join(x), encode_groups(columns, x, frame.rows).codes, no_slopes)
        for x in groups
    ]
    design = DifferentialDesign(schema, omissions, frame.rows, tested, variables, random_terms)
    if subject is None:
        return design
    return _add_subject(design, RandomTerm(subject, frame.subjects, no_slopes), slopes)


def _check_cells(table: pd.DataFrame, terms: list[Term]) -> None:
    """Raise if a product of factors has a combination of levels without rows."""
    for term in (x for x in terms if len(x) > 1):
        names = [name for name in dict.fromkeys(term) if is_factor(table[name])]
        cells = pd.DataFrame({name: normalize_labels(table[name]) for name in names}).dropna()
        present = set(cells.itertuples(index=False, name=None))
        combinations = itertools.product(*(sorted(set(cells[name])) for name in names))
        if len(names) > 1 and (empty := next((x for x in combinations if x not in present), None)):
            cell = " and ".join(f"{name} {x!r}" for name, x in zip(names, empty, strict=True))
            raise InputError(
                f"No row has {cell}, so {':'.join(term)!r} cannot be estimated. Drop the rows of "
                "one of those levels, or make one factor of the combinations and give `contrasts`."
            )


def _find_markers(table: pd.DataFrame, markers: Names | None, assigned: set[str]) -> list[str]:
    if markers is None:
        # An empty column is a marker that was never detected, and is reported as such.
        numeric, skipped = set(find_numeric_columns(table)), {*table.attrs.get(ANNOTATIONS, ())}
        names = [
            name
            for name in table.columns.tolist()
            if name not in assigned
            and (
                name in numeric or not (name in skipped or is_unnamed(name) or table[name].count())
            )
        ]
    else:
        matches = match_terms(table, markers, assigned)
        names = [term[0] for term in matches if len(term) == 1]
        if len(names) < len(matches):
            product = next(":".join(term) for term in matches if len(term) > 1)
            raise InputError(f"The marker {product!r} is a product. Put products in `terms`.")
    if conflicts := assigned.intersection(names):
        raise InputError(
            f"Column {format_name_list(sorted(conflicts))} is in the model, so it cannot also be a "
            "marker. Remove it from `markers`."
        )
    if not names:
        raise InputError(
            "There are no markers to test. Name them with `markers`; by default they are the "
            "numeric columns that have no other role."
        )
    return names


def _find_empty_rows(table: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Flag the rows without any marker: samples that were not measured, rather than undetected."""
    is_empty, start, size = np.ones(len(table), bool), 0, 16
    while start < len(names) and is_empty.any():
        is_empty &= np.isnan(parse_numbers(table, names[start : start + size], finite=False)).all(1)
        start, size = start + size, max(size, SCAN_CELLS // len(table))
    if is_empty.all():
        raise InputError(f"No marker has a value: {format_name_list(names)}. Give others.")
    # With a few markers, a row can lack them all by chance.
    return is_empty & (len(names) >= 16)


def _encode_variable(schema: Schema, table: pd.DataFrame, name: str) -> np.ndarray:
    levels = schema.levels.get(name, [None])
    values = schema.encode(table, tuple(Feature(((name, level),)) for level in levels))
    return values.argmax(axis=1) if name in schema.levels else values[:, 0]


def compute_within_deviations(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Subtract from a column its mean within each level of ``codes``."""
    return values - (np.bincount(codes, values) / np.bincount(codes))[codes]


def varies_within(values: np.ndarray, codes: np.ndarray) -> bool:
    """Tell whether a column varies within the levels of ``codes``."""
    return compute_within_deviations(values, codes).var() > MIN_WITHIN_FRACTION * values.var()


def _add_subject(
    design: DifferentialDesign, term: RandomTerm, slopes: list[Term]
) -> DifferentialDesign:
    features = expand_terms(slopes, design.schema.levels)
    for feature, values in zip(features, design.encode_features(features).T, strict=True):
        if not varies_within(values, term.codes):
            raise InputError(
                f"{feature.name!r} is constant within each subject of {term.name!r}, so it has no "
                "slope there. Remove it from random_slopes."
            )
        term = term.append_slope(feature.name, values)
    if term.level_count < 2:
        raise InputError(f"Column {term.name!r} has a single subject. Leave out `subject`.")
    if (effect_count := term.level_count * (1 + len(features))) < design.rows.size:
        return dataclasses.replace(design, random_terms=[term, *design.random_terms])
    if features:
        raise InputError(
            f"The intercept and slopes of {term.level_count:,} subjects are {effect_count:,} "
            f"random effects, too many for {design.rows.size:,} rows. Leave out random_slopes."
        )
    note = f"No subject in {term.name!r} has two rows, so subjects have no random intercept."
    omissions = design.omissions._replace(notes=[*design.omissions.notes, note])
    return dataclasses.replace(design, omissions=omissions)
