"""A validated case-control table, with its markers arranged in clusters."""

import dataclasses
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.data.design import SORT_KEY_MARKER_COUNT, ExcludedData, Schema, build_design
from jaxsel.data.imputation import prepare_imputation
from jaxsel.data.reading import Data, read_table
from jaxsel.data.roles import Names, Term, assign_roles
from jaxsel.errors import InputError, check_flag, format_name_list
from jaxsel_kernels.paired.prepare import PairedSample
from jaxsel_kernels.scaling import impute_row_means

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True)
class Pairs:
    """The rows used, with the table's ``index`` of each.

    ``names`` has one row per cluster: its primary and, in a paired model, its secondary or "".
    Where ``is_imputed``, a marker's value in ``sample`` is its mean over all rows.
    """

    names: np.ndarray
    sample: PairedSample
    index: pd.Index
    is_imputed: np.ndarray | None = None

    @property
    def clusters(self) -> pd.Index:
        """The clusters, by the names of their primaries."""
        return pd.Index(self.names[:, 0].tolist(), name="cluster")

    @property
    def marker_names(self) -> list[str]:
        """The markers, in the schema's order."""
        return self.flatten_by_marker(self.names).tolist()

    @property
    def is_paired(self) -> bool:
        """Whether there are secondaries."""
        return self.names.shape[1] == 2

    @property
    def cases(self) -> np.ndarray:
        """Whether each row is a case."""
        return self.sample.cases

    def flatten_by_marker(self, values: np.ndarray) -> np.ndarray:
        """Rearrange values ``(clusters, width)`` in the schema's order: primaries first."""
        return values.T[self.names.T != ""]

    def sort_rows(self) -> "Pairs":
        """Return the rows in the order that ``read_pairs`` gives them."""
        cases, covariates, markers = self.sample
        first_markers = markers.swapaxes(0, 1)[self.names.T != ""][:SORT_KEY_MARKER_COUNT]
        order = np.lexsort([*first_markers, cases, *covariates])
        sample = PairedSample(*(x.take(order, axis=-1) for x in self.sample))
        is_imputed = None if self.is_imputed is None else self.is_imputed.take(order, axis=-1)
        return Pairs(self.names, sample, self.index[order], is_imputed)

    def mask_imputed(self, markers: np.ndarray) -> np.ndarray:
        """Return the sample's markers, or a transformation of them, with NaN where imputed."""
        return markers if self.is_imputed is None else np.where(self.is_imputed, np.nan, markers)

    def impute_from_rows(self, training_mask: np.ndarray) -> PairedSample:
        """Return the sample with its missing values imputed from the training rows alone."""
        if self.is_imputed is None:
            return self.sample
        markers = impute_row_means(self.mask_imputed(self.sample.markers), training_mask)
        return self.sample._replace(markers=markers)

    def encode(self, schema: Schema, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariates and markers of other rows, arranged like the sample's."""
        markers = np.zeros((*self.names.T.shape, len(table)))
        markers[self.names.T != ""] = schema.encode(table, schema.markers).T
        return schema.encode(table, schema.covariates).T, markers.swapaxes(0, 1)

    def describe(self, schema: Schema) -> str:
        """State which class is the case."""
        assert schema.classes is not None
        (control, case), (controls, cases) = schema.classes, np.bincount(self.cases)
        return (
            f"Cases have {schema.response} = {case!r} ({cases:,} rows) and controls {control!r} "
            f"({controls:,}); a positive effect raises the odds of {case!r}."
        )

    def describe_preprocessing(self, schema: Schema) -> list[str]:
        """Return sentences for the method's description."""
        sentences = ["Markers entered as logarithms to base 2."] if schema.logged else []
        if self.is_imputed is not None:
            sentences.append(
                "A missing marker value was replaced by that marker's mean, which each fold of a "
                "cross-validation took from its own training rows."
            )
        return sentences

    def to_groups(self) -> dict[str, "xr.Dataset"]:
        """Return the data, laid out for ArviZ."""
        import xarray as xr

        cases, covariates, markers = self.sample
        is_numeric = self.index.dtype.kind in "iuf"
        rows = {
            "row": self.index.to_numpy() if is_numeric else [str(label) for label in self.index]
        }
        predictors = {
            "name": (("cluster", "position"), self.names.astype(object)),
            "covariates": (("covariate", "row"), covariates),
            "markers": (("cluster", "position", "row"), markers),
        }
        if self.is_imputed is not None:
            predictors["is_imputed"] = predictors["markers"][0], self.is_imputed.astype(np.int8)
        return {
            "observed_data": xr.Dataset({"response": ("row", cases.astype(np.int8))}, rows),
            "constant_data": xr.Dataset(predictors),
        }

    @classmethod
    def from_groups(cls, tree: "xr.DataTree") -> "Pairs":
        """Invert ``to_groups``."""
        observed, data = (tree.children[x].dataset for x in ("observed_data", "constant_data"))
        cases = observed["response"].values.astype(bool)
        sample = PairedSample(cases, data["covariates"].values, data["markers"].values)
        is_imputed = data["is_imputed"].values.astype(bool) if "is_imputed" in data else None
        index = pd.Index(observed["row"].values)
        return cls(data["name"].values.astype(str), sample, index, is_imputed)


def read_pairs(
    data: Data,
    *,
    response: str,
    primary: Names | None = None,
    secondary: Names | None = None,
    covariates: Names = (),
    case: Any = None,
    log2: bool = False,
) -> tuple[Schema, ExcludedData, Pairs]:
    """Read and validate a table. A cluster whose primary is constant is excluded entirely."""
    check_flag("log2", log2)
    if primary is None and secondary is not None:
        raise InputError("Give `primary` as well: each secondary marker belongs to a primary one.")
    table = read_table(data, names=[response, primary, secondary, covariates])
    assign = partial(assign_roles, table, response=response, subject=None, time=None)
    name_arguments = [x if isinstance(x, str | None) else list(x) for x in (primary, secondary)]
    roles = assign(markers=name_arguments[0], covariates=covariates)
    terms = [roles.markers]
    if secondary is not None:
        secondaries = assign(markers=name_arguments[1], covariates=covariates).markers
        terms.append(_order_secondaries(roles.markers, secondaries, name_arguments))
    markers = tuple(term for position in terms for term in position)
    if repeated := [":".join(term) for term, count in Counter(markers).items() if count > 1]:
        raise InputError(
            f"{format_name_list(repeated)} is both a primary and a secondary. Keep it in one."
        )
    roles = roles._replace(markers=markers)
    design = prepare_imputation(
        build_design(table, roles, family="binomial", case=case, log2=log2, complete=False)
    )

    schema, omissions = design.schema, design.omissions
    names = np.array([[":".join(term) for term in position] for position in terms]).T
    column_indices = pd.Index(schema.marker_names).get_indexer(names.ravel()).reshape(names.shape)
    if expanded := set(names[column_indices < 0].tolist()) - set(omissions.constant_markers):
        raise InputError(
            f"{format_name_list(sorted(expanded))} involves a factor. Make it a numeric column."
        )
    has_primary = column_indices[:, 0] >= 0
    if not has_primary.any():
        raise InputError(
            f"Every primary is constant: {format_name_list(names[:, 0].tolist())}. Give others."
        )
    unpaired_secondaries = names[~has_primary][column_indices[~has_primary] >= 0].tolist()
    names, column_indices = (
        np.where(column_indices < 0, "", names)[has_primary],
        column_indices[has_primary],
    )
    features = tuple(
        schema.markers[column_index]
        for column_index in column_indices.T.ravel()
        if column_index >= 0
    )
    values = design.markers.T[column_indices]
    values[column_indices < 0] = 0
    if (is_imputed := np.isnan(values)).any():
        values = impute_row_means(values, np.ones(design.rows.size, bool))
    sample = PairedSample(design.response == 1, design.covariates.T, values)
    return (
        dataclasses.replace(schema, markers=features),
        omissions._replace(unused_columns=omissions.unused_columns + unpaired_secondaries),
        Pairs(names, sample, table.index[design.rows], is_imputed if is_imputed.any() else None),
    )


def _order_secondaries(
    primaries: tuple[Term, ...], secondaries: tuple[Term, ...], name_arguments: list[Any]
) -> tuple[Term, ...]:
    """Order the secondaries: by position in lists, and for two globs by what they matched."""
    if len(primaries) != len(secondaries):
        raise InputError(
            f"There are {len(primaries):,} distinct primary markers and {len(secondaries):,} "
            "secondary ones. Give `primary` and `secondary` the same length, one of each per "
            "cluster."
        )
    patterns = [
        names[0] if isinstance(names, list) and len(names) == 1 else names
        for names in name_arguments
    ]
    if len(primaries) == 1 or not all(isinstance(pattern, str) for pattern in patterns):
        return secondaries
    first, second = map(_index_by_stem, patterns, (primaries, secondaries))
    if unmatched := [name for stem, (name,) in first.items() if stem not in second]:
        raise InputError(
            f"Nothing that matches {patterns[1]!r} goes with {format_name_list(unmatched)}: globs "
            "are paired by the text that they match. Rename the columns, or give two lists in "
            "matching order."
        )
    return tuple(second[stem] for stem in first)


def _index_by_stem(pattern: str, terms: tuple[Term, ...]) -> dict[str, Term]:
    prefix, *_, suffix = re.split(r"[*?\[\]]", pattern)
    return {term[0].removeprefix(prefix).removesuffix(suffix): term for term in terms}
